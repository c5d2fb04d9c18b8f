"""Find the lines that kill a worker, and tell them from a program that fails on everything.

The lines that a worker leaves unanswered are halved, and each half is all the input of a new worker. That goes on until
one line is left.
"""

from math import inf
from typing import NamedTuple

from cpulaunch.mapping import rules
from cpulaunch.mapping.lines import EMPTY_LINES, joined
from cpulaunch.mapping.source import Source
from cpulaunch.mapping.spool import Queue


class Group(NamedTuple):
    """Lines that are to be all the input of a new worker."""

    lines: Queue
    strikes: int = 1  # how often they have failed
    most_answers: float = inf  # If they get more, an earlier worker may have skipped lines.
    is_check: bool = False  # Its line only shows whether the program can answer anything.


class Retries:
    """The groups that wait for a worker, and the failures since the last answer."""

    def __init__(self, source: Source, spool_folder: str, good_line: bytes | None) -> None:
        self._source = source
        self._spool_folder = spool_folder
        self._good_line = good_line
        self._failed_checks = 0
        self._is_checking = False
        self.groups: list[Group] = []
        self.failures_in_a_row = 0

    def answered(self, line: bytes) -> None:
        self._good_line, self.failures_in_a_row, self._failed_checks = line, 0, 0

    def add(self, lines: Queue, run: rules.Run) -> None:
        """Arrange for the lines that a failed worker has left to be tried again."""
        if rules.may_have_skipped(run):
            # If the cause is among these lines, they fail in the same way again, with no more answers than before.
            self.groups.append(Group(lines, most_answers=run.held))
        elif lines.length == 1:
            self.groups.append(Group(lines, run.strikes + 1 if run.read == 1 else 1))
        else:
            first_half = Queue(self._spool_folder)
            lines.move_to(first_half, lines.length // 2)
            self.groups += [Group(lines), Group(first_half)]

    def next_group(self) -> Group | None:
        """Return the lines for a worker that has had none yet, unless it is to take its part of the input."""
        if self.failures_in_a_row >= rules.FAILURES_BEFORE_A_CHECK and not self._is_checking:
            others = [line for line in self._source.latest if line not in EMPTY_LINES]
            spread = others[len(others) * (self._failed_checks + 1) // (rules.CHECKS + 1) :]
            if line := self._good_line or next(iter(spread), None):
                self._is_checking, check = True, Queue(self._spool_folder)
                check.append(joined(0, [line]))
                return Group(check, is_check=True)
        return self.groups.pop() if self.groups else None

    def check_ended(self, has_failed: bool) -> None:
        self._is_checking = False
        self._failed_checks += has_failed and self.failures_in_a_row >= rules.FAILURES_BEFORE_A_CHECK

    @property
    def fails_on_everything(self) -> bool:
        return self._failed_checks >= rules.CHECKS
