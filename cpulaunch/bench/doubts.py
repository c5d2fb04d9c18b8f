"""Warn of what makes a run's figures unreliable, such as a busy machine or too few requests."""

from collections.abc import Iterator, Sequence
from math import ceil
from statistics import median

from cpulaunch.bench import statistics
from cpulaunch.bench.measure import Measure, Sample
from cpulaunch.core.model import Note, counted

BUSY, FEW_REQUESTS, CLIENT_BOUND = "busy-machine", "few-requests", "client-bound"
LOWER_PERCENTILE, REPEATED_BODIES = "lower-percentile", "repeated-bodies"
BLOCKING_CODES = BUSY, FEW_REQUESTS, CLIENT_BOUND
_DISTURBED, _BUSY = 1, 3  # other runnable tasks for each CPU


def _other_load(samples: Sequence[Sample]) -> float:
    return median(sample.other_load for sample in samples) if samples else 0.0


def is_busy(samples: Sequence[Sample], cpus: int) -> bool:
    return _other_load(samples) > _BUSY * cpus


def notes(arms: Sequence[Sequence[Sample]], cpus: int) -> Iterator[Note]:
    samples = [sample for arm in arms for sample in arm]
    if (load := _other_load(samples)) >= _DISTURBED * cpus:
        message = f"the machine is busy: other work put a load of {load:.0f} on {counted(cpus, 'CPU')}"
        yield Note(
            BUSY if is_busy(samples, cpus) else "other-work", message, "measure on a quiet machine", warning=True
        )
    if scarce := [sample for sample in samples if sample.has_too_few_requests]:
        count, percent = min((sample.requests or 1, sample.percentile or 0) for sample in scarce)
        message = (
            f"a p{percent:g} needs {statistics.requests_for(percent)} requests, "
            f"and a trial had {count}, which support p{statistics.supported_percentile(count)}"
        )
        yield Note(FEW_REQUESTS, message, "make the client send more requests in each trial", warning=True)
    if any(2 * sum(sample.client_bound for sample in arm) > len(arm) for arm in arms):
        message = "the built-in client is itself the bottleneck, so the server may handle more"
        yield Note(CLIENT_BOUND, message, "use --reserve-cores 1, or a faster --client such as wrk2", warning=True)
    if lower := [sample.percentile for sample in samples if sample.steps and (sample.percentile or 99) < 99]:
        needed = statistics.requests_for(99)
        message = f"there was time only for p{lower[0]}, as a p99 needs {needed} requests at each rate"
        factor = ceil(needed / statistics.requests_for(lower[0] or 99))
        yield Note(LOWER_PERCENTILE, message, f"allow {factor} times the --timeout", warning=True)
    if failed := sum(step["failed"] for sample in samples for step in sample.steps):
        yield Note("overload", f"{counted(failed, 'request')} failed at rates above the capacity")
    if any(sample.socket_errors for sample in samples):
        message = "the client reports timeouts, which its latencies leave out, so those trials are over the limit"
        yield Note("timeouts", message, "use less load", warning=True)


def body_notes(measure: Measure, samples: Sequence[Sample]) -> Iterator[Note]:
    """Say how often a request repeated an earlier body, since a server that caches answers those too quickly."""
    if measure.body_sha256 and not measure.bodies:
        message = "every request had the same body, so a cache in the server would inflate this result"
        yield Note("one-body", message, "give a sample of real ones to --bodies", warning=True)
    elif sent := sum(sample.bodies_sent for sample in samples):
        repeated, most = sum(sample.bodies_repeated for sample in samples), max(one.bodies_sent for one in samples)
        message = f"{repeated:,} of {sent:,} requests ({repeated / sent:.0%}) repeated a body within their trial"
        if most > measure.bodies:
            message += f", since a trial used up all {measure.bodies:,}, so a cache would inflate this result"
            yield Note("bodies-used-up", message, f"give --bodies at least {most:,} bodies", warning=True)
        else:
            yield Note(REPEATED_BODIES, message)
