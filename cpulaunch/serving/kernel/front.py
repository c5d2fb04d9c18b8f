"""The kernel as the front: each worker has a socket on the one port, and a filter chooses among them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from cpulaunch.console import Console
from cpulaunch.core.model import counted
from cpulaunch.core.supervision import SETTLE, UP, Phase, SlotId, State
from cpulaunch.jobs.job import Prepared
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.linux.loop import Loop
from cpulaunch.serving import client_affinity
from cpulaunch.serving.readiness import judge
from cpulaunch.serving.sockets.addresses import Addresses

if TYPE_CHECKING:
    from cpulaunch.serving.kernel.load_steering import LoadSteering
    from cpulaunch.serving.sockets.listener import Listener, Seat


class SteeredFront:
    """Serves the port of `--listen`, or those that the workers turn out to have in common."""

    def __init__(self, prepared: Prepared, addresses: Addresses, loop: Loop, console: Console) -> None:
        self._loop = loop
        self._by_load: LoadSteering | None = None
        self._addresses = addresses
        self._console = console
        self._keeps_clients = prepared.settings.serving.balance == "clients"
        self._base_port = prepared.settings.serving.base_port
        self._named: list[Listener] = []  # one for each address that the host of --listen has
        self._asked_for: dict[SlotId, list[Endpoint]] = defaultdict(list)
        self._unanswered: dict[SlotId, int] = {}
        self.endpoint: Endpoint | None = None
        if prepared.settings.serving.listen:
            from cpulaunch.serving.sockets.named import open_named  # A launch with no server starts sooner without it.

            self._named = open_named(prepared, console.warn)
            self.endpoint = self._named[0].endpoint
            addresses.listeners[self.endpoint] = self._named[0]

    def add(self, key: SlotId, wanted: Endpoint | None = None) -> "Seat | None":
        """A worker that binds two addresses, as for localhost, gets two if the name has them."""
        if not self._named:
            return None
        asked = self._asked_for[key]
        if wanted is None:
            asked.clear()
        elif wanted not in asked:
            asked.append(wanted)
        listener = self._named[min(asked.index(wanted), len(self._named) - 1) if wanted else 0]
        self._addresses.listeners[listener.endpoint] = listener
        return listener.seat_for(key)

    def private_port(self, key: SlotId) -> int:
        raise NotImplementedError("the kernel cannot forward to another port")

    def ended(self, key: SlotId) -> None:
        """Its seats show that."""

    def steer(self, state: State, verdicts: Mapping[SlotId, judge.Verdict]) -> None:
        """With nobody serving, connections wait where a worker has served before, or else at the gate."""
        coming = state.ids(Phase.WAITING, *UP)
        for listener in self._addresses.listeners.values():
            seats = {key: seat for key, seat in listener.seats.items() if key in coming}
            accepting = {key: verdicts[key] for key, seat in seats.items() if seat.probe.accepted}
            chosen = judge.receivers(accepting)
            if self._keeps_clients:
                by_rank = client_affinity.worker_of_each_rank(state, accepting)
                listener.steer_clients(by_rank)
                chosen = set(by_rank)
            for key in chosen:
                seats[key].proven = True
            listener.steer(chosen or {key for key, seat in seats.items() if seat.proven and not seat.abandoned})
        self._addresses.close_empty(kept=() if state.stopping else [one.endpoint for one in self._named])
        self._steer_by_load()

    def _steer_by_load(self) -> None:
        shared = [one for one in self._addresses.listeners.values() if len(one.target_seats()) > 1]
        shared = [one for one in shared if not (one.is_for_metrics or self._keeps_clients)]
        if shared and not self._by_load:
            from cpulaunch.serving.kernel.load_steering import LoadSteering  # Other launches start sooner without it.

            self._by_load = LoadSteering(self._loop, self._console, self._addresses.descendants)
        if self._by_load:
            self._by_load.follow(shared)

    def drain(self, state: State, now: float) -> frozenset[SlotId]:
        """A worker has drained when its queue is empty, and it has answered the requests that it had by then."""
        emptied = {}
        queues = [one for one in self._addresses.listeners.values() if one.has_one_queue and state.stopping]
        is_queued = [one.turn_clients_away() for one in queues]
        for key in state.ids(Phase.DRAINING):
            seats = self._addresses.seats_of(key)
            for seat in seats:
                launchers_own = 0 if seat.probe.accepted else 1
                if any(is_queued) or seat.waiting() > launchers_own:
                    seat.busy_at = now
            emptied[key] = max([state.slots[key].since, *(seat.busy_at for seat in seats)]) + SETTLE
        ago = {key: now - moment for key, moment in emptied.items() if now >= moment}
        watched = emptied.keys() | state.ids(Phase.STOPPING) & self._unanswered.keys()
        ports = {endpoint.port for endpoint, one in self._addresses.listeners.items() if not one.is_for_metrics} - {0}
        if self._base_port:
            ports |= {self._base_port + state.slots[key].rank for key in watched}
        held = self._addresses.connections_of(watched, ports)
        self._unanswered = {key: count for key in watched if (count := sum(one.has_received for one in held[key]))}
        limits = {key: state.slots[key].deadline - state.slots[key].since for key in ago}
        return frozenset(key for key in ago if not any(judge.is_owed(one, ago[key], limits[key]) for one in held[key]))

    def unanswered(self, key: SlotId) -> int:
        return self._unanswered.get(key, 0)

    def remove(self, key: SlotId) -> None:
        self._asked_for.pop(key, None)
        for listener, seat in self._addresses.places_of(key):
            if seat.proven and (lost := seat.waiting() - seat.own_waiting) > 0:
                message = f"a worker has ended, and so {counted(lost, 'connection')} that waited for it failed"
                self._console.warn(f"{message}; --restart keeps them for a successor, and a longer --grace drains more")
            listener.discard(key)
        self._steer_by_load()

    def load(self) -> None:
        """The kernel sees connections, not requests."""

    def give_way(self, rank: int) -> None:
        self._console.warn(
            f"worker {rank} binds port {self._named[0].endpoint.port} by itself, so the kernel spreads the "
            "connections, and those that wait for a worker when it ends are lost; this server needs no --listen"
        )
        self.close()

    def adopt(self, prepared: Prepared) -> None:
        """The kernel has no CPUs or queue of its own to fit."""

    def patrol(self) -> None:
        """The kernel needs no looking after."""

    def close(self) -> None:
        if self._by_load:
            self._by_load.close()
        for listener in self._addresses.listeners.values():
            listener.close()
        self._addresses.listeners.clear()
        self._named.clear()
