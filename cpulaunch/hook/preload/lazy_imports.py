"""What the program imports only as it runs. Workers write that down, and the next template imports it too."""

from __future__ import annotations

import contextlib
import os
import sys
from types import FrameType
from typing import Container, Mapping

from .own_code import OwnCode, is_for_an_import

# What is known before any worker has run: once the first module is loaded, nearly every use needs the second.
COMPANIONS = {
    "transformers.models.auto.modeling_auto": "transformers.modeling_utils",
    "transformers.models.auto.tokenization_auto": "transformers.tokenization_utils_base",
}
_MOST_LISTS, _MOST_MODULES = 64, 2000
_UNSAFE, _UNFORESEEN = "-", "?"
# Servers set these for their own use before they import the app.
_SERVERS_VARIABLES = "LISTEN_", "SERVER_SOFTWARE", "GUNICORN_", "UVICORN_", "FLASK_", "WERKZEUG_"


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Record:
    """A file with a module's name on each line. Workers append to it, each line in one write."""

    def __init__(self, folder: str, name: str) -> None:
        self._path = os.path.join(folder, name)
        self._lines: dict[str, None] = {}
        with contextlib.suppress(FileNotFoundError), open(self._path, encoding="ascii", errors="replace") as file:
            self._lines = dict.fromkeys(line[:-1] for line in file if line.endswith("\n"))
        with contextlib.suppress(OSError):  # Another launch is tidying too, or the folder is read-only.
            for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime)[_MOST_LISTS:]:
                os.unlink(entry.path)

    @property
    def modules(self) -> list[str]:
        names = [line for line in self._lines if all(part.isidentifier() for part in line.split("."))]
        return [name for name in names if _UNSAFE + name not in self._lines]

    @property
    def unforeseen(self) -> list[str]:
        """Own modules that the scan had missed, after which nothing was recorded."""
        return [line[1:] for line in self._lines if line.startswith(_UNFORESEEN)]

    def add(self, line: str) -> None:
        if line in self._lines or len(self._lines) >= _MOST_MODULES:
            return
        self._lines[line] = None
        with contextlib.suppress(OSError), open(self._path, "ab", 0, opener=_privately) as file:  # It is only a cache.
            file.write(f"{line}\n".encode())

    def mark_unsafe(self, module: str) -> None:
        self.add(_UNSAFE + module)


def _comparable(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not name.startswith(_SERVERS_VARIABLES)}


class Learner:
    """A finder that finds nothing, and records the imports that would have gone the same in the template."""

    def __init__(self, record: Record, own: OwnCode, scanned: Container[str], environ: Mapping[str, str]) -> None:
        self._record = record
        self._own = own
        self._scanned = scanned
        self._environ = _comparable(environ)
        self._lost_track = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        frame = sys._getframe()
        if self._lost_track or not is_for_an_import(frame) or name.endswith("__main__"):
            return
        if self._own.holds(name):
            source = self._own.source_of(name)
            # An edit to a file that the scan has missed would not start a new record.
            self._lost_track = source is not None and os.path.abspath(source) not in self._scanned
            if self._lost_track:
                self._record.add(_UNFORESEEN + name)
        elif not self._is_inside_a_library_import(frame) and _comparable(os.environ) == self._environ:
            self._record.add(name)

    def _is_inside_a_library_import(self, innermost: FrameType) -> bool:
        frame: FrameType | None = innermost
        while frame:
            module = frame.f_globals.get("__name__")
            if frame.f_code.co_name == "<module>" and isinstance(module, str) and module != "__main__":
                return not self._own.holds(module) and frame.f_code.co_filename not in self._scanned
            frame = frame.f_back
        return False
