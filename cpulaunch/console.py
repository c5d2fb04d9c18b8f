"""The launcher's own lines on stderr."""

import contextlib
import os
from collections.abc import Callable, Iterable

from cpulaunch.core.model import Note


def printable(text: str) -> str:
    """Escape what would break a line or steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _write_to_stderr(line: bytes) -> None:
    with contextlib.suppress(OSError):
        os.write(2, line)


class Console:
    """Writes one line a message. With `quiet`, only errors."""

    def __init__(self, quiet: bool = False, write: Callable[[bytes], None] = _write_to_stderr) -> None:
        self._quiet = quiet
        self._write = write

    def error(self, message: str) -> None:
        self._write(f"cpulaunch: {printable(message)}\n".encode())

    def say(self, message: str) -> None:
        if not self._quiet:
            self.error(message)

    def warn(self, message: str) -> None:
        self.say(f"warning: {message}")

    def notes(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self.say(labelled(note))


def labelled(note: Note) -> str:
    return f"{'warning' if note.warning else 'note'}: {note}"
