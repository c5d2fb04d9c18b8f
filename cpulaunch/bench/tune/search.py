"""Search for the fastest launch: compare layouts, then libraries on the best layout, then confirm in new rounds."""

from collections.abc import Callable, Sequence
from math import ceil, inf
from typing import NamedTuple

from cpulaunch.bench import statistics
from cpulaunch.bench.measure import Sample
from cpulaunch.bench.results import Arm, Results, mean_latency, mean_score
from cpulaunch.bench.tune.budget import MORE_TIME
from cpulaunch.bench.tune.space import Choice, is_tried_first
from cpulaunch.bench.tune.trials import Trials
from cpulaunch.core.model import Note, counted

_SURVIVING_FRACTION = 1 / 4
_DROP_BELOW = 0.75  # of the leader's score
_CLOSE = 0.95  # of the leader's score
_FEWEST_ROUNDS = 2


class _Merit(NamedTuple):
    """A merit ranks a candidate. Any within the latency limit compares greater than all that are over it."""

    meets_latency: bool
    score: float  # over the limit, the inverse of the latency


class Search:
    """A search fills in the results of its `trials`."""

    def __init__(
        self,
        trials: Trials,
        rounds: int,
        mirrored: Callable[[Choice, Sample], Choice | None] = lambda choice, sample: None,
    ) -> None:
        self._trials = trials
        self._results = trials.results
        self._rounds = rounds
        self._mirrored = mirrored
        self._untried = 0

    def run(self, layouts: Sequence[Choice], libraries: Sequence[Choice], warmup: int) -> None:
        self._trials.warm_up(layouts[0], warmup)
        ranked = self._race(layouts, lambda choice: self._may_try_layout(choice.name not in self._results.explored))
        best, untried_layouts = ranked[0], self._untried
        variants = [Choice(f"{best.name} {one.name}", best.options + one.options) for one in libraries]
        urgent = {variant for variant, one in zip(variants, libraries, strict=True) if is_tried_first(one)}
        leader = self._race([best, *variants], lambda choice: self._may_try_variant(choice, choice in urgent))[0]
        # With enough time, a race tries about half of its choices a second time, and three finalists get every round.
        self._trials.wanted = warmup + ceil(1.5 * (len(layouts) + len(libraries))) + 1 + 3 * self._rounds
        if untried_layouts:
            message = f"there was no time for {counted(untried_layouts, 'layout')} of workers and threads"
            self._results.notes.append(Note("budget", message, MORE_TIME, warning=True))
        elif self._untried:
            message = f"there was no time for {counted(self._untried, 'choice')} of allocator or other library"
            self._results.notes.append(Note("budget", message, MORE_TIME))
        finalists = dict.fromkeys([leader, *ranked[:2]])
        self._confirm(self._with_simpler_rival([self._trials.arm(choice) for choice in reversed(finalists)]))

    def _may_try_layout(self, is_first_trial: bool) -> bool:
        """Return whether one more trial leaves time to confirm two finalists, if need be in fewer rounds."""
        if not self._results.explored or self._trials.have_time_for(1 + 2 * self._rounds):
            return True
        if is_first_trial and len(self._results.explored) == 1:
            return self._trials.have_time_for(1)  # There is no winner to confirm yet.
        spare = self._trials.budget * (1 / 3 if is_first_trial else 2 / 3)
        fewest_trials = 1 + 2 * min(self._rounds, _FEWEST_ROUNDS)
        return self._trials.have_time_for(1, spare) and self._trials.have_time_for(fewest_trials)

    def _may_try_variant(self, choice: Choice, is_urgent: bool) -> bool:
        """Return whether one more trial leaves three finalists their rounds. An urgent first trial may cut those."""
        cuts_rounds = is_urgent and choice.name not in self._results.explored
        return self._trials.have_time_for(1 + 3 * (min(self._rounds, _FEWEST_ROUNDS) if cuts_rounds else self._rounds))

    def _race(self, choices: Sequence[Choice], may_try: Callable[[Choice], bool]) -> list[Choice]:
        """Try each choice once, then keep retrying the best quarter. Return the last few, best first."""
        explored = self._results.explored
        racing = list(choices)
        laps = 1
        while True:
            for choice in racing:
                if len(explored.get(choice.name, ())) >= laps:
                    continue
                if choice.name not in explored and self._is_too_large(choice):
                    most = self._trials.most_workers
                    self._results.left_out[choice.name] = f"at most {most} of its workers fit in memory"
                elif may_try(choice):
                    sample = self._trials.explore(choice)
                    if laps == 1 and sample and (twin := self._mirrored(choice, sample)):
                        racing.insert(racing.index(choice) + 1, twin)
                elif choice.name not in explored:
                    self._untried += 1
            ranked = sorted((choice for choice in racing if choice.name in explored), key=self._merit, reverse=True)
            if not ranked:
                raise self._trials.last_failure
            lead = self._merit(ranked[0])
            drop_below = _Merit(lead.meets_latency, lead.score * _DROP_BELOW)
            close = [choice for choice in ranked if self._merit(choice) >= drop_below]
            if len(close) == 1 or (len(ranked) <= 2 and laps > 1):
                return ranked
            survivors = max(2, ceil(len(ranked) * _SURVIVING_FRACTION))
            racing = close[:survivors]
            laps += 1

    def _is_too_large(self, choice: Choice) -> bool:
        may_be_too_large = self._trials.most_workers < inf and choice.name not in self._results.left_out
        return may_be_too_large and self._trials.arm(choice).jobs > self._trials.most_workers

    def _merit(self, choice: Choice) -> _Merit:
        samples = self._results.explored[choice.name]
        if self._results.meets_latency(samples):
            return _Merit(meets_latency=True, score=mean_score(samples))
        latency = mean_latency(samples) or inf  # It has timed out.
        return _Merit(meets_latency=False, score=1 / latency)

    def _with_simpler_rival(self, finalists: list[Arm]) -> list[Arm]:
        """Return the finalists, plus a simpler launch that lost by so little that it may have been luck."""
        results = self._results
        lead = max(mean_score(results.explored[arm.name]) for arm in finalists)
        within = {name: samples for name, samples in results.explored.items() if results.meets_latency(samples)}
        close = [results.arms[name] for name, samples in within.items() if mean_score(samples) >= lead * _CLOSE]
        simplest = min([*finalists, *close], key=_complexity)
        if simplest in finalists or not self._trials.have_time_for((len(finalists) + 1) * _FEWEST_ROUNDS):
            return finalists
        return [simplest, *finalists]

    def _confirm(self, arms: list[Arm]) -> None:
        """Run the finalists in new rounds. Only these decide, because the search favours lucky samples."""
        done = 0
        while arms and done < self._rounds and self._trials.have_time_for(len(arms)):
            remaining = self._trials.run_round(arms, done)
            done += len(remaining) == len(arms)
            arms = remaining
        if not arms:
            raise self._trials.last_failure
        if done < min(_FEWEST_ROUNDS, self._rounds):
            message = "there was no time to confirm the result"
            self._results.notes.append(Note("unconfirmed", message, MORE_TIME, warning=True))


def _complexity(arm: Arm) -> tuple[int, int]:
    """Return a sort key that puts fewer options first, and then fewer workers, each of which holds a model."""
    return sum(word.startswith("--") for word in arm.options), len(arm.plan.get("workers", ()))


def recommended(results: Results) -> Arm | None:
    """Return the simplest of the arms that tie for the fastest."""
    return None if results.is_busy else min(tied_for_fastest(results), key=_complexity, default=None)


def tied_for_fastest(results: Results) -> list[Arm]:
    """List the arms within the latency limit that tie for fastest, by the final rounds or else by the search."""
    fresh = results.samples if all(results.samples.values()) else {}
    others = {name: samples for name, samples in results.explored.items() if name not in fresh}
    for samples in fresh, others:
        within = [name for name in samples if results.meets_latency(samples[name])]
        within.sort(key=lambda name: mean_score(samples[name]), reverse=True)
        if within:
            fastest = samples[within[0]]
            return [results.arms[name] for name in within if _ties(samples[name], fastest, samples is fresh)]
    return []


def _ties(ours: Sequence[Sample], fastest: Sequence[Sample], in_same_rounds: bool) -> bool:
    is_beaten = in_same_rounds and statistics.beats([one.score for one in fastest], [one.score for one in ours])
    return mean_score(ours) >= _CLOSE * mean_score(fastest) and not is_beaten
