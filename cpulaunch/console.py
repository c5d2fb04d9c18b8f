"""The launcher's own lines on stderr."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable
from datetime import datetime, timezone

from cpulaunch.core.model import Note

LOG_FORMATS = ("text", "json")


def printable(text: str) -> str:
    """Escape what would break a line or steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _write_to_stderr(line: bytes) -> None:
    with contextlib.suppress(OSError):  # There is nowhere else to say so.
        os.write(2, line)


class Console:
    """Writes one line a message. With `quiet`, only errors. `event` and `rank` show in JSON alone."""

    def __init__(
        self, quiet: bool = False, log_format: str = "text", write: Callable[[bytes], None] = _write_to_stderr
    ) -> None:
        self._quiet = quiet
        self._json = log_format == "json"
        self._write = write

    def _line(self, level: str, message: str, event: str, rank: int | None) -> None:
        if self._quiet and level != "error":
            return
        if self._json:
            time = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
            line = json.dumps({"time": time, "level": level, "event": event, "rank": rank, "message": message})
        elif level in ("warning", "note"):
            line = f"cpulaunch: {level}: {printable(message)}"
        else:
            line = f"cpulaunch: {printable(message)}"
        self._write(f"{line}\n".encode())

    def error(self, message: str, event: str = "error", rank: int | None = None) -> None:
        self._line("error", message, event, rank)

    def warn(self, message: str, event: str = "warning", rank: int | None = None) -> None:
        self._line("warning", message, event, rank)

    def say(self, message: str, event: str = "info", rank: int | None = None) -> None:
        self._line("info", message, event, rank)

    def notes(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self._line("warning" if note.warning else "note", str(note), note.code, None)


def labelled(note: Note) -> str:
    return f"{'warning' if note.warning else 'note'}: {note}"
