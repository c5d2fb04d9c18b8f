"""`cpulaunch ps`."""

import os
from typing import Any

import click

from cpulaunch.cli import types
from cpulaunch.cli.base import Command, Option, Values, json_option, show, show_json
from cpulaunch.cli.drawing import maps
from cpulaunch.console import printable
from cpulaunch.core.model import mebibytes
from cpulaunch.diagnosis.discovery import find_subjects, launchers_findings
from cpulaunch.diagnosis.findings import Usage, diagnose, memory_limits
from cpulaunch.diagnosis.usage import sample
from cpulaunch.host.machine import read_machine

SCHEMA = 1
_HEADER = "launcher", "worker", "pid", "CPUs", "threads", "busy", "CPU %", "memory", "PSS", "on node", "remote"
_COMMAND_WIDTH = 48  # on a terminal


def run(values: Values) -> int:
    """Show each worker's CPUs, threads and memory, and what slows it down.

    Without PID it lists every running launch. A PID may be any process tree, started by cpulaunch or not.
    """
    machine = read_machine()
    usages = sample(find_subjects(values["pids"]), machine)
    findings = [*launchers_findings(usage.subject for usage in usages), *diagnose(usages, machine)]
    if values["json"]:
        workers = [_document(usage) for usage in usages]
        show_json({"schema": SCHEMA, "workers": workers, "findings": [note._asdict() for note in findings]})
    elif usages:
        rows = [[*_HEADER, "command"], *map(_row, usages)]
        if not machine.has_several_nodes:
            rows = [[*row[:-2], row[-1]] for row in rows]
        limits = [printable(f"memory: {memory}") for memory in memory_limits(usages)]
        show("\n".join(maps.table(rows) + limits + maps.note_lines(findings)))
    else:
        show("no running launch; give a pid to look at any other process")
    return 1 if values["check"] and findings else 0


def _document(usage: Usage) -> dict[str, Any]:
    return {
        "launcher": usage.subject.launcher,
        "rank": usage.subject.rank,
        "pid": usage.subject.pid,
        "command": usage.command,
        "cpus": list(usage.cpus),
        "planned_threads": usage.subject.planned_threads,
        "threads": len(usage.threads),
        "busy_threads": usage.busy,
        "threads_outside": [{"id": stray.id, "name": stray.name, "cpus": list(stray.cpus)} for stray in usage.strays],
        "cpu_percent": round(usage.cpu_percent, 1),
        "memory_bytes": usage.memory,
        "pss_bytes": usage.proportional_memory,
        "memory_by_node": usage.placement.by_node,
        "remote_bytes": usage.placement.remote,
        "memory": usage.memory_limit and usage.memory_limit._asdict(),
        "throttled_periods": usage.throttled,
    }


def _row(usage: Usage) -> list[str]:
    subject = usage.subject
    return [
        "-" if subject.launcher is None else str(subject.launcher),
        "-" if subject.rank is None else str(subject.rank),
        str(subject.pid),
        str(usage.cpus),
        str(len(usage.threads)),
        str(usage.busy),
        f"{usage.cpu_percent:.0f}",
        mebibytes(usage.memory),
        "-" if usage.proportional_memory is None else mebibytes(usage.proportional_memory),
        _memory_percentages(usage) or "-",
        mebibytes(usage.placement.remote),
        usage.command[:_COMMAND_WIDTH] if os.isatty(1) else usage.command,
    ]


def _memory_percentages(usage: Usage) -> str:
    """Return text like `0:75% 1:25%`, without the nodes that hold under 1%."""
    by_node = usage.placement.by_node
    total = sum(by_node.values())
    return " ".join(f"{node}:{size / total:.0%}" for node, size in by_node.items() if size >= total / 100)


command = Command(
    "ps",
    run,
    [
        json_option(),
        Option("--check", is_flag=True, help="Exit 1 if a problem is found."),
        click.Argument(["pids"], nargs=-1, type=types.PID, metavar="[PID...]"),
    ],
)
