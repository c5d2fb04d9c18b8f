"""`cpulaunch status`."""

import time
from datetime import datetime, timezone
from typing import Any

from cpulaunch.cli import running, types
from cpulaunch.cli.base import Command, Option, Values, json_option, show, show_json
from cpulaunch.cli.drawing import maps
from cpulaunch.console import Console, printable
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Note
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.serving import advice
from cpulaunch.supervisor import control

SCHEMA = 1
_INTERVAL = 0.1
_ABOUT_RELEASES = "release", "change", "last_failure"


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
        header = "worker", "pid", "state", "restarts", "CPUs", "waiting", "release"
        notes = maps.note_lines(Note(**note) for note in report["notes"])
        show("\n".join(maps.table([header, *map(_row, report["workers"])]) + _release_lines(report) + notes))
    return 0 if report["serving"] else 1


def _report(pid: int | None) -> tuple[dict[str, Any], CpulaunchError | None]:
    """Return the launch's status, and the error if it is absent or silent. Only a usage error is raised."""
    report: dict[str, Any] = {"schema": SCHEMA, "pid": pid, "serving": False, "changing": False, "port": None}
    report |= dict.fromkeys(_ABOUT_RELEASES)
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
    report |= {key: status.get(key) for key in _ABOUT_RELEASES}
    numbers = {one["number"] for one in _releases(report | {"workers": status["workers"]})}
    if len(numbers) > 1 and not status["changing"]:
        message = f"a change that failed has left releases {' and '.join(map(str, sorted(numbers)))} in use"
        hint = (
            f"a restarted worker gets release {report['release']['number']}; "
            "`cpulaunch reload` puts all workers on the same release"
        )
        notes.append(Note("mixed-releases", message, hint, warning=True)._asdict())
    return report | {key: status[key] for key in ("serving", "changing", "port", "workers")} | {"notes": notes}, None


def _row(worker: dict[str, Any]) -> list[str]:
    number = (worker.get("release") or {}).get("number")
    cells = worker["rank"], worker["pid"], worker["state"], worker["restarts"], CpuSet(worker["cpus"])
    return ["-" if cell is None else str(cell) for cell in (*cells, worker["waiting_connections"], number)]


def _releases(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the releases that workers run, and the one that a restart would get."""
    found = filter(None, [*(worker.get("release") for worker in report["workers"]), report["release"]])
    return [release for _, release in sorted({one["number"]: one for one in found}.items())]


def _release_lines(report: dict[str, Any]) -> list[str]:
    lines = []
    for one in _releases(report):
        variables = f", with {', '.join(one['variables'])}" if one["variables"] else ""
        lines.append(f"release {one['number']}: started {_time(one['started'])} in {one['folder']}{variables}")
    if change := report["change"]:
        worker = "" if change["rank"] is None else f", at worker {change['rank']}"
        lines.append(f"under way: {_change(change)} since {_time(change['started'])}{worker}")
    if failure := report["last_failure"]:
        lines.append(f"last failure: {_change(failure)} at {_time(failure['time'])}: {failure['reason']}")
    return list(map(printable, lines))


def _change(change: dict[str, Any]) -> str:
    is_release = change["kind"] == "reload" and change["release"]
    return f"the {change['kind']}" + (f" to release {change['release']}" if is_release else "")


def _time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"


command = Command(
    "status",
    run,
    [
        running.pid_option(),
        Option("--wait", type=types.Number("seconds"), default=0.0, help="Wait this long for every worker to serve."),
        json_option(),
    ],
)
