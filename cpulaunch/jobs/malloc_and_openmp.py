"""The variables that choose a worker's memory allocator and OpenMP runtime."""

from collections.abc import Mapping

from cpulaunch.errors import UsageError
from cpulaunch.host import libraries
from cpulaunch.jobs.settings import Environment

_JEMALLOC_CONF = "oversize_threshold:1,background_thread:true,metadata_thp:auto"
_JEMALLOC_KEEP_MEMORY = ",dirty_decay_ms:-1,muzzy_decay_ms:-1"
_ALLOCATOR_NAMES = "tcmalloc", "jemalloc", "mimalloc"


def variables(settings: Environment, environ: Mapping[str, str], program: str | None) -> dict[str, str]:
    """Return what to set on top of `environ`. Whatever the user has set there stays in force."""
    found: dict[str, str] = {}
    preloaded = environ.get("LD_PRELOAD", "")
    own_allocator = any(name in preloaded for name in _ALLOCATOR_NAMES)
    preload = []
    if settings.memory_allocator in ("tcmalloc", "jemalloc"):
        if own_allocator and settings.memory_allocator not in preloaded:
            message = f"--memory-allocator {settings.memory_allocator} conflicts with the allocator in LD_PRELOAD"
            raise UsageError(message, "drop one of the two")
        preload.append(_required(settings.memory_allocator, "--memory-allocator", environ, program))
    if settings.memory_allocator == "jemalloc" and "MALLOC_CONF" not in environ:
        found["MALLOC_CONF"] = _JEMALLOC_CONF
        if settings.keep_memory:
            found["MALLOC_CONF"] += _JEMALLOC_KEEP_MEMORY
    if settings.omp_runtime == "intel":
        preload.append(_required("intel-openmp", "--omp-runtime", environ, program))
        found["KMP_BLOCKTIME"] = environ.get("KMP_BLOCKTIME", "1")
    if preload:
        # The user's come first: a sanitizer, for one, must.
        ours = [path for path in preload if path not in preloaded]
        found["LD_PRELOAD"] = ":".join([preloaded, *ours] if preloaded else ours)
    return found


def _required(name: str, flag: str, environ: Mapping[str, str], program: str | None) -> str:
    path = libraries.find(name, environ, program)
    if path is None:
        hint = f"{libraries.LIBRARIES[name].install}, or add its folder to LD_LIBRARY_PATH"
        raise UsageError(f"{flag}: {name} is not installed", hint)
    if " " in path or ":" in path:
        hint = "link it into a plainer folder, and put that in LD_LIBRARY_PATH"
        raise UsageError(f"{flag}: LD_PRELOAD cannot name {path!r}, which holds a space or a colon", hint)
    return path
