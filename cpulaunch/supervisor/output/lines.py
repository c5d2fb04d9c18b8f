"""Decide how much of what a worker has written can be passed on. Pure."""

from math import inf
from select import PIPE_BUF

PROGRESS_DELAY = 1.0  # Seconds for which an unfinished line waits, unless it is part of a buffered block.


class Lines:
    """Holds one stream's unfinished line. With `is_text`, every newline ends a line, even among NUL bytes."""

    def __init__(self, is_text: bool) -> None:
        self._is_text = is_text
        self._is_binary = False
        self._is_buffered = False
        self._is_redrawn = False
        self._since = 0.0
        self.held = bytearray()

    def add(self, data: bytes, now: float) -> int:
        """Hold the data of one read, and return how many of the held bytes are whole lines."""
        # A newline in binary data may be in the middle of a record, whereas a read ends where a write did.
        self._is_binary = self._is_binary or (not self._is_text and b"\0" in data)
        end = len(data) * data.endswith(b"\n") if self._is_binary else data.rfind(b"\n") + 1
        before = len(self.held)
        if end or not before:
            self._since, self._is_redrawn = now, False
        self.held += data
        # A carriage return redraws a progress bar, but one at the end of a block may be half of a CRLF.
        self._is_redrawn |= data.find(b"\r", end, -1 if len(data) >= PIPE_BUF else None) >= 0
        # A program that buffers its output cuts it into blocks, and may send the rest of a line much later.
        is_long = max(len(data), 0 if end else len(self.held)) >= PIPE_BUF
        self._is_buffered = is_long or (self._is_buffered and before > 0)
        return end and before + end

    def take(self, size: int) -> bytes:
        """Remove and return the first `size` held bytes."""
        data = bytes(memoryview(self.held)[:size])
        del self.held[:size]
        return data

    @property
    def due(self) -> float:
        """The time at which the held bytes are to be passed on without their newline."""
        may_go = self._is_binary or self._is_redrawn or not self._is_buffered
        return self._since + PROGRESS_DELAY if self.held and may_go else inf
