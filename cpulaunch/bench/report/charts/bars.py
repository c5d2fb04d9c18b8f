"""A bar for each arm or candidate, in the measure's own unit."""

from collections.abc import Sequence
from math import isfinite
from typing import NamedTuple

from cpulaunch.bench.report import gate_summary, summary
from cpulaunch.bench.report.charts import drawing
from cpulaunch.bench.report.charts.drawing import CHARACTER, MARGIN, SMALL_CHARACTER, WIDTH, Panel, line, text
from cpulaunch.bench.results import Results
from cpulaunch.bench.statistics import Ratio


class _Bar(NamedTuple):
    name: str
    value: float
    remark: str
    style: str = "bar"
    whisker: tuple[float, float] | None = None
    baseline: float | None = None


def arms(results: Results) -> Panel:
    ratios = results.ratios()
    reference = next(iter(ratios))
    baselines = gate_summary.baseline_values(results)
    regressed = {one.arm for one in results.comparisons if one.regressed}
    bars = []
    for name, ratio in ratios.items():
        bar = _Bar(name, results.value(results.samples[name]), "", baseline=baselines.get(name))
        if not ratio.value:
            bar = bar._replace(remark="over the limit")
        elif name != reference:
            remark = f"{ratio.value:.2f}x ({summary.interval(ratio)})"
            bar = bar._replace(remark=remark, whisker=_whisker(bar.value, ratio, results.measure.is_rate))
        elif len(ratios) > 1:
            bar = bar._replace(remark="reference")
        if name in regressed:
            bar = bar._replace(style="bad")
        elif name == results.winner and not results.older_arms:
            bar = bar._replace(style="best")
        bars.append(bar)
    captions = [_axis_title(results, list(ratios))]
    if len(bars) > 1:
        captions.append(
            f"on the right, speed against {drawing.clipped(reference, drawing.LONGEST_NAME)}, with 95% intervals"
        )
    return _panel(bars, results.measure.unit, captions, row=44 if baselines else 34)


def candidates(results: Results) -> Panel:
    points = summary.points(results)
    bars = [_Bar(point.name, point.value, f"{point.speed:.0%} of the best") for point in points]
    captions = [_axis_title(results, [point.name for point in points]), "the search's candidates, as workers x threads"]
    return _panel(bars, results.measure.unit, captions, row=22)


def _axis_title(results: Results, names: Sequence[str]) -> str:
    title, measure = summary.axis_title(results), results.measure
    counts_workers = not (measure.is_rate or measure.client or measure.split_work)
    if counts_workers and len({results.arms[name].jobs for name in names}) > 1:
        return f"{title} for the same number of workers, since each does the whole job"
    return title


def _whisker(value: float, ratio: Ratio, is_rate: bool) -> tuple[float, float] | None:
    if not ratio.low or not isfinite(ratio.high):
        return None
    if is_rate:
        return value * ratio.low / ratio.value, value * ratio.high / ratio.value
    return value * ratio.value / ratio.high, value * ratio.value / ratio.low


def _reach(bar: _Bar) -> float:
    """Return how far the axis must go for a bar. One wild interval must not shrink every bar to nothing."""
    whisker_end = min(bar.whisker[1], bar.value * 1.5) if bar.whisker else 0.0
    return max(bar.value, whisker_end, bar.baseline or 0.0)


def _panel(bars: Sequence[_Bar], unit: str, captions: Sequence[str], row: int) -> Panel:
    names = [drawing.clipped(bar.name, drawing.LONGEST_NAME) for bar in bars]
    if max(map(len, names)) + len(unit) > 40:
        unit = ""  # It would leave the bars no room, and the axis names it too.
    values = [summary.with_unit(bar.value, unit) for bar in bars]
    left = MARGIN + min(max(map(len, names)) * CHARACTER, WIDTH * 0.45) + 10
    remarks_left = WIDTH - MARGIN - max(len(bar.remark) for bar in bars) * SMALL_CHARACTER
    values_right = remarks_left - 10
    right = max(left + 100, values_right - max(map(len, values)) * CHARACTER - 10)
    ticks = drawing.ticks(max(map(_reach, bars)) or 1.0, most=5 if right - left > 280 else 3)
    bottom = row * len(bars)
    half = min(10, row // 2 - 3)

    def x(value: float) -> float:
        return left + (right - left) * min(1.0, value / ticks[-1])

    shapes = []
    for tick in ticks:
        shapes.append(line(x(tick), 0, x(tick), bottom, "grid"))
        shapes.append(text(x(tick), bottom + 16, summary.figure(tick), "quiet", "middle"))
    for index, bar in enumerate(bars):
        y = row * (index + 1) - half - 5
        size = f'width="{x(bar.value) - left:.1f}" height="{2 * half}"'
        shapes.append(f'<rect x="{left:.1f}" y="{y - half}" {size} class="{bar.style}"/>')
        shapes.append(text(left - 10, y + 4, names[index], anchor="end"))
        shapes.append(text(values_right, y + 4, values[index], anchor="end"))
        shapes.append(text(remarks_left, y + 4, bar.remark, "quiet"))
        if bar.whisker:
            shapes.append(line(x(bar.whisker[0]), y, x(bar.whisker[1]), y, "whisker"))
            shapes += [line(x(end), y - 5, x(end), y + 5, "whisker") for end in bar.whisker if end <= ticks[-1]]
        if bar.baseline:
            mark = x(bar.baseline)
            shapes.append(line(mark, y - half - 3, mark, y + half + 3, "baseline"))
            shapes.append(text(mark, y - half - 6, f"baseline {summary.figure(bar.baseline)}", "then", "middle"))
    for index, words in enumerate(captions):
        shapes.append(drawing.caption(bottom + 36 + 16 * index, words))
    return Panel(shapes, bottom + 36 + 16 * len(captions))
