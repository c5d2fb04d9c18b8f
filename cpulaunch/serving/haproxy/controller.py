"""Keep HAProxy running, with a server for each worker that should get requests."""

import contextlib
import csv
import itertools
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from cpulaunch.console import Console
from cpulaunch.core.model import Address
from cpulaunch.core.supervision import DEFAULT_MAX_RESTARTS, POLL, SlotId, Traffic, in_a_row
from cpulaunch.jobs import balancing
from cpulaunch.jobs.job import Prepared
from cpulaunch.jobs.protocols import PROTOCOLS
from cpulaunch.linux import affinity
from cpulaunch.linux.loop import Loop
from cpulaunch.serving.haproxy import source_address
from cpulaunch.serving.haproxy.process import HaproxyProcess

_BACKENDS = "requests", "websockets"
# Silence is counted in periodic checks, so that a pause of the whole launch uses up only one.
_CHECKS_WHEN_LATE, _CHECKS_WHEN_HUNG, _CHECKS_TO_START = 2, 10, 30
_LAST_ANSWERS = 1.0


class Refused(OSError):
    """HAProxy has not done as it was told."""


class Haproxy:
    """Runs HAProxy and gives it orders. The launcher holds the port, so clients only wait while it restarts."""

    def __init__(self, prepared: Prepared, listener: socket.socket, loop: Loop, console: Console) -> None:
        self._prepared = prepared
        self._listener = listener
        self._source = source_address.choose(listener)
        self._loop = loop
        self._console = console
        self._process: HaproxyProcess | None = None
        self._is_up = self._is_stopping = self._is_closed = False
        self._started, self._deaths, self._silent_checks = 0.0, 0, 0
        self._ports: Mapping[SlotId, Address] = {}  # of the workers that should get requests
        self._by_rank: Sequence[SlotId] = ()  # under --balance clients
        # Each worker has a server of its own name, so that what its predecessor left takes none of its places.
        self._names = (f"worker{number}" for number in itertools.count())
        self._servers: dict[SlotId, str] = {}
        self._enabled: set[SlotId] = set()
        self._mapped: set[int] = set()
        self._retired: set[str] = set()
        self._rejected_earlier = 0
        self._steered_at = self.counted_at = 0.0
        self.traffic = Traffic()  # as of `counted_at`
        self.fault: str | None = None

    def start(self) -> None:
        prepared = self._prepared
        assert prepared.balancer
        self._started, self._silent_checks = time.monotonic(), 0
        try:
            cpus = balancing.cpus(prepared.plan)
            self._process = HaproxyProcess(prepared.balancer, self._listener, cpus, prepared.inherited)
        except OSError as error:
            self.fault = f"HAProxy cannot be started: {error.strerror}; check the limits on processes and open files"
        else:
            self._loop.watch(self._process.commands.fileno(), self._hear)
            self._order("experimental-mode on")  # for `set var`
            self._set_room()
            self._update_servers()

    def _hear(self) -> None:
        with self._restarting_on_error():
            assert self._process
            self._process.hear()
            self._is_up, self._silent_checks = True, 0

    @contextlib.contextmanager
    def _restarting_on_error(self) -> Iterator[None]:
        """Start a new HAProxy if talking to this one fails."""
        try:
            yield
        except BlockingIOError:
            self._restart("does not answer", has_ended=False)
        except Refused as error:
            self._restart(f"refuses {error}", has_ended=False)
        except OSError:
            words = self._process.error_output() if self._process and not self._is_up else ""
            self._restart(f"has ended ({words})" if words else "has ended", has_ended=True)

    def _restart(self, cause: str, has_ended: bool) -> None:
        self.close(has_ended=has_ended)
        if self._is_stopping:
            return
        self._deaths = in_a_row(self._deaths, time.monotonic() - self._started) + 1
        if self._deaths >= DEFAULT_MAX_RESTARTS:
            self.fault = f"HAProxy {cause}, {self._deaths} times in a row; reinstall it, or use --base-port"
            return
        self._console.warn(f"HAProxy {cause}, and its connections are lost; restarting it", "balancer")
        self.start()

    def close(self, *, has_ended: bool = False) -> None:
        if self._process:
            self._loop.forget(self._process.commands.fileno())
            self._loop.forget(self._process.parking.fileno())
            self._process.close(has_ended=has_ended)
        self._process, self._is_up = None, False
        self._servers, self._enabled, self._mapped, self._retired = {}, set(), set(), set()
        self._rejected_earlier = self.traffic.rejected
        self.traffic = Traffic(rejected=self._rejected_earlier)

    @property
    def is_busy(self) -> bool:
        """Whether some orders have yet to take effect."""
        return bool(self._process and self._process.unanswered)

    @property
    def is_silent(self) -> bool:
        return not self._process or self._silent_checks >= _CHECKS_WHEN_LATE

    def _ask(self, command: str, answered: Callable[[str], None]) -> None:
        if self._process:
            self._process.ask(command, answered)

    def _order(self, command: str, expected: str = "") -> None:
        def check(answer: str) -> None:
            if answer != expected:
                raise Refused(f"`{command}` ({answer[:200]})")

        self._ask(command, check)

    def steer(self, ports: Mapping[SlotId, Address], by_rank: Sequence[SlotId] = ()) -> None:
        """Send requests to these workers. With none, requests wait."""
        if (ports, by_rank) != (self._ports, self._by_rank):
            self._ports, self._by_rank = ports, by_rank
            if self._process:
                self._update_servers()

    def _update_servers(self) -> None:
        assert self._process
        for key in sorted(self._ports.keys() - self._enabled):
            self._enable(key)
        for rank, key in enumerate(self._by_rank):
            if key in self._ports:
                is_known = rank in self._mapped
                self._order(f"{'set' if is_known else 'add'} map {balancing.RANKS_MAP} {rank} {self._servers[key]}")
                self._mapped.add(rank)
        if self._by_rank:
            self._order(f"set var proc.ranks int({len(self._by_rank)})")
        for key in self._enabled - self._ports.keys():
            for backend in _BACKENDS:
                self._order(f"disable server {backend}/{self._servers[key]}")
        self._enabled, self._steered_at = set(self._ports), time.monotonic()
        self._loop.forget(self._process.parking.fileno())
        self._ask("show info", self._watch_parking)

    def _watch_parking(self, _: str) -> None:
        """Begin to hand back the requests that came while no worker served, once they have somewhere to go."""
        if self._process and (self._enabled or self._is_closed):
            self._loop.watch(self._process.parking.fileno(), self._release_parked)

    def _enable(self, key: SlotId) -> None:
        serving, address = self._prepared.settings.serving, self._ports[key]
        places = balancing.places(serving)
        if key not in self._servers:
            self._servers[key] = next(self._names)
            server = f"{self._servers[key]} {address}" + ("" if ":" in address.host else f" source {self._source}")
            options = f"minconn {places} maxconn {places}" + PROTOCOLS[serving.protocol].haproxy_options
            self._order(f"add server requests/{server} {options}", "New server registered.")
            self._order(f"add server websockets/{server}", "New server registered.")
        name = self._servers[key]
        self._order(f"enable server websockets/{name}")
        # In 2.6, what `enable` takes from the queue does not count toward maxconn. What `set maxconn` takes does.
        self._order(f"set weight requests/{name} 0")
        self._order(f"enable server requests/{name}")
        self._order(f"set weight requests/{name} 1")
        self._order(f"set maxconn server requests/{name} {places}")

    def _release_parked(self) -> None:
        with self._restarting_on_error():
            assert self._process
            self._process.release_parked()

    def retire(self, key: SlotId) -> None:
        """Send no more requests to a worker that has ended, or has lost its socket."""
        self.steer({other: port for other, port in self._ports.items() if other != key}, self._by_rank)
        if key in self._servers:
            name = self._servers.pop(key)
            self._retired |= {f"{backend}/{name}" for backend in _BACKENDS}

    def hand_back(self, connection: socket.socket) -> None:
        """Queue a connection anew, after the earlier orders, or it might go to the same worker again."""
        if process := self._process:
            process.ask("show info", lambda _: process.hand_back(connection.detach()))

    def count(self) -> bool:
        """Ask for the traffic anew. Return whether what is known is later than the last change of workers."""
        now = time.monotonic()
        if not self.is_busy and now >= self.counted_at + POLL:
            self._ask("show stat", partial(self._counted, now, dict(self._servers), bool(self._enabled)))
        return not self._process or self.counted_at > self._steered_at

    def _counted(self, asked_at: float, servers: Mapping[SlotId, str], has_workers: bool, answer: str) -> None:
        rows = {(row["pxname"], row["svname"]): row for row in csv.DictReader(answer.removeprefix("# ").splitlines())}
        parked = 0 if has_workers else int(rows["requests", "parking"]["scur"])
        active = {key: int(rows["requests", name]["scur"]) for key, name in servers.items()}
        rejected = self._rejected_earlier + int(rows.get(("clients", "FRONTEND"), {}).get("dreq", 0))
        self.traffic = Traffic(int(rows["requests", "BACKEND"]["qcur"]) + parked, active, rejected)
        self.counted_at = asked_at

    def adopt(self, prepared: Prepared) -> None:
        """Follow a new plan."""
        if prepared is self._prepared:
            return
        self._prepared = prepared
        if self._process:
            affinity.pin_process(self._process.pid, balancing.cpus(prepared.plan))
        self._set_room()

    def _set_room(self) -> None:
        room = balancing.room(len(self._prepared.started), self._prepared.settings.serving)
        self._order(f"set var proc.room int({room})")

    def periodic_check(self) -> None:
        """Notice an HAProxy that hangs, and delete the servers that are retired. One that is still in use stays."""
        if (source := source_address.choose(self._listener)) != self._source:
            self._source = source
            for key in list(self._ports):
                self.retire(key)  # The next steering adds it anew.
        self._silent_checks += 1
        if not self.is_busy:
            self.count()
            self._ask("show info", _refuse_a_soft_stop)
            for name in self._retired:
                self._ask(f"del server {name}", partial(self._forget_if_deleted, name))
        elif self._silent_checks > (_CHECKS_WHEN_HUNG if self._is_up else _CHECKS_TO_START):
            self._restart("does not answer" if self._is_up else "does not come up", has_ended=False)

    def _forget_if_deleted(self, name: str, answer: str) -> None:
        if answer == "Server deleted.":
            self._retired.discard(name)

    def end_keep_alive(self) -> None:
        """Close each connection after its next answer. HAProxy's own soft stop would no longer take orders."""
        self._is_stopping = True
        self._order("set var proc.stopping int(1)")

    def turn_away_the_rest(self) -> None:
        """Answer the requests that still wait with 503, once no worker is left."""
        self._is_stopping = self._is_closed = True
        self._ask("set var proc.closed int(1)", self._watch_parking)
        began = time.monotonic()
        while not self.is_silent and time.monotonic() < began + _LAST_ANSWERS:
            if self.counted_at > began and not self.traffic.queued:
                return
            self.count()
            self._loop.wait(POLL)


def _refuse_a_soft_stop(info: str) -> None:
    if "\nStopping: 1" in info:
        raise Refused("to go on, after a USR1")
