"""Bring the copies of `--mirror` up to date. This runs in a process of its own, which moves from node to node.

Its caller holds the lock of the whole folder. A running launch has a shared lock on each copy that it uses.
"""

import contextlib
import fcntl
import glob
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import click

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Memory, counted, mebibytes
from cpulaunch.errors import CpulaunchError
from cpulaunch.host import memory
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.jobs.mirroring import Source, copy_name
from cpulaunch.linux import libc

ELSEWHERE = "set XDG_CACHE_HOME to a writable folder with room, or drop --mirror"

_BLOCK = 1 << 20
_BLOCKS_UNSYNCED = 32  # Dirty pages cannot be reclaimed, and cgroup v1 does not slow their writer down.

Advance = Callable[[int], None]


class _Changing(Exception):
    """A source was written to while it was read."""


class Copy(NamedTuple):
    source: Source
    node: int
    cpus: CpuSet  # of that node's workers
    path: str


def renew(folder: str, copies: Sequence[Copy], say: Callable[[str], None], shows_bar: bool) -> None:
    """Make the copies that are missing or differ. Contents are compared, since a write may leave times unchanged."""
    _require_memory(copies, lambda limit: limit.limit)
    sound: set[Copy] = set()
    for group in _node_by_node([copy for copy in copies if os.path.exists(copy.path)]):
        with _progress(f"checking on node {group[0].node}", group, shows_bar) as advance:
            sound.update(copy for copy in group if _is_same(copy, advance))
    if not (missing := [copy for copy in copies if copy not in sound]):
        return
    remove_unused(folder, {copy.path for copy in sound})
    if (free := shutil.disk_usage(folder).free) < _size(missing):
        message = f"--mirror needs {mebibytes(_size(missing))} in {folder}, which has {mebibytes(free)} free"
        raise CpulaunchError(message, ELSEWHERE)
    _require_memory(missing, lambda limit: limit.free)
    for group in _node_by_node(missing):
        what = repr(group[0].source.path) if len(group) == 1 else counted(len(group), "file")
        say(f"copying {what} ({mebibytes(_size(group))}) to node {group[0].node}")
        with _progress(f"copying to node {group[0].node}", group, shows_bar) as advance:
            for copy in group:
                with contextlib.suppress(_Changing):  # Workers then map the source, and the launcher says so.
                    _write(copy, advance)


def _size(copies: Sequence[Copy]) -> int:
    return sum(copy.source.size for copy in copies)


def _require_memory(copies: Sequence[Copy], room: Callable[[Memory], int]) -> None:
    """Refuse copies that do not fit in memory, since they would be read from the disk again and again."""
    root = Sysroot()
    needs = [(limit, copies) for limit in (*memory.of_cgroups(root, Cgroups(root)), memory.of_machine(root))]
    for node in sorted({copy.node for copy in copies}):
        needs.append((memory.of_node(root, node), [copy for copy in copies if copy.node == node]))
    for limit, held in needs:
        if limit and room(limit) < _size(held):
            message = f"--mirror needs {mebibytes(_size(held))} of memory, and {limit}"
            raise CpulaunchError(message, "raise the limit, name fewer files, or drop --mirror")


def _node_by_node(copies: Sequence[Copy]) -> Iterator[list[Copy]]:
    """Yield each node's copies while this process runs on that node, where the pages that it touches will lie."""
    for (node, cpus), group in groupby(copies, lambda copy: (copy.node, copy.cpus)):
        os.sched_setaffinity(0, cpus)
        # Bound, it takes the place of other cached pages on a full node. Otherwise it would go to the next one.
        with contextlib.suppress(OSError):  # The launch has warned that it cannot place memory.
            libc.bind_memory(node)
        yield list(group)


@contextlib.contextmanager
def _progress(label: str, copies: Sequence[Copy], shows_bar: bool) -> Iterator[Advance]:
    if not shows_bar:
        yield lambda _: None
        return
    with click.progressbar(range(_size(copies)), label=f"cpulaunch: {label}", file=sys.stderr, width=24) as bar:
        yield bar.update


def _blocks(source: Source, advance: Advance) -> Iterator[bytes]:
    try:
        with open(source.path, "rb") as file:
            for _ in range(0, source.size, _BLOCK):  # It may be growing.
                yield (block := file.read(_BLOCK))
                advance(len(block))
            is_unchanged = copy_name(os.fstat(file.fileno())) == source.name
    except OSError as error:
        raise CpulaunchError(f"--mirror: cannot read {source.path!r}: {error.strerror}", "check that file") from None
    if not is_unchanged:
        raise _Changing


def _is_same(copy: Copy, advance: Advance) -> bool:
    is_same = False
    with open(copy.path, "rb") as file, contextlib.suppress(_Changing):
        is_same = all(block == file.read(_BLOCK) for block in _blocks(copy.source, advance)) and not file.read(1)
    if not is_same:
        os.unlink(copy.path)  # at once, so that no worker maps it even if there is no room for another
    return is_same


def _write(copy: Copy, advance: Advance) -> None:
    os.makedirs(os.path.dirname(copy.path), 0o700, exist_ok=True)
    unfinished = f"{copy.path}.unfinished"
    try:
        with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400), "wb") as file:
            for number, block in enumerate(_blocks(copy.source, advance), 1):
                file.write(block)
                if number % _BLOCKS_UNSYNCED == 0:
                    os.fdatasync(file)
        os.rename(unfinished, copy.path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(unfinished)


def remove_unused(folder: str, kept: set[str]) -> None:
    """Delete the copies that no launch has locked. A worker that has one mapped keeps its pages."""
    for path in set(glob.glob(os.path.join(glob.escape(folder), "node*", "*"))) - kept:
        os.chmod(path, 0o600)  # On NFS, an exclusive lock needs a descriptor that is open for writing.
        with open(path, "r+b") as file, contextlib.suppress(BlockingIOError):
            os.chmod(path, 0o400)
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(path)
