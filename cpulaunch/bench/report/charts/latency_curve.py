"""Latency against rate, for one arm of the built-in client."""

from collections.abc import Iterator

from cpulaunch.bench.report import rates, summary
from cpulaunch.bench.report.charts import drawing
from cpulaunch.bench.report.charts.drawing import MARGIN, WIDTH, Panel, line, text
from cpulaunch.bench.results import Results

_LEFT, _RIGHT = MARGIN + 52, WIDTH - MARGIN - 10
_TOP, _BOTTOM = 40, 190
_CAPTION = "a dot for each step, and a line for their mean"
_HIGHEST = 2.5  # times the limit


def panels(results: Results) -> Iterator[Panel]:
    """Yield a panel for each arm. All have the same axes, so that they can be compared."""
    curves = rates.curves(results)
    for name, points in curves.items():
        yield _panel(results, name, points, max(point.rate for each in curves.values() for point in each))


def _panel(results: Results, name: str, points: list[rates.Point], top_rate: float) -> Panel:
    limit = results.max_latency or 1.0
    x_ticks, y_ticks = drawing.ticks(top_rate, most=8), drawing.ticks(limit * _HIGHEST * 0.8)

    def x(rate: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * min(1.0, rate / x_ticks[-1])

    def y(latency: float | None) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * min(1.0, (latency or y_ticks[-1]) / y_ticks[-1])

    title = f"{drawing.clipped(name, drawing.LONGEST_NAME)}: {rates.percentile(results)} in ms against requests/s"
    shapes = [text(MARGIN, _TOP - 16, title, "strong")]
    shapes += [text((_LEFT + _RIGHT) / 2, _BOTTOM + 32, _CAPTION, "quiet", "middle")]
    for tick in x_ticks:
        shapes += [line(x(tick), _TOP, x(tick), _BOTTOM, "grid")]
        shapes += [text(x(tick), _BOTTOM + 16, summary.figure(tick), "quiet", "middle")]
    for tick in y_ticks:
        shapes += [line(_LEFT, y(tick), _RIGHT, y(tick), "grid")]
        shapes += [text(_LEFT - 8, y(tick) + 4, summary.figure(tick), "quiet", "end")]
    shapes += [line(_LEFT, y(limit), _RIGHT, y(limit), "baseline")]
    shapes += [text(_LEFT + 4, y(limit) - 5, f"limit {summary.figure(limit)} ms", "then")]
    if capacity := results.capacity(name)[0]:
        shapes += [line(x(capacity), _TOP, x(capacity), _BOTTOM, "front")]
        shapes += [text(x(capacity) - 5, _TOP + 12, f"capacity {summary.figure(capacity)}", "small best", "end")]
    shapes.append(drawing.path(((x(one.rate), y(one.latency)) for one in rates.binned(points)), "series"))
    for point in points:
        holds = point.latency is not None and point.latency <= limit
        shapes.append(drawing.dot(x(point.rate), y(point.latency), "best" if holds else "bad"))
    return Panel(shapes, _BOTTOM + 52)
