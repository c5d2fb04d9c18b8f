"""The launcher's end of the channel on which the worker hook asks for a listening socket.

hook/protocol.py has the messages, and hook/ports.py is the other end.
"""

import contextlib
import os
import socket
from collections.abc import Callable, Iterable

from cpulaunch.core.supervision import SlotId
from cpulaunch.hook import protocol
from cpulaunch.linux.loop import Loop

# Given a slot, its unbound socket and what it wants, returns the socket to use, if any.
Lend = Callable[[SlotId, socket.socket, protocol.Bind], socket.socket | None]
# Given a slot and an address, returns a connection to that slot's own socket there, if it has one.
Connect = Callable[[SlotId, tuple[str, int]], socket.socket | None]

_MESSAGE_LIMIT = 512
_MAX_UNREAD = 64


class Handoff:
    """Answers the workers' hooks. A secret in a worker's variables names it, even behind a wrapper or `su`."""

    def __init__(self, loop: Loop, lend: Lend, connect: Connect, release: Callable[[SlotId], None]) -> None:
        self._connect = connect
        self._loop = loop
        self._lend = lend
        self._release = release
        self._secrets: dict[SlotId, str] = {}
        self._leaving: dict[str, socket.socket] = {}  # by the secret
        self._unread: list[socket.socket] = []
        self._name = f"cpulaunch-sockets/{os.urandom(8).hex()}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._socket.bind(f"\0{self._name}")
        self._socket.listen(socket.SOMAXCONN)
        loop.watch(self._socket.fileno(), self._accept)

    def admit(self, key: SlotId, hook: protocol.Settings) -> protocol.Settings:
        """Return the hook's settings for a slot's next worker, with a new secret that no earlier one has."""
        self._secrets[key] = os.urandom(16).hex()
        return hook.replace(launcher=self._name, secret=self._secrets[key], first_python=0)

    def mark_as_leaving(self, keys: Iterable[SlotId], is_stop: bool) -> None:
        """Let these workers' hooks see that they are being retired, and whether the whole launch is."""
        secrets = {self._secrets[key] for key in keys if key in self._secrets}
        for secret in (secrets | {protocol.WHOLE_LAUNCH} if is_stop else secrets) - self._leaving.keys():
            with contextlib.suppress(OSError):  # Its keep-alive clients are then cut off, which a change reports.
                self._leaving[secret] = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
                self._leaving[secret].bind(protocol.leaving_address(self._name, secret))

    def forget(self, key: SlotId) -> None:
        if marker := self._leaving.pop(self._secrets.pop(key, ""), None):
            marker.close()

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError:
            return  # The worker has gone, or gets no answer and binds the port itself.
        if len(self._unread) >= _MAX_UNREAD:
            self._stop_watching(self._unread[0]).close()
        connection.setblocking(False)
        self._unread.append(connection)
        self._loop.watch(connection.fileno(), lambda: self._answer(self._stop_watching(connection)))

    def _stop_watching(self, connection: socket.socket) -> socket.socket:
        self._loop.forget(connection.fileno())
        self._unread.remove(connection)
        return connection

    def _answer(self, connection: socket.socket) -> None:
        # A garbled request or a worker that has just died gets no socket, and needs none.
        with (
            connection,
            contextlib.ExitStack() as received,
            contextlib.suppress(OSError, ValueError, TypeError, OverflowError),
        ):
            text, descriptors, _, _ = socket.recv_fds(connection, _MESSAGE_LIMIT, 1)
            for descriptor in descriptors:
                received.callback(os.close, descriptor)
            message = protocol.decode(text.decode())
            key = next((key for key, known in self._secrets.items() if known == vars(message).get("secret")), None)
            if key is None:
                return
            if isinstance(message, protocol.Closed):
                self._release(key)
            elif isinstance(message, protocol.Connect):
                if connected := self._connect(key, (message.host, message.port)):
                    socket.send_fds(connection, [b"."], [received.enter_context(connected).fileno()])
            elif isinstance(message, protocol.Bind) and descriptors:
                offered = received.enter_context(socket.socket(fileno=os.dup(descriptors[0])))
                if lent := self._lend(key, offered, message):
                    socket.send_fds(connection, [b"."], [lent.fileno()])
