"""The launch options, as one table."""

from typing import Any

import click

from cpulaunch.cli import types
from cpulaunch.cli.base import Option
from cpulaunch.cli.launch_options import http_request
from cpulaunch.console import LOG_FORMATS
from cpulaunch.core.cpuset import ID_LIMIT, CpuSet, NodeSet
from cpulaunch.core.model import MAX_PORT, MAX_WORKERS, MEMORY_POLICIES, REMAINDERS
from cpulaunch.core.supervision import REPLACEMENTS, RESTART_POLICIES, SHORT_GRACE, STARTS, Policy
from cpulaunch.jobs.settings import (
    ALLOCATORS,
    BACKENDS,
    BALANCES,
    CONFINEMENTS,
    HUGE_PAGES,
    MATMULS,
    OMP_RUNTIMES,
    PROTOCOLS,
    Serving,
)

# The flags, what they take (None for a switch, a tuple for a choice), and the help.
Row = tuple[str, Any, str]

_SECONDS = types.Number("seconds", most=86400)
_POSITIVE_SECONDS = types.Number("seconds", zero=False, most=86400)
_UNSET_COUNT = "-1", "0"
_POLICY = Policy()

_TABLE: dict[str, list[Row]] = {
    "Placement": [
        (
            "-n --ninstances",
            types.WorkerCount("n", 1, MAX_WORKERS, _UNSET_COUNT),
            "How many workers, or auto for all that fit. Default: 1.",
        ),
        ("--ncores-per-instance", types.Whole("k", 1, ID_LIMIT, _UNSET_COUNT), "Give each worker exactly K cores."),
        ("--rank", types.Whole("r", 0, MAX_WORKERS - 1, ["-1"]), "Plan all N workers, start only worker R."),
        ("--core-list", types.id_list(CpuSet), "Use these CPUs, siblings too if listed: 0-3,8."),
        ("--node-id", types.id_list(NodeSet), "Use these NUMA nodes."),
        ("--use-logical-cores", None, "Add each core's SMT siblings to its worker."),
        ("--use-e-cores", None, "Add efficiency cores."),
        ("--reserve-cores", types.Whole("k", 0, ID_LIMIT), "Keep K cores free of workers."),
        ("--quota", types.Number("cpus", zero=False, most=ID_LIMIT), "A CPU budget that the cgroups do not show."),
        ("--remainder", REMAINDERS, "Use leftover cores (default), or keep workers equal."),
        ("--memory-policy", MEMORY_POLICIES, "How memory follows the cores. Default: preferred."),
        ("--mirror", types.PATHS, "Give each NUMA node a copy of the weights here. Repeatable."),
        ("--backend", ("auto", *BACKENDS, "none"), "What pins. auto takes the first that works."),
        ("--no-outer-launcher", None, "Ignore the local rank of torchrun, MPI or Slurm."),
        ("--strict", None, "Refuse what would otherwise degrade with a warning."),
    ],
    "Threads and variables": [
        ("--threads", types.Whole("t", 1, ID_LIMIT), "Threads for each worker. Default: one a core."),
        ("--env", types.ASSIGNMENT, "Set a variable in the workers. Repeatable."),
        ("--keep-env", None, "Keep inherited thread and affinity variables."),
        ("--confine", CONFINEMENTS, "Pin stray threads back (watch), or stop them (fence)."),
        ("--hide-other-cpus", None, "Have a worker's programs count only its own CPUs."),
        ("--no-python-hook", None, "Load nothing into a Python worker."),
        ("--memory-allocator", ALLOCATORS, "keep has glibc keep freed blocks. default changes nothing."),
        ("--omp-runtime", OMP_RUNTIMES, "intel preloads Intel's OpenMP."),
        ("--matmul", MATMULS, "What multiplies torch's matrices. auto goes by the CPU."),
        ("--huge-pages", HUGE_PAGES, "Whether malloc asks for huge pages. Default: auto."),
        ("--plain", None, "Start plain copies that share the CPUs, untuned."),
    ],
    "Supervision": [
        ("--supervise", None, "Stay alive even for a single worker."),
        ("--start", STARTS, "How workers load. Default: as many at once as fit."),
        ("--grace", _SECONDS, f"Time from a stop to KILL. Default: --drain-timeout; {SHORT_GRACE:g} after a failure."),
        ("--drain-timeout", _SECONDS, f"Time for a worker to finish its requests. Default: {_POLICY.drain_timeout:g}."),
        ("--signal-group", None, "Send a stop to all of a worker's process group at once."),
        ("--keep-going", None, "Let the other workers finish when one fails."),
        ("--restart", RESTART_POLICIES, "When to restart a worker. Default: no."),
        ("--max-restarts", types.Whole("n", 0, 10**9), "End the launch after N restarts in a row."),
        ("--restart-delay", _SECONDS, f"First backoff, then doubled. Default: {_POLICY.restart_delay:g}."),
        ("--ready-timeout", _SECONDS, f"Wait for a new worker to serve. Default: {_POLICY.ready_timeout:g}."),
        ("--replace", REPLACEMENTS, "Start a successor before its predecessor stops, or after."),
        ("--health", types.URL_PATH, "Ask each worker for this path, and kill one that hangs."),
        (
            "--health-timeout",
            _POSITIVE_SECONDS,
            f"Hung after this long with no 2xx. Default: {Serving().health_timeout:g}.",
        ),
        ("--request", http_request.REQUEST, "A new worker serves once it answers this with a 2xx."),
        ("--body", types.PATH, "Send this file with --request."),
        ("--header", http_request.HEADER, "Send this header with --request. Repeatable."),
        ("--notify", None, "A worker serves once it sends READY=1 to NOTIFY_SOCKET."),
        ("--ready-after", _SECONDS, "A worker serves once it has run this long."),
        ("--max-memory", types.SIZE, "Replace a worker that grows past this: 512M, 2G."),
    ],
    "Ports and output": [
        ("--expand", None, "Replace {rank} {ninstances} {threads} {cpus} {port}."),
        ("--base-port", types.Whole("p", 1, MAX_PORT), "Set PORT to P plus the rank. Implies --expand."),
        ("--listen", types.LISTEN_ADDRESS, "Serve all workers on HOST:PORT or unix:PATH."),
        ("--balance", BALANCES, "What is spread over the workers. requests needs HAProxy."),
        ("--protocol", PROTOCOLS, "What the workers speak behind HAProxy. Default: http."),
        ("--concurrency", types.Whole("k", 1, 4096), "With requests, how many a worker gets at once. Default: 1."),
        ("--prefix", None, "Tag each line of output with the rank."),
        ("--log-dir", types.PATH, "Also write each worker's output to a file here."),
        ("--direct-output", None, "Let workers write straight to stdout and stderr."),
        ("--log-format", LOG_FORMATS, "The form of the launcher's own lines. Default: text."),
        ("--metrics", types.ADDRESS, "Serve /metrics and /ready here."),
        ("--worker-metrics", types.URL_PATH, "Add what each worker answers on this path to --metrics."),
    ],
    "Command": [
        ("-m --module", None, "COMMAND is a Python module."),
        ("--preload", None, "Have Python workers share libraries and model weights."),
        ("--preload-module", types.MODULE, "Have --preload import this too. Repeatable. Implies --preload."),
        ("--no-python", None, "Do not put Python before a .py file."),
        ("--python", types.PATH, "The Python for scripts. Default: the one on PATH."),
    ],
    "Options": [
        ("-q --quiet", None, "Print errors only."),
        ("-v --verbose", None, "Print every command line and variable."),
    ],
}
_REPEATABLE = types.ASSIGNMENT, types.MODULE, types.PATHS, http_request.HEADER
_METAVARS = {"--log-dir": "DIR", "--python": "PROGRAM", "--sysroot": "DUMP"}
_METAVARS |= dict.fromkeys(("--body", "--input", "--output"), "FILE")
# The other options under these two headings are for servers.
_FOR_BATCH_JOBS = {
    "Supervision": ("--start", "--grace", "--signal-group"),
    "Ports and output": ("--expand", "--prefix", "--log-dir", "--log-format"),
}


def build(row: Row, **details: Any) -> Option:
    """Make a launch option from a row of a table."""
    flags, takes, text = row
    if takes is None:
        details["is_flag"] = True
    elif isinstance(takes, tuple):
        details["type"] = click.Choice(takes)
    else:
        details |= {"type": takes, "multiple": takes in _REPEATABLE, "metavar": _METAVARS.get(flags)}
    return Option(*flags.split(), from_environment=True, help=text, **details)


def launch_options(**details: Any) -> list[Option]:
    return [build(row, heading=heading, **details) for heading, rows in _TABLE.items() for row in rows]


def batch_options() -> list[Option]:
    """Return the launch options that `map` takes."""
    return [one for one in launch_options() if one.flag in _FOR_BATCH_JOBS.get(one.heading, (one.flag,))]


def plan_options() -> list[Option]:
    return [
        build(("--dry-run", None, "Show the plan and start nothing.")),
        build(("--json", None, "With --dry-run, print JSON.")),
        sysroot_option(),
    ]


def sysroot_option() -> Option:
    return build(("--sysroot", types.PATH, "Read /proc and /sys from a dump: a folder or an archive."))
