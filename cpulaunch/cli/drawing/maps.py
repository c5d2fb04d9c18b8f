"""Draw a machine and a plan for a person: one cell a core, one row a node, a bar between L3 caches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

import click

from cpulaunch.console import labelled, printable
from cpulaunch.core.model import Claim, Machine, Note, Plan, counted, mebibytes
from cpulaunch.planning.cores import NO_NODE, Core, cores_within

_ROW_WIDTH = 72
_COLOURS = "green", "cyan", "yellow", "magenta", "blue", "red"
_LEGEND = {"#": "allowed core", "e": "efficiency core", "+": "partly allowed", ".": "not allowed", "|": "next L3"}
_IDLE_REASONS = {
    "not-selected": "not selected",
    "reserved": "reserved",
    "held": "held by other launches",
    "sibling": "SMT siblings of cores in use",
    "efficiency": "efficiency cores",
    "spare": "left over",
}


def table(rows: Sequence[Sequence[str]], header: bool = True) -> list[str]:
    """Align cells in columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    if header and lines:
        lines[0] = click.style(lines[0], bold=True)
    return lines


def note_lines(notes: Iterable[Note]) -> list[str]:
    """Return a blank line and then one line for each note, or nothing if there are none."""
    lines = []
    for note in notes:
        colour = "yellow" if note.warning else None
        lines.append(click.style(printable(labelled(note)), fg=colour))
    return ["", *lines] if lines else []


def claim_lines(claims: Iterable[Claim]) -> list[str]:
    return [printable(f"held: CPUs {claim.cpus} by {claim}") for claim in claims]


def claim_documents(claims: Iterable[Claim]) -> list[dict[str, object]]:
    return [{**claim._asdict(), "cpus": list(claim.cpus)} for claim in claims]


def _visible_width(text: str) -> int:
    return len(click.unstyle(text))


def _rows(machine: Machine, cell: Callable[[Core], str], gap: str) -> dict[int, list[str]]:
    """Draw each node's cores as a row, which is several lines if it is long."""
    cores = sorted(cores_within(machine, machine.online), key=lambda core: (core.node, core.efficient, core.l3))
    rows = {}
    for node, members in groupby(cores, lambda core: core.node):
        first, *others = members
        lines = [cell(first)]
        cache = first.l3
        for core in others:
            separator = gap if core.l3 == cache else f"{gap}|{gap}"
            text = separator + cell(core)
            if _visible_width(lines[-1] + text) > _ROW_WIDTH:
                lines.append(text.lstrip(" "))
            else:
                lines[-1] += text
            cache = core.l3
        rows[node] = lines
    return rows


def _node_name(machine: Machine, node: int) -> str:
    if node != NO_NODE:
        return f"node {node}"
    return "no node" if machine.nodes else "cores"


def _labelled_rows(machine: Machine, rows: dict[int, list[str]]) -> dict[int, list[str]]:
    """Put each node's name before its row."""
    margin = max(len(_node_name(machine, node)) for node in rows) + 2
    named = {}
    for node, (first, *others) in rows.items():
        named[node] = [_node_name(machine, node).ljust(margin) + first]
        named[node] += [" " * margin + line for line in others]
    return named


def machine_map(machine: Machine) -> list[str]:
    rows = _rows(machine, lambda core: _machine_cell(machine, core), gap="")
    labelled_rows = _labelled_rows(machine, rows)
    width = max(_visible_width(row[0]) for row in labelled_rows.values())
    lines = [click.style(_totals(machine), bold=True), ""]
    for node, (first, *others) in labelled_rows.items():
        if remark := _node_remark(machine, node):
            padding = " " * (width - _visible_width(first))
            first += f"{padding}  {remark}"
        lines += [first, *others]
    lines += [click.style(_legend(rows), dim=True), ""]
    return lines + table(list(limit_rows(machine)), header=False)


def _machine_cell(machine: Machine, core: Core) -> str:
    if machine.allowed.isdisjoint(core.cpus):
        return click.style(".", dim=True)
    if not machine.allowed.issuperset(core.cpus):
        mark = "+"
    elif core.efficient:
        mark = "e"
    else:
        mark = "#"
    return click.style(mark, fg="green")


def _totals(machine: Machine) -> str:
    totals = [counted(len(machine.online), "CPU"), counted(len(machine.cores), "core")]
    for noun, groups in ("package", machine.packages), ("node", machine.nodes), ("L3 cache", machine.l3):
        if groups:
            totals.append(counted(len(groups), noun))
    return ", ".join(totals)


def _node_remark(machine: Machine, node: int) -> str:
    if not machine.nodes or not machine.nodes.get(node):
        return ""
    remark = f"CPUs {_short(str(machine.nodes[node]))}"
    if machine.memory_nodes is not None and node not in machine.memory_nodes:
        remark += ", no usable memory"
    return remark


def _legend(rows: dict[int, list[str]]) -> str:
    """Explain only the marks that these rows use."""
    drawn = click.unstyle("".join(line for row in rows.values() for line in row))
    return "   ".join(f"{mark} {meaning}" for mark, meaning in _LEGEND.items() if mark in drawn)


def limit_rows(machine: Machine) -> Iterator[tuple[str, str, str]]:
    """Yield table rows for the CPUs and memory that may be used, and for what limits them."""
    cores = len(cores_within(machine, machine.allowed))
    yield "allowed", str(machine.allowed), f"{counted(len(machine.allowed), 'CPU')} on {counted(cores, 'core')}"
    yield from machine.limits
    if not machine.limits:
        yield "limits", "none", "no cpuset, affinity, quota or memory limit narrows it"
    if memory := machine.memory:
        yield "free memory", mebibytes(memory.free), str(memory)
    if machine.isolated:
        yield "isolated", str(machine.isolated), "the kernel balances no load on these CPUs"


def _short(text: str) -> str:
    """Cut a long list of CPUs at a comma."""
    if len(text) <= 40:
        return text
    return text[:37].rpartition(",")[0] + ",..."


def plan_map(machine: Machine, plan: Plan) -> list[str]:
    owners = defaultdict(set)
    for worker in plan.workers:
        for cpu in worker.cpus:
            owners[cpu].add(worker.rank)
    width = len(str(len(plan.workers) - 1))

    def cell(core: Core) -> str:
        ranks = {rank for cpu in core.cpus for rank in owners[cpu]}
        if len(ranks) == 1:
            (rank,) = ranks
            return click.style(str(rank).rjust(width), fg=_COLOURS[rank % len(_COLOURS)])
        if ranks:
            mark = "*"
        elif machine.allowed.isdisjoint(core.cpus):
            mark = "."
        else:
            mark = "-"
        return mark.rjust(width)

    rows = _labelled_rows(machine, _rows(machine, cell, gap=" "))
    lines = [line for row in rows.values() for line in row]
    lines.append(click.style("each core shows its worker:   * several   - idle   . not allowed", dim=True))
    return lines + [f"idle: CPUs {cpus} ({_IDLE_REASONS[reason]})" for reason, cpus in plan.idle_reasons.items()]
