"""Work out why a worker does not serve on the launch's port, and say what to do about it."""

import re
import signal
from collections.abc import Iterable

from cpulaunch.console import Console
from cpulaunch.core.supervision import Phase, State
from cpulaunch.host import network, processes
from cpulaunch.jobs.settings import Settings
from cpulaunch.serving.addresses import Addresses
from cpulaunch.serving.worker_processes import WorkerProcesses

_NOT_ABOUT_A_PORT = 0, 128 + signal.SIGKILL, 128 + signal.SIGTERM, 128 + signal.SIGINT
_IDLE_TICKS = 2  # of CPU time between two patrols, in hundredths of a second
_IDLE_PATROLS = 2
# Where the kernel keeps a thread that waits for time to pass or for another process, rather than for a client.
_LOADING_WAITS = re.compile(rb"nanosleep|pipe|partner")


class PortFaults:
    """Looks at which ports the workers listen on by themselves."""

    def __init__(
        self, settings: Settings, addresses: Addresses, console: Console, descendants: WorkerProcesses
    ) -> None:
        self._has_base_port = settings.serving.base_port is not None
        self._timeout = settings.policy.ready_timeout
        self._addresses = addresses
        self._console = console
        self._descendants = descendants
        self._explained = False
        self._named: set[int] = set()
        self._idle: dict[int, tuple[int, int]] = {}  # by rank: CPU ticks at the last patrol, and idle patrols in a row

    def forget(self, rank: int) -> None:
        self._named.discard(rank)
        self._idle.pop(rank, None)

    def _own_listeners(self, ranks: Iterable[int]) -> dict[int, dict[int, set[int]]]:
        """Return the ports that are not the launcher's, by rank and pid."""
        ours = {inode for listener in self._addresses.listeners.values() for inode in listener.inodes}
        others = {inode: port for inode, port in network.listening_ports().items() if inode not in ours}
        found: dict[int, dict[int, set[int]]] = {}
        if not others:
            return found
        self._descendants.refresh()
        for rank in ranks:
            for pid in self._descendants.pids_of(rank):
                if ports := network.listeners_in(pid, others):
                    found.setdefault(rank, {})[pid] = ports
        return found

    def own_ports(self, rank: int) -> set[int]:
        return set().union(*self._own_listeners([rank]).get(rank, {}).values())

    def yield_to_own_sockets(self, ranks: Iterable[int]) -> None:
        """A server that sets SO_REUSEPORT in native code binds the port beside the launcher, and never takes fd 3."""
        listen = self._addresses.listen
        for rank, by_pid in self._own_listeners(ranks).items():
            if listen and any(listen.port in ports for ports in by_pid.values()):
                self._addresses.step_aside()
                self._console.warn(
                    f"worker {rank} binds port {listen.port} by itself, so the kernel spreads the connections, and "
                    "those that wait for a worker when it ends are lost; this server needs no --listen"
                )
                return

    def explain_failure(self, rank: int, status: int, state: State) -> str | None:
        """Return the remedy, once, when a worker that never served fails and a taken port may be why."""
        expected = state.stopping or state.slots[rank].phase in (Phase.DRAINING, Phase.STOPPING)
        if self._explained or expected or self._has_base_port or status in _NOT_ABOUT_A_PORT:
            return None
        listen = self._addresses.listen
        siblings = self._own_listeners(state.ranks(Phase.STARTING, Phase.RUNNING) - {rank})
        if siblings:
            sibling = min(siblings)
            port = min(min(ports) for ports in siblings[sibling].values())
            cause = f"worker {sibling} holds port {port}, and worker {rank} may have failed for want of it"
            remedy = f"--listen :{port} shares it among servers that are in Python or take fd 3"
        elif listen and self._addresses.listeners and not self._addresses.anyone_served:
            cause = f"worker {rank} never took its socket, and if it found port {listen.port} in use, --listen holds it"
            remedy = "a server that the Python hook cannot reach must take fd 3"
        else:
            return None
        self._explained = True
        return f"{cause}; {remedy}, and --base-port gives each worker a port of its own"

    def check_overdue(self, unready: Iterable[int], state: State, now: float) -> str | None:
        """Name the workers that are late to serve. Return the fault of one that plainly never will."""
        listen = self._addresses.listen
        overdue = sorted(rank for rank in unready if now >= state.slots[rank].spawned + self._timeout)
        if not overdue:
            return None
        elsewhere = self._own_listeners(overdue) if listen else {}
        for rank in overdue:
            ports = sorted(set().union(*elsewhere.get(rank, {}).values()))
            if listen and ports and self._only_waits_for_clients(rank, elsewhere[rank]):
                return (
                    f"worker {rank} serves on port {ports[0]} and never took its socket on {listen}; give --listen "
                    "that port, or have the server take fd 3 (if it was still loading, raise --ready-timeout)"
                )
            if rank not in self._named:
                self._named.add(rank)
                self._warn_overdue(rank, ports)
        return None

    def _warn_overdue(self, rank: int, ports: list[int]) -> None:
        listen = self._addresses.listen
        where = listen or next(iter(self._addresses.listeners))
        instead = f" (it listens on port {ports[0]})" if ports else ""
        remedy = "have it bind that port from Python, or take fd 3" if listen else "see why it does not bind that port"
        self._console.warn(
            f"worker {rank} accepts no connection on {where} after {self._timeout:g} s{instead}, and gets none until "
            f"it does; if it is still loading, raise --ready-timeout; otherwise {remedy}"
        )

    def _only_waits_for_clients(self, rank: int, listening: Iterable[int]) -> bool:
        """A model that is still loading may have a metrics port open, but it computes, reads or sleeps meanwhile."""
        ticks = sum(map(processes.cpu_ticks, self._descendants.pids_of(rank)))
        before, idle_patrols = self._idle.get(rank, (ticks, -1))
        idle = ticks - before <= _IDLE_TICKS and not any(map(_seems_to_load, listening))
        self._idle[rank] = ticks, idle_patrols + 1 if idle else 0
        return self._idle[rank][1] >= _IDLE_PATROLS


def _seems_to_load(pid: int) -> bool:
    return any(place is None or _LOADING_WAITS.search(place) for place in processes.waits(pid))
