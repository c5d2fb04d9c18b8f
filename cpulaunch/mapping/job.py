"""One run of `map`, as the supervisor sees it: it connects workers, deals with their ends, and says when to stop."""

import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from functools import partial

from cpulaunch.core.model import counted
from cpulaunch.core.supervision import Phase, SlotId, State
from cpulaunch.errors import CpulaunchError
from cpulaunch.jobs.settings import Logging
from cpulaunch.linux.loop import Loop
from cpulaunch.mapping.answers import Answers
from cpulaunch.mapping.dealer import LOOK_INTERVAL, Dealer
from cpulaunch.mapping.endings import Endings
from cpulaunch.mapping.lines import Lines
from cpulaunch.mapping.opening import OpenFiles
from cpulaunch.mapping.progress import Progress
from cpulaunch.mapping.retries import Retries
from cpulaunch.mapping.worker import Links, MiscountError, Worker
from cpulaunch.supervisor.output.output import Output
from cpulaunch.supervisor.rules.events import Event, Exit, Report, StopRequested

SOME_LINES_FAILED = 1
_WARN_BEHIND_AFTER = 10.0
_DOUBT = (
    "the output is complete, but its answers may be on the wrong lines: a worker failed at the end of its input, and "
    "its last lines did not fail again; if its error above was temporary, the output is right, but if the program "
    "prints fewer lines than it reads, correct that and start again"
)


class MapJob:
    """The supervisor's feeder for `map`."""

    def __init__(self, files: OpenFiles, logging: Logging, loop: Loop, output: Output) -> None:
        self._files, self._source, self._loop, self._output = files, files.source, loop, output
        self._began = time.monotonic()
        self._answers = Answers(loop, files, partial(self._react, lambda: None))
        self._progress = Progress(files, output, not logging.quiet and logging.log_format == "text", self._began)
        self._retries = Retries(self._source, files.spool_folder, files.done.good_line)
        self._dealer = Dealer(self._source, self._retries, files.spool_folder, self._on_empty_lines)
        self._links = Links(loop, files.spool_folder, self._react, self._dealer.on_hungry, self._on_answers)
        self._workers: dict[SlotId, Worker] = {}
        self._last_answering = self.answering
        self._paused: AbstractSet[SlotId] = frozenset()
        self._events: deque[Event | Report] = deque()
        self._endings = Endings(
            files, self._dealer, self._retries, self._report, self._on_failed_line, self._mark_miscounted
        )
        self._has_warned = False
        self._is_reading = self._is_over = self._is_complete = self._is_miscounted = False
        self._status = 0
        self._on_look = partial(self._react, self._look_at_workers)
        self._on_look()

    # What the supervisor calls

    def connect(self, key: SlotId, rank: int, descriptors: dict[int, int]) -> None:
        self._workers[key] = Worker(rank, descriptors, self._links)
        self._dealer.add(self._workers[key])
        self._loop.call_at(0.0, self._on_look)  # The workers that start together get their first lines together.

    @property
    def answering(self) -> frozenset[SlotId]:
        return frozenset(key for key, worker in self._workers.items() if worker.answered)

    def held(self, state: State) -> frozenset[int]:
        waiting = [state.slots[key].rank for key in sorted(state.ids(Phase.WAITING))]
        return frozenset(waiting[0 if self._is_over else self._dealer.workers_wanted(len(waiting)) :])

    def look(self, state: State, paused: AbstractSet[SlotId]) -> Iterator[Event | Report]:
        self._paused = paused
        if state.stopping:
            self._halt()
        while self._events:
            yield self._events.popleft()

    def interrupt(self, number: int) -> None:
        if not self._is_over:
            self._status = 128 + number
            self._halt()

    def dismiss(self, key: SlotId) -> None:
        if worker := self._workers.get(key):
            self._dealer.remove(worker)
            worker.dismiss()

    def ended(self, ending: Exit, last_lines: Sequence[str]) -> Exit:
        worker = self._workers.pop(ending.slot)
        self._dealer.remove(worker)
        if not self._is_over:
            self._react(partial(self._endings.settle, worker, ending, last_lines))
        return ending._replace(is_repeated=worker.rank not in self._endings.ranks_given_up)

    def finish(self, status: int) -> int:
        """Say how the job has ended, and return the exit status. `status` is the supervisor's own."""
        self._halt()
        console, lines = self._output.console, self._answers.next_number - 1
        self._output.show_status("")
        if self._is_complete:
            summary = f"map is done: {lines:,} line{'s' * (lines != 1)} in {time.monotonic() - self._began:.1f} s"
            if resumed := self._files.done.lines:
                summary += f", with {resumed:,} from earlier runs"
            if self._is_miscounted:
                console.error(_DOUBT, "map-failed")
                return CpulaunchError.exit_code
            if (failures := self._files.done.failures).count or self._endings.has_failed_at_its_end:
                console.error(f"{summary}; {failures if failures.count else 'a worker failed at its end'}", "map-done")
                return SOME_LINES_FAILED
            console.say(summary, "map-done")
            return 0
        status = self._status or status or CpulaunchError.exit_code
        if status != 128 + signal.SIGPIPE:  # A reader that has seen enough is no news.
            can_resume = self._files.resume_file and lines and not self._is_miscounted
            remedy = "; run the same command with --resume to go on" if can_resume else ""
            message = f"map has stopped before the end of its input, after {counted(lines, 'line')}"
            console.error(message + remedy, "map-stopped")
        return CpulaunchError.exit_code if status == SOME_LINES_FAILED else status

    # Moving lines

    def _react(self, handle: Callable[[], None]) -> None:
        """Run a handler, and then move all lines that can move. Any error stops the job."""
        try:
            handle()
            if not self._is_over:
                self._advance()
        except BrokenPipeError:
            self._stop(128 + signal.SIGPIPE)
        except CpulaunchError as error:
            if not self._is_over:
                self._report(Report(str(error), "map-failed", error=True))
                self._stop(error.exit_code)
                if isinstance(error, MiscountError):
                    self._react(self._mark_miscounted)

    def _advance(self) -> None:
        self._answers.write()
        if not self._answers.is_full:
            self._dealer.deal()
            self._answers.write()
        self._watch_input(self._source.wants_more)
        if self._dealer.has_waiting_lines or any(one.given > one.answered for one in self._workers.values()):
            return
        self._endings.confirm_failures()
        self._answers.write()
        have_ended = self._source.has_ended and not any(worker.given for worker in self._workers.values())
        if have_ended and self._answers.has_written(self._source.next_number - 1):
            self._answers.sync()
            self._is_complete = True
            self._stop(0)

    def _watch_input(self, is_wanted: bool) -> None:
        if is_wanted and not self._is_reading:
            self._loop.watch(self._source.descriptor, partial(self._react, self._read_input), wakes=False)
        elif self._is_reading and not is_wanted:
            self._loop.forget(self._source.descriptor)
        self._is_reading = is_wanted

    def _read_input(self) -> None:
        first = self._source.next_number + len(self._source.waiting)
        if (lines := self._source.read()) and self._files.resume_file:
            self._files.resume_file.record(first, lines)

    def _look_at_workers(self) -> None:
        now = time.monotonic()
        self._loop.call_at(now + LOOK_INTERVAL, self._on_look)
        self._dealer.look_for_busy_workers([self._workers[key] for key in self._paused & self._workers.keys()], now)
        for worker in self._workers.values():
            worker.release_old_answers(now)
            if now >= worker.pace.behind_since + _WARN_BEHIND_AFTER and not (worker.is_level or self._has_warned):
                message = f"worker {worker.rank} may have skipped a line, so its answers wait until it catches up"
                self._report(Report(f"{message}; the program must print a line for each", "behind", worker.rank))
                self._has_warned = True
        if self.answering != self._last_answering:
            self._last_answering = self.answering
            self._loop.wake()  # The supervisor takes a worker's size once it has answered.
        self._progress.show(now)

    def _on_empty_lines(self, lines: Lines) -> None:
        self._answers.add(lines)
        self._progress.add(lines)

    def _on_failed_line(self, line: Lines) -> None:
        self._answers.add(line._replace(data=b"\n"))
        self._progress.add(line)

    def _on_answers(self, worker: Worker, lines: Lines, answers: Lines) -> None:
        self._retries.answered(lines.data.partition(b"\n")[0])
        self._endings.confirm_failures()
        if not ((group := self._dealer.group_of.get(worker)) and group.is_check):
            self._answers.add(answers)
            self._progress.add(lines)
            self._progress.start_timing(time.monotonic())

    def _report(self, report: Report) -> None:
        self._events.append(report)
        self._loop.wake()

    def _stop(self, status: int) -> None:
        if not self._is_over:
            self._status = status
            self._halt()
            self._events.append(StopRequested(signal.SIGTERM, status=status))
            self._loop.wake()

    def _halt(self) -> None:
        self._is_over = True
        self._watch_input(False)
        self._loop.cancel(self._on_look)

    def _mark_miscounted(self) -> None:
        self._is_miscounted = True
        if self._files.resume_file and self._answers.next_number > self._files.done.lines + 1:
            self._files.resume_file.mark_miscounted()
