"""Say which CPUs this launch holds, and see what the others hold.

A claim is the name of a Unix socket in the abstract namespace, on which nobody listens. So it needs no file, every user
can read it, it survives an exec, and the kernel removes it with the last process that has it.
"""

import contextlib
import errno
import fcntl
import os
import re
import resource
import socket
import time
from collections import defaultdict
from collections.abc import Iterator

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Claim
from cpulaunch.core.secrets import without_option_values
from cpulaunch.errors import CpulaunchError
from cpulaunch.host import network, processes

_PREFIX = "cpulaunch-claim"
_NAME = rf" ([0-9]+) @{_PREFIX}/([0-9]{{1,20}})/([0-9]{{1,7}})/([0-9a-f]+)/([0-9,-]+)$"
_PART_OF_A_LIST = r"[^,].{0,55}(?=,|$)"  # A name holds 107 bytes, so a longer list takes several.
_MOST_NAMES = 4096
_COMMAND_WIDTH = 60
_HIGH_DESCRIPTOR = 900  # out of the way of those that shells and programs choose by number
_TURN = f"\0{_PREFIX}/turn"
_LONGEST_TURN = 5.0

_held: list[socket.socket] = []


def hold(cpus: CpuSet) -> None:
    """Replace this process's claim, with no moment between the two. Raise OSError if the sandbox has no sockets."""
    owner = f"{_PREFIX}/{processes.pid_namespace()}/{os.getpid()}/{os.urandom(4).hex()}"
    earlier = _held[:]
    for part in re.findall(_PART_OF_A_LIST, str(cpus)):
        _held.append(socket.socket(socket.AF_UNIX))
        _held[-1].bind(f"\0{owner}/{part}")
    for old in earlier:
        _held.remove(old)
        old.close()


def keep_through_exec() -> None:
    lowest = min(_HIGH_DESCRIPTOR, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    for one in _held:
        fcntl.fcntl(one, fcntl.F_DUPFD, lowest)


def of_others(online: CpuSet) -> tuple[Claim, ...]:
    """List the claims in this network namespace, except those of this launch, its ancestors and its descendants."""
    table = processes.read(os.getpid(), "net/unix").decode(errors="replace")
    if _PREFIX not in table:
        return ()
    names = re.findall(_NAME, table, re.MULTILINE)[:_MOST_NAMES]
    here, ours = processes.pid_namespace(), network.sockets_and_descriptors(os.getpid())[0]
    held: dict[tuple[int, int, str], set[int]] = defaultdict(set)
    for inode, namespace, pid, serial, cpus in names:
        if int(inode) not in ours:
            with contextlib.suppress(CpulaunchError):  # Any process can bind a malformed name.
                held[int(namespace), int(pid), serial] |= CpuSet.parse(cpus) & online
    family = processes.with_ancestors(os.getpid())
    claims = []
    for (namespace, pid, _), cpus in sorted(held.items()):
        if namespace != here:
            claims.append(Claim(CpuSet(cpus)))
        elif pid not in family and os.getpid() not in processes.with_ancestors(pid):
            claims.append(Claim(CpuSet(cpus), pid, _command_of(pid)))
    return tuple(claim for claim in claims if claim.cpus)


def _command_of(pid: int) -> str:
    words = list(without_option_values(processes.arguments(pid)))
    if "--" in words[:-1] and any("cpulaunch" in word for word in words[:3]):
        words = words[words.index("--") + 1 :]
    shown = " ".join([os.path.basename(word) for word in words[:2]] + words[2:])
    return shown if len(shown) <= _COMMAND_WIDTH else f"{shown[: _COMMAND_WIDTH - 3]}..."


@contextlib.contextmanager
def turn(patience: float) -> Iterator[bool]:
    """Let one launch at a time choose its cores. Yield False, and go on, if another keeps the lock too long."""
    with contextlib.ExitStack() as opened:
        try:
            has_turn = _take_turn(opened.enter_context(socket.socket(socket.AF_UNIX)), patience)
        except OSError:
            has_turn = True  # There are no claims here at all, which `hold` will report.
        yield has_turn


def _take_turn(lock: socket.socket, patience: float) -> bool:
    began = progressed = time.monotonic()
    while (left := min(began + patience, progressed + _LONGEST_TURN) - time.monotonic()) > 0:
        try:
            lock.bind(_TURN)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            if _wait_for_release(left):
                progressed = time.monotonic()
        else:
            lock.listen(socket.SOMAXCONN)
            return True
    return False


def _wait_for_release(seconds: float) -> bool:
    """Wait for the lock's holder to close it, which resets our unaccepted connection. Return whether it did."""
    with socket.socket(socket.AF_UNIX) as waiter:
        waiter.settimeout(seconds)
        try:
            waiter.connect(_TURN)
            waiter.recv(1)
        except ConnectionResetError:
            return True
        except OSError:
            pass
    time.sleep(0.005)
    return False
