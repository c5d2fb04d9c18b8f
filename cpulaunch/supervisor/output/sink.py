"""Write to the launcher's stdout or stderr without ever blocking."""

import contextlib
import os
import select
import stat
import time
from collections.abc import Callable

from cpulaunch.linux.loop import EVENT_WRITE, Loop, is_ready

HIGH_WATER = 1 << 20
_ERASE_LINE = b"\r\x1b[K"


class Sink:
    """A queue in front of one destination. Whoever feeds it pauses while it is `full`.

    `on_flush` is called after each attempt to write, which may have made room or met an error.
    """

    def __init__(self, loop: Loop, descriptor: int, on_flush: Callable[[], None]) -> None:
        self._loop = loop
        self._on_flush = on_flush
        self._descriptor = descriptor
        self._unfinished_line_of: object = None
        self._status = b""
        self.pending = bytearray()
        self.error: OSError | None = None
        self.last_progress = 0.0
        mode = os.fstat(descriptor).st_mode
        self.is_device = stat.S_ISCHR(mode)  # such as a terminal, or /dev/null
        self._is_file = stat.S_ISREG(mode)
        self._may_block = not self._is_file
        if stat.S_ISFIFO(mode) or os.isatty(descriptor):
            # O_NONBLOCK on the caller's descriptor would reach the workers and the shell too; a new one is ours.
            with contextlib.suppress(OSError):
                self._descriptor = os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
                self._may_block = False

    @property
    def full(self) -> bool:
        return len(self.pending) >= HIGH_WATER

    @property
    def reader_left(self) -> bool:
        return isinstance(self.error, ConnectionError)

    def write(self, data: bytes, source: object, prefix: bytes = b"") -> None:
        """Queue `data`, with `prefix` at the start of each line."""
        if self.reader_left or not data:
            return
        if self._status:
            self.pending += _ERASE_LINE
            self._status = b""
        if prefix:
            if self._unfinished_line_of is not source:
                self.pending += prefix if self._unfinished_line_of is None else b"\n" + prefix
            data = data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
        self.pending += data
        self._unfinished_line_of = None if data.endswith(b"\n") else source
        self._flush()

    def write_message(self, line: bytes) -> None:
        """Queue a line of the launcher's own, unless a stalled reader is far behind."""
        if len(self.pending) < 2 * HIGH_WATER:
            self.write(line if self._unfinished_line_of is None else b"\n" + line, self)

    def show_status(self, text: bytes) -> None:
        """Draw `text` in place of the last status, unless a line is unfinished or the terminal is behind."""
        if text != self._status and self._unfinished_line_of is None and not self.pending:
            self.pending += _ERASE_LINE + text
            self._status = text
            self._flush()

    def _next_size(self) -> int:
        """Return how much to write at once, so that no other writer to the destination can cut a short line in two.

        A pipe keeps PIPE_BUF bytes together, and when it is writable, takes that many without blocking.
        """
        if self._is_file or len(self.pending) <= select.PIPE_BUF:
            return len(self.pending)
        return self.pending.rfind(b"\n", 0, select.PIPE_BUF) + 1 or select.PIPE_BUF

    def _flush(self) -> None:
        try:
            while self.pending and (not self._may_block or is_ready(self._descriptor, EVENT_WRITE)):
                del self.pending[: os.write(self._descriptor, self.pending[: self._next_size()])]
                self.last_progress = time.monotonic()
        except BlockingIOError:
            pass
        except OSError as error:
            self.error = error
            self.pending.clear()
        if self.pending:
            self._loop.watch(self._descriptor, self._flush, EVENT_WRITE, wakes=False)
        else:
            self._loop.forget(self._descriptor)
        self._on_flush()
