"""Keep any number of lines in bounded memory, by moving the excess to temporary files."""

import os
import struct
import tempfile
from collections.abc import Iterator

from cpulaunch.errors import CpulaunchError
from cpulaunch.mapping.lines import Lines

_MEMORY_LIMIT = 1 << 20
_BYTES_PER_ENTRY = 256  # what Python needs for one, beside its data
_INDEX_RECORD = struct.Struct("4Q")  # the first line's number, the number of lines, and their offset and size


class Spool:
    """Lines by a whole-number key, each of which is used once. The files have no name, so nothing is left behind."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._in_memory: dict[int, Lines] = {}
        self._memory_used = 0
        self._on_disk = 0

    def put(self, key: int, lines: Lines) -> None:
        if self._memory_used < _MEMORY_LIMIT:
            self._in_memory[key] = lines
            self._memory_used += len(lines.data) + _BYTES_PER_ENTRY
            return
        try:
            self._write(key, lines)
        except OSError as error:
            message = f"cannot keep waiting lines in {self._folder!r}: {error.strerror}"
            raise CpulaunchError(message, "make room there") from None

    def _write(self, key: int, lines: Lines) -> None:
        if not self._on_disk:
            self._index, self._data = (tempfile.TemporaryFile(dir=self._folder) for _ in range(2))  # noqa: SIM115
        self._index.seek(key * _INDEX_RECORD.size)
        self._index.write(_INDEX_RECORD.pack(lines.first, lines.length, self._data.tell(), len(lines.data)))
        self._data.write(lines.data)
        self._index.flush()
        self._data.flush()
        self._on_disk += 1

    def pop(self, key: int) -> Lines | None:
        if lines := self._in_memory.pop(key, None):
            self._memory_used -= len(lines.data) + _BYTES_PER_ENTRY
            return lines
        record = os.pread(self._index.fileno(), _INDEX_RECORD.size, key * _INDEX_RECORD.size) if self._on_disk else b""
        if not any(record):
            return None
        first, length, offset, size = _INDEX_RECORD.unpack(record)
        lines = Lines(first, length, os.pread(self._data.fileno(), size, offset))
        self._on_disk -= 1
        if not self._on_disk:
            self._index.close()
            self._data.close()
        return lines


class Queue:
    """Lines, first in and first out. `length` is their number."""

    def __init__(self, folder: str) -> None:
        self._spool = Spool(folder)
        self._front = Lines()
        self._next_out = self._next_in = 0
        self.length = 0

    def append(self, lines: Lines) -> None:
        if lines.length:
            self._spool.put(self._next_in, lines)
            self._next_in += 1
            self.length += lines.length

    def take(self, most: int) -> Lines:
        """Remove and return up to `most` lines that were appended together. The queue must not be empty."""
        if not self._front.length:
            front = self._spool.pop(self._next_out)
            assert front
            self._front, self._next_out = front, self._next_out + 1
        taken, self._front = self._front.split(most)
        self.length -= taken.length
        return taken

    def take_first(self, count: int) -> Iterator[Lines]:
        staying = self.length - count
        while self.length > staying:
            yield self.take(self.length - staying)

    def move_to(self, other: "Queue", count: int | None = None) -> None:
        """Move the first `count` lines, or all, to the end of another queue."""
        for lines in self.take_first(self.length if count is None else count):
            other.append(lines)
