"""Draw a machine and a plan for a person: one cell a core, one row a node, a bar between L3 caches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

import click

from cpulaunch.core.model import Machine, Note, Plan, counted
from cpulaunch.core.pool import NO_NODE, Core, cores_within
from cpulaunch.runtime.console import labelled, printable

_ROW_WIDTH = 72
_COLOURS = "green", "cyan", "yellow", "magenta", "blue", "red"
_IDLE_REASONS = {
    "not-selected": "not selected",
    "reserved": "reserved",
    "sibling": "SMT siblings of cores in use",
    "efficiency": "efficiency cores",
    "spare": "left over",
}


def table(rows: Sequence[Sequence[str]], header: bool = True) -> list[str]:
    """Align cells in columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return [click.style(lines[0], bold=True), *lines[1:]] if header and lines else lines


def note_lines(notes: Iterable[Note]) -> list[str]:
    lines = [click.style(printable(labelled(note)), fg="yellow" if note.warning else None) for note in notes]
    return ["", *lines] if lines else []


def _rows(machine: Machine, cell: Callable[[Core], str], gap: str) -> Iterator[tuple[int, list[str]]]:
    cores = sorted(cores_within(machine, machine.online), key=lambda core: (core.node, core.efficient, core.l3))
    for node, members in groupby(cores, lambda core: core.node):
        lines, width = [""], 0
        for _, cache in groupby(members, lambda core: core.l3):
            for index, text in enumerate(map(cell, cache)):
                text = (gap if index else f"{gap}|{gap}") * bool(width) + text
                if width + len(click.unstyle(text)) > _ROW_WIDTH:
                    lines.append("")
                    text, width = text.lstrip(" "), 0
                lines[-1] += text
                width += len(click.unstyle(text))
        yield node, lines


def _node_name(machine: Machine, node: int) -> str:
    return f"node {node}" if node != NO_NODE else "no node" if machine.nodes else "cores"


def _labelled_rows(machine: Machine, cell: Callable[[Core], str], gap: str) -> Iterator[tuple[int, list[str]]]:
    rows = list(_rows(machine, cell, gap))
    margin = max(len(_node_name(machine, node)) for node, _ in rows) + 2
    for node, lines in rows:
        yield node, [_node_name(machine, node).ljust(margin) + lines[0], *(" " * margin + line for line in lines[1:])]


def machine_map(machine: Machine) -> list[str]:
    def cell(core: Core) -> str:
        usable = sum(cpu in machine.allowed for cpu in core.cpus)
        if not usable:
            return click.style(".", dim=True)
        return click.style("+" if usable < len(core.cpus) else "e" if core.efficient else "#", fg="green")

    groups = ("package", machine.packages), ("node", machine.nodes), ("L3 cache", machine.l3)
    sizes = [counted(len(machine.online), "CPU"), counted(len(machine.cores), "core")]
    lines = [
        click.style(", ".join(sizes + [counted(len(found), noun) for noun, found in groups if found]), bold=True),
        "",
    ]
    drawn = list(_labelled_rows(machine, cell, ""))
    width = max(len(click.unstyle(row[0])) for _, row in drawn)
    for node, row in drawn:
        cpus = (machine.nodes or {}).get(node)
        remark = f"  CPUs {_short(str(cpus))}" if cpus else ""
        if cpus and machine.memory_nodes is not None and node not in machine.memory_nodes:
            remark += ", no usable memory"
        lines += [row[0] + " " * (width - len(click.unstyle(row[0]))) * bool(remark) + remark, *row[1:]]
    marks = click.unstyle("".join(line for _, row in _rows(machine, cell, "") for line in row))
    legend = {"#": "allowed core", "e": "efficiency core", "+": "partly allowed", ".": "not allowed", "|": "next L3"}
    lines += [click.style("   ".join(f"{mark} {text}" for mark, text in legend.items() if mark in marks), dim=True), ""]
    return lines + table(list(limit_rows(machine)), header=False)


def limit_rows(machine: Machine) -> Iterator[tuple[str, str, str]]:
    """Say what may be used, and what limits it."""
    cores = len(cores_within(machine, machine.allowed))
    yield "allowed", str(machine.allowed), f"{counted(len(machine.allowed), 'CPU')} on {counted(cores, 'core')}"
    yield from machine.limits
    if not machine.limits:
        yield "limits", "none", "no cpuset, affinity or quota narrows it"


def _short(text: str) -> str:
    return text if len(text) <= 40 else text[:37].rpartition(",")[0] + ",..."


def plan_map(machine: Machine, plan: Plan) -> list[str]:
    owners = defaultdict(set)
    for worker in plan.workers:
        for cpu in worker.cpus:
            owners[cpu].add(worker.rank)
    width = len(str(len(plan.workers) - 1))

    def cell(core: Core) -> str:
        ranks = set().union(*(owners[cpu] for cpu in core.cpus))
        if len(ranks) == 1:
            return click.style(str(min(ranks)).rjust(width), fg=_COLOURS[min(ranks) % len(_COLOURS)])
        return ("*" if ranks else "." if machine.allowed.isdisjoint(core.cpus) else "-").rjust(width)

    lines = [line for _, row in _labelled_rows(machine, cell, " ") for line in row]
    lines.append(click.style("each core shows its worker:   * several   - idle   . not allowed", dim=True))
    return lines + [f"idle: CPUs {cpus} ({_IDLE_REASONS[reason]})" for reason, cpus in plan.idle_reasons.items()]
