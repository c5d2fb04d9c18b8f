"""Under `--balance requests` each worker has a loopback port to itself, and HAProxy has that of `--listen`."""

import contextlib
import socket

from cpulaunch.core.model import Address
from cpulaunch.core.supervision import SlotId
from cpulaunch.errors import UsageError
from cpulaunch.jobs.job import Prepared
from cpulaunch.linux.endpoints import FREE_PORT_HINT, Endpoint, free_endpoints
from cpulaunch.serving.addresses import Addresses
from cpulaunch.serving.listener import BACKLOG, VISIT_TIMEOUT, Listener, Seat

_ANY_LOOPBACK_PORT = Address("127.0.0.1", 0)


class _LoneListener(Listener):
    """It has one seat, so there is nothing to steer and no need of a gate."""

    def open_gate(self) -> None:
        return

    def steer(self, keys: object) -> None:
        return

    def _visit(self, member: socket.socket) -> socket.socket:
        return socket.create_connection(self.endpoint.address, VISIT_TIMEOUT)


def _make_steerable(listening: socket.socket) -> None:
    """Only a socket that began to listen with SO_REUSEPORT can be steered. Without it now, no worker can join."""
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    listening.shutdown(socket.SHUT_RD)
    listening.listen(BACKLOG)
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)


class PrivateAddresses(Addresses):
    """A worker that takes fd 3, or binds the port of `--listen`, gets its slot's own socket."""

    def _open(self, listen: Address, prepared: Prepared) -> None:
        self._named = free_endpoints(listen, "--listen")
        endpoint = self._named[0]
        try:
            self.public = socket.create_server(
                endpoint.address,
                family=endpoint.family,
                backlog=BACKLOG,
                dualstack_ipv6=endpoint.family == socket.AF_INET6 and not endpoint.v6_only,
            )
            _make_steerable(self.public)
        except (OSError, ValueError) as error:
            raise UsageError(f"--listen: cannot use {listen}: {error}", FREE_PORT_HINT) from None

    def keep_new_clients_out(self) -> None:
        """Have them wait at a gate, until the end of the launch refuses them."""
        self._closing = Listener(self._named[0], self._console.warn)
        with contextlib.suppress(OSError):  # Then new clients hold a stop up, until its deadline.
            self._closing.adopt(0, self.public)
            self._closing.open_gate()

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
