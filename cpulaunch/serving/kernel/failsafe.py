"""A helper process that restores the even spread if the launcher stops choosing, as when it is suspended.

A steering program has no clock, so the last choice would otherwise get every connection for good.
"""

import marshal
import os
import signal
import socket
import sys
from collections.abc import Sequence

from cpulaunch.linux import libc, signals
from cpulaunch.linux.libc import Instruction

_PROGRAM = os.path.join(os.path.dirname(os.path.abspath(__file__)), "failsafe_process.py")


class Failsafe:
    """The launcher's end of the helper. `channel` gets a byte whenever the helper steps in, and ends with it."""

    def __init__(self) -> None:
        self.channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.channel.setblocking(False)
        libraries = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        with theirs:
            actions = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), (os.POSIX_SPAWN_CLOSE, 1), (os.POSIX_SPAWN_CLOSE, 2)]
            argv = sys.executable, "-IS", _PROGRAM
            self._pid = os.posix_spawn(argv[0], argv, libraries, file_actions=actions, setpgroup=0)

    def arm(self, seconds: float, groups: Sequence[tuple[socket.socket, list[Instruction]]]) -> None:
        """Give each group its program, unless this is called again in time. Raise OSError if the helper lags."""
        order = marshal.dumps((seconds, [libc.encode(program) for _, program in groups]))
        socket.send_fds(self.channel, [order], [member.fileno() for member, _ in groups])

    def close(self, *, has_ended: bool = False) -> None:
        if not has_ended:
            signals.send(self._pid, signal.SIGKILL)
        self.channel.close()
