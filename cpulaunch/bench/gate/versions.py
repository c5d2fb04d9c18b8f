"""Compare the present program with an older version that ran in the same rounds, and with the latency limit."""

from collections.abc import Iterator

from cpulaunch.bench import statistics
from cpulaunch.bench.results import Comparison, Results, mean_latency
from cpulaunch.bench.statistics import Ratio


def compare(results: Results, max_regression: float) -> list[Comparison]:
    """Compare each arm with its older version. They ran in the same rounds, so only noise within the run counts."""
    series = {"speed": results.scores, "latency": results.inverse_latencies}
    checks = [
        (measure, name, older)
        for measure, scores in series.items()
        for name, older in results.older_arms.items()
        if name in scores and older in scores
    ]
    comparisons = []
    for measure, name, older in checks:
        logs = statistics.without_outliers(statistics.log_ratios(series[measure][name], series[measure][older]))
        change = statistics.mean_ratio(logs, statistics.TAIL / len(checks))  # Each is a chance of a false alarm.
        limit = max_regression if measure == "speed" else statistics.fall_of_inverse(max_regression)
        comparisons.append(Comparison(name, older, change, change.is_loss(limit), "version", measure=measure))
    return comparisons


def needs_more_rounds(results: Results, max_regression: float) -> bool:
    """Return whether the rounds so far neither show a regression nor rule one out."""
    comparisons = compare(results, max_regression)
    is_open = any(one.largest_loss > max_regression for one in comparisons)
    return is_open and not any(one.regressed for one in comparisons)


def over_the_limit(results: Results) -> Iterator[Comparison]:
    """Yield a failed comparison for each arm over `--max-latency`. Peers, plain copies and old versions are exempt."""
    for name, samples in results.samples.items():
        arm = results.arms[name]
        is_held = not (arm.peer or "--plain" in arm.options or name in results.older_arms.values())
        is_known = not any(sample.has_too_few_requests for sample in samples)
        if results.max_latency and is_held and is_known and results.is_over_limit(samples):
            change = Ratio(results.max_latency / (mean_latency(samples) or results.max_latency))
            yield Comparison(name, None, change, True, "limit", measure="latency")
