"""The launcher's end of the channel on which the worker hook asks for a listening socket.

The hook sends one message, with the socket that its program is about to bind, and gets one back, with the socket to
use in its place or with none. A message without a socket is a notice: the program has `imported` a server, or `closed`
a socket that it was lent. hook/ports.py is the other end.
"""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any

from cpulaunch.core.supervision import SlotId
from cpulaunch.linux.loop import Loop

VARIABLE = "CPULAUNCH_WORKER_SOCKETS"

# Given a slot, its unbound socket and the address that it wants, returns the socket to use, if any.
Lend = Callable[[SlotId, socket.socket, tuple[Any, ...]], socket.socket | None]

_MESSAGE_LIMIT = 512
_MAX_UNHEARD = 64


class Handoff:
    """Knows each worker by a secret in its environment, which survives wrappers and a change of user."""

    def __init__(
        self, loop: Loop, lend: Lend, release: Callable[[SlotId], None], expect: Callable[[SlotId], None]
    ) -> None:
        self._loop = loop
        self._lend = lend
        self._notices = {"closed": release, "imported": expect}
        self._secrets: dict[SlotId, str] = {}
        self._unheard: list[socket.socket] = []
        self._name = f"cpulaunch-sockets/{os.urandom(8).hex()}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._socket.bind(f"\0{self._name}")
        self._socket.listen(socket.SOMAXCONN)
        loop.watch(self._socket.fileno(), self._accept)

    def variables_for(self, key: SlotId, listen_port: int | None) -> dict[str, str]:
        """Admit a slot's next worker, and no earlier one."""
        self._secrets[key] = os.urandom(16).hex()
        return {VARIABLE: f"{self._name} {self._secrets[key]} {listen_port or 0}"}

    def forget(self, key: SlotId) -> None:
        self._secrets.pop(key, None)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError:
            return  # The worker has gone, or gets no answer and binds the port itself.
        if len(self._unheard) >= _MAX_UNHEARD:
            self._stop_watching(self._unheard[0]).close()
        connection.setblocking(False)
        self._unheard.append(connection)
        self._loop.watch(connection.fileno(), lambda: self._answer(self._stop_watching(connection)))

    def _stop_watching(self, connection: socket.socket) -> socket.socket:
        self._loop.forget(connection.fileno())
        self._unheard.remove(connection)
        return connection

    def _answer(self, connection: socket.socket) -> None:
        # A garbled request or a worker that has just died gets no socket, and needs none.
        with (
            connection,
            contextlib.ExitStack() as received,
            contextlib.suppress(OSError, ValueError, KeyError, OverflowError),
        ):
            message, descriptors, _, _ = socket.recv_fds(connection, _MESSAGE_LIMIT, 1)
            for descriptor in descriptors:
                received.callback(os.close, descriptor)
            secret, *address = message.decode().split(" ")
            key = next((key for key, known in self._secrets.items() if known == secret), None)
            if key is None:
                return
            if not descriptors:
                self._notices[" ".join(address)](key)
                return
            host, port, *scope = address
            offered = received.enter_context(socket.socket(fileno=os.dup(descriptors[0])))
            if lent := self._lend(key, offered, (host, int(port), *map(int, scope))):
                socket.send_fds(connection, [b"."], [lent.fileno()])
