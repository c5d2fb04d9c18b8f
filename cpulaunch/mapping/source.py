"""Read the input, a little ahead of the workers."""

import codecs
import os
import stat
from collections import deque

from cpulaunch.errors import LimitError, UsageError
from cpulaunch.mapping.lines import EMPTY_LINES, MAX_LINE_BYTES, Lines, joined

_READ_SIZE = 1 << 16
_LINES_AHEAD, _BYTES_AHEAD = 4096, 1 << 20
_PORTION_BYTES = 4000  # One write to a worker's pipe takes little more.


class Source:
    """The input. `waiting` holds the lines that have been read and not yet taken, without their newlines."""

    def __init__(self, path: str | None) -> None:
        """Open a file, or the standard input if there is no path."""
        self.name = "the standard input" if path is None else repr(path)
        try:
            self.descriptor = 0 if path is None else os.open(path, os.O_RDONLY)
        except OSError as error:
            raise self._unreadable(error) from None
        facts = os.fstat(self.descriptor)
        if stat.S_ISDIR(facts.st_mode):
            raise UsageError(
                f"{self.name} is a folder", "give a list of its files, such as `find FOLDER -type f` prints"
            )
        is_file = stat.S_ISREG(facts.st_mode)
        self.size = facts.st_size - os.lseek(self.descriptor, 0, os.SEEK_CUR) if is_file else None
        self.waiting: deque[bytes] = deque()
        self.latest: list[bytes] = []  # the lines of the last read that gave any
        self.next_number = 1
        self.has_ended = False
        self._unfinished = bytearray()
        self._waiting_bytes = 0

    def _unreadable(self, error: OSError) -> UsageError:
        return UsageError(f"cannot read {self.name}: {error.strerror}", "give --input a file that can be read")

    @property
    def wants_more(self) -> bool:
        return not self.has_ended and len(self.waiting) < _LINES_AHEAD and self._waiting_bytes < _BYTES_AHEAD

    @property
    def is_used_up(self) -> bool:
        return self.has_ended and not self.waiting

    def read(self) -> list[bytes]:
        """Read once, and return the lines that this has added to `waiting`."""
        try:
            data = os.read(self.descriptor, _READ_SIZE)
        except BlockingIOError:
            return []
        except OSError as error:
            raise self._unreadable(error) from None
        self.has_ended = not data
        *lines, rest = (b"\n" if self.has_ended and self._unfinished else data).split(b"\n")
        number = self.next_number + len(self.waiting)
        if len(self._unfinished) + len(lines[0] if lines else rest) > MAX_LINE_BYTES:
            message = f"line {number:,} of {self.name} is longer than {MAX_LINE_BYTES >> 20} MiB"
            raise LimitError(message, "put large items in files, and their names in the input")
        if lines:
            lines[0] = bytes(self._unfinished + lines[0])
            if number == 1 and lines[0].startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise UsageError(
                    f"{self.name} is in UTF-16, whose lines do not end in a newline byte", "save it as UTF-8"
                )
            self._unfinished.clear()
            self.latest = lines
            self.waiting += lines
            self._waiting_bytes += sum(map(len, lines))
        self._unfinished += rest
        return lines

    def pop(self, count: int) -> list[bytes]:
        """Remove and return the next `count` waiting lines."""
        lines = [self.waiting.popleft() for _ in range(count)]
        self._waiting_bytes -= sum(map(len, lines))
        self.next_number += count
        return lines

    def take(self, most: int) -> Lines:
        """Remove and return up to `most` lines, stopping before an empty one."""
        count = size = 0
        for line in self.waiting:
            size += len(line) + 1
            if count == most or line in EMPTY_LINES or (count and size > _PORTION_BYTES):
                break
            count += 1
        return joined(self.next_number, self.pop(count))

    def take_empty(self) -> Lines:
        """Remove and return the empty lines that come next."""
        count = next((index for index, line in enumerate(self.waiting) if line not in EMPTY_LINES), len(self.waiting))
        return joined(self.next_number, self.pop(count)) if count else Lines()
