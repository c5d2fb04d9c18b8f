"""The ports that a launch holds for its workers, and those that workers have opened by themselves."""

import signal
import socket
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, Protocol

from cpulaunch.console import Console
from cpulaunch.core.supervision import Connection, Held, SlotId
from cpulaunch.host import network, processes
from cpulaunch.linux.connections import established
from cpulaunch.linux.endpoints import Endpoint, endpoint_at
from cpulaunch.serving.sockets.ports import Port, SingleWorkerPort
from cpulaunch.serving.sockets.shared_queue import SharedQueue
from cpulaunch.serving.sockets.steered_port import SteeredPort, bind_first
from cpulaunch.serving.sockets.worker_socket import BACKLOG, WorkerSocket, copy_of

_CHECKS_WHILE_ABANDONED = 2


class WorkerProcesses(Protocol):
    """Each worker's process and its descendants."""

    def pids_of(self, key: SlotId) -> list[int]:
        """List a worker's processes as of the last refresh, oldest first."""

    def refresh(self) -> Mapping[int, SlotId]:
        """Look again, and return the slot of each process."""


class OwnPort(NamedTuple):
    """A listening socket of a worker's that the launcher does not hold."""

    endpoint: Endpoint
    waiting: int
    sockets: int  # on that address, which SO_REUSEPORT lets several share


class Addresses:
    """Lends sockets to workers, and takes them back. `scraped` returns the inodes that are lent for scrapes alone."""

    def __init__(self, console: Console, descendants: WorkerProcesses, scraped: Callable[[], set[int]]) -> None:
        self._console = console
        self.descendants = descendants
        self._scraped = scraped
        self.for_clients: dict[Endpoint, Port] = {}
        self.for_metrics: dict[Endpoint, Port] = {}  # These open before a model has loaded, so they show nothing.
        self.anyone_accepted = False
        self._sees_connections = True

    @property
    def ports(self) -> list[Port]:
        return [*self.for_clients.values(), *self.for_metrics.values()]

    @property
    def lasting_ports(self) -> list[Port]:
        """The ports whose sockets outlive their workers."""
        return [port for port in self.ports if not isinstance(port, SingleWorkerPort)]

    @property
    def shares_a_port(self) -> bool:
        return any(port.endpoint in self.for_clients for port in self.lasting_ports)

    def ports_of(self, key: SlotId) -> list[Port]:
        return [port for port in self.ports if key in port.sockets]

    def client_ports_of(self, key: SlotId) -> list[Port]:
        return [port for port in self.for_clients.values() if key in port.sockets]

    def lasting_sockets_of(self, key: SlotId) -> list[WorkerSocket]:
        return [port.sockets[key] for port in self.lasting_ports if key in port.sockets]

    def own_ports(self, keys: Iterable[SlotId]) -> dict[SlotId, list[OwnPort]]:
        """Return the ports on which these workers listen without the launcher."""
        ours = self._scraped().union(*(port.inodes for port in self.ports))
        others = {number: one for number, one in network.listening_sockets().items() if number not in ours}
        sockets_at = Counter((one.host, one.port) for one in others.values())
        found: dict[SlotId, list[OwnPort]] = {}
        if others:
            self.descendants.refresh()
            for key in keys:
                for host, port, waiting in sorted(others[number] for number in self.inodes_of(key) & others.keys()):
                    own = OwnPort(endpoint_at(host, port), waiting, sockets_at[host, port])
                    found.setdefault(key, []).append(own)
        return found

    def connections_of(self, keys: Collection[SlotId], ports: Collection[int]) -> dict[SlotId, Held]:
        """Return the connections that these workers have accepted on those ports."""
        found: dict[int, Connection] = {}
        if keys and ports and self._sees_connections:
            try:
                found = dict(established(ports))
            except OSError as error:
                self._sees_connections = False
                message = f"cannot see which requests are under way here ({error.strerror})"
                self._console.warn(f"{message}, so a server must finish its own after TERM")
        if found:
            self.descendants.refresh()
        return {key: self._held(key, found) for key in keys}

    def _held(self, key: SlotId, connections: Mapping[int, Connection]) -> Held:
        """Find a worker's among these connections. The oldest process that has one counts as the server."""
        pids = self.descendants.pids_of(key) if connections else []
        inodes = {pid: own for pid in pids if (own := network.sockets_and_descriptors(pid)[0] & connections.keys())}
        handles_term = bool(inodes) and processes.survives(next(iter(inodes)), signal.SIGTERM)
        return Held([connections[inode] for inode in set[int]().union(*inodes.values())], handles_term)

    def inodes_of(self, key: SlotId) -> set[int]:
        """Return the inodes of all the sockets that a worker has open."""
        return set().union(*(network.sockets_and_descriptors(pid)[0] for pid in self.descendants.pids_of(key)))

    def share(
        self, among: dict[Endpoint, Port], key: SlotId, offered: socket.socket, endpoint: Endpoint
    ) -> WorkerSocket | None:
        """Give a worker a socket for the TCP address that it binds. The port is steered from its second worker on."""
        if isinstance(port := among.get(endpoint), SingleWorkerPort):
            self.release_closed(port.owner)
        port = among.get(endpoint)
        if port is None:
            try:
                bind_first(offered, endpoint)
            except OSError:
                return None  # The worker's own attempt gets the same error, and reports it as it would alone.
            port = among[endpoint] = SingleWorkerPort(key, copy_of(offered), endpoint)
        elif isinstance(port, SingleWorkerPort):
            if port.owner == key:
                return None
            port = among[endpoint] = SteeredPort.grown_from(port, self._console.warn)
            port.socket_for(key, offered)
            self._console.say(f"listening on {endpoint}, which the workers share", "listening")
        return port.socket_for(key, offered)

    def share_unix(self, key: SlotId, offered: socket.socket, path: str) -> WorkerSocket | None:
        """Lend the socket at `path`. The first worker finds none, and then offers the one that it has bound."""
        endpoint = Endpoint(socket.AF_UNIX, (path, 0), v6_only=False)
        if endpoint not in self.for_clients and offered.getsockname():
            offered.listen(BACKLOG)
            self.for_clients[endpoint] = SharedQueue(copy_of(offered), path)
            self._console.say(f"listening on {endpoint}, which the workers share", "listening")
        return self.for_clients[endpoint].socket_for(key) if endpoint in self.for_clients else None

    def connect_to_own(self, key: SlotId, address: tuple[str, int]) -> socket.socket | None:
        """Connect to a worker's own socket, if it has one on a steered port at that address."""
        for port in self.ports_of(key):
            if isinstance(port, SteeredPort) and port.endpoint.nearby[1][:2] == address:
                return port.connect(port.sockets[key])
        return None

    def worker_ended(self, key: SlotId) -> None:
        """Keep the worker's sockets for a successor, except on a port that it had alone."""
        for port in self.ports_of(key):
            self._take_back(port, key)

    def _take_back(self, port: Port, key: SlotId) -> None:
        port.sockets[key].forget_worker()
        if isinstance(port, SingleWorkerPort):
            self._forget(port)
            port.sockets[key].socket.close()

    def _forget(self, port: Port) -> None:
        del (self.for_clients if port in self.for_clients.values() else self.for_metrics)[port.endpoint]

    def release_closed(self, key: SlotId) -> None:
        """Take back the sockets that a living worker has closed, so that no connection is steered to them."""
        for port in self.ports_of(key):
            lent = port.sockets[key]
            if (isinstance(port, SingleWorkerPort) or lent.probe.accepted) and not self.holds(key, lent.inode):
                self._take_back(port, key)
                lent.abandoned = 1

    def discard_abandoned(self, key: SlotId) -> None:
        """Close a socket whose worker lives on without it. The worker may be ending, so that waits for a while."""
        for port in [port for port in self.lasting_ports if key in port.sockets]:
            lent = port.sockets[key]
            if lent.abandoned > _CHECKS_WHILE_ABANDONED or not lent.listens:
                port.discard(key)
            elif lent.abandoned:
                lent.abandoned += 1

    def holds(self, key: SlotId, inode: int) -> bool:
        """Return whether a worker has that socket open."""
        if network.may_hold(self.descendants.pids_of(key), inode):
            return True
        self.descendants.refresh()  # It may be in a process that has only just started.
        return network.may_hold(self.descendants.pids_of(key), inode)

    def close_empty(self, kept: Collection[Port] = ()) -> None:
        """Close the ports on which no worker is left or expected, so that they refuse connections."""
        for port in self.ports:
            if not port.sockets and port not in kept:
                self._forget(port)
                port.close()
