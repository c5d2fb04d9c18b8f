"""Draw each arm's value in this run and in the earlier runs of the baseline."""

from collections.abc import Sequence

from cpulaunch.bench import history
from cpulaunch.bench.history import Night
from cpulaunch.bench.report import gate_summary, summary
from cpulaunch.bench.report.charts import drawing
from cpulaunch.bench.report.charts.drawing import MARGIN, SMALL_CHARACTER, WIDTH, Panel, line, text
from cpulaunch.bench.results import Results
from cpulaunch.core.model import counted

_LEFT = MARGIN + 52
_RIGHT = WIDTH - MARGIN
_PLOT_HEIGHT = 140
_MOST_LEVEL_LABELS = 9  # More fit only if they stand upright.


def panels(results: Results) -> list[Panel]:
    """Draw only the nights whose speed can be compared with this run's."""
    tonight = results.night()
    alike = {name: history.comparable(results.history, tonight, name) for name in tonight.arms}
    shown = [night for night in results.history if any(night in nights for nights in alike.values())]
    if not shown:
        return []
    hidden = len(results.history) - len(shown)
    shown.append(tonight)
    found = [_arm(results, name, shown) for name in alike if alike[name]]
    return [*found, _dates(shown, hidden)]


def _x(index: int, count: int) -> float:
    return _LEFT + (_RIGHT - _LEFT) * (index + 0.5) / count


def _arm(results: Results, name: str, nights: Sequence[Night]) -> Panel:
    tonight = nights[-1]
    values = {index: night.arms[name].value for index, night in enumerate(nights) if night.has_same(name, tonight)}
    labels = {index: summary.figure(value) for index, value in values.items()}
    upright = len(nights) > _MOST_LEVEL_LABELS
    label_height = max(map(len, labels.values())) * SMALL_CHARACTER if upright else 12
    top = 28 + label_height
    bottom = top + _PLOT_HEIGHT
    ticks = drawing.ticks(max(values.values()), most=4)

    def y(value: float) -> float:
        return bottom - _PLOT_HEIGHT * value / ticks[-1]

    shapes = [text(MARGIN, 14, f"{drawing.clipped(name, 28)}, night by night", "strong")]
    shapes.append(text(_RIGHT, 14, summary.axis_title(results), "quiet", "end"))
    for tick in ticks:
        shapes.append(line(_LEFT, y(tick), _RIGHT, y(tick), "grid"))
        shapes.append(text(_LEFT - 8, y(tick) + 4, summary.figure(tick), "quiet", "end"))
    spots = {index: (_x(index, len(nights)), y(value)) for index, value in values.items()}
    shapes.append(drawing.path(spots.values(), "series"))
    regressed = any(one.regressed for one in results.comparisons if one.arm == name)
    for index, (spot_x, spot_y) in spots.items():
        if nights[index] is tonight:
            style = "bad" if regressed else "best"
        else:
            style = "bad" if nights[index].regressed else "bar"
        shapes.append(drawing.dot(spot_x, spot_y, style))
        shapes.append(_label(spot_x, spot_y - 8, labels[index], upright, "start"))
    return Panel(shapes, bottom + 10)


def _dates(nights: Sequence[Night], hidden: int) -> Panel:
    upright = len(nights) > _MOST_LEVEL_LABELS
    days = [*map(gate_summary.day, nights[:-1]), "this run"]
    shapes = []
    for index, day in enumerate(days):
        shapes.append(_label(_x(index, len(days)), 0 if upright else 8, day, upright, "end"))
    bottom = 84 if upright else 30
    words = "red marks a regression"
    if hidden:
        words += f"; not drawn: {counted(hidden, 'night')} with another machine, client or launch"
    shapes.append(drawing.caption(bottom, words))
    return Panel(shapes, bottom + 16)


def _label(x: float, y: float, words: str, upright: bool, upright_anchor: str) -> str:
    if upright:
        return text(x + 4, y, words, "small", upright_anchor, upright=True)
    return text(x, y, words, "small", "middle")
