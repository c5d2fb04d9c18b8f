"""Compare a run with an earlier one. Runners differ from night to night, so ratios between arms are compared."""

import json
from collections.abc import Mapping
from math import log
from typing import Any, NamedTuple

from cpulaunch.bench import statistics
from cpulaunch.bench.measure import Measure
from cpulaunch.bench.results import SCHEMA, Comparison, Results
from cpulaunch.core.model import Note
from cpulaunch.errors import UsageError

_MACHINE_FACTS = "brand", "allowed_cpus", "allowed_cores", "quota"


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
        scores = {arm["name"]: [float(one["score"]) for one in arm["samples"]] for arm in document["arms"]}
        if not scores or not all(values and all(0 < one < 1e300 for one in values) for values in scores.values()):
            raise UsageError(f"--baseline {path!r} holds no usable samples", hint)
        if any(
            document["measure"][name] != getattr(measure, name) for name in ("metric", "lower_is_better", "split_work")
        ):
            raise UsageError(f"--baseline {path!r} has another measure", "use the same, or make a new baseline")
        workers = {arm["name"]: len(arm["plan"]["workers"]) for arm in document["arms"]}
        return Baseline(scores, list(document["command"]), dict(document["machine"]), workers)
    except OSError as error:
        raise UsageError(f"--baseline: cannot read {path!r}: {error.strerror}", hint) from None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise UsageError(f"--baseline {path!r} is not a whole benchmark result", hint) from None


def compare(results: Results, baseline: Baseline, max_regression: float) -> tuple[list[Comparison], list[Note]]:
    """An arm has regressed if it lost more than `max_regression` percent and noise cannot explain the loss."""
    now, before = results.scores, baseline.scores
    shared = [name for name in now if name in before]
    differences = [
        f"{fact} {baseline.machine.get(fact)} then, {results.machine[fact]} now"
        for fact in _MACHINE_FACTS
        if baseline.machine.get(fact) != results.machine[fact]
    ]
    notes = []
    if differences:
        message = f"the baseline is from another machine ({'; '.join(differences)})"
        notes.append(Note("other-machine", message, "even ratios between arms can differ with the hardware", True))
    if list(results.command) != baseline.command:
        notes.append(Note("other-command", "the baseline ran another command", "make a new one if the work changed"))
    if resized := [name for name in shared if len(results.arms[name].plan["workers"]) != baseline.workers[name]]:
        message = f"the baseline ran {resized[0]} with another number of workers"
        notes.append(Note("other-launch", message, "make a new one with these options", warning=True))

    def judged(name: str, against: str | None) -> Comparison:
        ours, theirs = (
            statistics.log_ratios(run[name], run[against]) if against else list(map(log, run[name]))
            for run in (now, before)
        )
        change = statistics.change(ours, theirs, statistics.TAIL / max(1, len(shared) - 1))
        return Comparison(name, against, change, change.high < 1 and change.value < 1 - max_regression / 100)

    if len(shared) > 1:
        comparisons = [judged(name, shared[0]) for name in shared[1:]]
    elif shared and not differences and not resized:
        comparisons = [judged(shared[0], None)]
    else:
        message = "nothing was compared with the baseline: the runs share too few arms"
        return [], [*notes, Note("no-comparison", message, "run the same two or more arms in both", True)]
    if not comparisons[0].change.low:
        notes.append(Note("one-round", "one round cannot tell a regression from noise", "use --rounds 2 or more", True))
    return comparisons, notes
