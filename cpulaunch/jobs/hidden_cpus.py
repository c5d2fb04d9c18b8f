"""`--hide-other-cpus`: preload native/hide_cpus.c, and say where it cannot do its job."""

import ctypes
import os
from collections.abc import Iterable, Iterator, Mapping

from cpulaunch.core.model import Note
from cpulaunch.errors import UsageError
from cpulaunch.host import executables

FLAG = "--hide-other-cpus"
LIBRARY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "native", "libcpulaunch_hide_cpus.so")

_REBUILD = "install a C compiler (apt install gcc libc6-dev), then reinstall cpulaunch with pip's --no-cache-dir"
_OWN_COUNT = "set its thread count yourself: --expand fills in {threads}"


def fault() -> Note | None:
    """Return why the library cannot be preloaded here, or None if it can."""
    if not os.path.exists(LIBRARY):
        cause, hint = "its library was not compiled when cpulaunch was installed", _REBUILD
    elif " " in LIBRARY or ":" in LIBRARY:
        cause = f"LD_PRELOAD cannot name {LIBRARY!r}, which holds a space or a colon"
        hint = "install cpulaunch in a plainer folder"
    else:
        try:
            ctypes.CDLL(LIBRARY)  # Loaded this way, it replaces none of the launcher's own functions.
            return None
        except OSError as error:
            cause, hint = f"its library does not load ({error})", _REBUILD
    return Note("no-hide-other-cpus", f"{FLAG} does not work: {cause}", hint)


def variables(environ: Mapping[str, str], program: str | None) -> dict[str, str]:
    """Return what to set on top of `environ`. The library takes the count from the worker's own variables."""
    if note := fault():
        raise UsageError(note.message, note.hint)
    preloaded = environ.get("LD_PRELOAD", "")
    # Another kind of loader would complain of the library, or refuse to start the program.
    if LIBRARY in preloaded or (program and executables.has_other_loader(executables.behind_script(program))):
        return {}
    return {"LD_PRELOAD": f"{preloaded}:{LIBRARY}" if preloaded else LIBRARY}


def without_library(environ: Mapping[str, str]) -> dict[str, str]:
    """Return what to set so that a launch inside a worker with the flag does not inherit it."""
    preloaded = environ.get("LD_PRELOAD", "").split(":")
    if LIBRARY not in preloaded:
        return {}
    return {"LD_PRELOAD": ":".join(entry for entry in preloaded if entry != LIBRARY)}


def notes(programs: Iterable[str], environ: Mapping[str, str]) -> Iterator[Note]:
    if os.uname().machine.startswith(("aarch64", "arm")):
        yield Note("arm-not-hidden", f"on Arm, {FLAG} does not size the pool of a native ONNX Runtime", _OWN_COUNT)
    for name in sorted(programs):
        path = executables.which(name, environ)
        if path is None:
            continue
        path = executables.behind_script(path)
        if obstacle := _obstacle(path):
            message = f"{FLAG} cannot reach {path!r}, which {obstacle}"
            yield Note("cpus-not-hidden", message, _OWN_COUNT, warning=True)


def _obstacle(path: str) -> str | None:
    if executables.has_other_loader(path):
        return "is built for another processor or C library"
    if executables.is_static(path):
        return "is linked statically"
    if executables.gains_privilege(path):
        return "is setuid, setgid or has file capabilities"
    return None
