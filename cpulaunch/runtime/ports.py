"""Connect the lifecycle to the workers' ports: who serves, who gets connections, and who has drained."""

import socket
from math import inf

from cpulaunch.core.lifecycle import POLL, SETTLE, Phase, State
from cpulaunch.core.model import Address
from cpulaunch.host import network
from cpulaunch.runtime.addresses import Addresses
from cpulaunch.runtime.console import Console
from cpulaunch.runtime.family import Family
from cpulaunch.runtime.handoff import Handoff
from cpulaunch.runtime.loop import Loop
from cpulaunch.runtime.port_faults import PortFaults
from cpulaunch.runtime.settings import Settings

# Without a port nothing shows that a worker is ready, so a replacement gets this long before the next one goes.
_ASSUMED_START_UP = 0.5
_SEARCH_INTERVAL = 0.25
_UP = Phase.STARTING, Phase.RUNNING


class Ports:
    """`--listen`, `--base-port`, or whatever the workers bind."""

    def __init__(self, settings: Settings, loop: Loop, console: Console, family: Family) -> None:
        self._base_port = settings.base_port
        self._console = console
        self._addresses = Addresses(settings.listen, console, family)
        self._faults = PortFaults(settings, self._addresses, console, family)
        self._next_search = 0.0
        self._announced = False
        self._handoff: Handoff | None = None
        if settings.lends_sockets:
            try:
                self._handoff = Handoff(loop, self._addresses.lend, self._addresses.release_closed)
            except OSError as error:
                console.warn(f"workers cannot be handed a port: no Unix socket ({error.strerror}); use --base-port")

    @property
    def listen(self) -> Address | None:
        return self._addresses.listen

    @property
    def port(self) -> int | None:
        """The port on which a client finds the first worker, if the launcher knows one."""
        if self.listen:
            return self.listen.port
        return next((endpoint.port for endpoint in self._addresses.listeners), self._base_port)

    @property
    def steers(self) -> bool:
        return bool(self._addresses.listeners)

    def hold(self, first_rank: int) -> None:
        """Take the port of `--listen`, before anything says that it is open."""
        for listener in self._addresses.listeners.values():
            listener.seat_for(first_rank)

    def admit(self, rank: int) -> tuple[socket.socket | None, dict[str, str]]:
        """Return the socket of `--listen` and the variables for a worker that is about to start."""
        self._faults.forget(rank)
        listen_port = self.listen.port if self.listen else None
        variables = self._handoff.variables_for(rank, listen_port) if self._handoff else {}
        return self._addresses.listen_socket(rank), variables

    def ended(self, rank: int, status: int, state: State) -> None:
        if not self._serves(rank):
            self._faults.explain_failure(rank, status, state)
        self._addresses.vacate(rank)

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
        self._addresses.close_empty(stopping=state.stop_deadline is not None)

    def look(self, state: State, now: float) -> None:
        """See who has begun to accept connections."""
        up = state.ranks(*_UP)
        for listener in self._addresses.listeners.values():
            for rank, seat in listener.seats.items():
                if rank in up and seat.taken and not seat.accepts:
                    listener.look(seat)
        if self.listen and self.steers and now >= self._next_search and not self._addresses.anyone_served:
            self._next_search = now + _SEARCH_INTERVAL
            self._faults.yield_to_own_sockets(up)
        if not self._announced and (self.listen or self.steers) and self.all_serve(state):
            self._announced = True
            where = self.listen or " and ".join(map(str, self._addresses.listeners))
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
        if state.stop_deadline is not None or not self.steers:
            return None
        return self._faults.check_overdue([rank for rank in state.ranks(*_UP) if not self._serves(rank)], state, now)

    def _serves(self, rank: int) -> bool:
        seats = self._addresses.seats_of(rank)
        return bool(seats) and all(seat.accepts for seat in seats)

    def _serving(self, ranks: frozenset[int]) -> frozenset[int]:
        if self.steers:
            return frozenset(filter(self._serves, ranks))
        if self.listen:
            return frozenset(rank for rank in ranks if self.listen.port in self._faults.own_ports(rank))
        if ranks and self._base_port is not None:
            ports = set(network.listening_ports().values())
            return frozenset(rank for rank in ranks if self._base_port + rank in ports)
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
            seats = [seat for seat in self._addresses.seats_of(rank) if seat.proven]
            for seat in seats:
                if not seat.is_idle and (seat.accepts or seat.waiting() > 1):
                    seat.busy_at = now
            if all(now >= seat.busy_at + SETTLE for seat in seats):
                drained.add(rank)
        return frozenset(drained)

    def all_serve(self, state: State) -> bool:
        """Tell whether every worker really accepts connections. A socket that is only bound proves nothing."""
        return state.stop_deadline is None and state.steady and self._serving(state.wanted) == state.wanted
