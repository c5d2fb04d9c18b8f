"""The kernel as the front: each worker has a socket on the one port, and a filter chooses among them."""

from collections import defaultdict
from collections.abc import Mapping

from cpulaunch.console import Console
from cpulaunch.core.model import counted
from cpulaunch.core.supervision import UP, Phase, SlotId, State
from cpulaunch.jobs.job import Prepared
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.linux.loop import Loop
from cpulaunch.serving import client_affinity, draining
from cpulaunch.serving.kernel.load_steering import LoadSteering
from cpulaunch.serving.readiness import judge
from cpulaunch.serving.sockets.addresses import Addresses
from cpulaunch.serving.sockets.named import open_named
from cpulaunch.serving.sockets.shared_queue import SharedQueue
from cpulaunch.serving.sockets.steered_port import SteeredPort
from cpulaunch.serving.sockets.worker_socket import WorkerSocket


class KernelFront:
    """Serves the port of `--listen`, or those that the workers turn out to have in common."""

    def __init__(self, prepared: Prepared, addresses: Addresses, loop: Loop, console: Console) -> None:
        self._by_load = LoadSteering(loop, console, addresses.descendants)
        self._addresses = addresses
        self._console = console
        self._keeps_clients = prepared.settings.serving.balance == "clients"
        self._needs_answer = prepared.settings.serving.request is not None  # before a restarted worker gets clients
        self._base_port = prepared.settings.serving.base_port
        self._named = open_named(prepared, console.warn) if prepared.settings.serving.listen else []
        self._asked_for: dict[SlotId, list[Endpoint]] = defaultdict(list)
        self._unanswered: dict[SlotId, int] = {}
        self.endpoint = self._named[0].endpoint if self._named else None
        if self.endpoint:
            addresses.for_clients[self.endpoint] = self._named[0]

    def socket_for(self, key: SlotId, wanted: Endpoint | None = None) -> WorkerSocket | None:
        """Return the slot's socket. A worker that binds two addresses, as for localhost, gets two if the name has."""
        if not self._named:
            return None
        asked = self._asked_for[key]
        if wanted is None:
            asked.clear()
        elif wanted not in asked:
            asked.append(wanted)
        port = self._named[min(asked.index(wanted), len(self._named) - 1) if wanted else 0]
        self._addresses.for_clients[port.endpoint] = port
        return port.socket_for(key)

    def steer(self, state: State, verdicts: Mapping[SlotId, judge.Verdict]) -> None:
        """Steer each port. With nobody serving, connections wait on the sockets where a worker has served before."""
        coming = state.ids(Phase.WAITING, *UP)
        for public in self._addresses.for_clients.values() if state.stopping else ():
            public.turn_clients_away()
        for port in [port for port in self._addresses.ports if isinstance(port, SteeredPort)]:
            sockets = {key: one for key, one in port.sockets.items() if key in coming}
            accepting = {key: verdicts[key] for key, one in sockets.items() if one.probe.accepted}
            chosen = judge.receivers(accepting)
            if self._keeps_clients:
                by_rank = client_affinity.worker_of_each_rank(state, accepting)
                port.steer_clients(by_rank)
                chosen = set(by_rank)
            for key in chosen:
                sockets[key].has_served = True
            waiting_rooms = {key for key, one in sockets.items() if one.has_served and not one.abandoned}
            port.steer(chosen or (waiting_rooms & state.ids(Phase.RUNNING) if self._needs_answer else waiting_rooms))
        self._addresses.close_empty(kept=() if state.stopping else self._named)
        self._steer_by_load()

    def _steer_by_load(self) -> None:
        ports = () if self._keeps_clients else self._addresses.for_clients.values()
        self._by_load.follow([one for one in ports if isinstance(one, SteeredPort) and len(one.target_sockets()) > 1])

    def drain(self, state: State, now: float) -> frozenset[SlotId]:
        """Return the workers that draining.py wants signalled."""
        leaving = state.ids(Phase.DRAINING)
        watched = leaving | state.ids(Phase.STOPPING) & self._unanswered.keys()
        held = self._addresses.connections_of(watched, self._port_numbers(state, watched))
        counts = {key: sum(one.has_received for one in held[key].connections) for key in watched}
        self._unanswered = {key: count for key, count in counts.items() if count}
        return frozenset(key for key in leaving if draining.is_done(self._progress(state, key, now), held[key]))

    def _port_numbers(self, state: State, keys: frozenset[SlotId]) -> set[int]:
        """Return the ports to drain. In a stop, a port that a worker has opened unseen may be no server's at all."""
        if self._base_port:
            return {self._base_port + state.slots[key].rank for key in keys}
        if self._addresses.for_clients or state.stopping:
            return {endpoint.port for endpoint in self._addresses.for_clients} - {0}
        return {own.endpoint.port for ports in self._addresses.own_ports(keys).values() for own in ports}

    def _progress(self, state: State, key: SlotId, now: float) -> draining.Drain:
        slot, sockets = state.slots[key], self._addresses.lasting_sockets_of(key)
        shared = (port for port in self._addresses.ports if isinstance(port, SharedQueue) and state.stopping)
        is_queued = any(port.turn_clients_away() for port in shared)
        for one in sockets:
            launchers_own = 0 if one.probe.accepted else 1
            if is_queued or one.waiting() > launchers_own:
                one.busy_at = now
        emptied = max([slot.since, *(one.busy_at for one in sockets)])
        limit = state.policy.stop_wait if state.stopping else slot.deadline - slot.since
        return draining.Drain(now - slot.since, now - emptied, limit, state.stopping)

    def unanswered(self, key: SlotId) -> int:
        return self._unanswered.get(key, 0)

    def remove(self, key: SlotId) -> None:
        self._asked_for.pop(key, None)
        for port in self._addresses.ports_of(key):
            lent = port.sockets[key]
            if lent.has_served and (lost := lent.waiting() - lent.own_waiting) > 0:
                message = f"a worker has ended, and so {counted(lost, 'connection')} that waited for it failed"
                self._console.warn(
                    f"{message}; --restart keeps such connections for the next worker, "
                    "and --grace 60 waits longer for them"
                )
            port.discard(key)
        self._steer_by_load()

    def on_native_bind(self, rank: int) -> None:
        self._console.warn(
            f"worker {rank} binds port {self._named[0].endpoint.port} by itself, so the kernel spreads the "
            "connections, and those that wait for a worker when it ends are lost; this server needs no --listen"
        )
        self.close()

    def close(self) -> None:
        self._by_load.close()
        for port in self._addresses.ports:
            port.close()
        self._addresses.close_empty()
        self._named.clear()
