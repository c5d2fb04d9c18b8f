"""The decisions of `map`: how many lines a worker gets, and what its end means for them. Pure."""

from collections.abc import Iterable
from enum import Enum, auto
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM
from typing import NamedTuple

MOST_LINES_AT_ONCE = 64
QUICK = 0.001  # A worker that reads its lines within this many seconds gets one more next time.
_SINGLE_LINES = 2048  # A short job gains nothing from larger portions.
_PORTIONS_EACH = 16  # The lines that are left must make this many portions for each worker.
# After this many failures with no answer between them, the program is tried on other lines.
FAILURES_BEFORE_A_CHECK, CHECKS = 6, 3
# These signals usually come from another process, and then say nothing about a line.
_KILLED = frozenset(128 + number for number in (SIGKILL, SIGTERM, SIGINT, SIGHUP))


def portion_size(read: int, last_size: int, seconds_to_read: float, waiting: int, workers: int) -> int:
    """Return how many lines a worker gets at once. Only a quick worker gets several, and not at the input's end."""
    wanted = last_size + 1 if seconds_to_read < QUICK and read >= _SINGLE_LINES else 1
    return max(1, min(wanted, MOST_LINES_AT_ONCE, waiting // (_PORTIONS_EACH * workers)))


class Intake(NamedTuple):
    """How many lines a worker has been given. It `only_reads` until it answers one, or is too busy to read one."""

    given: int
    only_reads: bool


def must_wait(worker: Intake, others: Iterable[Intake]) -> bool:
    """Return whether it is another worker's turn. Without turns, the first to load could read the whole input."""
    return worker.only_reads and any(other.only_reads and other.given < worker.given for other in others)


def tries(status: int) -> int:
    """Return how often a worker has to end with this status before the cause is taken to be lasting."""
    return 4 if status in _KILLED else 2


class Run(NamedTuple):
    """What one worker has done, from its start to its end."""

    status: int
    read: int
    printed: int
    held: int = 0  # the last of those it printed, which have not been passed on
    saw_end: bool = False  # Its input had been closed.
    keeps_pace: bool = False  # It answers line by line, and was level at its last count.
    has_unchecked: bool = False  # It is never level, so its answers have been passed on without a count.
    strikes: int = 0  # the earlier failures of the lines that it was to try again
    prints_errors: bool = False  # The program has been seen to print a line as it fails.


def keeps_held_answers(run: Run) -> bool:
    """Return whether a worker's last answers stand. Those of one that failed may be shifted, or be its error."""
    if run.printed == run.read:
        return run.status == 0 or run.status in _KILLED or (run.saw_end and not (run.prints_errors and run.read == 1))
    return run.status != 0 and run.keeps_pace and run.read - run.printed == 1 and not run.saw_end


def has_printed_as_it_failed(run: Run) -> bool:
    return run.printed == run.read > 0 and not (run.saw_end or keeps_held_answers(run))


def may_have_skipped(run: Run) -> bool:
    """Return whether a failure may stand for a line that was passed over long before, as jq's status does."""
    return run.saw_end and run.has_unchecked and 0 < run.status < 128


class Verdict(Enum):
    """What a worker's end means."""

    FINISHED = auto()  # It has answered all that it read.
    NEVER_READ = auto()
    TOO_FEW_ANSWERS = auto()
    FAILED_AFTER_ANSWERING = auto()
    TRY_AGAIN = auto()  # One of the lines that it has left may be the cause.
    LINE_FAILED = auto()  # Its only line is the cause.


def judge(run: Run) -> Verdict:
    if not run.read:
        return Verdict.NEVER_READ
    if run.printed == run.read and (keeps_held_answers(run) or not run.held):
        return Verdict.FINISHED if run.status == 0 or run.status in _KILLED else Verdict.FAILED_AFTER_ANSWERING
    if not run.status:
        return Verdict.TOO_FEW_ANSWERS
    return Verdict.LINE_FAILED if run.read == 1 and run.strikes + 1 >= tries(run.status) else Verdict.TRY_AGAIN
