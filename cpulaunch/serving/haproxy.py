"""Keep HAProxy running, with a server for each worker that should get requests."""

import contextlib
import itertools
import socket
import time
from collections.abc import Iterator, Mapping

from cpulaunch.console import Console
from cpulaunch.core.supervision import DEFAULT_MAX_RESTARTS, POLL, SlotId, Traffic, in_a_row
from cpulaunch.jobs import balancing
from cpulaunch.jobs.job import Prepared
from cpulaunch.linux import affinity
from cpulaunch.linux.loop import EVENT_READ, Loop, is_ready
from cpulaunch.serving.haproxy_process import HaproxyProcess

_BACKENDS = "requests", "websockets"
_PATROLS_TO_START = 30
_LAST_ANSWERS = 1.0


class Refused(OSError):
    """HAProxy has not done as it was told."""


class Haproxy:
    """The launcher holds the port, so while HAProxy restarts new clients only wait."""

    def __init__(self, prepared: Prepared, listener: socket.socket, loop: Loop, console: Console) -> None:
        self._prepared = prepared
        self._listener = listener
        self._loop = loop
        self._console = console
        self._process: HaproxyProcess | None = None
        self._is_up = self._is_stopping = False
        self._started, self._deaths, self._patrols_unheard = 0.0, 0, 0
        self._ports: Mapping[SlotId, int] = {}  # of the workers that should get requests
        # Each worker has a server of its own name, so that what its predecessor left takes none of its places.
        self._names = (f"worker{number}" for number in itertools.count())
        self._servers: dict[SlotId, str] = {}
        self._enabled: set[SlotId] = set()
        self._retired: list[str] = []
        self._rejected_earlier = self._rejected = 0
        self.fault: str | None = None

    def start(self) -> None:
        prepared = self._prepared
        assert prepared.balancer
        self._started, self._patrols_unheard = time.monotonic(), 0
        try:
            cpus = balancing.cpus(prepared.plan)
            self._process = HaproxyProcess(prepared.balancer, self._listener, cpus, prepared.inherited)
        except OSError as error:
            self.fault = f"HAProxy cannot be started: {error.strerror}; check the limits on processes and open files"
        else:
            self._loop.watch(self._process.commands.fileno(), self._on_first_prompt_or_end)

    def _on_first_prompt_or_end(self) -> None:
        with self._surviving():
            assert self._process
            self._process.read_answer()
            self._is_up = True
            self._order("experimental-mode on")  # for `set var`
            self._set_room()
            self._update_servers()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            self._lost("does not answer", has_ended=False)
        except Refused as error:
            self._lost(f"refuses {error}", has_ended=False)
        except OSError:
            words = self._process.last_words() if self._process and not self._is_up else ""
            self._lost(f"has ended ({words})" if words else "has ended", has_ended=True)

    def _lost(self, cause: str, has_ended: bool) -> None:
        self.close(has_ended=has_ended)
        if self._is_stopping:
            return
        self._deaths = in_a_row(self._deaths, time.monotonic() - self._started) + 1
        if self._deaths >= DEFAULT_MAX_RESTARTS:
            self.fault = f"HAProxy {cause}, {self._deaths} times in a row; reinstall it, or use --balance connections"
            return
        self._console.warn(f"HAProxy {cause}, and its connections are lost; restarting it", "balancer")
        self.start()

    def close(self, *, has_ended: bool = False) -> None:
        if self._process:
            self._loop.forget(self._process.commands.fileno())
            self._loop.forget(self._process.parking.fileno())
            self._process.close(has_ended=has_ended)
        self._process, self._is_up = None, False
        self._servers, self._enabled, self._retired = {}, set(), []
        self._rejected_earlier, self._rejected = self._rejected_earlier + self._rejected, 0

    def _order(self, command: str, expected: str = "") -> None:
        assert self._process
        answer = self._process.ask(command)
        if answer != expected:
            raise Refused(f"`{command}` ({answer[:200]})")

    def steer(self, ports: Mapping[SlotId, int]) -> None:
        """Send requests to these workers. With none, requests wait."""
        if ports != self._ports:
            self._ports = ports
            if self._is_up:
                with self._surviving():
                    self._update_servers()

    def _update_servers(self) -> None:
        assert self._process
        for key in sorted(self._ports.keys() - self._enabled):
            self._enable(key)
        for key in self._enabled - self._ports.keys():
            for backend in _BACKENDS:
                self._order(f"disable server {backend}/{self._servers[key]}")
        self._enabled = set(self._ports)
        if self._enabled:
            self._loop.watch(self._process.parking.fileno(), self._release_parked)
        else:
            self._loop.forget(self._process.parking.fileno())

    def _enable(self, key: SlotId) -> None:
        places = self._prepared.settings.serving.concurrency
        if key not in self._servers:
            self._servers[key] = next(self._names)
            server = f"{self._servers[key]} 127.0.0.1:{self._ports[key]}"
            self._order(f"add server requests/{server} minconn {places} maxconn {places}", "New server registered.")
            self._order(f"add server websockets/{server}", "New server registered.")
        name = self._servers[key]
        self._order(f"enable server websockets/{name}")
        # In 2.6, what `enable` takes from the queue does not count toward maxconn. What `set maxconn` takes does.
        self._order(f"set weight requests/{name} 0")
        self._order(f"enable server requests/{name}")
        self._order(f"set weight requests/{name} 1")
        self._order(f"set maxconn server requests/{name} {places}")

    def _release_parked(self) -> None:
        with self._surviving():
            assert self._process
            self._process.release_parked()

    def retire(self, key: SlotId) -> None:
        """A worker has ended, or lost its socket."""
        self.steer({other: port for other, port in self._ports.items() if other != key})
        if key in self._servers:
            name = self._servers.pop(key)
            self._retired += [f"{backend}/{name}" for backend in _BACKENDS]

    def hand_back(self, connection: socket.socket) -> None:
        with connection, self._surviving():
            if self._process and self._is_up:
                self._process.hand_back(connection.detach())

    def traffic(self) -> Traffic:
        if self._process and self._is_up:
            with self._surviving():
                rows = self._process.statistics()
                self._rejected = int(rows.get(("clients", "FRONTEND"), {}).get("dreq", self._rejected))
                parked = int(rows["requests", "parking"]["scur"]) if not self._enabled else 0
                active = {key: int(rows["requests", name]["scur"]) for key, name in self._servers.items()}
                queued = int(rows["requests", "BACKEND"]["qcur"]) + parked
                return Traffic(queued, active, self._rejected_earlier + self._rejected)
        return Traffic(rejected=self._rejected_earlier)

    def adopt(self, prepared: Prepared) -> None:
        """Follow a new plan."""
        if prepared is self._prepared:
            return
        self._prepared = prepared
        if self._process:
            affinity.pin_process(self._process.pid, balancing.cpus(prepared.plan))
        if self._is_up:
            with self._surviving():
                self._set_room()

    def _set_room(self) -> None:
        room = balancing.room(len(self._prepared.started), self._prepared.settings.serving.concurrency)
        self._order(f"set var proc.room int({room})")

    def patrol(self) -> None:
        """Notice an HAProxy that hangs, and delete the servers that are retired. One that is still in use stays."""
        if self._process and not self._is_up:
            self._patrols_unheard += 1
            if self._patrols_unheard > _PATROLS_TO_START:
                self._lost("does not come up", has_ended=False)
        elif self._process:
            with self._surviving():
                ask = self._process.ask
                if "\nStopping: 1" in ask("show info"):
                    raise Refused("to go on, after a USR1")
                self._retired = [name for name in self._retired if ask(f"del server {name}") != "Server deleted."]

    def end_keep_alive(self) -> None:
        """Close each connection after its next answer. HAProxy's own soft stop would no longer take orders."""
        self._is_stopping = True
        if self._is_up:
            with self._surviving():
                self._order("set var proc.stopping int(1)")

    def turn_away_the_rest(self) -> None:
        """No worker is left. Each request that waits comes to the parking place in turn, and is answered with 503."""
        self._is_stopping = True
        if self._process and self._is_up:
            with self._surviving():
                self._order("set var proc.closed int(1)")
                deadline = time.monotonic() + _LAST_ANSWERS
                while self._process and self.traffic().queued and time.monotonic() < deadline:
                    if is_ready(self._process.parking.fileno(), EVENT_READ, POLL):
                        self._process.release_parked()
