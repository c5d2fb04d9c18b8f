"""Connect the lifecycle to the workers' ports: who gets connections, and who is ready."""

from typing import TYPE_CHECKING

from cpulaunch.core.lifecycle import Phase, State
from cpulaunch.host import processes
from cpulaunch.runtime.console import Console
from cpulaunch.runtime.settings import Settings

if TYPE_CHECKING:
    from cpulaunch.runtime.sockets import Listener

# Without a port nothing shows that a worker is ready, so a replacement gets this long before the next one goes.
_ASSUMED_START_UP = 0.5


class Ports:
    """`--listen`, `--base-port`, or neither."""

    def __init__(self, settings: Settings, console: Console) -> None:
        self._base_port = settings.base_port
        self._listener: Listener | None = None
        self._knocked: set[int] = set()
        self._longest_queue: dict[int, int] = {}
        self.listen = settings.listen
        if settings.listen:
            from cpulaunch.runtime import sockets  # The socket module would slow every other launch.

            self._listener = sockets.Listener(*settings.listen, console.warn)
            self.listen = settings.listen[0], self._listener.port

    def socket_for(self, rank: int, late: bool) -> int | None:
        """Return the listening descriptor for a worker that is about to start."""
        if not self._listener:
            return None
        descriptor = self._listener.open(rank)
        self._longest_queue.pop(rank, None)
        if late and self._listener.is_idle(rank):
            self._listener.knock(rank)
        return descriptor

    def follow(self, state: State) -> None:
        if not self._listener:
            return
        if state.stop_deadline is not None:
            self._listener.refuse()
            self._listener.hand_over(state.ranks(Phase.STOPPING, Phase.DONE))
            return
        serving, present = state.ranks(Phase.RUNNING), state.slots.keys() - state.ranks(Phase.DONE)
        # With nobody serving, connections wait for the workers that are on their way.
        for rank in () if serving else state.ranks(Phase.DRAINING) & state.wanted:
            self._listener.set_aside(rank)
        leaving = {~rank for rank in state.ranks(Phase.DRAINING, Phase.STOPPING)}
        self._listener.route(serving or present & state.wanted, present | leaving)

    def settled(self, state: State, now: float) -> frozenset[int]:
        """Name the starting workers that now serve, and the draining ones that nothing waits for."""
        ranks = state.ranks(Phase.STARTING)
        if self._listener:
            return self._serving(ranks) | frozenset(filter(self._listener.is_idle, state.ranks(Phase.DRAINING)))
        if ranks and self._base_port is not None:
            return self._serving(ranks)
        return frozenset(rank for rank in ranks if now >= state.slots[rank].since + _ASSUMED_START_UP)

    def _serving(self, ranks: frozenset[int]) -> frozenset[int]:
        if listener := self._listener:
            return frozenset(rank for rank in ranks if self._accepts(listener, rank))
        ports = processes.listening_ports()
        return frozenset(rank for rank in ranks if self._base_port is not None and self._base_port + rank in ports)

    def _accepts(self, listener: "Listener", rank: int) -> bool:
        """A busy worker's queue may never be empty, but it gets shorter only when the worker accepts."""
        waiting = listener.waiting(rank)
        longest = self._longest_queue[rank] = max(waiting, self._longest_queue.get(rank, 0))
        return 0 < waiting < longest or listener.is_idle(rank)

    def all_serve(self, state: State) -> bool:
        """Tell whether every worker really accepts connections. A pre-bound socket alone proves nothing."""
        if not state.steady:
            return False
        if self._listener:
            for rank in state.wanted - self._knocked:
                self._listener.knock(rank)
            self._knocked |= state.wanted
        return self._serving(state.wanted) == state.wanted
