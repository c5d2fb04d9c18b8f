"""What the supervisor needs of a launch that feeds work to its workers, as `map` does."""

from collections.abc import Callable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from typing import Protocol

from cpulaunch.core.supervision import SlotId, State
from cpulaunch.linux.loop import Loop
from cpulaunch.supervisor.output.output import Output
from cpulaunch.supervisor.rules.events import Event, Exit, Report


class Feeder(Protocol):
    """Owns the workers' standard input and output. It decides which workers start again, and when the launch ends."""

    def connect(self, key: SlotId, rank: int, descriptors: dict[int, int]) -> None:
        """Add a new worker's standard input and output to `descriptors`."""

    @property
    def answering(self) -> frozenset[SlotId]:
        """The workers that have answered something, and so have loaded."""

    def held(self, state: State) -> frozenset[int]:
        """Return the ranks that are not to start, since they would have nothing to do."""

    def look(self, state: State, paused: AbstractSet[SlotId]) -> Iterator[Event | Report]:
        """Yield what has come up since the last look."""

    def interrupt(self, number: int) -> None:
        """Note that this signal has asked for a stop."""

    def dismiss(self, key: SlotId) -> None:
        """Note that the launcher has signalled a worker to end."""

    def ended(self, ending: Exit, last_lines: Sequence[str]) -> Exit:
        """Deal with a worker's end, and return that with `is_repeated` set."""

    def finish(self, status: int) -> int:
        """Say how the work has ended, and return the exit status in place of the supervisor's own."""


MakeFeeder = Callable[[Loop, Output], Feeder]
