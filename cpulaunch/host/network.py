"""Which TCP ports are listened on, and which processes hold those sockets."""

import os
import socket
import struct
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from cpulaunch.host import processes

_LISTENING = "0A"
_ESTABLISHED = b"01"


class Listening(NamedTuple):
    """A listening TCP socket."""

    host: str
    port: int
    waiting: int


def listening_sockets() -> dict[int, Listening]:
    """Return the listening TCP sockets of this network namespace, by inode."""
    sockets = {}
    for table in "/proc/net/tcp", "/proc/net/tcp6":
        try:
            with open(table) as rows:
                next(rows)
                for _, local, _, state, queues, *rest in map(str.split, rows):
                    if state != _LISTENING:
                        break  # Listeners come first, and a busy server has thousands of rows after them.
                    host, port = local.split(":")
                    sockets[int(rest[4])] = Listening(_host(host), int(port, 16), int(queues.split(":")[1], 16))
        except (OSError, StopIteration):
            continue  # A kernel without IPv6, or no /proc.
    return sockets


def connections_to(name: Any) -> set[int]:
    """Return the inodes of the sockets whose own name is that of a listening socket, as `getsockname` gives it."""
    if isinstance(name, tuple):
        rows = [
            row.split() for table in ("tcp", "tcp6") for row in processes.read(os.getpid(), f"net/{table}").split(b"\n")
        ]
        return {int(row[9]) for row in rows if len(row) > 9 and row[1].endswith(b":%04X" % name[1])}
    rows = [row.split(None, 7) for row in processes.read(os.getpid(), "net/unix").split(b"\n")[1:]]
    return {int(row[6]) for row in rows if row[7:] == [os.fsencode(name).replace(b"\0", b"@")]}


def other_end(connection: socket.socket) -> int | None:
    """Return the inode of the server's end of a local TCP connection: 0 until it is accepted, None once it is gone."""
    try:
        server, client = (b":%04X" % name[1] for name in (connection.getpeername(), connection.getsockname()))
    except OSError:
        return None
    for table in "tcp", "tcp6":
        for row in map(bytes.split, processes.read(os.getpid(), f"net/{table}").split(b"\n")):
            if len(row) > 9 and row[1].endswith(server) and row[2].endswith(client) and row[3] == _ESTABLISHED:
                return int(row[9])
    return None


def _host(digits: str) -> str:
    """Decode an address of /proc/net, which is printed as 32-bit numbers in the machine's own byte order."""
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    family = socket.AF_INET if len(words) == 1 else socket.AF_INET6
    return socket.inet_ntop(family, struct.pack(f"={len(words)}I", *words)).removeprefix("::ffff:")


def _sockets_of(pid: int) -> Iterator[int]:
    """Yield the inodes of a process's sockets. Raise PermissionError if they are hidden from this user."""
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except (FileNotFoundError, ProcessLookupError):
        return
    yield from _sockets_among(pid, descriptors)


def _sockets_among(pid: int, descriptors: list[str]) -> Iterator[int]:
    for descriptor in descriptors:
        try:
            target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
        except (FileNotFoundError, ProcessLookupError):
            continue
        if target.startswith("socket:["):
            yield int(target.removeprefix("socket:[").removesuffix("]"))


def sockets_and_descriptors(pid: int) -> tuple[set[int], int]:
    """Return a process's sockets, and how many descriptors it had at that same moment."""
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
        return set(_sockets_among(pid, descriptors)), len(descriptors)
    except OSError:
        return set(), 0


def count_descriptors(pid: int, by_listing: bool = False) -> int:
    """Count a process's descriptors. The quick way, of Linux 6.2, includes one that a blocked `accept` has reserved."""
    try:
        return (not by_listing and os.stat(f"/proc/{pid}/fd").st_size) or len(os.listdir(f"/proc/{pid}/fd"))
    except OSError:
        return 0


def may_hold(pids: Collection[int], inode: int) -> bool:
    """Tell whether any of the processes may have a socket open. One whose descriptors are hidden counts as yes."""
    if not pids:
        return True  # Without /proc, a worker's processes are unknown.
    try:
        return any(inode in _sockets_of(pid) for pid in pids)
    except PermissionError:
        return True
