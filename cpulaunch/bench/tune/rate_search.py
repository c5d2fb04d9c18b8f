"""Search for the fewest cores that hold a rate, for `tune --rate`. `sizing.py` makes the decisions."""

from collections.abc import Sequence
from contextlib import suppress
from math import ceil, inf
from typing import NamedTuple

from cpulaunch.bench.results import NO_SIZING, Results, Sizing, mean_of_known
from cpulaunch.bench.tune import sizing, space
from cpulaunch.bench.tune.budget import MORE_TIME
from cpulaunch.bench.tune.sizing import Demand, Layout, Measured
from cpulaunch.bench.tune.space import Choice
from cpulaunch.bench.tune.trials import Trials
from cpulaunch.core.model import MAX_WORKERS, Machine, Note, Request, counted
from cpulaunch.errors import UsageError
from cpulaunch.planning.allocator import allocate

_UNKNOWN_MARGIN = 1.25  # around a capacity that had too few steps for an interval
_CLEARLY_LOWER = 0.8
_MEMORY_HEADROOM = 1.25
_LAUNCHER_MEBIBYTES = 64


class _WorkerSize(NamedTuple):
    threads: int
    hardware_threads: int  # of each of its cores
    most_workers: int  # that fit this machine


def _worker_sizes(machine: Machine, request: Request) -> dict[int, _WorkerSize]:
    """Describe workers of 1, 2, 4 and more cores, up to all there are, unless the user has fixed their size."""
    fixed = request.ncores_per_instance or request.threads
    threads = sum(one.threads for one in allocate(machine, request._replace(strict=False)).workers)
    sizes: dict[int, _WorkerSize] = {}
    for size in [fixed] if fixed else sorted({threads, *(2**power for power in range(threads.bit_length()))}):
        with suppress(UsageError):  # Not even one such worker fits.
            plan = allocate(machine, request._replace(ncores_per_instance=size))
            if not sizes or not space.is_overloaded(plan):
                first = plan.workers[0]
                siblings = max(len(core) for core in machine.cores if core & first.cpus)
                sizes[size] = _WorkerSize(first.threads, 1 if request.size_counts_cpus else siblings, len(plan.workers))
    if not sizes:
        message = f"--rate gives each thread a core, and a worker of {fixed} cores does not fit this machine"
        raise UsageError(message, "lower --threads")
    return sizes


class RateSearch:
    """A rate search measures layouts until it knows the smallest that holds the rate, or the budget ends."""

    def __init__(self, machine: Machine, request: Request, demand: Demand) -> None:
        if request.ninstances or request.one_per_node or request.ranks is not None:
            hint = "leave out --ninstances and --rank; to measure a given number of workers, leave out --rate"
            raise UsageError("--rate chooses the number of workers itself", hint)
        self._request = request
        self._demand = demand
        self._sizes = _worker_sizes(machine, request)
        self._tried: dict[str, Layout] = {}

    def choice(self, layout: Layout) -> Choice:
        options = ["--ninstances", str(layout.workers)]
        if not self._request.ncores_per_instance:
            options += ["--ncores-per-instance", str(layout.cores_each)]
        return Choice(f"{layout.workers} x {self._sizes[layout.cores_each].threads}", tuple(options))

    def run(self, trials: Trials, rounds: int, warmup: int) -> None:
        results = trials.results
        trials.warm_up(self.choice(Layout(1, min(self._sizes))), warmup)
        while (wanted := self._wanted(trials, rounds)) and (not results.explored or trials.have_time_for(1)):
            choice = self.choice(wanted[0])
            self._tried[choice.name] = wanted[0]
            trials.explore(choice)
        if not results.explored:
            raise trials.last_failure
        untried = [layout for layout in wanted if self.choice(layout).name not in results.explored]
        # An untried layout may become the answer, which then needs a second trial, and so does its smaller neighbour.
        trials.wanted = len(trials.durations) + len(wanted) + 3 * bool(untried)
        if untried:
            message = f"there was no time for {counted(len(untried), 'layout')} that could change the answer"
            results.notes.append(Note("budget", message, MORE_TIME, warning=True))
        elif any(len(results.explored[self.choice(layout).name]) < 2 for layout in wanted):
            results.notes.append(Note("unconfirmed", "there was no time to confirm the result", MORE_TIME, True))

    def _wanted(self, trials: Trials, rounds: int) -> list[Layout]:
        results = trials.results
        most_workers = {size: int(min(one.most_workers, trials.most_workers)) for size, one in self._sizes.items()}
        wanted = sizing.layouts_to_measure(self._at_percentile(results), self._measured(results), most_workers, rounds)
        return [layout for layout in wanted if self.choice(layout).name not in results.left_out]

    def _at_percentile(self, results: Results) -> Demand:
        return self._demand._replace(percentile=results.percentile or self._demand.percentile)

    def _measured(self, results: Results) -> list[Measured]:
        measured = []
        for name, samples in results.explored.items():
            capacity, interval = results.capacity(name)
            capacity = capacity or 0.0
            is_too_slow = not capacity and (results.unloaded_latency(name) or 0) > (results.max_latency or 0)
            measured.append(
                Measured(
                    self._tried[name],
                    capacity,
                    interval or (capacity / _UNKNOWN_MARGIN, capacity * _UNKNOWN_MARGIN),
                    0.0 if is_too_slow else mean_of_known(sample.throughput for sample in samples) or 0.0,
                    len(samples),
                    2 * sum(sample.client_bound for sample in samples) > len(samples),
                )
            )
        return measured

    def conclude(self, results: Results) -> Choice | None:
        """Put the answer in `results` and return its launch, or add a note that says why there is none."""
        measured = self._measured(results)
        if results.is_busy or not measured:
            return None
        answer = sizing.best_answer(self._at_percentile(results), measured)
        if not answer:
            results.notes.append(self._why_no_answer(results, measured))
            return None
        layout, basis = answer.layout, self.choice(answer.basis.layout).name
        size = self._sizes[layout.cores_each]
        peak = max(sample.peak_memory_bytes for sample in results.explored[basis])
        memory = peak * layout.workers // answer.basis.layout.workers
        during_reload = memory + memory // layout.workers  # A new worker loads beside the old ones.
        results.recommended = basis
        results.sizing = Sizing(
            cores=layout.cores,
            workers=layout.workers,
            threads=size.threads,
            memory_bytes=memory,
            measured=answer.is_measured,
            cores_range=(answer.fewest_workers * layout.cores_each, answer.most_workers * layout.cores_each),
            basis=basis,
            shares_requests=self._demand.workers_share_requests,
            resources={
                "cpu": str((layout.cores + self._request.reserve_cores) * size.hardware_threads),
                "memory": f"{ceil(during_reload * _MEMORY_HEADROOM / 2**20) + _LAUNCHER_MEBIBYTES}Mi",
            },
        )
        return self.choice(layout)

    def _why_no_answer(self, results: Results, measured: Sequence[Measured]) -> Note:
        if not any(one.throughput for one in measured):
            return self._too_slow(results)
        if stalled := sizing.stalled(measured):
            name = self.choice(stalled[0].layout).name
            message = f"more cores do not help: {name} answers hardly more requests than half as many workers"
            return Note(NO_SIZING, message, "look for what the workers share, such as a lock or a database", True)
        message = f"no launch of up to {MAX_WORKERS:,} workers would hold {self._demand.rate:,g} requests/s"
        return Note(NO_SIZING, message, "lower --rate, or raise --max-latency", warning=True)

    def _too_slow(self, results: Results) -> Note:
        """Say that even a single request misses the limit, and whether larger workers might meet it."""
        (lowest, name), *others = sorted((results.unloaded_latency(name) or inf, name) for name in results.explored)
        is_largest = self._tried[name].cores_each == max(self._tried[other].cores_each for other in results.explored)
        subject, hint = "no number of cores", "raise --max-latency, or make one request faster"
        if is_largest and all(lowest < _CLEARLY_LOWER * latency for latency, _ in others):
            subject = f"no number of workers of up to {counted(self._tried[name].cores_each, 'core')}"
            hint = "raise --max-latency, or measure workers with more cores"
        message = (
            f"{subject} meets a limit of {results.max_latency:g} ms: "
            f"the lowest latency was {lowest:,.1f} ms, from {name} with no other load"
        )
        return Note(NO_SIZING, message, hint, warning=True)
