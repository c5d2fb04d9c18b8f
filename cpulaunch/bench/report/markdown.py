"""The report as GitHub-flavoured Markdown."""

import html
import re

from cpulaunch.bench.report import gate_summary, summary, tuning
from cpulaunch.bench.results import Results
from cpulaunch.console import printable


def _text(text: str) -> str:
    """Escape whatever could become markup, HTML, a link or a mention."""
    escaped = re.sub(r"[\\`*_\[\]|~#!$@]|:(?=\S)|(?<=www)\.", lambda match: "\\" + match[0], printable(text))
    return html.escape(escaped, quote=False)


def _code_block(text: str) -> str:
    longest_run = max((len(run) for run in re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}\n{printable(text)}\n{fence}"


def _table(rows: summary.Table) -> str:
    if not rows:
        return ""
    header, *body = ["| " + " | ".join(map(_text, row)) + " |" for row in rows]
    alignment = "|---" + "|--:" * (len(rows[0]) - 1) + "|"  # names to the left, figures to the right
    return "\n".join([header, alignment, *body])


def _history(results: Results) -> list[str]:
    if not results.history or not results.scores:
        return []
    title = f"**Night by night** ({_text(summary.axis_title(results))})"
    return [title, _table(gate_summary.history_table(results))]


def render(results: Results) -> str:
    is_tune = results.verb == "tune"
    blocks = [
        f"### cpulaunch {results.verb}",
        *map(_code_block, summary.commands(results)),
        *(f"**{_text(verdict)}**" for verdict in gate_summary.headlines(results)),
        _table(tuning.layout_table(results) if is_tune else summary.comparison_table(results)),
        _table(gate_summary.table(results)),
        f"Machine: {_text(summary.heading(results))}.",
        "" if is_tune else _table(summary.rate_table(results)),
        "\n".join(f"- {_text(line)}" for line in summary.remarks(results)),
        *_history(results),
    ]
    if resources := tuning.resources(results):
        blocks.append("\n".join(["```yaml", *resources, "```"]))
    if results.launch_command:
        blocks.append(_code_block(results.launch_command))
    return "\n\n".join(block for block in blocks if block) + "\n"
