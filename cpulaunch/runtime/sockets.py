"""One listening socket a worker behind one port, and the steering of connections among them.

The launcher keeps each socket open across a restart, so connections that wait in it are served by the successor.
A BPF program on the SO_REUSEPORT group sends new ones only to workers that serve. It needs no privilege.
"""

import contextlib
import select
import socket
import sys
from collections.abc import Callable, Iterable
from collections.abc import Set as AbstractSet

from cpulaunch.errors import UsageError
from cpulaunch.runtime import libc
from cpulaunch.runtime.libc import ADD, IF_ANY_BIT, IF_AT_LEAST, LOAD_BYTE, LOAD_WORD, MODULO, RETURN, RETURN_RESULT
from cpulaunch.runtime.loop import is_ready

_SO_ATTACH_FILTER = 26
_SO_ATTACH_REUSEPORT_CBPF = 51
_RANDOM_NUMBER = 0xFFFFF000 + 56  # SKF_AD_OFF + SKF_AD_RANDOM
_ANY = 0xFFFFFFFF  # as an index, out of range, so that the kernel hashes as usual; as a length, the whole packet
_TCP_FLAGS_OFFSET, _SYN = 13, 0x02
_DROP_NEW_CONNECTIONS = [
    (LOAD_BYTE, 0, 0, _TCP_FLAGS_OFFSET),
    (IF_ANY_BIT, 0, 1, _SYN),
    (RETURN, 0, 0, 0),
    (RETURN, 0, 0, _ANY),
]
_QUEUE_LENGTH = slice(24, 28)  # of tcp_info: on a listener, tcpi_unacked is the length of the accept queue
_BACKLOG = 65535  # the kernel caps it at net.core.somaxconn
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def steering_program(targets: AbstractSet[int], size: int) -> list[libc.Instruction]:
    """Pick evenly among the `targets` of a group's `size` positions."""
    if len(targets) in (0, size):
        return [(RETURN, 0, 0, _ANY)]
    program = [(LOAD_WORD, 0, 0, _RANDOM_NUMBER), (MODULO, 0, 0, len(targets))]
    previous = -1
    for position in sorted(targets):
        if gap := position - previous - 1:
            program += [(IF_AT_LEAST, 0, 1, previous + 1), (ADD, 0, 0, gap)]
        previous = position
    return [*program, (RETURN_RESULT, 0, 0, 0)]


class Listener:
    """The sockets of `--listen`, by rank. One that has been set aside is kept under `~rank`."""

    def __init__(self, host: str, port: int, warn: Callable[[str], None]) -> None:
        self._warn: Callable[[str], None] | None = warn
        self._sockets: dict[int, socket.socket] = {}
        self._order: list[int] = []  # the ranks, as the kernel orders the group
        self._serving: AbstractSet[int] = frozenset()
        self._attached: list[libc.Instruction] = steering_program(set(), 0)
        self._refusing = False
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            # A second SO_REUSEPORT bind would succeed silently and steal connections. A plain one fails.
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(address)
                self._address = probe.getsockname()
        except (OSError, UnicodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "not a host name"
            hint = "choose a free port on an address of this machine"
            raise UsageError(f"--listen: cannot use {host}:{port}: {reason}", hint) from None
        self._family = family
        self.port: int = self._address[1]

    def open(self, rank: int) -> int:
        """Return the descriptor of a rank's socket, making one if it has none that still listens."""
        if rank in self._sockets and not self._sockets[rank].getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            self._discard(rank)
        if rank not in self._sockets:
            listener = socket.socket(self._family)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # uvicorn relies on the listener for it
            listener.bind(self._address)
            listener.listen(_BACKLOG)
            self._sockets[rank] = listener
            self._order.append(rank)
            self._steer(self._serving)
        return self._sockets[rank].fileno()

    def _discard(self, rank: int) -> None:
        with self._sockets.pop(rank) as listener, contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RD)  # Leaves the group now, even if a stray process holds a copy.
        position, last = self._order.index(rank), self._order.pop()
        if last != rank:
            self._order[position] = last

    def set_aside(self, rank: int) -> None:
        """Leave a worker its socket to empty, and open another in which new connections wait for its successor."""
        if rank in self._sockets and ~rank not in self._sockets:
            self._sockets[~rank] = self._sockets.pop(rank)
            self._order[self._order.index(rank)] = ~rank
            self.open(rank)

    def route(self, serving: AbstractSet[int], keep: AbstractSet[int]) -> None:
        """Send new connections to `serving`, and close the sockets that are not in `keep`."""
        for rank in self._sockets.keys() - keep:
            self._discard(rank)
        self._serving = serving
        self._steer(serving)

    def _steer(self, ranks: AbstractSet[int]) -> None:
        targets = {position for position, rank in enumerate(self._order) if rank in ranks}
        program = steering_program(targets, len(self._order))
        if program != self._attached and self._sockets:
            self._attached = program
            try:
                _attach(self._sockets[self._order[0]], _SO_ATTACH_REUSEPORT_CBPF, program)
            except OSError as error:
                if self._warn:
                    self._warn(f"cannot steer connections ({error.strerror}); some will wait while a worker restarts")
                self._warn = None

    def knock(self, rank: int) -> None:
        """Queue an empty connection for one rank. When that is gone, its worker is accepting."""
        self._steer({rank})
        with socket.socket(self._family) as visitor, contextlib.suppress(OSError):
            visitor.settimeout(0.05)
            visitor.connect((_LOOPBACK.get(self._address[0], self._address[0]), *self._address[1:]))
        self._steer(self._serving)

    def is_idle(self, rank: int) -> bool:
        """Tell whether no connection waits for this rank."""
        listener = self._sockets.get(~rank) or self._sockets.get(rank)
        return listener is None or not is_ready(listener.fileno(), select.POLLIN)

    def waiting(self, rank: int) -> int:
        """Count the connections that wait for this rank, or return 0 where the kernel does not tell."""
        try:
            info = self._sockets[rank].getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _QUEUE_LENGTH.stop)
        except (KeyError, OSError):
            return 0
        return int.from_bytes(info[_QUEUE_LENGTH], sys.byteorder)

    def refuse(self) -> None:
        """Let no new connection in, so that the queues can empty before the workers are told to stop."""
        for listener in () if self._refusing else self._sockets.values():
            with contextlib.suppress(OSError):
                _attach(listener, _SO_ATTACH_FILTER, _DROP_NEW_CONNECTIONS)
        self._refusing = True

    def hand_over(self, ranks: Iterable[int]) -> None:
        """Close the launcher's copies at the end, so that each socket closes when its worker closes it."""
        for key in self._sockets.keys() & {key for rank in ranks for key in (rank, ~rank)}:
            self._sockets.pop(key).close()


def _attach(target: socket.socket, option: int, instructions: list[libc.Instruction]) -> None:
    program = libc.Filter(instructions)
    target.setsockopt(socket.SOL_SOCKET, option, program.header)
