"""`--mirror`: find the files to copy, and have each worker preload native/mirror.c to map its node's copies."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from cpulaunch.core.cpuset import NodeSet
from cpulaunch.core.model import LARGE_FILE, Note, counted, mebibytes
from cpulaunch.errors import UsageError
from cpulaunch.jobs.job import Job
from cpulaunch.jobs.libraries.native_library import NativeLibrary
from cpulaunch.jobs.python_hook import cache_folder

LIBRARY = NativeLibrary("--mirror", "mirror", comes_first=True)  # tcmalloc has an mmap of its own.
FOLDER = "mirror"  # in the cache

_VARIABLE = "CPULAUNCH_WORKER_MIRROR"
_MOST_ENTRIES = 10_000
_SQLITE, _LMDB = b"SQLite format 3\0", (0xBEEFC0DE).to_bytes(4, sys.byteorder)


class Source(NamedTuple):
    """A file to copy, with the identity and size that it had when it was found."""

    path: str
    name: str  # of its copies
    size: int


def copy_name(status: os.stat_result) -> str:
    return f"{status.st_dev}_{status.st_ino}_{status.st_size}_{status.st_mtime_ns}_{status.st_ctime_ns}"


def was_written(source: Source) -> bool:
    """Tell whether a source was written in place: it is the same file, with another size or time of writing."""
    then, now = source.name.split("_"), copy_name(os.stat(source.path)).split("_")
    return then[:2] == now[:2] and then[2:4] != now[2:4]


def node_folder(environ: Mapping[str, str], node: int) -> str:
    return os.path.join(cache_folder(environ), FOLDER, f"node{node}")


def variables(environ: Mapping[str, str], program: str | None, node: int) -> dict[str, str]:
    return LIBRARY.variables(environ, program) | {_VARIABLE: node_folder(environ, node)}


def require(path: str) -> os.stat_result:
    try:
        status = os.stat(path)
    except OSError as error:
        raise UsageError(f"--mirror: cannot find {path!r}: {error.strerror}", "check its spelling") from None
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise UsageError(f"--mirror: {path!r} is neither a file nor a folder", "name the weights, or their folder")
    return status


def sources(paths: Iterable[str], environ: Mapping[str, str]) -> list[Source]:
    """List each named file, and the large ones in each named folder. One with several names is listed once."""
    found: dict[str, Source] = {}
    for named in paths:
        status = require(named)
        files = _large_files(named, cache_folder(environ)) if stat.S_ISDIR(status.st_mode) else [(named, status)]
        found |= {copy_name(one): Source(path, copy_name(one), one.st_size) for path, one in files}
    return list(found.values())


def _large_files(top: str, cache: str) -> Iterator[tuple[str, os.stat_result]]:
    entries, seen = 0, {os.path.realpath(cache)}
    for folder, folders, names in os.walk(top, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        entries += len(folders) + len(names)
        if entries > _MOST_ENTRIES:
            raise UsageError(f"--mirror: {top!r} has over {_MOST_ENTRIES:,} entries", "name the weights' own folder")
        for path in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(OSError):  # No worker can map it either.
                status = os.stat(path)
                if stat.S_ISREG(status.st_mode) and status.st_size >= LARGE_FILE and not _is_database(path):
                    yield path, status


def _is_database(path: str) -> bool:
    """Tell whether a file is an SQLite or LMDB database, whose readers map it and must see later writes."""
    with open(path, "rb") as file:
        head = file.read(20)
    return head[:16] == _SQLITE or head[16:] == _LMDB


def left_out(jobs: Sequence[Job]) -> Iterator[Note]:
    if ranks := [job.rank for job in jobs if job.start and job.node is None]:
        message = f"--mirror has no copy for worker {ranks[0]}, which is not pinned to one node"
        yield Note("not-mirrored", message, "start at least one worker for each NUMA node", warning=True)


def notes(paths: Sequence[str], jobs: Sequence[Job]) -> Iterator[Note]:
    """Yield the notes on what `--mirror` copies and what it cannot, on a machine with several nodes."""
    environ = jobs[0].environ
    yield from left_out(jobs)
    for message in LIBRARY.unreached({word for job in jobs for word in job.command[:1]}, environ):
        yield Note("not-mirrored", message, "use a build that is linked to this system's C library", warning=True)
    found: dict[str, Source] = {}
    for path in paths:
        own = sources([path], environ)
        found |= {source.name: source for source in own}
        if not own:
            message = f"--mirror: {path!r} holds no file of {mebibytes(LARGE_FILE)} or more"
            yield Note("not-mirrored", message, "run `cpulaunch reload` once the weights are there", warning=True)
    nodes = {job.node for job in jobs if job.start and job.node is not None}
    if nodes and found:
        files = f"{counted(len(found), 'file')} ({mebibytes(sum(source.size for source in found.values()))})"
        yield Note("mirrored", f"--mirror keeps {files} for node {NodeSet(nodes)}, in {cache_folder(environ)}")
