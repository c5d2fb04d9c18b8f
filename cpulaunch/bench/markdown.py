"""The report as GitHub-flavoured Markdown."""

import re

from cpulaunch.bench import summary
from cpulaunch.bench.results import Results
from cpulaunch.console import printable

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}


def _text(text: str) -> str:
    """Escape whatever could become markup, HTML, a link or a mention."""
    escaped = re.sub(r"[\\`*_\[\]|~#!$@]|:(?=\S)|(?<=www)\.", lambda match: "\\" + match[0], printable(text))
    return re.sub("[&<>]", lambda match: _ENTITIES[match[0]], escaped)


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


def render(results: Results) -> str:
    blocks = [
        f"### cpulaunch {results.verb}",
        _code_block(summary.command(results)),
        f"**{_text(summary.verdict(results))}**",
        _table(summary.comparison_table(results)),
        f"Machine: {_text(summary.heading(results))}.",
        _table(summary.search_table(results)),
        "\n".join(f"- {_text(line)}" for line in summary.remarks(results)),
    ]
    if results.launch_command:
        blocks.append(_code_block(results.launch_command))
    return "\n\n".join(block for block in blocks if block) + "\n"
