"""Which release each worker runs, which one the next worker gets, and what has become of the changes."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from cpulaunch.core.supervision import SlotId, State
from cpulaunch.errors import CpulaunchError
from cpulaunch.supervisor.control import Message
from cpulaunch.supervisor.replanning import CurrentPlan
from cpulaunch.supervisor.working_folder import WorkingFolder

Variables = tuple[tuple[str, str], ...]


class Release(NamedTuple):
    """What the launch, or one `reload`, has started its workers with."""

    number: int
    started: float  # in seconds since 1970
    folder: str
    variables: Variables = ()  # from this reload and the earlier ones that succeeded

    def document(self) -> Message:
        """Describe the release, with only the names of its variables, since a value may be a secret."""
        return self._asdict() | {"variables": [name for name, _ in self.variables]}


class Releases:
    """Switches the launch's folder and variables to a new release, and back if its reload fails."""

    def __init__(self, plan: CurrentPlan) -> None:
        self._plan = plan
        self._of_worker: dict[SlotId, Release] = {}
        self._count = 1
        self.folder = WorkingFolder()
        self.current = self._earlier = Release(1, _now(), self.folder.real_path())
        self.change: Message | None = None  # the one that is under way
        self.last_failure: Message | None = None
        self.failures = 0

    def begin(self, variables: Iterable[tuple[str, str]]) -> None:
        """Give the workers that start from now on a new release."""
        merged = tuple((dict(self.current.variables) | dict(variables)).items())
        folder = self.folder.enter_anew()
        try:
            self._set_variables(merged)
        except CpulaunchError:
            self.folder.go_back()
            raise
        self._count += 1
        self._earlier, self.current = self.current, Release(self._count, _now(), folder, merged)

    def go_back(self) -> None:
        """Return to the release from before a reload that has failed."""
        self.folder.go_back()
        self._set_variables(self._earlier.variables)
        self.current = self._earlier._replace(folder=self.folder.real_path())

    def _set_variables(self, variables: Variables) -> None:
        if variables != self.current.variables:
            self._plan.set_variables(variables)

    def started(self, key: SlotId, state: State) -> None:
        """Note that a slot's worker has started, on the current release."""
        if len(self._of_worker) > 2 * len(state.slots):
            self._of_worker = {one: release for one, release in self._of_worker.items() if one in state.slots}
        self._of_worker[key] = self.current

    def of_worker(self, key: SlotId) -> Release | None:
        return self._of_worker.get(key)

    def change_began(self, kind: str) -> None:
        self.change = {"kind": kind, "release": self.current.number, "started": _now(), "rank": None}

    def change_failed(self, kind: str, release: int | None, reason: str) -> None:
        self.failures += 1
        self.last_failure = {"kind": kind, "release": release, "time": _now(), "reason": reason}


def _now() -> float:
    return round(time.time(), 3)
