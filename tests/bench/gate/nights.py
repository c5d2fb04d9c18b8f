"""Simulated nights of `bench`."""

from math import exp

from cpulaunch.bench.gate import baseline
from cpulaunch.bench.history import MAX_NIGHTS
from cpulaunch.bench.measure import Measure, Sample
from cpulaunch.bench.results import Arm, Results

MACHINE = {"brand": "Example", "allowed_cpus": 2, "allowed_cores": 2, "quota": None, "instruction_sets": ["avx2"]}
MEASURE = Measure(r"([\d.]+) requests/s")
SPEEDS = {"default": 86.0, "omp1": 83.0, "pinned": 148.0}


def night(dice, speed=1.0, between=0.05, within=0.02, speeds=SPEEDS, rounds=6, workers=2, **facts):
    results = Results("bench", ["work"], **{"measure": MEASURE, "machine": MACHINE, "complete": True} | facts)
    luck = dice.gauss(0, between)
    for name, usual in speeds.items():
        results.arms[name] = Arm(name, (), {"workers": [{"start": True}] * workers})
        values = [usual * speed * exp(luck + dice.gauss(0, within)) for _ in range(rounds)]
        results.samples[name] = [Sample(value, value) for value in values]
    return results


def as_baseline(results):
    """Do what writing and reading the JSON does, but quickly."""
    nights = [*results.history, results.night()][-MAX_NIGHTS:]
    return baseline.Baseline(nights, results.command, complete=results.complete)


def judged(results, earlier, limit=10):
    results.history, results.max_regression = earlier.nights, limit
    results.comparisons, results.notes = baseline.compare(results, earlier, limit)
    return results


def after(nights):
    """Return the baseline that unjudged nights leave."""
    earlier = None
    for results in nights:
        results.history = earlier.nights if earlier else []
        earlier = as_baseline(results)
    return earlier
