"""Work out the `--budget` with which `tune` would have left nothing out."""

from collections.abc import Sequence
from math import ceil, floor, log10

from cpulaunch.bench import doubts, statistics
from cpulaunch.bench.load.capacity import TRIAL_SECONDS, Goal
from cpulaunch.core.model import Note

MORE_TIME = "raise --budget"
PLANNED = 0.95  # of the budget, since the last trial may take longer than any before it


def advice(budget: float, timeout: float, trials: int, trial_seconds: float, goal: Goal | None) -> str:
    """Name the options that leave time for `trials` trials. `goal` is that of the built-in client, if it ran.

    >>> advice(10, 600, 19, 2, None)
    'give --budget 40'
    """
    longest_search = 0.0
    if goal:  # The built-in client shortens its trials to fit a small budget, so they grow with a larger one.
        more_requests = statistics.requests_for(99) / statistics.requests_for(goal.percentile or 99)
        longest_search = goal.most_seconds * more_requests if more_requests > 1 else 0.0
        trial_seconds = max(trial_seconds + max(0.0, TRIAL_SECONDS - goal.seconds), longest_search)
    # One search for a capacity may take a quarter of the budget, and half of the timeout.
    needed = max(1.2 * budget, trials * trial_seconds / PLANNED, 4 * longest_search)
    more_timeout = f" --timeout {_rounded_up(2 * longest_search)}" if 2 * longest_search > timeout else ""
    return f"give --budget {_rounded_up(needed)}{more_timeout}"


def _rounded_up(seconds: float) -> int:
    """Round up to two significant digits."""
    step: int = 10 ** max(0, floor(log10(seconds)) - 1)
    return ceil(seconds / step) * step


def with_advice(notes: Sequence[Note], hint: str) -> list[Note]:
    """Return the notes, with `hint` as the remedy of each that more time would remove."""
    return [
        note._replace(hint=hint) if note.hint == MORE_TIME or note.code == doubts.LOWER_PERCENTILE else note
        for note in notes
    ]
