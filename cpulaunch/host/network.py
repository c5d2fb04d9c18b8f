"""Which TCP ports are listened on, and which processes hold those sockets."""

import os
from collections.abc import Collection, Iterator

_LISTENING = "0A"


def listening_ports() -> dict[int, int]:
    """Map the inode of each listening TCP socket in this network namespace to its port."""
    ports = {}
    for table in "/proc/net/tcp", "/proc/net/tcp6":
        try:
            with open(table) as rows:
                next(rows)
                for _, local, _, state, *rest in map(str.split, rows):
                    if state != _LISTENING:
                        break  # Listeners come first, and a busy server has thousands of rows after them.
                    ports[int(rest[5])] = int(local.rpartition(":")[2], 16)
        except (OSError, StopIteration):
            continue  # A kernel without IPv6, or no /proc.
    return ports


def sockets_of(pid: int) -> Iterator[int]:
    """Yield the inodes of a process's sockets. Raise PermissionError if they are hidden from this user."""
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except (FileNotFoundError, ProcessLookupError):
        return
    for descriptor in descriptors:
        try:
            target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
        except (FileNotFoundError, ProcessLookupError):
            continue
        if target.startswith("socket:["):
            yield int(target.removeprefix("socket:[").removesuffix("]"))


def may_hold(pids: Collection[int], inode: int) -> bool:
    """Tell whether any of the processes has a socket open. One that cannot be looked into may have."""
    if not pids:
        return True  # Without /proc, a worker's processes are unknown.
    try:
        return any(inode in sockets_of(pid) for pid in pids)
    except PermissionError:
        return True


def listeners_in(pid: int, ports: dict[int, int]) -> set[int]:
    """Return the ports among `ports` that a process is known to listen on."""
    try:
        return {ports[inode] for inode in sockets_of(pid) if inode in ports}
    except PermissionError:
        return set()
