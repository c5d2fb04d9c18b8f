"""What `bench` and `tune` have measured, and its JSON form."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import exp, isfinite, log, sqrt
from statistics import geometric_mean
from typing import Any, Literal, NamedTuple

from cpulaunch import __version__
from cpulaunch.bench import doubts, statistics
from cpulaunch.bench.history import Measured, Night
from cpulaunch.bench.measure import Measure, Sample
from cpulaunch.bench.statistics import Ratio
from cpulaunch.core.model import Note

SCHEMA = 2
NO_SIZING = "no-sizing"  # the code of the note that says why `tune --rate` has no answer


class Arm(NamedTuple):
    """An arm is one way to launch the command. It omits the values of the user's variables, since reports show it."""

    name: str
    options: tuple[str, ...]
    plan: Mapping[str, Any]  # as --dry-run --json prints it
    peer: str | None = None  # a whole command, which runs in place of a launch
    peer_jobs: int = 0

    @property
    def jobs(self) -> int:
        """Count the workers. A peer counts as many as the launch that it is compared with."""
        return self.peer_jobs or sum(worker["start"] for worker in self.plan["workers"])


def without_values(options: Sequence[str]) -> tuple[str, ...]:
    """Cut each `--env NAME=VALUE` down to its name. A value may be a secret, and reports get published."""
    return tuple(word.partition("=")[0] if flag == "--env" else word for flag, word in pairwise(("", *options)))


class Comparison(NamedTuple):
    """A comparison says how one arm has changed since the baseline, or since the older version."""

    arm: str
    against: str | None  # None where speed itself is compared
    change: Ratio  # above 1 is better, for a latency too
    regressed: bool
    kind: Literal["ratio", "speed", "drift", "version", "limit"]
    nights: int = 0  # how far back it looks
    noise: float = 0.0  # the standard deviation between nights that it allows for
    measure: str = "speed"  # or "latency"

    @property
    def now_over_then(self) -> Ratio:
        return self.change if self.measure == "speed" else self.change.inverse

    @property
    def largest_loss(self) -> float:
        """Return the largest fall in speed, or rise in latency, that the interval allows, in percent."""
        change = self.now_over_then
        return round(100 * (1 - change.low if self.measure == "speed" else change.high - 1), 6)

    def document(self) -> dict[str, Any]:
        return self._asdict() | {"change": _bounds(self.now_over_then)}


class Sizing(NamedTuple):
    """A sizing says what it takes to hold the rate of `tune --rate`."""

    cores: int
    workers: int
    threads: int  # of each worker
    memory_bytes: int
    measured: bool  # False for an estimate
    cores_range: tuple[int, int]
    basis: str  # the arm that was measured
    shares_requests: bool  # whether an estimate assumes that a request can go to any worker
    resources: Mapping[str, str]  # for Kubernetes


Samples = dict[str, list[Sample]]


def mean_of_known(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value]
    return geometric_mean(present) if present else None


def mean_score(samples: Sequence[Sample]) -> float:
    return mean_of_known(sample.score for sample in samples) or 0.0


def mean_value(samples: Sequence[Sample]) -> float:
    return mean_of_known(sample.value for sample in samples) or 0.0


def mean_latency(samples: Sequence[Sample]) -> float | None:
    return mean_of_known(sample.latency for sample in samples)


@dataclass
class Results:
    """The results of one run. They are filled in trial by trial, so that they can be reported at any moment."""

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
    max_latency: float | None = None  # in milliseconds, or the unit of a latency that is printed without one
    launch_command: str | None = None
    recommended: str | None = None  # the arm of that command
    complete: bool = False
    date: str | None = None
    history: list[Night] = field(default_factory=list)  # the baseline is the last
    older_command: Sequence[str] = ()  # of --against
    commit: str | None = None  # both under --against-ref
    older_commit: str | None = None
    older_arms: dict[str, str] = field(default_factory=dict)  # each arm's counterpart in the older version
    max_regression: float | None = None  # None without a gate
    rate: float | None = None  # of --rate
    sizing: Sizing | None = None

    @property
    def regressed(self) -> bool:
        return any(comparison.regressed for comparison in self.comparisons)

    @property
    def undecided(self) -> list[Comparison]:
        """Return the checks that show no regression, and do not rule out one that is larger than the limit."""
        return [one for one in self.comparisons if not one.regressed and one.largest_loss > (self.max_regression or 0)]

    @property
    def verdict(self) -> Literal["regression", "within-limit", "not-shown"] | None:
        """Return the gate's verdict, or None if it compared nothing or cannot trust its measurements."""
        if self.regressed:
            return "regression"
        if self.doubts or not self.comparisons:
            return None
        return "not-shown" if self.undecided else "within-limit"

    @property
    def next_reference(self) -> str | None:
        """Return the commit for the next `--against-ref`. It is this one only if that is shown to be no slower."""
        # A mean that merely looks no slower would let a small loss through on every lucky night.
        is_no_slower = self.verdict == "within-limit" and all(
            one.largest_loss <= 0 if one.measure == "speed" else one.change.value >= 1
            for one in self.comparisons
            if one.kind == "version"
        )
        return self.commit if is_no_slower or not self.older_commit else self.older_commit

    @property
    def every_arm(self) -> list[list[Sample]]:
        return [*self.samples.values(), *self.explored.values()]

    @property
    def every_sample(self) -> list[Sample]:
        return [sample for samples in self.every_arm for sample in samples]

    def samples_of(self, name: str) -> list[Sample]:
        """Return the samples behind an arm's figure: those of its rounds, or if it had none, of `tune`'s search."""
        return self.samples.get(name) or self.explored.get(name, [])

    @property
    def percentile(self) -> float | None:
        return next((sample.percentile for sample in self.every_sample if sample.percentile), None)

    def unloaded_latency(self, name: str) -> float | None:
        return mean_of_known(sample.unloaded_latency for sample in self.samples_of(name))

    @property
    def is_busy(self) -> bool:
        return doubts.is_busy(self.every_sample, self.machine["allowed_cpus"])

    @property
    def doubts(self) -> list[Note]:
        """Return the reasons for which a gate that has found no regression still cannot pass."""
        return [note for note in self.notes if note.code in doubts.BLOCKING_CODES]

    def caveats(self) -> list[Note]:
        """Return notes on what makes the samples so far less reliable."""
        about_bodies = doubts.body_notes(self.measure, self.every_sample)
        return [*about_bodies, *doubts.notes(self.every_arm, self.machine["allowed_cpus"])]

    def night(self) -> Night:
        """Return this run in the form that a later run keeps in its history."""
        arms, inverses = {}, self.inverse_latencies
        for name, scores in self.scores.items():
            if name not in self.older_arms.values():
                workers, latencies = len(self.arms[name].plan["workers"]), [1 / one for one in inverses.get(name, ())]
                arms[name] = Measured(workers, mean_value(self.samples[name]), scores, latencies)
        regressed = any(one.regressed for one in self.comparisons if one.kind != "version")
        return Night(self.date, self.machine, self.load, arms, regressed)

    @property
    def load(self) -> list[str]:
        """Describe the client, so that only nights under the same load are compared."""
        measure = self.measure
        if not measure.request:
            return list(measure.client)
        return [measure.request, measure.body_sha256 or "", f"{self.max_latency or 0:g} ms"]

    @property
    def scores(self) -> dict[str, list[float]]:
        return {name: [sample.score for sample in samples] for name, samples in self.samples.items() if samples}

    @property
    def inverse_latencies(self) -> dict[str, list[float]]:
        """Return 1 / latency for each trial, so that higher is better. Arms with unreliable latencies are left out."""
        return {
            name: [1 / sample.latency for sample in samples if sample.latency]
            for name, samples in self.samples.items()
            if samples and not self.measure.finds_capacity
            if all(sample.latency and not sample.has_too_few_requests for sample in samples)
        }

    def is_over_limit(self, samples: Sequence[Sample]) -> bool:
        if self.measure.finds_capacity:  # One stalled trial in several is not the server's limit.
            return 2 * sum(sample.over_limit for sample in samples) >= max(1, len(samples))
        is_slow = self.max_latency is not None and (mean_latency(samples) or 0.0) > self.max_latency
        return is_slow or any(sample.over_limit for sample in samples)

    def meets_latency(self, samples: Sequence[Sample]) -> bool:
        is_unknown = self.max_latency is not None and any(sample.has_too_few_requests for sample in samples)
        return not (is_unknown or self.is_over_limit(samples))

    def value(self, samples: Sequence[Sample]) -> float:
        """Return the samples' mean value. A capacity leaves out the trials in which no rate met the latency limit."""
        if not self.measure.finds_capacity:
            return mean_value(samples)
        return 0.0 if self.is_over_limit(samples) else mean_value([one for one in samples if not one.over_limit])

    def capacity(self, name: str) -> tuple[float | None, tuple[float, float] | None]:
        """Return an arm's capacity and its 95% interval: from three rounds or more, and else from their steps."""
        samples = self.samples_of(name)
        if not (samples and self.measure.finds_capacity):
            return None, None
        value, values = self.value(samples), [sample.value for sample in samples if not sample.over_limit]
        if not value:
            return 0.0, None
        if len(values) >= 3:
            return value, statistics.mean_ratio([*map(log, values)], statistics.TAIL)[1:]
        widths = [log(high / low) for low, high in filter(None, (sample.capacity_interval for sample in samples))]
        margin = exp(max(widths, default=0) / 2 / sqrt(len(values)))
        return value, (min(value / margin, *values), max(value * margin, *values)) if widths else None

    @property
    def contenders(self) -> dict[str, list[float]]:
        return {name: scores for name, scores in self.scores.items() if self.meets_latency(self.samples[name])}

    @property
    def winner(self) -> str | None:
        contenders = self.contenders
        if self.is_busy or any(not self.is_over_limit(self.samples[name]) for name in self.scores.keys() - contenders):
            return None
        if len(contenders) == 1 and len(self.scores) > 1:
            return next(iter(contenders))  # The others are over the latency limit.
        return statistics.winner(contenders)

    @property
    def chosen(self) -> str:
        """Name the arm whose capacity is reported: tune's choice, or else the fastest of the present version."""
        ours = [name for name in self.scores if name not in self.older_arms.values() and not self.arms[name].peer]
        return self.recommended or max(ours, key=lambda name: mean_score(self.samples[name]), default="")

    def ratios(self) -> dict[str, Ratio]:
        """Return each arm's speed against the reference, which comes first. Arms with no capacity come last."""
        scores = {name: ours for name, ours in self.scores.items() if self.value(self.samples[name])}
        ratios = {name: statistics.paired_ratio(ours, next(iter(scores.values()))) for name, ours in scores.items()}
        return ratios | {name: Ratio(0.0) for name in self.scores if name not in ratios}

    def document(self) -> dict[str, Any]:
        ratios = self.ratios()

        def described(name: str, samples: Sequence[Sample]) -> dict[str, Any]:
            return self.arms[name]._asdict() | capacity(name) | {"samples": [sample._asdict() for sample in samples]}

        def capacity(name: str) -> dict[str, Any]:
            return dict(zip(("capacity", "capacity_interval"), self.capacity(name), strict=True))

        versions = [one.document() for one in self.comparisons if one.kind == "version"]
        against = {"command": list(self.older_command), "commit": self.older_commit, "comparisons": versions}
        return {
            "schema": SCHEMA,
            "cpulaunch": __version__,
            "verb": self.verb,
            "complete": self.complete,
            "date": self.date,
            "command": list(self.command),
            "commit": self.commit,
            "measure": self.measure._asdict(),
            "client": self.load,
            "machine": self.machine,
            "winner": self.winner,
            **capacity(self.chosen),
            "reference": next(iter(ratios), None),
            "arms": [described(name, self.samples[name]) | {"ratio": _bounds(ratio)} for name, ratio in ratios.items()],
            "explored": [described(name, samples) for name, samples in self.explored.items()],
            "left_out": [{"name": name, "reason": reason} for name, reason in self.left_out.items()],
            "baseline": [one.document() for one in self.comparisons if one.kind != "version"],
            "against": against if self.older_command else None,
            "max_regression": self.max_regression,
            "regressed": self.regressed,
            "verdict": self.verdict,
            "next_reference": self.next_reference,
            "history": [night.document() for night in self.history],
            "max_latency": self.max_latency,
            "rate": self.rate,
            "sizing": self.sizing and self.sizing._asdict(),
            "launch_command": self.launch_command,
            "notes": [note._asdict() for note in self.notes],
        }


def _bounds(ratio: Ratio) -> dict[str, float | None]:
    """Return a ratio for JSON, with None for an end of the interval that is unbounded."""
    return {name: bound if bound and isfinite(bound) else None for name, bound in ratio._asdict().items()}
