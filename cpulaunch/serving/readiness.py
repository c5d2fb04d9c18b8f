"""Connect the lifecycle to the workers' ports: who serves, who gets connections, and who has drained."""

import socket
from math import inf

from cpulaunch.console import Console
from cpulaunch.core.supervision import POLL, SETTLE, Phase, State
from cpulaunch.host import network
from cpulaunch.jobs.job import Job, Prepared
from cpulaunch.linux.loop import Loop
from cpulaunch.serving.addresses import Addresses
from cpulaunch.serving.faults import PortFaults
from cpulaunch.serving.handoff import Handoff
from cpulaunch.serving.worker_processes import WorkerProcesses

# Without a port nothing shows that a worker is ready, so a replacement gets this long before the next one goes.
_ASSUMED_START_UP = 0.5
_SEARCH_INTERVAL = 0.25
_UP = Phase.STARTING, Phase.RUNNING


class Ports:
    """`--listen`, `--base-port`, or whatever the workers bind."""

    def __init__(self, prepared: Prepared, loop: Loop, console: Console, descendants: WorkerProcesses) -> None:
        settings = prepared.settings
        self._listen = settings.serving.listen
        self._has_base_port = settings.serving.base_port is not None
        self._job_ports = {rank: job.port for rank, job in prepared.started.items()}
        self._console = console
        self._addresses = Addresses(prepared, console, descendants)
        self._faults = PortFaults(settings, self._addresses, console, descendants)
        self._next_search = 0.0
        self._announced = False
        self._handoff: Handoff | None = None
        if settings.lends_sockets:
            try:
                self._handoff = Handoff(loop, self._addresses.lend, self._addresses.release_closed)
            except OSError as error:
                console.warn(f"workers cannot be handed a port: no Unix socket ({error.strerror}); use --base-port")

    @property
    def port(self) -> int | None:
        """The port on which a client finds the first worker, if the launcher knows one."""
        if self._listen:
            return self._listen.port
        for endpoint in self._addresses.listeners:
            return endpoint.port
        return self._job_ports[min(self._job_ports)]

    @property
    def steers(self) -> bool:
        return bool(self._addresses.listeners)

    def admit(self, job: Job) -> tuple[socket.socket | None, dict[str, str]]:
        """Return the socket of `--listen` and the variables for a worker that is about to start."""
        rank = job.rank
        self._job_ports[rank] = job.port
        self._faults.forget(rank)
        listen_port = self._listen.port if self._listen else None
        variables = self._handoff.variables_for(rank, listen_port) if self._handoff else {}
        return self._addresses.listen_socket(rank), variables

    def ended(self, rank: int, status: int, state: State) -> str | None:
        """Note a worker's end. Return what to tell the user if a port may have caused it."""
        advice = None if self._serves(rank) else self._faults.explain_failure(rank, status, state)
        self._addresses.vacate(rank)
        return advice

    def follow(self, state: State) -> None:
        """Steer new connections to the workers that serve."""
        up, waiting, done = state.ranks(*_UP), state.ranks(Phase.WAITING), state.ranks(Phase.DONE)
        for listener in self._addresses.listeners.values():
            seats = listener.seats
            serving = {rank for rank in up & seats.keys() if seats[rank].accepts}
            # With nobody serving, connections wait where a worker has served before, or else at the gate.
            expected = {rank for rank in (up | waiting) & seats.keys() if seats[rank].proven}
            listener.steer(serving or {rank for rank in expected if not seats[rank].abandoned})
            for rank in [rank for rank in seats if rank in done or rank not in state.slots]:
                listener.discard(rank)
        self._addresses.close_empty(stopping=state.stopping)

    def look(self, state: State, now: float) -> None:
        """See who has begun to accept connections."""
        up = state.ranks(*_UP)
        for listener in self._addresses.listeners.values():
            for rank, seat in listener.seats.items():
                if rank in up and seat.taken and not seat.accepts:
                    listener.look(seat)
        if self._listen and self.steers and now >= self._next_search and not self._addresses.anyone_served:
            self._next_search = now + _SEARCH_INTERVAL
            self._faults.yield_to_own_sockets(up)
        if not self._announced and (self._listen or self.steers) and self.all_serve(state):
            self._announced = True
            where = self._listen or " and ".join(map(str, self._addresses.listeners))
            who = "the worker serves" if len(state.wanted) == 1 else f"all {len(state.wanted)} workers serve"
            self._console.say(f"{who} on {where}")

    def next_look(self, now: float) -> float:
        listeners = self._addresses.listeners.values()
        unsure = any(seat.taken and not seat.accepts for listener in listeners for seat in listener.seats.values())
        return now + POLL if unsure else inf

    def patrol(self, state: State, now: float) -> str | None:
        """Do the chores of once a second. Return why the launch must fail, if it must."""
        for rank in state.ranks(*_UP, Phase.DRAINING, Phase.STOPPING):
            self._addresses.release_closed(rank)
            self._addresses.release_abandoned(rank)
            for seat in self._addresses.seats_of(rank):
                if seat.accepts:
                    seat.dismiss_visitor()  # Only now, so that a server which answers it meets no closed connection.
        if state.stopping or not self.steers:
            return None
        return self._faults.check_overdue([rank for rank in state.ranks(*_UP) if not self._serves(rank)], state, now)

    def _serves(self, rank: int) -> bool:
        seats = self._addresses.seats_of(rank)
        return bool(seats) and all(seat.accepts for seat in seats)

    def _serving(self, ranks: frozenset[int]) -> frozenset[int]:
        if self.steers:
            return frozenset(filter(self._serves, ranks))
        if self._listen:
            return frozenset(rank for rank in ranks if self._listen.port in self._faults.own_ports(rank))
        if ranks and self._has_base_port:
            ports = set(network.listening_ports().values())
            return frozenset(rank for rank in ranks if self._job_ports.get(rank) in ports)
        return ranks & self._addresses.claimants

    def ready(self, state: State, now: float) -> frozenset[int]:
        """Name the starting workers that now serve."""
        starting, running = state.ranks(Phase.STARTING), state.ranks(Phase.RUNNING)
        all_are_servers = bool(running) and running <= self._addresses.claimants
        if self.port is not None or all_are_servers:
            return self._serving(starting)
        return frozenset(rank for rank in starting if now >= state.slots[rank].since + _ASSUMED_START_UP)

    def drained(self, state: State, now: float) -> frozenset[int]:
        """Name the draining workers that have accepted all they will, and have had time to read those requests."""
        drained = set()
        for rank in state.ranks(Phase.DRAINING):
            seats = self._addresses.seats_of(rank)
            for seat in seats:
                if not seat.is_idle and (seat.accepts or seat.waiting() > 1):
                    seat.busy_at = now
            if all(now >= seat.busy_at + SETTLE for seat in seats):
                drained.add(rank)
        return frozenset(drained)

    def all_serve(self, state: State) -> bool:
        """Tell whether every worker really accepts connections. A socket that is only bound proves nothing."""
        return not state.stopping and state.steady and self._serving(state.wanted) == state.wanted
