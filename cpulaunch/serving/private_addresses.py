"""Under `--balance requests` each worker has a loopback port to itself, and HAProxy has that of `--listen`."""

import socket

from cpulaunch.core.model import Address
from cpulaunch.core.supervision import SlotId
from cpulaunch.jobs.job import Prepared
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.serving.addresses import Addresses
from cpulaunch.serving.listener import VISIT_TIMEOUT, Listener, Seat

_ANY_LOOPBACK_PORT = Address("127.0.0.1", 0)
_HAPROXY: SlotId = 0  # the first seat, which is made with the listener


class _LoneListener(Listener):
    """It has one seat, so there is nothing to steer and no need of a gate."""

    def _open_gate(self) -> None:
        return

    def steer(self, keys: object) -> None:
        return

    def _visit(self, member: socket.socket) -> socket.socket:
        return socket.create_connection(self.endpoint.address, VISIT_TIMEOUT)


class PrivateAddresses(Addresses):
    """A worker that takes fd 3, or binds the port of `--listen`, gets its slot's own socket."""

    def _open(self, listen: Address, prepared: Prepared) -> None:
        super()._open(listen, prepared)
        self._front = self.listeners.pop(self._named[0])
        self._front.steer({_HAPROXY})
        self.public = self._front.seats[_HAPROXY].socket

    def keep_new_clients_out(self) -> None:
        """Have them wait at the gate, until the end of the launch refuses them."""
        self._front.steer(set())

    def _named_seat(self, key: SlotId, endpoint: Endpoint) -> Seat:
        for listener in self.listeners.values():
            if key in listener.seats:
                return listener.seat_for(key)
        with socket.socket() as probe:
            probe.bind(_ANY_LOOPBACK_PORT)
            listener = _LoneListener(Endpoint(probe.family, probe.getsockname(), v6_only=False), self._console.warn)
        seat = listener.seat_for(key)
        self.listeners[listener.endpoint] = listener
        return seat
