"""What stands before the workers. steered_front.py and haproxy_front.py are its two kinds."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from cpulaunch.core.supervision import SlotId, State, Traffic
from cpulaunch.jobs.job import Prepared
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.serving.readiness.judge import Verdict

if TYPE_CHECKING:
    from cpulaunch.serving.sockets.listener import Seat


class Front(Protocol):
    """Decides which worker a client reaches. A method that returns text gives the reason why the launch must fail."""

    endpoint: Endpoint | None  # of `--listen`

    def add(self, key: SlotId, wanted: Endpoint | None = None) -> "Seat | None":
        """Return a worker's socket for `--listen`: as it starts, or as it binds the `wanted` address."""

    def private_port(self, key: SlotId) -> int:
        """Choose the port that a worker is to bind by itself, for `{port}`."""

    def ended(self, key: SlotId) -> None:
        """A slot's worker has ended. Another may come."""

    def steer(self, state: State, verdicts: Mapping[SlotId, Verdict]) -> None:
        """Send new clients to the workers that the verdicts prefer."""

    def drain(self, state: State, now: float) -> frozenset[SlotId]:
        """Return the draining workers that owe no answer."""

    def unanswered(self, key: SlotId) -> int:
        """Count the requests that a leaving worker may have had in hand at the last `drain`."""

    def remove(self, key: SlotId) -> None:
        """No worker will come for this slot again."""

    def load(self) -> Traffic | None:
        """Count the requests, if they can be seen."""

    def give_way(self, rank: int) -> str | None:
        """A worker has bound the port of `--listen` by itself, in native code."""

    def adopt(self, prepared: Prepared) -> None:
        """Follow the plan, which may be a new one."""

    def patrol(self) -> str | None:
        """Do the chores of once a second."""

    def close(self) -> None:
        """The last worker has ended."""
