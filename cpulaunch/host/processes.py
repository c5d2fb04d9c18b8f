"""Read the process tree straight from /proc, since a launch must not load psutil."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Process(NamedTuple):
    """The part of /proc/PID/stat that places a process in the tree."""

    pid: int
    parent: int
    session: int
    started: int  # in clock ticks since boot; with the pid, it identifies a process even after pid reuse
    zombie: bool


def read(pid: int, name: str) -> bytes:
    """Return a file under /proc/PID, or nothing if the process is gone or hidden."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _stat(pid: int) -> list[bytes]:
    """Return the fields that follow the process's name, which may hold anything."""
    return read(pid, "stat").rpartition(b")")[2].split()


def cpu_seconds(pid: int) -> float:
    """Return the CPU time of a process and of the children that it has waited for."""
    return sum(map(int, _stat(pid)[11:15])) / os.sysconf("SC_CLK_TCK")


def resident_bytes(pid: int) -> int:
    return sum(map(int, read(pid, "statm").split()[1:2])) * os.sysconf("SC_PAGE_SIZE")


def arguments(pid: int) -> list[str]:
    return os.fsdecode(read(pid, "cmdline")).split("\0")[:-1]


def ignored_signals(pid: int) -> set[int]:
    return _signals(pid, b"SigIgn:")


def survives(pid: int, number: int) -> bool:
    """Return whether a process catches or ignores a signal."""
    return number in _signals(pid, b"SigCgt:") | ignored_signals(pid)


def _signals(pid: int, field: bytes) -> set[int]:
    _, found, rest = read(pid, "status").partition(field)
    bits = int(rest.split()[0], 16) if found else 0
    return {number for number in range(1, bits.bit_length() + 1) if bits >> (number - 1) & 1}


def stdin(pid: int) -> tuple[str, bytes]:
    """Return what a process's stdin is, and the flags with which that was opened."""
    try:
        return os.readlink(f"/proc/{pid}/fd/0"), read(pid, "fdinfo/0").partition(b"flags:")[2].partition(b"\n")[0]
    except OSError:
        return "", b""


def process(pid: int) -> Process | None:
    words = _stat(pid)
    if len(words) < 20:
        return None
    return Process(pid, parent=int(words[1]), session=int(words[3]), started=int(words[19]), zombie=words[0] == b"Z")


def can_be_listed() -> bool:
    """Tell whether /proc lists the processes of this PID namespace. One from another namespace would mislead."""
    try:
        return os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def pids() -> set[int]:
    if not can_be_listed():
        return set()
    return {int(name) for name in os.listdir("/proc") if name.isdecimal()}


def table() -> list[Process]:
    return [found for pid in pids() if (found := process(pid))]


def threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def thread_name(pid: int, thread: int) -> str:
    return read(pid, f"task/{thread}/comm").decode(errors="replace").strip()


def pid_namespace() -> int:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0


def with_ancestors(pid: int) -> set[int]:
    family, one = {pid}, process(pid)
    while one and one.parent not in family:
        family.add(one.parent)
        one = process(one.parent)
    return family


def children() -> set[int]:
    """List the children of this single-threaded process."""
    me = os.getpid()
    if os.path.exists(f"/proc/{me}/task/{me}/children") and can_be_listed():
        return {int(word) for word in read(me, f"task/{me}/children").split()}
    return {found.pid for found in table() if found.parent == me}


def with_descendants(roots: Iterable[int], everyone: Iterable[Process]) -> list[Process]:
    """Return the processes in `roots` and all below them, parents first."""
    below: dict[int, list[Process]] = defaultdict(list)
    found: list[Process] = []
    wanted = set(roots)
    for candidate in everyone:
        if candidate.pid in wanted:
            found.append(candidate)
        else:
            below[candidate.parent].append(candidate)
    for parent in found:  # grows as it is walked
        found.extend(below.pop(parent.pid, ()))
    return found


def tree(pid: int, everyone: Iterable[Process]) -> list[int]:
    """Return a process and then its descendants, or nothing if it has ended."""
    return [one.pid for one in with_descendants([pid], everyone)]


def environment(pid: int) -> dict[str, str]:
    """Return the environment that a process started with."""
    pairs = (os.fsdecode(entry).partition("=") for entry in read(pid, "environ").split(b"\0"))
    return {name: value for name, _, value in pairs if name}
