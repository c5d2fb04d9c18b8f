"""Preload one of the libraries in native/, and tell where it cannot do its job."""

import ctypes
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from cpulaunch.core.model import Note
from cpulaunch.errors import UsageError
from cpulaunch.host import executables

_FOLDER = os.path.join(Path(__file__).parents[2], "native")
_REBUILD = "install a C compiler (apt install gcc libc6-dev), then reinstall cpulaunch with pip's --no-cache-dir"


class NativeLibrary:
    """The library compiled from native/`source`.c, which the option `flag` preloads."""

    def __init__(self, flag: str, source: str, *, comes_first: bool = False) -> None:
        self._comes_first = comes_first
        self.flag = flag
        self.path = os.path.join(_FOLDER, f"libcpulaunch_{source}.so")

    def fault(self) -> Note | None:
        """Return why the library cannot be preloaded here, or None if it can."""
        if not os.path.exists(self.path):
            cause, hint = "its library was not compiled when cpulaunch was installed", _REBUILD
        elif " " in self.path or ":" in self.path:
            cause = f"LD_PRELOAD cannot name {self.path!r}, which contains a space or a colon"
            hint = "install cpulaunch in a folder whose path has neither"
        else:
            try:
                ctypes.CDLL(self.path)  # Loaded this way, it replaces none of the launcher's own functions.
                return None
            except OSError as error:
                cause, hint = f"its library does not load ({error})", _REBUILD
        return Note(f"no-{self.flag.removeprefix('--')}", f"{self.flag} does not work: {cause}", hint)

    def variables(self, environ: Mapping[str, str], program: str | None) -> dict[str, str]:
        """Return what to set on top of `environ`."""
        if note := self.fault():
            raise UsageError(note.message, note.hint)
        # Another kind of loader would complain of the library, or refuse to start the program.
        if program and executables.has_other_loader(executables.behind_script(program)):
            return {}
        others = {**environ, **self.removed_from(environ)}.get("LD_PRELOAD")
        return {"LD_PRELOAD": ":".join(filter(None, (self.path, others) if self._comes_first else (others, self.path)))}

    def removed_from(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return what to set so that a launch inside a worker with the flag does not inherit it."""
        preloaded = environ.get("LD_PRELOAD", "").split(":")
        if self.path not in preloaded:
            return {}
        return {"LD_PRELOAD": ":".join(entry for entry in preloaded if entry != self.path)}

    def unreached(self, programs: Iterable[str], environ: Mapping[str, str]) -> Iterator[str]:
        """Yield a message for each program that would not load the library."""
        for found in filter(None, (executables.which(name, environ) for name in sorted(programs))):
            path = executables.behind_script(found)
            if obstacle := _obstacle(path):
                yield f"{self.flag} cannot reach {path!r}, which {obstacle}"


def _obstacle(path: str) -> str | None:
    if executables.has_other_loader(path):
        return "is built for another processor or C library"
    if executables.is_static(path):
        return "is linked statically"
    if executables.gains_privilege(path):
        return "is setuid, setgid or has file capabilities"
    return None
