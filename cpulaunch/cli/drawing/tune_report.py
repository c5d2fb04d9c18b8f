"""Lay out the report of `tune` for a terminal."""

from collections.abc import Iterator

import click

from cpulaunch.bench.report import summary, tuning
from cpulaunch.bench.results import Results
from cpulaunch.cli.drawing import maps
from cpulaunch.console import printable


def lines(results: Results, verbose: bool) -> Iterator[str]:
    """Yield the answer, the table of layouts and the remarks. `verbose` adds the final rounds and the latencies."""
    first, *rest = map(printable, tuning.answer(results))
    yield from (click.style(first, bold=True), *rest, "")
    details = [summary.comparison_table(results), summary.rate_table(results)] if verbose else []
    for table in filter(None, [tuning.layout_table(results), *details]):
        yield from (*maps.table(table), "")
    yield summary.heading(results)
    yield from map(printable, [*summary.remarks(results, verbose), *summary.last_outputs(results)])
    if resources := tuning.resources(results):
        yield from ("", *resources)
