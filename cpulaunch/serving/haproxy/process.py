"""One run of HAProxy. All its links to the launcher are socket pairs, which no other process can reach."""

import contextlib
import os
import signal
import socket
from collections import deque
from collections.abc import Callable, Mapping

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.jobs import balancing
from cpulaunch.jobs.balancing import Balancer
from cpulaunch.linux import affinity, descriptors, libc, signals

_PROMPT = b"\n> "
_READ_SIZE = 1 << 16


class HaproxyProcess:
    """Starts HAProxy, and never waits for it. Call `hear` when `commands` is readable: it raises OSError at EOF."""

    def __init__(self, balancer: Balancer, listener: socket.socket, cpus: CpuSet, environ: Mapping[str, str]) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:

            def pair() -> tuple[socket.socket, int]:
                near, far = socket.socketpair()
                near.setblocking(False)
                return ours.enter_context(near), theirs.enter_context(far).fileno()

            cli, far_cli = pair()
            (self.parking, far_parking), (self._returns, far_returns) = pair(), pair()
            self.commands, far_commands = pair()
            socket.send_fds(cli, [b"."], [far_commands])  # To HAProxy, this is a client that connects.
            self.unanswered: deque[tuple[str, Callable[[str], None]]] = deque()
            self._heard = b""
            self.ask("prompt", lambda _: None)
            configuration = theirs.enter_context(open(libc.nameless_file("haproxy.cfg"), "w"))
            configuration.write(balancer.configuration)
            configuration.flush()
            self._output = ours.enter_context(open(libc.nameless_file("haproxy.log"), "rb"))
            sources = {
                0: theirs.enter_context(open(os.devnull)).fileno(),
                1: self._output.fileno(),
                2: self._output.fileno(),
                balancing.CLIENTS_FD: listener.fileno(),
                balancing.COMMANDS_FD: far_cli,
                balancing.PARKING_FD: far_parking,
                balancing.RETURNS_FD: far_returns,
                balancing.CONFIGURATION_FD: configuration.fileno(),
            }
            self.pid = _spawn(balancer.argv, sources, cpus, environ)
            self._open = ours.pop_all()

    def ask(self, command: str, answered: Callable[[str], None]) -> None:
        """Queue a command. Each is sent after the answer to the last, so the socket always has room."""
        self.unanswered.append((command, answered))
        if len(self.unanswered) == 1:
            self._send_next()

    def _send_next(self) -> None:
        with contextlib.suppress(ConnectionError):  # `hear` reports the end.
            self.commands.sendall(f"{self.unanswered[0][0]}\n".encode())

    def hear(self) -> None:
        data = self.commands.recv(_READ_SIZE)
        if not data:
            raise ConnectionError
        self._heard += data
        if self._heard.endswith(_PROMPT):
            answer, self._heard = self._heard.removesuffix(_PROMPT).decode(errors="replace").strip(), b""
            _, answered = self.unanswered.popleft()
            if self.unanswered:
                self._send_next()
            answered(answer)

    def hand_back(self, connection: int) -> None:
        """Have a connection that HAProxy made, and that nobody has read, count as a new client's."""
        try:
            socket.send_fds(self._returns, [b"."], [connection])
        finally:
            os.close(connection)

    def release_parked(self) -> None:
        data, connections, _, _ = socket.recv_fds(self.parking, 1, 1)
        if not data:
            raise ConnectionError
        for connection in connections:
            self.hand_back(connection)

    def error_output(self) -> str:
        output = os.pread(self._output.fileno(), _READ_SIZE, 0).decode(errors="replace")
        return " ".join(line.partition(" : ")[2] or line for line in output.splitlines() if "NOTICE" not in line)[:300]

    def close(self, *, has_ended: bool = False) -> None:
        if not has_ended:
            signals.send(self.pid, signal.SIGKILL)
        self._open.close()


def _spawn(argv: tuple[str, ...], sources: Mapping[int, int], cpus: CpuSet, environ: Mapping[str, str]) -> int:
    launcher = os.getpid()
    if pid := os.fork():
        return pid
    try:
        os.setsid()  # A key on the terminal must not end it before the workers have drained.
        libc.die_with_parent(signal.SIGKILL)
        if os.getppid() == launcher:
            descriptors.place(sources)
            affinity.pin(0, cpus)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            os.execve(argv[0], argv, {name: value for name, value in environ.items() if name == "LD_LIBRARY_PATH"})
    except OSError as error:
        os.write(2, f"{error.strerror}\n".encode())
    finally:
        os._exit(1)
