"""The report as a chart. It brings its own background, so that it reads on any page."""

from collections.abc import Iterator
from html import escape
from math import floor, isfinite, log10
from textwrap import wrap

from cpulaunch.bench import summary
from cpulaunch.bench.results import Results
from cpulaunch.bench.statistics import Ratio
from cpulaunch.console import printable

_WIDTH = 720
_MARGIN = 20
_ROW = 34  # the height that a bar takes
_LINE = 19  # the height of a line of text
_CHARACTER = 7.4  # a generous average width, in pixels
_PLOT_HEIGHT = 200
_STYLE = """
text{font:13px system-ui,sans-serif;fill:#1f2328} .title{font-size:15px;font-weight:600}
.quiet{fill:#59636e;font-size:12px} .card{fill:#fff;stroke:#d1d9e0} .grid{stroke:#e3e7eb} .whisker{stroke:#1f2328}
.bar{fill:#9aa7b5} .best{fill:#2f81f7} .front{stroke:#2f81f7;fill:none}
@media (prefers-color-scheme:dark){text{fill:#f0f6fc} .quiet{fill:#9198a1} .card{fill:#0d1117;stroke:#3d444d}
.grid{stroke:#262c36} .whisker{stroke:#f0f6fc} .bar{fill:#5b6673}}
"""


def _text(x: float, y: float, text: str, style: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{style}" text-anchor="{anchor}">{escape(printable(text))}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" class="{style}"/>'


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _ticks(top: float) -> list[float]:
    """Return about five round numbers from 0 to just past `top`."""
    unit = 10.0 ** floor(log10(top / 5))
    round_steps = [unit * factor for factor in (1, 2, 2.5, 5, 10)]
    step = min(step for step in round_steps if top / step <= 6)
    return [step * index for index in range(int(top / step) + 2)]


def _reach(ratio: Ratio) -> float:
    """Return how far the axis must go for a bar. One wild interval must not shrink every bar to nothing."""
    if not isfinite(ratio.high):
        return ratio.value
    return min(ratio.high, ratio.value * 1.5)


def _bars(results: Results, top: float) -> Iterator[str]:
    ratios = results.ratios()
    winner = results.winner
    names = {name: _clipped(printable(name), 32) for name in ratios}
    left = _MARGIN + max(map(len, names.values())) * _CHARACTER + 12
    right = _WIDTH - _MARGIN - 140
    ticks = _ticks(max(_reach(ratio) for ratio in ratios.values()))
    bottom = top + _ROW * len(ratios)

    def x(value: float) -> float:
        return left + (right - left) * min(1.0, value / ticks[-1])

    for tick in ticks:
        yield _line(x(tick), top, x(tick), bottom, "grid")
        yield _text(x(tick), bottom + 16, f"{tick:g}x", "quiet", "middle")
    for index, (name, ratio) in enumerate(ratios.items()):
        is_reference = index == 0
        y = top + _ROW * (index + 0.5)
        style = "best" if name == winner else "bar"
        yield _text(left - 10, y + 4, names[name], anchor="end")
        yield f'<rect x="{left:.1f}" y="{y - 10}" width="{x(ratio.value) - left:.1f}" height="20" class="{style}"/>'
        if ratio.low and not is_reference:
            yield _line(x(ratio.low), y, x(ratio.high), y, "whisker")
            for end in ratio.low, ratio.high:
                if end <= ticks[-1]:
                    yield _line(x(end), y - 5, x(end), y + 5, "whisker")
        yield _text(right + 12, y + 4, f"{ratio.value:.2f}x")
        interval = "reference" if is_reference else summary.interval(ratio)
        yield _text(right + 62, y + 4, interval, "quiet")
    reference = next(iter(names.values()))
    caption = f"speed against {reference}, with 95% intervals; longer is faster"
    yield _text(_WIDTH / 2, bottom + 36, caption, "quiet", "middle")


def _trade_off(points: list[summary.Point], top: float) -> Iterator[str]:
    left = _MARGIN + 44
    right = _WIDTH - _MARGIN - 30
    bottom = top + _PLOT_HEIGHT
    ticks = _ticks(max(point.latency or 0 for point in points))

    def x(latency: float | None) -> float:
        return left + (right - left) * (latency or 0) / ticks[-1]

    def y(speed: float) -> float:
        return bottom - _PLOT_HEIGHT * speed

    for tick in ticks:
        yield _line(x(tick), y(0), x(tick), y(1), "grid")
        yield _text(x(tick), bottom + 16, summary.figure(tick), "quiet", "middle")
    for speed in 0, 0.25, 0.5, 0.75, 1:
        yield _line(x(0), y(speed), x(ticks[-1]), y(speed), "grid")
        yield _text(left - 8, y(speed) + 4, f"{speed:.0%}", "quiet", "end")
    front = " ".join(f"{x(point.latency):.1f},{y(point.speed):.1f}" for point in points if point.unbeaten)
    yield f'<polyline points="{front}" class="front"/>'
    last_label_y = 0.0
    for point in sorted(points, key=lambda point: point.unbeaten):  # The unbeaten are drawn last, on top.
        dot_x, dot_y = x(point.latency), y(point.speed)
        style = "best" if point.unbeaten else "bar"
        yield f'<circle cx="{dot_x:.1f}" cy="{dot_y:.1f}" r="4.5" class="{style}"/>'
        label_y = dot_y - 9
        if point.unbeaten and label_y >= last_label_y + 14:  # clear of the label above
            anchor = "end" if dot_x > _WIDTH / 3 else "start"
            yield _text(dot_x, label_y, _clipped(point.name, 32), anchor=anchor)
            last_label_y = label_y
    caption = "throughput (up) against latency (right); no candidate beats a blue one on both"
    yield _text(_WIDTH / 2, bottom + 36, caption, "quiet", "middle")


def render(results: Results) -> str:
    verdict = summary.verdict(results)
    parts = []
    height = _MARGIN + 12
    for line in wrap(printable(verdict), 76):
        parts.append(_text(_MARGIN, height, line, "title"))
        height += _LINE
    for line in summary.command(results), summary.heading(results):
        parts.append(_text(_MARGIN, height, _clipped(line, 100), "quiet"))
        height += _LINE
    if results.scores:
        parts += _bars(results, height)
        height += _ROW * len(results.scores) + 52
    if points := [point for point in summary.points(results) if point.latency]:
        parts += _trade_off(points, height + 24)
        height += _PLOT_HEIGHT + 76
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" role="img">',
            f"<title>{escape(printable(verdict))}</title><style>{_STYLE}</style>",
            f'<rect x="0.5" y="0.5" width="{_WIDTH - 1}" height="{height - 1}" rx="6" class="card"/>',
            *parts,
            "</svg>\n",
        ]
    )
