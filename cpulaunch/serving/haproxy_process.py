"""One run of HAProxy. All its links to the launcher are socket pairs, which no other process can reach."""

import contextlib
import csv
import os
import signal
import socket
from collections.abc import Mapping

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.jobs import balancing
from cpulaunch.jobs.balancing import Balancer
from cpulaunch.linux import affinity, descriptors, libc, signals

_PROMPT = b"\n> "
_WAITS, _WAIT_SECONDS = 10, 1.0  # Several short ones, so that a pause of the whole launch uses up only one.
_READ_SIZE = 1 << 16


class HaproxyProcess:
    """`commands` becomes readable when it is up, and again when it has ended. Its methods then raise OSError."""

    def __init__(self, balancer: Balancer, listener: socket.socket, cpus: CpuSet, environ: Mapping[str, str]) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:

            def pair() -> tuple[socket.socket, int]:
                near, far = socket.socketpair()
                near.settimeout(_WAIT_SECONDS)
                return ours.enter_context(near), theirs.enter_context(far).fileno()

            (door, far_door), (self.parking, far_parking), (self._returns, far_returns) = pair(), pair(), pair()
            self.commands, far_commands = pair()
            socket.send_fds(door, [b"."], [far_commands])  # To HAProxy, this is a client that connects.
            self.commands.sendall(b"prompt\n")
            configuration = theirs.enter_context(open(libc.nameless_file("haproxy.cfg"), "w"))
            configuration.write(balancer.configuration)
            configuration.flush()
            self._output = ours.enter_context(open(libc.nameless_file("haproxy.log"), "rb"))
            sources = {
                0: theirs.enter_context(open(os.devnull)).fileno(),
                1: self._output.fileno(),
                2: self._output.fileno(),
                balancing.CLIENTS_FD: listener.fileno(),
                balancing.COMMANDS_FD: far_door,
                balancing.PARKING_FD: far_parking,
                balancing.RETURNS_FD: far_returns,
                balancing.CONFIGURATION_FD: configuration.fileno(),
            }
            self.pid = _spawn(balancer.argv, sources, cpus, environ)
            self._open = ours.pop_all()

    def read_answer(self) -> str:
        answer, waits = b"", 0
        while not answer.endswith(_PROMPT):
            try:
                data = self.commands.recv(_READ_SIZE)
            except TimeoutError:
                waits += 1
                if waits >= _WAITS:
                    raise
                continue
            if not data:
                raise ConnectionError
            answer += data
        return answer.removesuffix(_PROMPT).decode(errors="replace").strip()

    def ask(self, command: str) -> str:
        self.commands.sendall(f"{command}\n".encode())
        return self.read_answer()

    def statistics(self) -> dict[tuple[str, str], dict[str, str]]:
        """Return each row by its proxy and its server, which may be FRONTEND or BACKEND."""
        rows = csv.DictReader(self.ask("show stat").removeprefix("# ").splitlines())
        return {(row["pxname"], row["svname"]): row for row in rows}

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

    def last_words(self) -> str:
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
