"""What every report says, whatever its format."""

import shlex
from math import isfinite
from statistics import median
from typing import NamedTuple

from cpulaunch.bench import statistics
from cpulaunch.bench.measure import Sample
from cpulaunch.bench.results import Results, mean_latency, mean_score, typical
from cpulaunch.bench.statistics import Ratio
from cpulaunch.core.model import counted
from cpulaunch.runtime.console import labelled

Table = list[list[str]]  # the first row is the header


class Point(NamedTuple):
    """A candidate that `tune` has tried."""

    name: str
    speed: float  # against the fastest
    latency: float | None
    unbeaten: bool  # no other is both faster and quicker to answer


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def interval(ratio: Ratio) -> str:
    return f"{ratio.low:.2f}-{ratio.high:.2f}" if ratio.low and isfinite(ratio.high) and ratio.high < 1e4 else "unknown"


def heading(results: Results) -> str:
    machine = results.machine
    quota = f", quota {machine['quota']:g}" if machine["quota"] else ""
    rounds = counted(min(map(len, results.scores.values()), default=0), "round")
    return f"{machine['brand']}, {counted(machine['allowed_cpus'], 'CPU')}{quota}; {rounds}"


def command(results: Results) -> str:
    return shlex.join(results.command)


def comparison_table(results: Results) -> Table:
    """One row an arm. Columns that would be empty are left out."""
    rows = [
        ["arm", results.measure.title, "speed", "95% interval", "latency", "CPU s", "memory", "switches", "throttled"]
    ]
    for index, (name, ratio) in enumerate(results.ratios().items()):
        samples = results.samples[name]
        memory, throttled = (
            max(one.peak_memory_bytes for one in samples),
            median(one.throttled_seconds for one in samples),
        )
        rows.append(
            [
                name,
                figure(typical(sample.value for sample in samples)),
                f"{ratio.value:.2f}x",
                interval(ratio) if index else "reference",
                figure(mean_latency(samples)),
                f"{median(sample.cpu_seconds for sample in samples):.1f}",
                f"{memory / 2**20:,.0f} MiB" if memory else "-",
                f"{median(sample.involuntary_switches for sample in samples):,.0f}",
                f"{throttled:.2f} s" if throttled else "-",
            ]
        )
    return _without_empty_columns(rows) if rows[1:] else []


def _without_empty_columns(rows: Table) -> Table:
    kept = [index for index in range(len(rows[0])) if not index or any(row[index] != "-" for row in rows[1:])]
    return [[row[index] for index in kept] for row in rows]


def points(results: Results) -> list[Point]:
    """List the search's candidates, fastest first."""

    def latency(samples: list[Sample]) -> float | None:
        timed_whole = not (results.measure.metric or results.measure.latency or results.measure.client)
        return typical(sample.wall_seconds for sample in samples) if timed_whole else mean_latency(samples)

    ranked = sorted(results.explored.items(), key=lambda item: mean_score(item[1]), reverse=True)
    found: list[Point] = []
    for name, samples in ranked:
        delay = latency(samples)
        unbeaten = delay is not None and all(delay < (faster.latency or 0) for faster in found)
        found.append(Point(name, mean_score(samples) / mean_score(ranked[0][1]), delay, unbeaten))
    return found


def search_table(results: Results) -> Table:
    rows = [["workers x threads", "trials", results.measure.title, "of the best", "latency", "trade-off"]]
    for point in points(results):
        samples = results.explored[point.name]
        verdict = "over the limit" if not results.meets_latency(samples) else "unbeaten" if point.unbeaten else "-"
        value = figure(typical(sample.value for sample in samples))
        rows.append([point.name, str(len(samples)), value, f"{point.speed:.0%}", figure(point.latency), verdict])
    return _without_empty_columns(rows) if rows[1:] else []


def verdict(results: Results) -> str:
    scores, winner = results.contenders, results.winner
    ranked = sorted(scores, key=lambda name: mean_score(results.samples[name]), reverse=True)
    if winner and len(ranked) == 1:
        return f"winner: {winner}, the only finalist within the latency limit"
    if winner:
        rival = next(name for name in ranked if name != winner)
        lead = statistics.paired_ratio(scores[winner], scores[rival])
        return f"winner: {winner}, {lead.value:.2f}x as fast as {rival} (95% interval {interval(lead)})"
    if len(ranked) < 2:
        return "no clear winner: there was nothing to compare"
    if min(map(len, scores.values())) < 2:
        return "no clear winner: one round cannot tell a difference from noise"
    tied = [name for name in ranked if not statistics.beats(scores[ranked[0]], scores[name])]
    slower = [name for name in ranked if name not in tied]
    rest = f"; {', '.join(slower)} {'is' if len(slower) == 1 else 'are'} slower" if slower else ""
    return f"no clear winner: {', '.join(tied[:-1])} and {tied[-1]} are too close to tell apart{rest}"


def remarks(results: Results) -> list[str]:
    lines = [f"left out: {name} ({reason})" for name, reason in results.left_out.items()]
    for one in results.comparisons:
        subject = f"{one.arm} against {one.against}" if one.against else one.arm
        outcome = "a regression" if one.regressed else "no regression"
        lines.append(f"baseline: {subject} is at {one.change.value:.2f}x ({interval(one.change)}): {outcome}")
    if not results.complete:
        lines.append("incomplete: the run ended early, and this is what it had measured")
    return lines + [labelled(note) for note in results.notes]
