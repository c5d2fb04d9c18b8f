"""What stands between clients and workers. kernel/front.py and haproxy/front.py are its two kinds."""

from collections.abc import Mapping
from typing import Protocol

from cpulaunch.core.supervision import SlotId, State
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.serving.readiness.judge import Verdict
from cpulaunch.serving.sockets.worker_socket import WorkerSocket


class Front(Protocol):
    """Decides which worker a client reaches."""

    endpoint: Endpoint | None  # of `--listen`

    def socket_for(self, key: SlotId, wanted: Endpoint | None = None) -> WorkerSocket | None:
        """Return a worker's socket for `--listen`: as it starts, or as it binds the `wanted` address."""

    def steer(self, state: State, verdicts: Mapping[SlotId, Verdict]) -> None:
        """Send new clients to the workers that the verdicts prefer."""

    def drain(self, state: State, now: float) -> frozenset[SlotId]:
        """Return the draining workers that have no request left to answer."""

    def unanswered(self, key: SlotId) -> int:
        """Count the requests that a leaving worker may have had in hand at the last `drain`."""

    def remove(self, key: SlotId) -> None:
        """Close the sockets of a slot that will have no worker again."""

    def on_native_bind(self, rank: int) -> str | None:
        """Deal with a worker that has bound the port of `--listen` by itself. Return why the launch must fail."""

    def close(self) -> None:
        """Close the public port, once the last worker has ended."""
