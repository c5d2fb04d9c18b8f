"""`cpulaunch doctor`."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import click

from cpulaunch.cli import topology
from cpulaunch.cli.base import Command, Values, json_option, open_root, show, show_json
from cpulaunch.cli.drawing import maps
from cpulaunch.cli.launch_options import options
from cpulaunch.core.model import Machine, Note, Plan, Request, Worker
from cpulaunch.diagnosis.findings import memory_findings
from cpulaunch.errors import UsageError
from cpulaunch.host import executables, haproxy, libraries
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.machine import read_machine
from cpulaunch.host.processor import read_processor
from cpulaunch.jobs import backends
from cpulaunch.jobs.libraries import hidden_cpus, speedups
from cpulaunch.jobs.settings import BACKENDS, Settings
from cpulaunch.linux import fence
from cpulaunch.planning import variables
from cpulaunch.planning.allocator import allocate
from cpulaunch.planning.isolation import ISOLATED_CPUS
from cpulaunch.planning.quota import hidden_quota_notes

SCHEMA = 1
_HIDING = "hide-other-cpus"
_BACKEND_REMEDIES = {
    "numactl": backends.MEMORY_REMEDY,
    "taskset": "install util-linux, or let the launcher make the system call itself",
    "syscall": "allow sched_setaffinity in the sandbox",
}


def run(values: Values) -> int:
    """Check this machine's limits, backends, variables and libraries. Each problem comes with a way to fix it."""
    root = open_root(values["sysroot"])
    machine = read_machine(root)
    plan = allocate(machine, Request())
    environ: dict[str, str] = {}
    faults: dict[str, str | None] = {}
    library_paths: dict[str, str | None] = {}
    programs: dict[str, str | None] = {}
    hiding_fault = balancing_fault = None
    # The backends, variables and libraries here say nothing about the machine in a dump.
    if root.live:
        environ = dict(os.environ)
        faults = _backend_faults(machine, environ)
        python = executables.which("python", environ)
        library_paths = {name: libraries.find(name, environ, python) for name in libraries.LIBRARIES}
        hiding_fault = hidden_cpus.LIBRARY.fault()
        library_paths[_HIDING] = None if hiding_fault else hidden_cpus.LIBRARY.path
        programs["haproxy"], balancing_fault = _haproxy(environ)
    findings = [
        *plan.notes,
        *_isolation_findings(machine, plan),
        *(() if environ.get("CPULAUNCH_QUOTA") else hidden_quota_notes(machine, environ)),
        *_backend_findings(machine, faults),
        *_variable_findings(environ, plan.workers[0]),
        *_cgroup_findings(Cgroups(root)),
        *memory_findings(machine.memory),
    ]
    findings += filter(None, (hiding_fault, balancing_fault))
    decisions = speedups.decide(machine, Settings(sysroot=values["sysroot"]), environ)
    report: dict[str, Any] = {
        "schema": SCHEMA,
        "cpu": read_processor(root)._asdict() | {"vendor": machine.vendor or None},
        "speedups": speedups.document(decisions),
        "topology": topology.document(machine),
        "limits": [limit._asdict() for limit in machine.limits],
        "backends": {name: {"works": fault is None, "reason": fault} for name, fault in faults.items()},
        "libraries": library_paths,
        "programs": programs,
        "findings": [note._asdict() for note in findings],
    }
    if values["json"]:
        show_json(report)
    else:
        finding_lines = maps.note_lines(findings) or ["", "no findings"]
        show("\n".join([*_sections(report, machine, decisions), *finding_lines]))
    return 0


def _haproxy(environ: Mapping[str, str]) -> tuple[str | None, Note | None]:
    try:
        return haproxy.find(environ), None
    except UsageError as error:
        return None, Note("no-haproxy", error.message, f"harmless without that option; {error.hint}")


def _isolation_findings(machine: Machine, plan: Plan) -> Iterator[Note]:
    if machine.isolated and not any(note.code == ISOLATED_CPUS for note in plan.notes):
        message = f"CPUs {machine.isolated} are isolated from load balancing"
        yield Note(ISOLATED_CPUS, message, "harmless unless a worker with several threads runs on them")


def _backend_faults(machine: Machine, environ: Mapping[str, str]) -> dict[str, str | None]:
    workers = allocate(machine, Request(ninstances=2)).workers
    faults = {name: backends.probe(backends.Backend(name, "preferred"), workers, environ) for name in BACKENDS}
    return faults | {"fence": fence.fault()}


def _backend_findings(machine: Machine, faults: Mapping[str, str | None]) -> Iterator[Note]:
    for name, fault in faults.items():
        if fault is None:
            continue
        # One working backend is enough, except that only numactl binds memory.
        none_works = all(faults[backend] for backend in BACKENDS)
        several_nodes = len(machine.memory_nodes or ()) > 1
        matters = none_works or (name == "numactl" and several_nodes)
        hint = _BACKEND_REMEDIES.get(name, "use --confine watch")
        if not matters:
            hint = f"harmless here; {hint}"
        yield Note(f"no-{name}", f"{name} does not work: {fault}", hint, warning=matters)


def _variable_findings(environ: Mapping[str, str], worker: Worker) -> Iterator[Note]:
    for name in variables.harmful(environ, worker.threads):
        message = f"{name}={environ[name]} {variables.HARMFUL_VARIABLES[name]}"
        hint = "unset it; cpulaunch removes it unless --keep-env is given"
        yield Note("harmful-variable", message, hint, warning=True)
    for name, readers in variables.THREAD_VARIABLES.items():
        if name in environ and environ[name] != str(worker.threads):
            message = f"{name}={environ[name]} fixes the thread count of {readers}, whatever the CPUs"
            yield Note("preset-threads", message, "unset it; cpulaunch replaces it unless --keep-env is given")


def _cgroup_findings(cgroups: Cgroups) -> Iterator[Note]:
    if path := cgroups.oom_group():
        message = f"{path} is set, so one worker that is killed for memory ends the whole launch"
        yield Note("oom-group", message, "--max-memory replaces a worker before it grows that far", warning=True)
    if kills := cgroups.oom_kills():
        message = f"the kernel has killed {kills} of this cgroup's processes for memory"
        yield Note(
            "oom-kills", message, "raise the memory limit, or let --ninstances auto choose the count", warning=True
        )
    counters = cgroups.throttling()
    if counters and counters.throttled_periods:
        message = f"the quota has paused this cgroup in {counters.throttled_periods} of {counters.periods} periods"
        yield Note("throttled", message, "run no more busy threads than the quota, or raise it", warning=True)


def _absence(library: str) -> str:
    if library == _HIDING:
        return "not usable (see below)"
    return f"not found (optional: {libraries.LIBRARIES[library].install})"


def _sections(report: Mapping[str, Any], machine: Machine, decisions: Mapping[str, speedups.Decision]) -> Iterator[str]:
    cpu = report["cpu"]
    sections: dict[str, list[tuple[str, ...]]] = {
        "CPU": [("brand", cpu["brand"]), ("instructions", " ".join(cpu["instruction_sets"]) or "unknown")],
        "Speed-ups": list(speedups.rows(decisions)),
        "Limits": list(maps.limit_rows(machine)),
        "Backends": [(name, found["reason"] or "works") for name, found in report["backends"].items()],
        "Libraries": [(name, path or _absence(name)) for name, path in report["libraries"].items()],
        "Programs": [(name, path or "not usable (see below)") for name, path in report["programs"].items()],
    }
    for title, rows in sections.items():
        if rows:
            yield click.style(title, bold=True)
            for line in maps.table(rows, header=False):
                yield f"  {line}"


command = Command("doctor", run, [json_option(), options.sysroot_option()])
