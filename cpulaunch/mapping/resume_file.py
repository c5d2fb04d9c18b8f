"""The file `OUTPUT.resume`, by which `--resume` knows that the input's finished part is still the same.

It begins with one line of JSON, padded to 64 bytes. Then each line of the input has its CRC-32, in four bytes with the
lowest first. All bits of that are inverted if the line has failed. A line is recorded before it goes to a worker, so
the output is never ahead of this file, however the launcher ends.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from cpulaunch.errors import CpulaunchError, UsageError

SCHEMA = 1
_HEADER_SIZE = 64
_CHECKSUM = struct.Struct("<I")
_ALL_BITS = 0xFFFFFFFF


class ResumeFile:
    """The checksums of the lines of one job. It is made when it is first written."""

    def __init__(self, output: str) -> None:
        self.path = f"{output}.resume"
        self._descriptor = -1
        self.is_miscounted = False  # A worker has printed too many or too few lines.

    def open(self) -> int:
        """Open or make the file, and return how many lines it has recorded."""
        try:
            self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            start = os.pread(self._descriptor, _HEADER_SIZE, 0)
        except OSError as error:
            message = f"cannot write {self.path!r}, which --resume would need: {error.strerror}"
            raise UsageError(message, "put the output in a writable folder, or use `>` in place of --output") from None
        if not start:
            return 0
        try:
            header = json.loads(start)
            schema = header["schema"]
            self.is_miscounted = schema == SCHEMA and header["miscounted"]
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{self.path!r} was not written by cpulaunch", "move it, or name another output") from None
        if schema != SCHEMA:
            raise UsageError(f"{self.path!r} has schema {schema}, and this release knows {SCHEMA}", "upgrade cpulaunch")
        return (os.fstat(self._descriptor).st_size - _HEADER_SIZE) // _CHECKSUM.size

    def compare(self, first: int, lines: list[bytes]) -> Iterator[tuple[int, bool]]:
        """Yield the number of each line that is not recorded as answered, and whether that is because it failed."""
        data = os.pread(self._descriptor, len(lines) * _CHECKSUM.size, _offset(first))
        for number, (line, (recorded,)) in enumerate(zip(lines, _CHECKSUM.iter_unpack(data), strict=True), first):
            if difference := zlib.crc32(line) ^ recorded:
                yield number, difference == _ALL_BITS

    def keep_only(self, count: int) -> None:
        """Forget all but the first `count` lines."""
        with self._writing():
            os.ftruncate(self._descriptor, _offset(count + 1) if count else 0)
        self._write_header(is_miscounted=False)

    def record(self, first: int, lines: list[bytes]) -> None:
        self._write(struct.pack(f"<{len(lines)}I", *map(zlib.crc32, lines)), _offset(first))

    def mark_failed(self, number: int, line: bytes) -> None:
        self._write(_CHECKSUM.pack(zlib.crc32(line) ^ _ALL_BITS), _offset(number))

    def mark_miscounted(self) -> None:
        self._write_header(is_miscounted=True)

    def _write_header(self, is_miscounted: bool) -> None:
        header = json.dumps({"schema": SCHEMA, "miscounted": is_miscounted})
        self._write(f"{header:{_HEADER_SIZE - 1}}\n".encode(), 0)

    def _write(self, data: bytes, offset: int) -> None:
        with self._writing():
            while data:
                written = os.pwrite(self._descriptor, data, offset)
                data, offset = data[written:], offset + written

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CpulaunchError(f"cannot write {self.path!r}: {error.strerror}", "make room there") from None


def _offset(number: int) -> int:
    return _HEADER_SIZE + (number - 1) * _CHECKSUM.size
