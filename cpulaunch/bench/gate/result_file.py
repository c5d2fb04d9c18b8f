"""Read a stored result as a baseline, and validate every field that is used."""

import json
from statistics import geometric_mean
from typing import Any, TypeVar

from cpulaunch.bench.gate.baseline import Baseline
from cpulaunch.bench.history import MAX_NIGHTS, Measured, Night
from cpulaunch.bench.measure import MILLISECONDS, Measure, Sample
from cpulaunch.bench.results import SCHEMA, without_values
from cpulaunch.errors import LimitError, UsageError

SIZE_LIMIT = 32 << 20
_BRACKET_LIMIT = 1_000_000  # An empty list is 2 bytes in the file, and 40 times that in memory.
_MEASURE_FIELDS = "metric", "lower_is_better", "split_work", "finds_capacity"
_HINT = "name a file that `cpulaunch bench --json` wrote"

_Value = TypeVar("_Value")


def load(path: str, measure: Measure) -> Baseline:
    """Read a file that `--json` wrote. Do it before measuring, so that a bad one wastes no run."""
    try:
        document = json.loads(_content(path))
        if float(document["schema"]) == 1:
            _migrate_schema_1(document)
        elif float(document["schema"]) != SCHEMA:
            message = f"--baseline {path!r} has schema {document['schema']!r:.40}, not {SCHEMA}"
            raise UsageError(message, "upgrade cpulaunch")
        if not document["arms"]:
            raise UsageError(f"--baseline {path!r} holds no usable samples", _HINT)
        for name in _MEASURE_FIELDS:
            if document["measure"][name] != getattr(measure, name):
                message = f"--baseline {path!r} has another measure: its {name} is {document['measure'][name]!r:.60}"
                raise UsageError(message, "use the same measure, or make a new baseline")
        if bool(document["measure"]["request"]) != bool(measure.request):
            raise UsageError(f"--baseline {path!r} has another measure: only one has --request", "make a new baseline")
        return _baseline(document, has_same_latency=document["measure"]["latency"] == measure.latency)
    except OSError as error:
        raise UsageError(f"--baseline: cannot read {path!r}: {error.strerror}", _HINT) from None
    except json.JSONDecodeError as error:
        message = f"--baseline {path!r} is not a whole benchmark result: its JSON breaks at line {error.lineno}"
        raise UsageError(message, _HINT) from None
    except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, IndexError, RecursionError):
        raise UsageError(f"--baseline {path!r} is not a whole benchmark result", _HINT) from None


def _content(path: str) -> bytes:
    with open(path, "rb") as file:
        content = file.read(SIZE_LIMIT + 1)
    if len(content) > SIZE_LIMIT:
        raise LimitError(f"--baseline {path!r} is past the limit of {SIZE_LIMIT >> 20} MiB for a result", _HINT)
    if content.count(b"[") + content.count(b"{") > _BRACKET_LIMIT:
        raise LimitError(f"--baseline {path!r} is past the limit of {_BRACKET_LIMIT:,} lists and objects", _HINT)
    return content


def _migrate_schema_1(document: dict[str, Any]) -> None:
    """Upgrade a schema 1 result in place. It lacks the built-in client, past latencies, and conversion to ms."""
    document["measure"] = Measure()._asdict() | document["measure"]
    document["client"] = document["measure"]["client"]
    for sample in (sample for arm in document["arms"] for sample in arm["samples"]):
        if sample.get("latency") and sample.get("latency_unit"):
            sample["latency"], sample["latency_unit"] = sample["latency"] * MILLISECONDS[sample["latency_unit"]], "ms"
    for arm in (arm for night in document.get("history", []) for arm in night["arms"].values()):
        arm["latencies"] = []


def _baseline(document: dict[str, Any], has_same_latency: bool) -> Baseline:
    arms = {_typed(arm["name"], str): arm for arm in document["arms"]}
    if len(arms) < len(document["arms"]):
        raise ValueError("two arms have one name")
    for comparison in (document.get("against") or {}).get("comparisons", ()):
        arms.pop(comparison["against"], None)  # The older version is no part of that night.

    regressed = any(_typed(comparison["regressed"], bool) for comparison in document["baseline"])
    measured = {name: _measured(arm) for name, arm in arms.items()}
    itself = Night(_date(document), _machine(document["machine"]), _words(document["client"]), measured, regressed)
    nights = [*map(_night, document.get("history", [])[1 - MAX_NIGHTS :]), itself]
    return Baseline(
        nights=nights if has_same_latency else [*map(_without_latencies, nights)],
        command=_words(document["command"]),
        options={name: without_values(_words(arm["options"])) for name, arm in arms.items()},
        complete=_typed(document["complete"], bool),
        unit=_typed(document["arms"][0]["samples"][0].get("unit", ""), str),
        percentile=_percentile(document),
    )


def _percentile(document: dict[str, Any]) -> int | None:
    """Return the latency percentile that the built-in client measured, if it ran."""
    found = [sample.get("percentile") for arm in document["arms"] for sample in arm["samples"]]
    return next((int(one) for one in found if one in range(1, 100)), None)


def _without_latencies(night: Night) -> Night:
    return night._replace(arms={name: arm._replace(latencies=[]) for name, arm in night.arms.items()})


def _measured(arm: dict[str, Any]) -> Measured:
    values, scores = (_rates([sample[key] for sample in arm["samples"]]) for key in ("value", "score"))
    samples = [Sample(**{key: one[key] for key in one.keys() & Sample._fields}) for one in arm["samples"]]
    is_sound = all(one.latency and not (one.has_too_few_requests or one.over_limit) for one in samples)
    latencies = _rates([one.latency for one in samples]) if is_sound else []
    return Measured(len(arm["plan"]["workers"]), geometric_mean(values), scores, latencies)


def _night(night: dict[str, Any]) -> Night:
    arms = {}
    for name, arm in night["arms"].items():
        latencies = _rates(arm["latencies"]) if arm["latencies"] else []
        arms[name] = Measured(int(arm["workers"]), _rates([arm["value"]])[0], _rates(arm["scores"]), latencies)
    regressed = _typed(night["regressed"], bool)
    return Night(_date(night), _machine(night["machine"]), _words(night["client"]), arms, regressed)


def _typed(value: object, kind: type[_Value]) -> _Value:
    if not isinstance(value, kind):
        raise TypeError(kind)
    return value


def _words(value: object) -> list[str]:
    return [_typed(word, str) for word in _typed(value, list)]


def _rates(value: object) -> list[float]:
    rates = [float(rate) for rate in _typed(value, list)]
    if not rates or not all(1e-120 < rate < 1e120 for rate in rates):
        raise ValueError("no trial gives that")
    return rates


def _date(owner: dict[str, Any]) -> str | None:
    return None if owner.get("date") is None else _typed(owner["date"], str)[:40]


def _machine(machine: dict[str, Any]) -> dict[str, Any]:
    return {
        "brand": _typed(machine["brand"], str)[:200],
        "allowed_cpus": int(machine["allowed_cpus"]),
        "allowed_cores": int(machine["allowed_cores"]),
        "quota": None if machine.get("quota") is None else float(machine["quota"]),
        "instruction_sets": _words(machine.get("instruction_sets") or []),
    }
