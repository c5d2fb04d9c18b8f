"""The supervisor's one view of the workers' ports: who serves, who gets connections, and who has drained."""

import socket
from collections.abc import Mapping
from math import inf

from cpulaunch.console import Console
from cpulaunch.core.supervision import LEAVING, POLL, SETTLE, UP, Phase, SlotId, State, Traffic
from cpulaunch.hook import protocol
from cpulaunch.jobs.job import Job, Prepared
from cpulaunch.linux.loop import Loop
from cpulaunch.serving.addresses import Addresses
from cpulaunch.serving.faults import PortFaults
from cpulaunch.serving.handoff import Handoff
from cpulaunch.serving.health import Health
from cpulaunch.serving.listener import Listener, Seat
from cpulaunch.serving.readiness import Readiness
from cpulaunch.serving.stalls import Stalls
from cpulaunch.serving.worker_processes import WorkerProcesses


class Ports:
    """`--listen`, `--base-port`, or whatever the workers bind."""

    def __init__(
        self, prepared: Prepared, addresses: Addresses, loop: Loop, console: Console, descendants: WorkerProcesses
    ) -> None:
        settings = prepared.settings
        self._listen = settings.serving.listen
        self._first_port = next(iter(prepared.started.values())).port
        self._knocks = settings.policy.ready_timeout > 0
        self._console = console
        self._addresses = addresses
        self._health: Health | None = None
        if settings.serving.health:
            self._health = Health(settings.serving, loop, self._addresses, console, descendants)
        self.stalls = Stalls(self._addresses, self._health, console, descendants)
        self.readiness = Readiness(settings, self._addresses, self.stalls, self._health, descendants)
        self._faults = PortFaults(settings, self._addresses, self._health, console, descendants)
        self._announced = ""
        self._handoff: Handoff | None = None
        if settings.lends_sockets:
            try:
                self._handoff = Handoff(loop, self._addresses.lend, self._addresses.release_closed)
            except OSError as error:
                console.warn(f"workers cannot be handed a port: no Unix socket ({error.strerror}); use --base-port")

    def open(self) -> None:
        """Start what stands in front of the workers. Here that is the kernel, which needs no looking after."""

    def adopt(self, prepared: Prepared) -> None:
        """Have it follow a new plan."""

    def close(self) -> None:
        """End it."""

    def traffic(self) -> Traffic | None:
        """Only a balancer sees requests."""
        return None

    @property
    def port(self) -> int | None:
        """The port on which a client finds the first worker, if the launcher knows one."""
        shared = [endpoint.port for endpoint in self._addresses.listeners]
        return self._first_port or min(shared, default=None)

    @property
    def steers(self) -> bool:
        return bool(self._addresses.listeners)

    @property
    def can_overlap(self) -> bool:
        """Whether a successor can serve on its predecessor's port."""
        return bool(self._listen or self._addresses.holders)

    @property
    def sees_readiness(self) -> bool:
        return self.readiness.expects_ports or bool(self._addresses.holders)

    def waiting_for(self, key: SlotId) -> int | None:
        seats = self._addresses.seats_of(key)
        return sum(seat.waiting() for seat in seats) if seats else None

    def last_health(self, key: SlotId) -> str | None:
        return self._health.last_answer(key) if self._health else None

    def admit(self, key: SlotId, job: Job) -> tuple[socket.socket | None, dict[str, str]]:
        """Return the socket of `--listen` and the variables for a worker that is about to start."""
        self.readiness.admit(key, job)
        hook = protocol.settings_in(job.environ).replace(listen_port=self._listen.port if self._listen else 0)
        variables = {protocol.VARIABLE: self._handoff.admit(key, hook).encode()} if self._handoff else {}
        return self._addresses.listen_socket(key), variables

    def ended(self, key: SlotId, status: int, state: State) -> str | None:
        """Note a worker's end. Return what to tell the user if a port may have caused it."""
        advice = self._faults.explain_failure(key, status, state)
        self._addresses.vacate(key)
        for part in self._faults, self.stalls, self.readiness, self._health, self._handoff:
            if part:
                part.forget(key)
        return advice

    def paused(self, seconds: float) -> None:
        if self._health:
            self._health.postpone(seconds)

    def follow(self, state: State) -> None:
        """Steer new connections to the workers that serve."""
        for listener in self._addresses.listeners.values():
            listener.steer(self._targets(listener, state))
            for key in list(listener.seats):
                if key not in state.slots or state.slots[key].phase is Phase.DONE:
                    self._warn_of_lost(listener.seats[key])
                    listener.discard(key)
        self._addresses.close_empty(stopping=state.stopping)

    def _warn_of_lost(self, seat: Seat) -> None:
        if seat.proven and seat.waiting() > 1:  # One may be the launcher's own.
            message = f"a worker has ended with {seat.waiting()} connections still waiting for it, which are lost"
            self._console.warn(f"{message}; --restart keeps them for a successor, and a longer --grace drains more")

    def _targets(self, listener: Listener, state: State) -> set[SlotId]:
        # With nobody serving, connections wait where a worker has served before, or else at the gate.
        coming = state.ids(Phase.WAITING, *UP)
        expected = {key for key, seat in listener.seats.items() if key in coming and seat.proven and not seat.abandoned}
        return self._accepting(listener.seats, state) or expected

    def _accepting(self, seats: Mapping[SlotId, Seat], state: State) -> set[SlotId]:
        """Choose the workers that should get new clients."""
        up = state.ids(*UP)
        accepting = {key for key, seat in seats.items() if key in up and seat.accepts}
        if self._health:
            accepting = set(filter(self._health.is_healthy, accepting))
        # A successor gets none while it can still be taken away, unless it is the only one that accepts.
        settled = {key for key in accepting if state.slots[key].replaces is None} or accepting
        for key in settled:
            seats[key].proven = True
        return {key for key in settled if not self.stalls.is_passed_over(key)} or settled

    def look(self, state: State, now: float) -> dict[SlotId, str]:
        """See who has begun to accept connections, and ask after their health. Return the hung, with the evidence."""
        up = state.ids(*UP)
        for listener in self._addresses.listeners.values():
            for key, seat in listener.seats.items():
                if key in up and seat.taken and not seat.accepts:
                    listener.look(seat, knock=self._knocks)
        self._faults.yield_to_own_sockets(state, now)
        return self._health.look(state, now) if self._health else {}

    def next_look(self, state: State, now: float) -> float:
        listeners = self._addresses.listeners.values()
        unsure = any(seat.taken and not seat.accepts for listener in listeners for seat in listener.seats.values())
        next_check = self._health.next_look() if self._health else inf
        return min(now + POLL if unsure else inf, next_check, self.readiness.next_look(state, now))

    def announce(self, state: State) -> None:
        """Say when all workers serve, once for each set of addresses."""
        where = str(self._listen or " and ".join(map(str, self._addresses.listeners)))
        if where and where != self._announced and state.change is None and state.all_serve:
            self._announced = where
            who = "the worker serves" if len(state.wanted) == 1 else f"all {len(state.wanted)} workers serve"
            self._console.say(f"{who} on {where}", "serving")

    def patrol(self, state: State, now: float) -> str | None:
        """Do the chores of once a second. Return why the launch must fail, if it must."""
        for key in state.ids(*UP, *LEAVING):
            self._addresses.release_closed(key)
            self._addresses.discard_abandoned(key)
            for seat in self._addresses.seats_of(key):
                if seat.accepts:
                    seat.dismiss_visitor()  # Only now, so that a server which answers it meets no closed connection.
        if state.stopping:
            return None
        self.stalls.patrol(state, now)
        return self._faults.check_overdue(state, now)

    def drains(self, state: State, now: float) -> tuple[frozenset[SlotId], frozenset[SlotId]]:
        """Name the draining workers that are done and have had time to read their requests, and those that progress."""
        drained, progressing = set(), set()
        for key in state.ids(Phase.DRAINING):
            seats = self._addresses.seats_of(key)
            for seat in seats:
                waiting = seat.waiting()
                if waiting < seat.last_queue:
                    progressing.add(key)
                seat.last_queue = waiting
                only_our_visitor = not seat.accepts and waiting <= 1
                if not seat.is_idle and not only_our_visitor:
                    seat.busy_at = now
            if all(now >= seat.busy_at + SETTLE for seat in seats):
                drained.add(key)
        return frozenset(drained), frozenset(progressing)
