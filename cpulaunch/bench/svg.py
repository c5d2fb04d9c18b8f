"""The report as a chart. It brings its own background, so that it reads on any page."""

from collections.abc import Iterator
from html import escape
from math import floor, isfinite, log10
from textwrap import wrap

from cpulaunch.bench import summary
from cpulaunch.bench.results import Results
from cpulaunch.runtime.console import printable

_WIDTH, _MARGIN, _ROW, _LINE = 720, 20, 34, 19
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
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10) if top / (unit * factor) <= 6)
    return [step * index for index in range(int(top / step) + 2)]


def _bars(results: Results, top: float) -> Iterator[str]:
    ratios, winner = results.ratios(), results.winner
    names = {name: _clipped(printable(name), 32) for name in ratios}
    left, right = _MARGIN + max(map(len, names.values())) * _CHARACTER + 12, _WIDTH - _MARGIN - 140
    # One wild interval must not shrink every bar to nothing.
    ticks = _ticks(max(min(r.high, r.value * 1.5) if isfinite(r.high) else r.value for r in ratios.values()))
    bottom = top + _ROW * len(ratios)

    def x(value: float) -> float:
        return left + (right - left) * min(1.0, value / ticks[-1])

    for tick in ticks:
        yield _line(x(tick), top, x(tick), bottom, "grid")
        yield _text(x(tick), bottom + 16, f"{tick:g}x", "quiet", "middle")
    for index, (name, ratio) in enumerate(ratios.items()):
        y, style = top + _ROW * (index + 0.5), "best" if name == winner else "bar"
        yield _text(left - 10, y + 4, names[name], anchor="end")
        yield f'<rect x="{left:.1f}" y="{y - 10}" width="{x(ratio.value) - left:.1f}" height="20" class="{style}"/>'
        if index and ratio.low:
            yield _line(x(ratio.low), y, x(ratio.high), y, "whisker")
            yield from (_line(x(end), y - 5, x(end), y + 5, "whisker") for end in ratio[1:] if end <= ticks[-1])
        yield _text(right + 12, y + 4, f"{ratio.value:.2f}x")
        yield _text(right + 62, y + 4, summary.interval(ratio) if index else "reference", "quiet")
    caption = f"speed against {next(iter(names.values()))}, with 95% intervals; longer is faster"
    yield _text(_WIDTH / 2, bottom + 36, caption, "quiet", "middle")


def _trade_off(points: list[summary.Point], top: float) -> Iterator[str]:
    left, right, bottom = _MARGIN + 44, _WIDTH - _MARGIN - 30, top + _PLOT_HEIGHT
    ticks = _ticks(max(point.latency or 0 for point in points))

    def place(latency: float | None, speed: float) -> tuple[float, float]:
        return left + (right - left) * (latency or 0) / ticks[-1], bottom - _PLOT_HEIGHT * speed

    for tick in ticks:
        yield _line(*place(tick, 0), *place(tick, 1), "grid")
        yield _text(place(tick, 0)[0], bottom + 16, summary.figure(tick), "quiet", "middle")
    for speed in 0, 0.25, 0.5, 0.75, 1:
        yield _line(*place(0, speed), *place(ticks[-1], speed), "grid")
        yield _text(left - 8, place(0, speed)[1] + 4, f"{speed:.0%}", "quiet", "end")
    front = [place(point.latency, point.speed) for point in points if point.unbeaten]
    yield f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in front)}" class="front"/>'
    label_y = 0.0
    for point in sorted(points, key=lambda point: point.unbeaten):
        x, y = place(point.latency, point.speed)
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4.5" class="{"best" if point.unbeaten else "bar"}"/>'
        if point.unbeaten and y - 9 >= label_y + 14:
            label_y = y - 9
            yield _text(x, label_y, _clipped(point.name, 32), anchor="end" if x > _WIDTH / 3 else "start")
    caption = "throughput (up) against latency (right); no candidate beats a blue one on both"
    yield _text(_WIDTH / 2, bottom + 36, caption, "quiet", "middle")


def render(results: Results) -> str:
    verdict = summary.verdict(results)
    lines = [(line, "title") for line in wrap(printable(verdict), 76)]
    lines += [(_clipped(text, 100), "quiet") for text in (summary.command(results), summary.heading(results))]
    parts = [_text(_MARGIN, _MARGIN + 12 + _LINE * index, *line) for index, line in enumerate(lines)]
    height = _MARGIN + 12 + _LINE * len(lines)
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
