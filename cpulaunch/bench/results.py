"""What `bench` and `tune` have measured, and its JSON form."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import isfinite
from statistics import geometric_mean
from typing import Any, Literal, NamedTuple

from cpulaunch import __version__
from cpulaunch.bench import statistics
from cpulaunch.bench.history import Measured, Night
from cpulaunch.bench.measure import Measure, Sample
from cpulaunch.bench.statistics import Ratio
from cpulaunch.core.model import Note

SCHEMA = 1


class Arm(NamedTuple):
    """One way to launch the command, as reports may show it: without the values of the user's variables."""

    name: str
    options: tuple[str, ...]
    plan: Mapping[str, Any]  # as --dry-run --json prints it

    @property
    def workers(self) -> int:
        return sum(worker["start"] for worker in self.plan["workers"])


def without_values(options: Sequence[str]) -> tuple[str, ...]:
    """Cut each `--env NAME=VALUE` down to its name. A value may be a secret, and reports get published."""
    return tuple(word.partition("=")[0] if flag == "--env" else word for flag, word in pairwise(("", *options)))


class Comparison(NamedTuple):
    """How one arm has changed since the baseline, or since the older version."""

    arm: str
    against: str | None  # None where speed itself is compared
    change: Ratio
    regressed: bool
    kind: Literal["ratio", "speed", "drift", "version"]
    nights: int = 0  # how far back it looks
    noise: float = 0.0  # the standard deviation between nights that it allows for

    def document(self) -> dict[str, Any]:
        return self._asdict() | {"change": _bounds(self.change)}


Samples = dict[str, list[Sample]]


def typical(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value]
    return geometric_mean(present) if present else None


def mean_score(samples: Sequence[Sample]) -> float:
    return typical(sample.score for sample in samples) or 0.0


def mean_value(samples: Sequence[Sample]) -> float:
    return typical(sample.value for sample in samples) or 0.0


def mean_latency(samples: Sequence[Sample]) -> float | None:
    return typical(sample.latency for sample in samples)


@dataclass
class Results:
    """Filled in trial by trial, so that it can be reported at any moment."""

    verb: str
    command: Sequence[str]
    measure: Measure
    machine: Mapping[str, Any]
    arms: dict[str, Arm] = field(default_factory=dict)
    samples: Samples = field(default_factory=dict)  # interleaved rounds; the first arm is the reference
    explored: Samples = field(default_factory=dict)  # tune's search, which chooses the arms of those rounds
    left_out: dict[str, str] = field(default_factory=dict)
    last_output: dict[str, str] = field(default_factory=dict)  # of failed candidates; may hold a secret, so in no file
    notes: list[Note] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    max_latency: float | None = None
    launch_command: str | None = None
    complete: bool = False
    date: str | None = None
    history: list[Night] = field(default_factory=list)  # the baseline is the last
    older_command: Sequence[str] = ()  # of --against
    older_arms: dict[str, str] = field(default_factory=dict)  # for an arm, the one that launches that command alike
    max_regression: float | None = None  # None without a gate

    @property
    def regressed(self) -> bool:
        return any(comparison.regressed for comparison in self.comparisons)

    def night(self) -> Night:
        """Return this run as a later one's history will hold it."""
        arms = {}
        for name, scores in self.scores.items():
            if name not in self.older_arms.values():
                arms[name] = Measured(len(self.arms[name].plan["workers"]), mean_value(self.samples[name]), scores)
        regressed = any(one.regressed for one in self.comparisons if one.kind != "version")
        return Night(self.date, self.machine, self.measure.client, arms, regressed)

    @property
    def scores(self) -> dict[str, list[float]]:
        return {name: [sample.score for sample in samples] for name, samples in self.samples.items() if samples}

    def meets_latency(self, samples: Sequence[Sample]) -> bool:
        return self.max_latency is None or (mean_latency(samples) or 0.0) <= self.max_latency

    @property
    def contenders(self) -> dict[str, list[float]]:
        return {name: scores for name, scores in self.scores.items() if self.meets_latency(self.samples[name])}

    @property
    def winner(self) -> str | None:
        contenders = self.contenders
        if len(contenders) == 1 and len(self.scores) > 1:
            return next(iter(contenders))  # The others are over the latency limit.
        return statistics.winner(contenders)

    def ratios(self) -> dict[str, Ratio]:
        """Return each arm's speed against the reference."""
        scores = self.scores
        if not scores:
            return {}
        reference = next(iter(scores.values()))
        return {name: statistics.paired_ratio(ours, reference) for name, ours in scores.items()}

    def document(self) -> dict[str, Any]:
        ratios = self.ratios()

        def described(name: str, samples: Sequence[Sample]) -> dict[str, Any]:
            return self.arms[name]._asdict() | {"samples": [sample._asdict() for sample in samples]}

        versions = [one.document() for one in self.comparisons if one.kind == "version"]
        against = {"command": list(self.older_command), "comparisons": versions}
        return {
            "schema": SCHEMA,
            "cpulaunch": __version__,
            "verb": self.verb,
            "complete": self.complete,
            "date": self.date,
            "command": list(self.command),
            "measure": self.measure._asdict(),
            "machine": self.machine,
            "winner": self.winner,
            "reference": next(iter(ratios), None),
            "arms": [described(name, self.samples[name]) | {"ratio": _bounds(ratio)} for name, ratio in ratios.items()],
            "explored": [described(name, samples) for name, samples in self.explored.items()],
            "left_out": [{"name": name, "reason": reason} for name, reason in self.left_out.items()],
            "baseline": [one.document() for one in self.comparisons if one.kind != "version"],
            "against": against if self.older_command else None,
            "max_regression": self.max_regression,
            "regressed": self.regressed,
            "history": [night.document() for night in self.history],
            "max_latency": self.max_latency,
            "launch_command": self.launch_command,
            "notes": [note._asdict() for note in self.notes],
        }


def _bounds(ratio: Ratio) -> dict[str, float | None]:
    """Return a ratio for JSON, with None for an end of the interval that is unbounded."""
    return {name: bound if bound and isfinite(bound) else None for name, bound in ratio._asdict().items()}
