"""Plot `tune`'s candidates by throughput and latency. The labels form a column, so that they never overlap."""

from collections.abc import Sequence

from cpulaunch.bench.report import summary
from cpulaunch.bench.report.charts import drawing
from cpulaunch.bench.report.charts.drawing import MARGIN, WIDTH, Panel, line, text
from cpulaunch.bench.results import Results

_TOP = 30
_LEAST_HEIGHT = 200
_LABEL_HEIGHT = 15
_LABEL_CHARACTER = 6.3


def panel(results: Results) -> Panel:
    points = [point for point in summary.points(results) if point.latency]
    measure, latency_unit = results.measure, summary.latency_unit(results)
    unit = measure.unit
    if measure.is_rate and max(len(point.name) for point in points) + len(unit) > 44:
        unit = ""  # There is no room for it, and the axis names it too.
    labels = [_label(point, unit, latency_unit) for point in points]
    left = MARGIN + 48
    labels_left = max(WIDTH * 0.4, WIDTH - MARGIN - max(map(len, labels)) * _LABEL_CHARACTER)
    right = labels_left - 36
    bottom = _TOP + max(_LEAST_HEIGHT, _LABEL_HEIGHT * len(points))
    # Times do not compare between different numbers of workers, so draw them as a percentage of the best speed.
    heights = [point.value if measure.is_rate else 100 * point.speed for point in points]
    y_ticks = drawing.ticks(max(heights)) if measure.is_rate else [0, 25, 50, 75, 100]
    x_ticks = drawing.ticks(max(point.latency or 0 for point in points), most=4)

    def x(latency: float | None) -> float:
        return left + (right - left) * (latency or 0) / x_ticks[-1]

    def y(height: float) -> float:
        return bottom - (bottom - _TOP) * height / y_ticks[-1]

    y_title = (measure.unit or "the metric") if measure.is_rate else "throughput, % of the best"
    shapes = [text(MARGIN, _TOP - 14, y_title, "quiet")]
    for tick in x_ticks:
        shapes.append(line(x(tick), _TOP, x(tick), bottom, "grid"))
        shapes.append(text(x(tick), bottom + 16, summary.figure(tick), "quiet", "middle"))
    for tick in y_ticks:
        shapes.append(line(left, y(tick), right, y(tick), "grid"))
        shapes.append(text(left - 8, y(tick) + 4, summary.figure(tick), "quiet", "end"))
    if results.max_latency and results.max_latency <= x_ticks[-1]:
        limit = x(results.max_latency)
        shapes.append(line(limit, _TOP, limit, bottom, "baseline"))
        shapes.append(text(limit + 4, bottom - 6, f"limit {results.max_latency:g}", "then"))
    spots = [(x(point.latency), y(height)) for point, height in zip(points, heights, strict=True)]
    rows = _spread([spot_y for _, spot_y in spots], bottom)
    for point, spot, row, label in zip(points, spots, rows, labels, strict=True):
        shapes.append(line(*spot, right, spot[1], "leader"))
        shapes.append(line(right, spot[1], labels_left - 4, row, "leader"))
        shapes.append(text(labels_left, row + 4, label, "small best" if point.unbeaten else "small"))
    front = [spot for point, spot in zip(points, spots, strict=True) if point.unbeaten]
    shapes.append(drawing.path(front, "front"))
    shapes += [drawing.dot(*spot, "bar") for point, spot in zip(points, spots, strict=True) if not point.unbeaten]
    shapes += [drawing.dot(*spot, "best") for spot in front]
    x_title = f"latency in {latency_unit}" if latency_unit else "latency, as the program prints it"
    shapes.append(text((left + right) / 2, bottom + 34, x_title, "quiet", "middle"))
    words = "the search's candidates, as workers x threads; none beats a blue one on both throughput and latency"
    shapes.append(drawing.caption(bottom + 54, words))
    return Panel(shapes, bottom + 70)


def _label(point: summary.Point, unit: str, latency_unit: str) -> str:
    figures = [summary.with_unit(point.value, unit)]
    if point.latency != point.value:
        figures.append(summary.with_unit(point.latency, latency_unit))
    return f"{drawing.clipped(point.name, drawing.LONGEST_NAME)}: {', '.join(figures)}"


def _spread(wanted: Sequence[float], bottom: float) -> list[float]:
    """Move ascending positions a label apart, keeping them above `bottom`: 10, 12, 90 become 10, 25, 90."""
    rows: list[float] = []
    for index, position in enumerate(wanted):
        highest = rows[-1] + _LABEL_HEIGHT if rows else position
        lowest = bottom - _LABEL_HEIGHT * (len(wanted) - 1 - index)
        rows.append(min(max(position, highest), lowest))
    return rows
