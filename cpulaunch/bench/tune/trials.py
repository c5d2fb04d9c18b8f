"""Run the trials of a search within its budget, and leave out the candidates that fail."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf

from cpulaunch.bench.measure import Sample
from cpulaunch.bench.results import Arm, Results
from cpulaunch.bench.rounds import Trial, run_round
from cpulaunch.bench.tune.budget import MORE_TIME
from cpulaunch.bench.tune.space import Choice
from cpulaunch.errors import TrialError

_FAILURES_BEFORE_GIVING_UP = 3


class Trials:
    """This runs trials and fills in `results`. The trial and the clock are passed in, so that tests can fake them."""

    def __init__(
        self,
        results: Results,
        make_arm: Callable[[Choice], Arm],
        trial: Trial,
        clock: Callable[[], float],
        budget: float,
        on_sample: Callable[[], None] = lambda: None,
    ) -> None:
        self.results = results
        self.budget = budget
        self.durations: list[float] = []
        self.wanted = 0  # how many trials the budget must hold for the search to leave nothing out
        self.most_workers = inf  # that fit in memory
        self.last_failure = TrialError("no candidate was tried", MORE_TIME)
        self._make_arm = make_arm
        self._trial = trial
        self._on_sample = on_sample
        self._clock = clock
        self._deadline = clock() + budget
        self._last_tried = ""
        self._failures = 0

    def arm(self, choice: Choice) -> Arm:
        if choice.name not in self.results.arms:
            self.results.arms[choice.name] = self._make_arm(choice)
        return self.results.arms[choice.name]

    def have_time_for(self, trials: int, spare: float = 0.0) -> bool:
        each = sum(self.durations) / max(1, len(self.durations))
        return self._clock() + max(self.durations, default=0) + (trials - 1) * each <= self._deadline - spare

    def warm_up(self, choice: Choice, count: int) -> None:
        for _ in range(count):
            with suppress(TrialError):  # The search will meet the failure again, and report it.
                self._timed(self.arm(choice))

    def explore(self, choice: Choice) -> Sample | None:
        """Run one trial of the search. Return None if it fails."""
        try:
            sample = self._timed(self.arm(choice))
        except TrialError as error:
            self._drop(choice.name, error)
            return None
        self.results.explored.setdefault(choice.name, []).append(sample)
        self._on_sample()
        return sample

    def run_round(self, arms: Sequence[Arm], index: int) -> list[Arm]:
        """Run one round, and return the arms that remain. If one fails, the samples of that round are discarded."""
        try:
            run_round(arms, index, self._timed, self.results.samples, self._on_sample)
        except TrialError as error:
            for samples in self.results.samples.values():
                del samples[index:]  # Samples are paired by their position, so each arm needs the same rounds.
            self._drop(self._last_tried, error)
            return [arm for arm in arms if arm.name != self._last_tried]
        return list(arms)

    def _timed(self, arm: Arm) -> Sample:
        self._last_tried = arm.name
        began = self._clock()
        try:
            return self._trial(arm)
        finally:
            self.durations.append(self._clock() - began)

    def _drop(self, name: str, error: TrialError) -> None:
        """Leave out a candidate that failed. Raise the error if several have failed and none has worked."""
        self.last_failure = error
        results = self.results
        results.explored.pop(name, None)
        results.samples.pop(name, None)
        results.left_out[name] = error.message.partition(": ")[2]  # without the arm's name
        results.last_output[name] = error.output.strip().rpartition("\n")[2][:200]
        if error.fits and "--memory-allocator" not in results.arms[name].options:  # That changes a worker's size.
            self.most_workers = min(self.most_workers, error.fits)
        self._failures += not error.fits
        if not results.explored and self._failures >= _FAILURES_BEFORE_GIVING_UP:
            raise error
