"""`tune`'s search: race the layouts, race the libraries on the best one, then confirm on fresh rounds."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import ceil
from typing import NamedTuple

from cpulaunch.bench.measure import Sample
from cpulaunch.bench.results import Arm, Results, mean_latency, mean_score
from cpulaunch.bench.rounds import Trial, run_round
from cpulaunch.bench.space import Choice
from cpulaunch.core.model import Note, counted
from cpulaunch.errors import TrialError

_SURVIVING_FRACTION = 1 / 4
_HOPELESS = 0.75  # of the leader's score
_FEWEST_ROUNDS = 2
_FAILURES_BEFORE_GIVING_UP = 3
_MORE_TIME = "raise --budget, or shorten the command"


class _Merit(NamedTuple):
    """How good a candidate is. Any within the latency limit compares greater than all that are over it."""

    meets_latency: bool
    score: float  # over the limit, the inverse of the latency


class Search:
    """Fills in `results`. The trial and the clock are passed in, so that a simulated machine can stand in."""

    def __init__(
        self,
        results: Results,
        make_arm: Callable[[Choice], Arm],
        trial: Trial,
        clock: Callable[[], float],
        budget: float,
        rounds: int,
        recorded: Callable[[], None] = lambda: None,
    ) -> None:
        self._results = results
        self._make_arm = make_arm
        self._trial = trial
        self._recorded = recorded
        self._clock = clock
        self._budget = budget
        self._deadline = clock() + budget
        self._rounds = rounds
        self._durations: list[float] = []
        self._untried = 0
        self._last_tried = ""
        self._last_failure = TrialError("no candidate was tried", "raise --budget")

    def run(self, layouts: Sequence[Choice], libraries: Sequence[Choice], warmup: int) -> None:
        for _ in range(warmup):
            with suppress(TrialError):  # The search will meet the failure again, and report it.
                self._timed(self._arm(layouts[0]))
        ranked = self._race(layouts)
        best = ranked[0]
        variants = [Choice(f"{best.name} {one.name}", best.options + one.options) for one in libraries]
        leader = self._race([best, *variants])[0]
        finalists = [leader, best] if leader != best else ranked[:2]  # the winner and its nearest rival
        self._confirm([self._arm(choice) for choice in reversed(finalists)])
        if self._untried:
            message = f"the budget ran out with {counted(self._untried, 'candidate')} untried"
            self._results.notes.append(Note("budget", message, _MORE_TIME, warning=True))

    def _arm(self, choice: Choice) -> Arm:
        if choice.name not in self._results.arms:
            self._results.arms[choice.name] = self._make_arm(choice)
        return self._results.arms[choice.name]

    def _timed(self, arm: Arm) -> Sample:
        self._last_tried = arm.name
        began = self._clock()
        try:
            return self._trial(arm)
        finally:
            self._durations.append(self._clock() - began)

    def _affords(self, trials: int, spare: float = 0.0) -> bool:
        each = sum(self._durations) / max(1, len(self._durations))
        return self._clock() + trials * each <= self._deadline - spare

    def _may_explore(self) -> bool:
        """Keep time for the confirmation, but no more than a third of the budget."""
        if not self._results.explored:
            return True
        confirmation_trials = 2 * self._rounds
        return self._affords(1 + confirmation_trials) or self._affords(1, spare=self._budget / 3)

    def _race(self, choices: Sequence[Choice]) -> list[Choice]:
        """Try each once, and then again and again the best quarter. Return the last few, best first."""
        explored = self._results.explored
        racing = list(choices)
        laps = 1
        while True:
            for choice in racing:
                if len(explored.get(choice.name, ())) >= laps:
                    continue
                if self._may_explore():
                    self._explore(choice)
                elif choice.name not in explored:
                    self._untried += 1
            ranked = sorted((choice for choice in racing if choice.name in explored), key=self._merit, reverse=True)
            if not ranked:
                raise self._last_failure
            lead = self._merit(ranked[0])
            hopeless_below = _Merit(lead.meets_latency, lead.score * _HOPELESS)
            close = [choice for choice in ranked if self._merit(choice) >= hopeless_below]
            if len(close) == 1 or (len(ranked) <= 2 and laps > 1):
                return ranked
            survivors = max(2, ceil(len(ranked) * _SURVIVING_FRACTION))
            racing = close[:survivors]
            laps += 1

    def _merit(self, choice: Choice) -> _Merit:
        samples = self._results.explored[choice.name]
        if self._results.meets_latency(samples):
            return _Merit(meets_latency=True, score=mean_score(samples))
        latency = mean_latency(samples) or 1.0
        return _Merit(meets_latency=False, score=1 / latency)

    def _explore(self, choice: Choice) -> None:
        try:
            sample = self._timed(self._arm(choice))
        except TrialError as error:
            self._drop(choice.name, error)
        else:
            self._results.explored.setdefault(choice.name, []).append(sample)
            self._recorded()

    def _drop(self, name: str, error: TrialError) -> None:
        """Many workers may not fit in memory, and that is an answer. A command that never works is not."""
        self._last_failure = error
        results = self._results
        results.explored.pop(name, None)
        results.samples.pop(name, None)
        last_line = error.output.strip().rpartition("\n")[2][:200]
        reason = error.message.partition(": ")[2]  # without the arm's name
        results.left_out[name] = f"{reason}: {last_line}"
        if not results.explored and len(results.left_out) >= _FAILURES_BEFORE_GIVING_UP:
            raise error

    def _confirm(self, arms: list[Arm]) -> None:
        """The search favours lucky samples, so the verdict rests on new ones alone."""
        done = 0
        while arms and done < self._rounds and self._affords(len(arms)):
            try:
                run_round(arms, done, self._timed, self._results.samples, self._recorded)
                done += 1
            except TrialError as error:
                self._drop(self._last_tried, error)
                arms = [arm for arm in arms if arm.name != self._last_tried]
        if not arms:
            raise self._last_failure
        if done < min(_FEWEST_ROUNDS, self._rounds):
            message = "the budget left no time to confirm the result"
            self._results.notes.append(Note("unconfirmed", message, _MORE_TIME, warning=True))


def recommended(results: Results) -> Arm | None:
    """Return the fastest arm within the latency limit: by fresh rounds if there were any, else by the search."""
    fresh = results.samples if all(results.samples.values()) else {}
    others = {name: samples for name, samples in results.explored.items() if name not in fresh}
    for samples in fresh, others:
        within = [name for name in samples if results.meets_latency(samples[name])]
        if within:
            fastest = max(within, key=lambda name: mean_score(samples[name]))
            return results.arms[fastest]
    return None
