"""Compare the present program with an older version that ran in the same rounds."""

from cpulaunch.bench import statistics
from cpulaunch.bench.results import Comparison, Results


def compare(results: Results, max_regression: float) -> list[Comparison]:
    """Both versions met the same machine in the same minutes, so only the noise within the run counts."""
    scores = results.scores
    tail = statistics.TAIL / len(results.older_arms)  # Each pair is one more chance of a false alarm.
    comparisons = []
    for name, older in results.older_arms.items():
        logs = statistics.without_stalls(statistics.log_ratios(scores[name], scores[older]))
        change = statistics.mean_ratio(logs, tail)
        comparisons.append(Comparison(name, older, change, change.is_loss(max_regression), "version"))
    return comparisons
