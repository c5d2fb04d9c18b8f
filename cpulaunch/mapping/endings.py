"""Carry out what rules.py makes of a worker's end: give back its lines, try them again, or let one fail."""

from collections import Counter
from collections.abc import Callable, Sequence

from cpulaunch.core.model import counted
from cpulaunch.errors import CpulaunchError
from cpulaunch.mapping import rules
from cpulaunch.mapping.dealer import Dealer
from cpulaunch.mapping.lines import Lines
from cpulaunch.mapping.opening import OpenFiles
from cpulaunch.mapping.retries import Retries
from cpulaunch.mapping.rules import Verdict
from cpulaunch.mapping.spool import Queue
from cpulaunch.mapping.worker import MiscountError, Worker
from cpulaunch.supervisor.rules.events import Exit, Report

_LAST_LINES, _LAST_LINE_LENGTH = 3, 200


class Endings:
    """Settles each worker's lines.

    `on_failed_line` is called for a line that is to give an empty one, and `on_doubt` if a line may have been skipped.
    """

    def __init__(
        self,
        files: OpenFiles,
        dealer: Dealer,
        retries: Retries,
        report: Callable[[Report], None],
        on_failed_line: Callable[[Lines], None],
        on_doubt: Callable[[], None],
    ) -> None:
        self._files, self._dealer, self._retries = files, dealer, retries
        self._report, self._on_failed_line, self._on_doubt = report, on_failed_line, on_doubt
        self._prints_errors = self.has_failed_at_its_end = False
        self._unconfirmed: list[tuple[Lines, Report]] = []
        self._failed_starts = Counter[int]()  # in a row, by rank
        self.ranks_given_up: set[int] = set()

    def settle(self, worker: Worker, ending: Exit, last_lines: Sequence[str]) -> None:
        """Deal with all the lines of a worker that has ended. Raise if the job cannot go on."""
        run, unread = worker.end(ending.status)
        group = self._dealer.group_of.get(worker)
        self._prints_errors |= rules.has_printed_as_it_failed(run) and not worker.is_dismissed
        run = run._replace(strikes=group.strikes if group else 0, prints_errors=self._prints_errors)
        left = worker.lines_left(rules.keeps_held_answers(run))
        self._dealer.group_of.pop(worker, None)
        verdict = None if worker.is_dismissed else rules.judge(run)
        has_failed = verdict in (Verdict.TRY_AGAIN, Verdict.LINE_FAILED)
        self._retries.failures_in_a_row += has_failed
        what, words = f"worker {worker.rank} {ending.cause}", _last_words(last_lines)
        if verdict is Verdict.TOO_FEW_ANSWERS:
            counts = f"worker {worker.rank} has read {run.read:,} and printed {run.printed:,}"
            message = f"the program prints fewer lines than it reads: {counts}{words}"
            raise MiscountError(message, "have it print one line for each, or exit with an error if it fails")
        if group and run.printed > group.most_answers:
            self._on_doubt()
        if verdict:
            self._note_start(worker.rank, run, what, words)
        if group and group.is_check:
            self._retries.check_ended(has_failed)
            if self._retries.fails_on_everything:
                message = f"the program has failed on every line that it was tried on: on the last try, {what}{words}"
                raise CpulaunchError(message, "run it alone on one line to see why")
            return
        # A group that was not read at all stays a group. Any other unread line goes back among the rest.
        others = left if group and not run.read else self._dealer.returned
        others.append(unread)
        if group:
            group.lines.move_to(others)
        if group and not run.read:
            self._retries.groups.append(group._replace(lines=left))
        elif verdict is None:
            left.move_to(self._dealer.returned)
        else:
            self._carry_out(verdict, worker, run, left, what, words)

    def _note_start(self, rank: int, run: rules.Run, what: str, words: str) -> None:
        self._failed_starts[rank] = 0 if run.read else self._failed_starts[rank] + 1
        if self._failed_starts[rank] >= rules.tries(run.status):
            self.ranks_given_up.add(rank)
            message = f"{what} before it read a line, and is not started again{words}"
            self._report(Report(message, "exited", rank, error=True))
        elif not run.read:
            self._report(Report(f"{what} before it read a line; starting it again", "restarting", rank))

    def _carry_out(self, verdict: Verdict, worker: Worker, run: rules.Run, left: Queue, what: str, words: str) -> None:
        if verdict is Verdict.TRY_AGAIN:
            if not run.strikes:
                self._report(Report(f"{what}; trying {counted(left.length, 'line')} again", "retrying", worker.rank))
            self._retries.add(left, run)
        elif verdict is Verdict.LINE_FAILED:
            line = left.take(1)
            message = f"line {line.first} failed, and gives an empty line: {what}{words}"
            self._unconfirmed.append((line, Report(message, "line-failed", worker.rank, error=True)))
        elif verdict is Verdict.FAILED_AFTER_ANSWERING:
            self.has_failed_at_its_end = True
            message = f"{what} after it had answered all its lines, the last of them line {worker.last_answered}{words}"
            self._report(Report(message, "exited", worker.rank, error=True))
        elif verdict is Verdict.FINISHED and run.status:
            self._report(Report(f"{what} with no line unanswered", "exited", worker.rank))

    def confirm_failures(self) -> None:
        """Let the lines fail that have killed a worker. That waits for an answer, in case the program is at fault."""
        for line, report in self._unconfirmed:
            if self._files.resume_file:
                self._files.resume_file.mark_failed(line.first, line.data[:-1])
            self._files.done.failures.add(line.first)
            self._report(report)
            self._on_failed_line(line)
        self._unconfirmed.clear()


def _last_words(last_lines: Sequence[str]) -> str:
    """Return the end of a worker's stderr without the indented lines, which are usually a stack's frames."""
    lines = [line.rstrip()[:_LAST_LINE_LENGTH] for line in last_lines if line[:1].strip()]
    lines = [line for line in lines or map(str.strip, last_lines) if line and not line.startswith("Traceback (")]
    return f"; its last error output: {' | '.join(lines[-_LAST_LINES:])}" if lines else ""
