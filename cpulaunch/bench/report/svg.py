"""Render the report as an SVG chart. It has its own background, so that it is legible on any page."""

from collections.abc import Iterator, Sequence
from textwrap import wrap

from cpulaunch.bench.report import gate_summary, summary
from cpulaunch.bench.report.charts import bars, drawing, latency_curve, nights, trade_off
from cpulaunch.bench.report.charts.drawing import LINE, MARGIN, WIDTH, Panel
from cpulaunch.bench.results import Results
from cpulaunch.console import printable

_TITLE_COLUMNS = 74
_COLUMNS = 100


def _paragraphs(texts: Sequence[str], columns: int, style: str) -> Panel:
    lines = [line for text in texts for line in wrap(printable(text), columns, max_lines=4, placeholder=" …")]
    shapes = [drawing.text(MARGIN, 12 + LINE * index, line, style) for index, line in enumerate(lines)]
    return Panel(shapes, LINE * len(lines))


def _panels(results: Results) -> Iterator[Panel]:
    for verdict in gate_summary.headlines(results):
        style = "title bad" if results.regressed and verdict.startswith("regression:") else "title"
        yield _paragraphs([verdict], _TITLE_COLUMNS, style)
    about = [drawing.clipped(line, _COLUMNS) for line in (*summary.commands(results), summary.heading(results))]
    yield _paragraphs(about, _COLUMNS, "quiet")
    yield Panel([], 8)
    if results.scores:
        yield bars.arms(results)
        yield from nights.panels(results)
    yield from latency_curve.panels(results)
    if not results.measure.finds_capacity and any(point.latency for point in summary.points(results)):
        yield trade_off.panel(results)
    elif results.explored:
        yield bars.candidates(results)
    # A chart is often shared without the text report, so it repeats the warnings.
    caveats = [note.message for note in results.notes if note.warning or note.code == "simplest"]
    if not results.complete:
        caveats.append("the run ended early")
    yield _paragraphs([f"Note: {caveat}." for caveat in caveats], _COLUMNS, "quiet")


def render(results: Results) -> str:
    parts = []
    height: float = MARGIN
    for panel in _panels(results):
        if panel.shapes:
            parts += [f'<g transform="translate(0 {height:.0f})">', *panel.shapes, "</g>"]
        height += panel.height
    height = round(height) + 6
    title = "; ".join(gate_summary.headlines(results))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img">',
            f"<title>{drawing.escaped(title)}</title><style>{drawing.STYLE}</style>",
            f'<rect x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="6" class="card"/>',
            *parts,
            "</svg>\n",
        ]
    )
