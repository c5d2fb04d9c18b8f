"""The variables that choose a worker's memory allocator and OpenMP runtime."""

from collections.abc import Mapping

from cpulaunch.errors import UsageError
from cpulaunch.host import libraries
from cpulaunch.jobs.settings import Environment

_JEMALLOC_CONF = "oversize_threshold:1,background_thread:true,metadata_thp:auto"
_JEMALLOC_KEEP_MEMORY = ",dirty_decay_ms:-1,muzzy_decay_ms:-1"
ALLOCATOR_NAMES = "tcmalloc", "jemalloc", "mimalloc"
# glibc's tunables for `keep`, each with its value and the older variable that also sets it.
_KEEP = {
    "glibc.malloc.mmap_threshold": (32 << 20, "MALLOC_MMAP_THRESHOLD_"),  # glibc accepts no more
    "glibc.malloc.trim_threshold": (224 << 20, "MALLOC_TRIM_THRESHOLD_"),
    "glibc.malloc.arena_max": (1, "MALLOC_ARENA_MAX"),  # or each thread's heap could keep that much
}


def variables(settings: Environment, environ: Mapping[str, str], program: str | None) -> dict[str, str]:
    """Return what to set on top of `environ`. Whatever the user has set there stays in force."""
    found: dict[str, str] = {}
    allocator, preloaded = settings.memory_allocator, environ.get("LD_PRELOAD", "")
    theirs = [name for name in ALLOCATOR_NAMES if name in preloaded]
    if theirs and allocator not in ("auto", "default", *theirs):
        message = f"--memory-allocator {allocator} conflicts with the allocator in LD_PRELOAD"
        raise UsageError(message, "drop one of the two")
    preload = []
    if allocator == "keep":
        found["GLIBC_TUNABLES"] = _keeping_tunables(environ)
    if allocator in ALLOCATOR_NAMES:
        preload.append(_required(allocator, "--memory-allocator", environ, program))
        # Otherwise oneTBB, as in OpenVINO, loads its parts past the preloaded malloc, and aborts in free.
        found["TBB_ENABLE_SANITIZERS"] = environ.get("TBB_ENABLE_SANITIZERS", "1")
    if allocator == "jemalloc" and "MALLOC_CONF" not in environ:
        found["MALLOC_CONF"] = _JEMALLOC_CONF + (_JEMALLOC_KEEP_MEMORY if settings.keep_memory else "")
    if settings.omp_runtime == "intel":
        preload.append(_required("intel-openmp", "--omp-runtime", environ, program))
        found["KMP_BLOCKTIME"] = environ.get("KMP_BLOCKTIME", "1")
    if preload:
        # The user's come first: a sanitizer, for one, must.
        ours = [path for path in preload if path not in preloaded]
        found["LD_PRELOAD"] = ":".join([preloaded, *ours] if preloaded else ours)
    return found


def _keeping_tunables(environ: Mapping[str, str]) -> str:
    theirs = environ.get("GLIBC_TUNABLES", "")
    unset = [name for name, (_, older) in _KEEP.items() if f"{name}=" not in theirs and not environ.get(older)]
    return ":".join(filter(None, [*(f"{name}={_KEEP[name][0]}" for name in unset), theirs]))


def _required(name: str, flag: str, environ: Mapping[str, str], program: str | None) -> str:
    path = libraries.find(name, environ, program)
    if path is None:
        hint = f"{libraries.LIBRARIES[name].install}, or add its folder to LD_LIBRARY_PATH"
        raise UsageError(f"{flag}: {name} is not installed", hint)
    if " " in path or ":" in path:
        hint = "link it into a folder whose path has neither, and put that in LD_LIBRARY_PATH"
        raise UsageError(f"{flag}: LD_PRELOAD cannot name {path!r}, which contains a space or a colon", hint)
    return path
