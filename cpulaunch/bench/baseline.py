"""Compare a run with an earlier one. Runners differ from night to night, so ratios between arms are compared."""

import json
from collections.abc import Mapping, Sequence
from math import log
from typing import Any, NamedTuple

from cpulaunch.bench import statistics
from cpulaunch.bench.measure import Measure
from cpulaunch.bench.results import SCHEMA, Comparison, Results
from cpulaunch.core.model import Note
from cpulaunch.errors import UsageError

_MACHINE_FACTS = "brand", "allowed_cpus", "allowed_cores", "quota"
_MEASURE_FIELDS = "metric", "lower_is_better", "split_work"


class Baseline(NamedTuple):
    """The part of an earlier run's JSON that a comparison needs."""

    scores: Mapping[str, list[float]]
    command: list[str]
    machine: Mapping[str, Any]
    workers: Mapping[str, int]


def load(path: str, measure: Measure) -> Baseline:
    """Read a file that `--json` wrote. Do it before measuring, so that a bad one wastes no run."""
    hint = "name a file that `cpulaunch bench --json` wrote"
    try:
        with open(path, "rb") as file:
            document = json.loads(file.read())
        if document["schema"] != SCHEMA:
            raise UsageError(
                f"--baseline {path!r} has schema {document['schema']!r}, not {SCHEMA}", "upgrade cpulaunch"
            )
        scores = {}
        for arm in document["arms"]:
            scores[arm["name"]] = [float(sample["score"]) for sample in arm["samples"]]
        if not scores or not all(_are_usable(values) for values in scores.values()):
            raise UsageError(f"--baseline {path!r} holds no usable samples", hint)
        if any(document["measure"][name] != getattr(measure, name) for name in _MEASURE_FIELDS):
            raise UsageError(f"--baseline {path!r} has another measure", "use the same, or make a new baseline")
        workers = {arm["name"]: len(arm["plan"]["workers"]) for arm in document["arms"]}
        return Baseline(scores, list(document["command"]), dict(document["machine"]), workers)
    except OSError as error:
        raise UsageError(f"--baseline: cannot read {path!r}: {error.strerror}", hint) from None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise UsageError(f"--baseline {path!r} is not a whole benchmark result", hint) from None


def _are_usable(scores: Sequence[float]) -> bool:
    return len(scores) > 0 and all(0 < score < 1e300 for score in scores)


def _log_scores(scores: Mapping[str, list[float]], name: str, against: str | None) -> list[float]:
    """Return the logarithms of an arm's scores, relative to another arm if one is named."""
    if against:
        return statistics.log_ratios(scores[name], scores[against])
    return [log(score) for score in scores[name]]


def compare(results: Results, baseline: Baseline, max_regression: float) -> tuple[list[Comparison], list[Note]]:
    """An arm has regressed if it lost more than `max_regression` percent and noise cannot explain the loss."""
    now = results.scores
    before = baseline.scores
    common = [name for name in now if name in before]
    differences = [
        f"{fact} {baseline.machine.get(fact)} then, {results.machine[fact]} now"
        for fact in _MACHINE_FACTS
        if baseline.machine.get(fact) != results.machine[fact]
    ]
    notes = []
    if differences:
        message = f"the baseline is from another machine ({'; '.join(differences)})"
        hint = "even ratios between arms can differ with the hardware"
        notes.append(Note("other-machine", message, hint, warning=True))
    if list(results.command) != baseline.command:
        notes.append(Note("other-command", "the baseline ran another command", "make a new one if the work changed"))
    resized = [name for name in common if len(results.arms[name].plan["workers"]) != baseline.workers[name]]
    if resized:
        message = f"the baseline ran {resized[0]} with another number of workers"
        notes.append(Note("other-launch", message, "make a new one with these options", warning=True))

    def judged(name: str, against: str | None) -> Comparison:
        # Each further comparison is one more chance of a false alarm, so they divide the tail among them.
        tail = statistics.TAIL / max(1, len(common) - 1)
        change = statistics.change(_log_scores(now, name, against), _log_scores(before, name, against), tail)
        regressed = change.high < 1 and change.value < 1 - max_regression / 100
        return Comparison(name, against, change, regressed)

    if len(common) > 1:
        comparisons = [judged(name, common[0]) for name in common[1:]]
    elif common and not differences and not resized:
        comparisons = [judged(common[0], None)]
    else:
        message = "nothing was compared with the baseline: the runs share too few arms"
        notes.append(Note("no-comparison", message, "run the same two or more arms in both", warning=True))
        return [], notes
    if not comparisons[0].change.low:
        message = "one round cannot tell a regression from noise"
        notes.append(Note("one-round", message, "use --rounds 2 or more", warning=True))
    return comparisons, notes
