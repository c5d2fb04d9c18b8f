"""Block signals from the first moment, and give workers the signal state of the launcher's caller."""

import os
import signal
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

STOPPING = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGQUIT})
SUSPENDING = frozenset({signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})
# A real fault still ends the launcher: the kernel does not let its signal be blocked.
HANDLED: frozenset[int] = frozenset(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})

# Python ignores these before any of our code runs, so what the caller had is unknown. The default is the norm.
_IGNORED_BY_PYTHON = signal.SIGPIPE, signal.SIGXFSZ
_SENT_BY_A_TERMINAL = SUSPENDING | {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}
_SI_KERNEL = 0x80
_RECORD = struct.Struct("IiiI112x")  # of a signalfd: the signal, an errno, who made it, and the sender's pid


class CallerSignals(NamedTuple):
    """The caller's signal state."""

    blocked: frozenset[int]
    ignored: frozenset[int]

    def release(self) -> None:
        """Let signals through again, in a process that goes on running Python."""
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked)

    def interrupt_on_stop(self) -> None:
        """Have TERM and HUP raise KeyboardInterrupt with their number, as Ctrl-C does without one."""
        for number in {signal.SIGTERM, signal.SIGHUP} - self.ignored:
            signal.signal(number, _interrupt)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a signal end the block with KeyboardInterrupt, and afterwards block all signals again."""
        self.interrupt_on_stop()
        try:
            self.release()
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
            for number in {signal.SIGTERM, signal.SIGHUP} - self.ignored:
                signal.signal(number, signal.SIG_DFL)

    def restore_for_exec(self) -> None:
        for number in _IGNORED_BY_PYTHON:
            signal.signal(number, signal.SIG_IGN)  # Discards one that a write of the launcher's own has left pending.
            signal.signal(number, signal.SIG_DFL)
        for number in signal.SIGINT, signal.SIGCHLD:
            signal.signal(number, signal.SIG_IGN if number in self.ignored else signal.SIG_DFL)
        self.release()


def _interrupt(number: int, _: FrameType | None) -> None:
    raise KeyboardInterrupt(number)


def hold(callers_mask: Iterable[int] | None = None) -> CallerSignals:
    """Block every signal. PID 1 would lose one that is neither blocked nor handled.

    `callers_mask` is for an entry point that has blocked them already.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
    ignored = frozenset(number for number in HANDLED if signal.getsignal(number) == signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignored, it would discard the workers' statuses.
    return CallerSignals(frozenset(blocked if callers_mask is None else callers_mask), ignored)


def received(descriptor: int) -> Iterator[tuple[int, bool]]:
    """Read a signalfd. Yield each signal, and whether the terminal sent it to the whole foreground group."""
    for _ in HANDLED:
        try:
            number, _, code, sender = _RECORD.unpack(os.read(descriptor, _RECORD.size))  # gVisor garbles larger reads.
        except BlockingIOError:
            return
        from_own_write = number in _IGNORED_BY_PYTHON and sender == os.getpid()
        if not from_own_write:
            yield number, code == _SI_KERNEL and number in _SENT_BY_A_TERMINAL


def suspend_self(number: int, from_terminal: bool) -> None:
    """Stop until continued. The kernel drops a terminal's TSTP where no shell could continue us, and so do we."""
    signal.raise_signal(number if from_terminal else signal.SIGSTOP)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_BLOCK, {number})
    signal.sigtimedwait({signal.SIGCONT}, 0)  # The caller continues the workers, so this one is not to be relayed.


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
