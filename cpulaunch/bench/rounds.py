"""Interleave arms, so that a slow minute or a warm cache favours none of them."""

from collections.abc import Callable, Sequence

from cpulaunch.bench.measure import Sample
from cpulaunch.bench.results import Arm, Samples

Trial = Callable[[Arm], Sample]


def run_round(arms: Sequence[Arm], index: int, trial: Trial, samples: Samples, on_sample: Callable[[], None]) -> None:
    """Run each arm once. Each round begins one arm later than the last."""
    for arm in arms:
        samples.setdefault(arm.name, [])
    first = index % len(arms)
    for arm in (*arms[first:], *arms[:first]):
        samples[arm.name].append(trial(arm))
        on_sample()
