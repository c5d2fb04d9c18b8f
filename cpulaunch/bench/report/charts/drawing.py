"""The shapes and the style that all panels share."""

from collections.abc import Iterable
from html import escape
from math import floor, log10
from typing import NamedTuple

from cpulaunch.console import printable

WIDTH = 720
MARGIN = 20
LINE = 19  # the height of a line of text
CHARACTER = 7.6  # a generous average width, in pixels
SMALL_CHARACTER = 6.9
LONGEST_NAME = 46  # characters, enough for nearly every name that tune makes
STYLE = """
text{font-family:system-ui,sans-serif;font-size:13px;fill:#1f2328} .title{font-size:15px;font-weight:600}
.strong{font-weight:600} .small{font-size:11px} .quiet{fill:#59636e;font-size:12px} .card{fill:#fff;stroke:#d1d9e0}
.grid{stroke:#e3e7eb} .whisker{stroke:#1f2328} .leader{stroke:#b7c0ca;stroke-width:.7}
.bar{fill:#9aa7b5} .best{fill:#2f81f7} .bad{fill:#d1242f} .front{stroke:#2f81f7;fill:none}
.series{stroke:#9aa7b5;fill:none} .baseline{stroke:#9a6700;stroke-width:2;stroke-dasharray:4 2}
.then{fill:#9a6700;font-size:11px}
@media (prefers-color-scheme:dark){text{fill:#f0f6fc} .quiet{fill:#9198a1} .card{fill:#0d1117;stroke:#3d444d}
.grid{stroke:#262c36} .whisker{stroke:#f0f6fc} .leader{stroke:#4a525d} .bar{fill:#5b6673} .bad{fill:#f85149}
.baseline{stroke:#d29922} .then{fill:#d29922}}
"""


class Panel(NamedTuple):
    """Shapes that are drawn down from y = 0."""

    shapes: list[str]
    height: float


def text(x: float, y: float, words: str, style: str = "", anchor: str = "start", upright: bool = False) -> str:
    turn = f' transform="rotate(-90 {x:.1f} {y:.1f})"' if upright else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{style}" text-anchor="{anchor}"{turn}>{escaped(words)}</text>'


def escaped(words: str) -> str:
    return escape(printable(words))


def line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" class="{style}"/>'


def path(corners: Iterable[tuple[float, float]], style: str) -> str:
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in corners)
    return f'<polyline points="{points}" class="{style}"/>'


def dot(x: float, y: float, style: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" class="{style}"/>'


def caption(y: float, words: str) -> str:
    return text(WIDTH / 2, y, words, "quiet", "middle")


def clipped(words: str, length: int) -> str:
    """Shorten in the middle, since names and commands tend to differ at their ends."""
    words = printable(words)
    if len(words) <= length:
        return words
    head = length // 2
    return words[:head] + "…" + words[head + 1 - length :]


def ticks(top: float, most: int = 5) -> list[float]:
    """Return a few round numbers from 0 to just past `top`."""
    unit = 10.0 ** floor(log10(top / most))
    round_steps = [unit * factor for factor in (1, 2, 2.5, 5, 10, 20)]
    step = min(step for step in round_steps if top / step < most)
    return [step * index for index in range(int(top / step) + 2)]
