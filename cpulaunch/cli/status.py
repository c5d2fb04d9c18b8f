"""`cpulaunch status`."""

import time
from typing import Any

from cpulaunch.cli import running, types
from cpulaunch.cli.base import Command, Option, Values, json_option, show, show_json
from cpulaunch.cli.drawing import maps
from cpulaunch.console import Console
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Note
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.serving import advice
from cpulaunch.supervisor import control

SCHEMA = 1
_INTERVAL = 0.1


def run(values: Values) -> int:
    """Exit 0 if every worker of a running launch serves, and 1 if not."""
    deadline = time.monotonic() + values["wait"]
    while True:
        report, fault = _report(values["pid"])
        if report["serving"] or time.monotonic() >= deadline:
            break
        time.sleep(_INTERVAL)
    if fault:
        Console().error(str(fault))
    if values["json"]:
        show_json(report)
    elif not fault:
        header = "worker", "pid", "state", "restarts", "CPUs", "waiting"
        notes = maps.note_lines(Note(**note) for note in report["notes"])
        show("\n".join(maps.table([header, *map(_row, report["workers"])]) + notes))
    return 0 if report["serving"] else 1


def _report(pid: int | None) -> tuple[dict[str, Any], CpulaunchError | None]:
    """Return the launch's status, and the error if it is absent or silent. Only a usage error is raised."""
    report: dict[str, Any] = {"schema": SCHEMA, "pid": pid, "serving": False, "changing": False, "port": None}
    try:
        report["pid"] = running.find_launch(pid, timeout=0)
        status = control.who_serves(report["pid"])
    except CpulaunchError as error:
        if isinstance(error, UsageError) and not isinstance(error, running.NoLaunchError):
            raise
        return report | {"workers": [], "notes": []}, error
    notes = status["findings"]
    if any(worker["state"] == "running" for worker in status["workers"]):
        notes.append(advice.UNKNOWN._asdict())
    return report | {key: status[key] for key in ("serving", "changing", "port", "workers")} | {"notes": notes}, None


def _row(worker: dict[str, Any]) -> list[str]:
    cells = worker["rank"], worker["pid"], worker["state"], worker["restarts"], CpuSet(worker["cpus"])
    return ["-" if cell is None else str(cell) for cell in (*cells, worker["waiting_connections"])]


command = Command(
    "status",
    run,
    [
        running.pid_option(),
        Option("--wait", type=types.Number("seconds"), default=0.0, help="Wait this long for every worker to serve."),
        json_option(),
    ],
)
