"""The report as GitHub-flavoured Markdown."""

import re

from cpulaunch.bench import summary
from cpulaunch.bench.results import Results
from cpulaunch.runtime.console import printable

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}


def _text(text: str) -> str:
    """Escape whatever could become markup, HTML, a link or a mention."""
    escaped = re.sub(r"[\\`*_\[\]|~#!$@]|:(?=\S)|(?<=www)\.", lambda match: "\\" + match[0], printable(text))
    return re.sub("[&<>]", lambda match: _ENTITIES[match[0]], escaped)


def _code_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{printable(text)}\n{fence}"


def _table(rows: summary.Table) -> str:
    lines = ["| " + " | ".join(map(_text, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" + "|--:" * (len(rows[0]) - 1) + "|", *lines[1:]]) if rows else ""


def render(results: Results) -> str:
    blocks = [
        f"### cpulaunch {results.verb}",
        _code_block(summary.command(results)),
        f"**{_text(summary.verdict(results))}**",
        _table(summary.comparison_table(results)),
        f"Machine: {_text(summary.heading(results))}.",
        _table(summary.search_table(results)),
        "\n".join(f"- {_text(line)}" for line in summary.remarks(results)),
        _code_block(results.launch_command) if results.launch_command else "",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"
