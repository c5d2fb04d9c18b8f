"""Block signals from the first moment, and give workers the signal state of the launcher's caller."""

import os
import signal
from collections.abc import Iterator
from typing import NamedTuple

STOPPING = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT})
RELAYED = frozenset({signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH})
HANDLED = STOPPING | RELAYED | {signal.SIGCHLD, signal.SIGTSTP}

# Python ignores these before any of our code runs, so what the caller had is unknown. The default is the norm.
_IGNORED_BY_PYTHON = signal.SIGPIPE, signal.SIGXFSZ
_SI_KERNEL = 0x80
_RECORD_SIZE = 128


class CallerSignals(NamedTuple):
    """The caller's signal state."""

    blocked: frozenset[int]
    ignored: frozenset[int]

    def release(self) -> None:
        """Let signals through again, in a process that goes on running Python."""
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked)

    def restore_for_exec(self) -> None:
        for number in (*_IGNORED_BY_PYTHON, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN if number in self.ignored else signal.SIG_DFL)
        self.release()


def hold() -> CallerSignals:
    """Block every signal that the supervisor consumes. PID 1 would lose one that is neither blocked nor handled."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
    ignored = frozenset(number for number in HANDLED if signal.getsignal(number) == signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignored, it would discard the workers' statuses.
    return CallerSignals(frozenset(blocked), ignored)


def received(descriptor: int) -> Iterator[tuple[int, bool]]:
    """Read a signalfd. Yield each signal, and whether the terminal sent it to the whole foreground group."""
    records = memoryview(os.read(descriptor, _RECORD_SIZE * len(HANDLED))).cast("i")
    for start in range(0, len(records), _RECORD_SIZE // records.itemsize):
        number, _, code = records[start : start + 3]
        yield number, code == _SI_KERNEL and number != signal.SIGHUP


def suspend_self(from_terminal: bool) -> None:
    """Stop until continued. The kernel drops a terminal's TSTP where no shell could continue us, and so do we."""
    signal.raise_signal(signal.SIGTSTP if from_terminal else signal.SIGSTOP)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})


def is_out_of_reach(pid: int) -> bool:
    """Tell whether a process exists and may not be signalled, as after `sudo` or without CAP_KILL."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def send(pid: int, number: int) -> bool:
    """Signal a process, or with a negative id its group. Return whether there was one to signal."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True
