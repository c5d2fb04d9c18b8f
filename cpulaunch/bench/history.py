"""Hold the earlier runs that a result's JSON includes. A "night" is one run of `bench`, whenever it ran."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

MAX_NIGHTS = 30
_MAX_SCORES = 100  # of one arm in one night; more would add only bytes
_MACHINE_FACTS = "brand", "allowed_cpus", "allowed_cores", "quota"


class Measured(NamedTuple):
    """The measurements of one arm in one night."""

    workers: int
    value: float  # the geometric mean, in the measure's own unit
    scores: Sequence[float]  # one a round
    latencies: Sequence[float] = ()  # likewise, if there are any


class Night(NamedTuple):
    date: str | None  # None for a result that did not record it
    machine: Mapping[str, Any]
    client: Sequence[str]
    arms: Mapping[str, Measured]
    regressed: bool = False

    def document(self) -> dict[str, Any]:
        arms = {
            name: arm._replace(scores=arm.scores[:_MAX_SCORES], latencies=arm.latencies[:_MAX_SCORES])._asdict()
            for name, arm in self.arms.items()
        }
        machine = {fact: self.machine.get(fact) for fact in (*_MACHINE_FACTS, "instruction_sets")}
        return self._asdict() | {"machine": machine, "arms": arms}

    def by_latency(self) -> "Night":
        """Return the night with the inverse of its latencies for scores, and only the arms that have some."""
        timed = {name: arm for name, arm in self.arms.items() if arm.latencies}
        return self._replace(
            arms={name: arm._replace(scores=[1 / one for one in arm.latencies]) for name, arm in timed.items()}
        )

    def is_like(self, other: "Night") -> bool:
        """Return whether both nights had the same kind of machine and the same load."""
        return not machine_differences(self.machine, other.machine) and list(self.client) == list(other.client)

    def has_same(self, name: str, other: "Night") -> bool:
        """Return whether both nights ran this arm, with the same number of workers."""
        return name in self.arms and self.arms[name].workers == other.arms[name].workers


def machine_differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Say how two machines differ in kind, or nothing if they do not."""
    differences = []
    for fact in _MACHINE_FACTS:
        if then.get(fact) != now.get(fact):
            differences.append(f"{fact} {then.get(fact)} then, {now.get(fact)} now")
    # A cloud may give several generations one brand, such as "AMD EPYC".
    sets_then, sets_now = _instruction_sets(then), _instruction_sets(now)
    if not differences and sets_then and sets_now and sets_then != sets_now:
        differences.append(f"only one has {min(sets_then ^ sets_now)}")
    return differences


def _instruction_sets(machine: Mapping[str, Any]) -> set[str]:
    return {name.replace("_", "") for name in machine.get("instruction_sets") or ()}


def comparable(nights: Sequence[Night], tonight: Night, name: str) -> list[Night]:
    """Return the nights with which an arm's speed itself can be compared."""
    return [night for night in nights if night.is_like(tonight) and night.has_same(name, tonight)]
