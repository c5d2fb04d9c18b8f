"""Work out why a worker does not serve on the launch's port, and say what to do about it."""

import re
import signal
from collections.abc import Iterable

from cpulaunch.console import Console
from cpulaunch.core.supervision import LEAVING, UP, Phase, SlotId, State
from cpulaunch.host import network, processes
from cpulaunch.jobs.settings import Settings
from cpulaunch.serving.addresses import Addresses
from cpulaunch.serving.health import Health
from cpulaunch.serving.worker_processes import WorkerProcesses

_NOT_ABOUT_A_PORT = {128 + number for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)} | {0}
_SEARCH_INTERVAL = 0.25
_IDLE_CPU_SECONDS = 0.025  # between two patrols
_IDLE_PATROLS = 2
# Where the kernel keeps a thread that waits for time to pass or for another process, rather than for a client.
_LOADING_WAITS = re.compile(rb"nanosleep|pipe|partner")


class PortFaults:
    """Looks at which ports the workers listen on by themselves."""

    def __init__(
        self,
        settings: Settings,
        addresses: Addresses,
        health: Health | None,
        console: Console,
        descendants: WorkerProcesses,
    ) -> None:
        self._listen = settings.serving.listen
        self._has_base_port = settings.serving.base_port is not None
        self._is_balanced = settings.serving.balances_requests
        self._timeout = settings.policy.ready_timeout
        self._addresses = addresses
        self._health = health
        self._console = console
        self._descendants = descendants
        self._next_search = 0.0
        self._explained = False
        self._fault: str | None = None
        self._named: set[SlotId] = set()
        self._idle: dict[SlotId, tuple[float, int]] = {}  # CPU time at the last patrol, and idle patrols in a row

    def forget(self, key: SlotId) -> None:
        self._named.discard(key)
        self._idle.pop(key, None)

    def _own_ports(self, keys: Iterable[SlotId]) -> dict[SlotId, list[int]]:
        found = self._addresses.own_endpoints(keys)
        return {key: sorted(endpoint.port for endpoint in endpoints) for key, endpoints in found.items()}

    def yield_to_own_sockets(self, state: State, now: float) -> None:
        """A server that sets SO_REUSEPORT in native code binds the port beside the launcher, and never takes fd 3."""
        if not (self._listen and self._addresses.listen_is_held) or self._addresses.anyone_accepted:
            return
        if now < self._next_search:
            return
        self._next_search = now + _SEARCH_INTERVAL
        for key, ports in self._own_ports(state.ids(*UP)).items():
            if self._listen.port in ports and self._is_balanced:
                self._fault = (
                    f"worker {state.slots[key].rank} binds port {self._listen.port} by itself, as granian and gRPC "
                    "do, so HAProxy cannot stand in front of it; leave out --balance requests"
                )
            elif self._listen.port in ports:
                self._addresses.step_aside()
                self._console.warn(
                    f"worker {state.slots[key].rank} binds port {self._listen.port} by itself, so the kernel "
                    "spreads the connections, and those that wait for a worker when it ends are lost; "
                    "this server needs no --listen"
                )
                return

    def explain_failure(self, key: SlotId, status: int, state: State) -> str | None:
        """Return the remedy when a worker fails and a port may be why: once, and for each change that it stops."""
        slot, seats = state.slots[key], self._addresses.seats_of(key)
        expected = state.stopping or slot.phase in LEAVING or status in _NOT_ABOUT_A_PORT
        if expected or (self._explained and not slot.on_trial):
            return None
        if any(seat.visitor and (seat.accepts or seat.is_idle) for seat in seats):
            self._explained = True
            return (
                f"worker {slot.rank} failed just after the empty connection by which the launcher sees that it "
                "serves; --ready-timeout 0 leaves that out"
            )
        if any(seat.accepts for seat in seats) or (self._has_base_port and slot.replaces is None):
            return None
        advice = self._taken_port(key, state)
        self._explained |= advice is not None
        return advice

    def _taken_port(self, key: SlotId, state: State) -> str | None:
        slot, siblings = state.slots[key], self._own_ports(state.ids(*UP) - {key})
        if slot.replaces is not None:
            if slot.replaces not in siblings or slot.replaces in self._addresses.claimants:
                return None
            port = siblings[slot.replaces][0]
            return f"the old worker {slot.rank} holds port {port}; if the new one needs that, use --replace stop-first"
        if slot.late and len(state.wanted) > 1:
            return None  # Workers of this program have run side by side already.
        if siblings:
            port = siblings[min(siblings)][0]
            holder = state.slots[min(siblings)].rank
            cause = f"worker {holder} holds port {port}, and worker {slot.rank} may have failed for want of it"
            remedy = f"--listen :{port} shares it among servers that are in Python or take fd 3"
        elif self._listen and self._addresses.listen_is_held and not self._addresses.anyone_accepted:
            port = self._listen.port
            cause = f"worker {slot.rank} never took its socket, and if it found port {port} in use, --listen holds it"
            remedy = "a server that the Python hook cannot reach must take fd 3"
        else:
            return None
        return f"{cause}; {remedy}, and --base-port gives each worker a port of its own"

    def check_overdue(self, state: State, now: float) -> str | None:
        """Name the workers that are late to serve. Return the fault of one that plainly never will."""
        if self._fault:
            return self._fault
        overdue = []
        for key in sorted(state.ids(*UP) - state.serving):
            slot = state.slots[key]
            has_served = slot.phase is Phase.RUNNING and (self._health or self._addresses.seats_of(key))
            a_change_judges_it = slot.on_trial and state.change is not None
            has_no_port = not (self._health or self._has_base_port or self._listen or self._addresses.listeners)
            if now >= slot.spawned + self._timeout and not (has_served or a_change_judges_it or has_no_port):
                overdue.append(key)
        unheard = [key for key in overdue if not any(seat.accepts for seat in self._addresses.seats_of(key))]
        elsewhere = self._own_ports(unheard) if unheard and self._addresses.listen_is_held else {}
        for key in overdue:
            rank, ports = state.slots[key].rank, elsewhere.get(key)
            if ports and not self._addresses.anyone_accepted and self._only_waits_for_clients(key):
                return (
                    f"worker {rank} serves on port {ports[0]} and never took its socket on {self._listen}; give "
                    "--listen that port, or have the server take fd 3 (if it was still loading, raise --ready-timeout)"
                )
            if key not in self._named:
                self._named.add(key)
                self._console.warn(self._why_overdue(key, rank, ports), "not-ready", rank)
        return None

    def _why_overdue(self, key: SlotId, rank: int, own_ports: list[int] | None) -> str:
        waited, if_loading = f"after {self._timeout:g} s", "if it is still loading, raise --ready-timeout"
        accepts = any(seat.accepts for seat in self._addresses.seats_of(key))
        if self._health and (accepts or not self._addresses.listeners):
            return f"worker {rank} is not ready {waited}: {self._health.last_answer(key)}; {if_loading}"
        if not self._addresses.listeners:
            return f"worker {rank} does not listen on its port {waited}; {if_loading}"
        where = self._listen or next(iter(self._addresses.listeners))
        instead = f" (it listens on port {own_ports[0]})" if own_ports else ""
        remedy = "have it bind that port from Python, or take fd 3" if self._listen else "see why it does not bind it"
        return (
            f"worker {rank} accepts no connection on {where} {waited}{instead}, and gets none until it does; "
            f"{if_loading}; otherwise {remedy}"
        )

    def _only_waits_for_clients(self, key: SlotId) -> bool:
        """A model that is still loading may have a metrics port open, but it computes, reads or sleeps meanwhile."""
        pids, listening = self._descendants.pids_of(key), network.listening_sockets().keys() - self._addresses.inodes
        servers = [pid for pid in pids if not listening.isdisjoint(network.visible_sockets(pid))]
        seconds = sum(map(processes.cpu_seconds, pids))
        before, idle_patrols = self._idle.get(key, (seconds, -1))
        idle = seconds - before <= _IDLE_CPU_SECONDS and not any(map(_seems_to_load, servers))
        self._idle[key] = seconds, idle_patrols + 1 if idle else 0
        return self._idle[key][1] >= _IDLE_PATROLS


def _seems_to_load(pid: int) -> bool:
    return any(place is None or _LOADING_WAITS.search(place) for place in processes.waits(pid))
