"""Read `/proc` and `/sys` under a replaceable root, noting the files that make no sense."""

import os
from collections.abc import Callable
from itertools import takewhile
from typing import TypeVar

from cpulaunch.core.cpuset import ID_LIMIT, CpuSet
from cpulaunch.core.model import Note
from cpulaunch.errors import LimitError, ParseError

FILE_LIMIT = 4 << 20

_Value = TypeVar("_Value")


class Sysroot:
    """The running system, or with `folder`, a copy of one."""

    def __init__(self, folder: str | None = None) -> None:
        self.live = folder is None
        self._prefix = (folder or "").rstrip("/")
        self._faults: dict[str, str] = {}

    def _bytes(self, path: str) -> bytes:
        # O_NONBLOCK, so that a FIFO in a dump cannot hang the reader.
        descriptor = os.open(self._prefix + path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            data = bytearray()
            while len(data) <= FILE_LIMIT:
                chunk = os.read(descriptor, 65536)
                if not chunk:
                    break
                data += chunk
            return bytes(data)
        finally:
            os.close(descriptor)

    def names(self, path: str) -> list[str]:
        """List a folder, or nothing if it is absent."""
        try:
            return os.listdir(self._prefix + path)
        except PermissionError as error:
            self.blame(path, f"is unreadable ({error.strerror})")
            return []
        except (OSError, ValueError):
            return []

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(self._prefix + path)

    def text(self, path: str) -> str | None:
        """Return a file's text without padding, or None if it is absent or unreadable."""
        try:
            data = self._bytes(path)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        except OSError as error:
            self.blame(path, f"is unreadable ({error.strerror})")
            return None
        if len(data) > FILE_LIMIT:
            raise LimitError(f"{path} is past the limit of 4 MiB for a system file", "check what is mounted there")
        return os.fsdecode(data.strip(b"\0 \t\r\n"))

    def first_paragraph(self, path: str) -> str:
        """Return a file's text up to its first empty line. The kernel is not made to write the rest of a long file."""
        if not self.live:
            return (self.text(path) or "").partition("\n\n")[0]
        try:
            with open(path, errors="replace") as file:
                return "".join(takewhile(str.strip, file))
        except OSError:
            return ""

    def lines(self, path: str) -> list[str]:
        """Return a file's lines without the empty ones, or nothing if it is absent or unreadable."""
        text = self.text(path) or ""
        return [line for line in text.split("\n") if line]

    def parse(self, path: str, parser: Callable[[str], _Value]) -> _Value | None:
        """Return a file's parsed value, or None so that the caller tries its next source."""
        text = self.text(path)
        if text is None:
            return None
        try:
            return parser(text)
        except LimitError as error:
            raise LimitError(f"{path}: {error.message}", error.hint) from None
        except (ParseError, ValueError):
            self.blame(path)
            return None

    def cpus(self, *paths: str) -> CpuSet | None:
        """Read the first usable of several CPU lists and masks. sysfs ends the names of its lists in `list`."""
        for path in paths:
            parser = CpuSet.parse if path.endswith("list") else CpuSet.parse_mask
            found = self.parse(path, parser)
            if found is not None:
                return found
        return None

    def numbered(self, path: str, stem: str) -> list[int]:
        """Return the ids of a folder's entries that are named like `cpu12`."""
        suffixes = (name.removeprefix(stem) for name in self.names(path) if name.startswith(stem))
        ids = sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
        if ids and ids[-1] >= ID_LIMIT:
            raise LimitError(f"{path}/{stem}{ids[-1]} is past the limit", f"ids must be below {ID_LIMIT:,}")
        return ids

    def blame(self, path: str, fault: str = "is garbled") -> None:
        self._faults.setdefault(path, fault)

    def notes(self) -> list[Note]:
        """Sum up the files that were passed over, in one note however many there are."""
        if not self._faults:
            return []
        path, fault = next(iter(self._faults.items()))
        others = len(self._faults) - 1
        more = f", like {others} more" if others else ""
        message = f"{path} {fault}{more}, so cpulaunch used another source for that information"
        return [Note("bad-system-file", message, "check the result with `cpulaunch topology`", warning=True)]


def fields(text: str | None, separator: str | None = ":") -> dict[str, str]:
    """Read `name: value` lines."""
    values = {}
    for line in (text or "").split("\n"):
        parts = line.split(separator, 1)
        if len(parts) == 2:
            name, value = parts
            values[name.strip()] = value.strip()
    return values
