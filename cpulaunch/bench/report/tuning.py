"""What every report of `tune` says: its answer, and one table of the layouts."""

from cpulaunch.bench.report import rates, summary
from cpulaunch.bench.results import NO_SIZING, Results, Sizing, mean_latency
from cpulaunch.core.model import counted, mebibytes


def answer(results: Results) -> list[str]:
    """Return the lines that answer the user's question. The first is enough to act on."""
    if results.sizing:
        return _sizing_lines(results, results.sizing)
    if results.rate and not results.is_busy:
        reasons = [str(note) for note in results.notes if note.code == NO_SIZING]
        return reasons or ["no answer: the run ended early"]
    verdict, name = summary.verdict(results), results.recommended
    if not name:
        return [verdict]
    value = summary.with_unit(results.value(results.samples_of(name)), summary.value_unit(results))
    first = summary.capacity_verdict(results) or f"best: {name}, at {value}"
    return [first] if len(results.explored) == 1 else list(dict.fromkeys([first, verdict]))


def _sizing_lines(results: Results, sizing: Sizing) -> list[str]:
    demand = f"{results.rate:,g} requests/s with {rates.percentile(results)} within {results.max_latency:g} ms"
    layout = f"{counted(sizing.workers, 'worker')} of {counted(sizing.threads, 'thread')}"
    needs = f"{layout}, and {mebibytes(sizing.memory_bytes)}"
    capacity, interval = results.capacity(sizing.basis)
    if sizing.measured:
        lines = [f"{counted(sizing.cores, 'core')} for {demand}: {needs} (measured)"]
        if interval and results.rate and interval[0] < results.rate:
            least = f"its capacity may be as low as {summary.figure(interval[0])} requests/s"
            lines.append(f"that layout has no room to spare: {least}; for a margin, raise --rate")
        return lines
    low, high = sizing.cores_range
    sharing = "that they share the requests" if sizing.shares_requests else "that they get equal shares of the requests"
    basis = f"{sizing.basis}, which holds {summary.figure(capacity)} requests/s" if capacity else sizing.basis
    return [
        f"about {sizing.cores} cores for {demand}: {needs} (an estimate; {low} to {high} cores)",
        f"the estimate is from {basis}; it assumes that further workers are as fast and as large as those, "
        f"{sharing}, and that memory bandwidth or a database does not hold them back",
    ]


def resources(results: Results) -> list[str]:
    """Return the lines of YAML for a Kubernetes container that has the cores and the memory of the sizing."""
    if not results.sizing:
        return []
    amounts = '{{cpu: "{cpu}", memory: {memory}}}'.format(**results.sizing.resources)
    return [
        "resources:  # for Kubernetes, whose cpu counts hardware threads; the memory has room for a reload",
        f"  requests: {amounts}",
        f"  limits: {amounts}",
    ]


def layout_table(results: Results) -> summary.Table:
    """Return a table with one row and one figure for each layout, fastest first."""
    value_title, latency_title = summary.titles(results)
    header = ["workers x threads", "trials", value_title, "95% interval", "of the best", latency_title]
    rows = [[*header, "memory", "PSS", "remark"]]
    for point in summary.points(results):
        samples, interval = results.samples_of(point.name), results.capacity(point.name)[1]
        rows.append(
            [
                point.name,
                str(len(samples)),
                summary.figure(point.value),
                "-".join(map(summary.figure, interval)) if interval else "-",
                "-" if results.rate else f"{point.speed:.0%}",
                summary.figure(results.unloaded_latency(point.name) or mean_latency(samples)),
                *summary.memory_cells(samples),
                _remark(results, point),
            ]
        )
    return summary.without_empty_columns(rows)


def _remark(results: Results, point: summary.Point) -> str:
    samples = results.samples_of(point.name)
    if not results.meets_latency(samples):
        return summary.limit_cell(results, samples)
    if results.rate:
        return "holds the rate" if point.value >= results.rate else "below the rate"
    if point.name == results.recommended:
        return "chosen"
    return "unbeaten" if point.unbeaten else "-"
