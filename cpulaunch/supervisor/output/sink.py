"""Write to the launcher's stdout or stderr without ever blocking."""

import contextlib
import os
import select
import stat
import time

from cpulaunch.linux.loop import EVENT_WRITE, Loop, is_ready

HIGH_WATER = 1 << 20


class Sink:
    """A queue in front of one destination. Whoever feeds it pauses while it is `full`."""

    def __init__(self, loop: Loop, descriptor: int) -> None:
        self._loop = loop
        self._descriptor = descriptor
        self._unfinished_line_of: object = None
        self.pending = bytearray()
        self.error: OSError | None = None
        self.last_progress = 0.0
        mode = os.fstat(descriptor).st_mode
        # A writable pipe takes PIPE_BUF bytes without blocking, unless another writer gets there first.
        self._chunk = HIGH_WATER if stat.S_ISREG(mode) else select.PIPE_BUF
        if stat.S_ISFIFO(mode) or os.isatty(descriptor):
            # O_NONBLOCK on the caller's descriptor would reach the workers and the shell too; a new one is ours.
            with contextlib.suppress(OSError):
                self._descriptor = os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
                self._chunk = 1 << 16

    @property
    def full(self) -> bool:
        return len(self.pending) >= HIGH_WATER

    def write(self, data: bytes, source: object, prefix: bytes = b"") -> None:
        """Queue `data`, with `prefix` at the start of each line."""
        if isinstance(self.error, BrokenPipeError) or not data:
            return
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

    def _flush(self) -> None:
        try:
            while self.pending and is_ready(self._descriptor, EVENT_WRITE):
                del self.pending[: os.write(self._descriptor, self.pending[: self._chunk])]
                self.last_progress = time.monotonic()
        except BlockingIOError:
            pass
        except OSError as error:
            self.error = error
            self.pending.clear()
        if self.pending:
            self._loop.watch(self._descriptor, self._flush, EVENT_WRITE)
        else:
            self._loop.forget(self._descriptor)
