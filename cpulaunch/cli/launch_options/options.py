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
        (
            "--rank",
            types.Whole("r", 0, MAX_WORKERS - 1, ["-1"]),
            "Plan all N workers, but start only worker R, counting from 0.",
        ),
        ("--core-list", types.id_list(CpuSet), "Use only these logical CPUs, such as 0-3,8."),
        ("--node-id", types.id_list(NodeSet), "Use these NUMA nodes."),
        ("--use-logical-cores", None, "Use every hardware thread (SMT sibling) of a worker's cores."),
        ("--use-e-cores", None, "Also use the efficiency cores of a hybrid CPU."),
        ("--reserve-cores", types.Whole("k", 0, ID_LIMIT), "Keep K cores free of workers."),
        (
            "--quota",
            types.Number("cpus", zero=False, most=ID_LIMIT),
            "Plan for this CPU limit, where cpulaunch cannot detect it (as on ECS).",
        ),
        ("--remainder", REMAINDERS, "Give leftover cores to workers (spread, the default), or leave them idle."),
        (
            "--memory-policy",
            MEMORY_POLICIES,
            "How a worker's memory is placed on NUMA nodes. Default: preferred, its own node first.",
        ),
        ("--mirror", types.PATHS, "Give each NUMA node its own copy of the model weights at PATH. Repeatable."),
        (
            "--backend",
            ("auto", *BACKENDS, "none"),
            "How to pin workers to CPUs. Default: auto, the first way that works.",
        ),
        ("--no-outer-launcher", None, "Ignore the local rank of torchrun, MPI or Slurm."),
        ("--strict", None, "Refuse to start if the plan or --preload gives a warning."),
    ],
    "Threads and variables": [
        ("--threads", types.Whole("t", 1, ID_LIMIT), "Threads for each worker. Default: one per core."),
        ("--env", types.ASSIGNMENT, "Set an environment variable. Repeatable."),
        ("--keep-env", None, "Keep the thread and affinity variables that you exported, such as OMP_NUM_THREADS."),
        (
            "--confine",
            CONFINEMENTS,
            "Move back threads that leave their worker's CPUs (watch), or keep them from leaving (fence).",
        ),
        ("--hide-other-cpus", None, "Have a worker's programs count only its own CPUs."),
        (
            "--no-python-hook",
            None,
            "Do not load cpulaunch's hook, which sizes thread pools and shares ports, into Python workers.",
        ),
        (
            "--memory-allocator",
            ALLOCATORS,
            "The workers' malloc. keep makes glibc keep freed memory for reuse; default changes nothing.",
        ),
        (
            "--omp-runtime",
            OMP_RUNTIMES,
            "The workers' OpenMP library. intel preloads Intel's; the others change nothing.",
        ),
        (
            "--matmul",
            MATMULS,
            "The library for torch's large matrix products. auto picks oneDNN on AMD CPUs with AVX-512.",
        ),
        ("--huge-pages", HUGE_PAGES, "Whether malloc asks for huge pages. Default: auto."),
        ("--plain", None, "Start the workers with no pinning or tuning, for comparison."),
    ],
    "Supervision": [
        ("--supervise", None, "Keep the launcher running even for a single worker, as scale, reload and status need."),
        ("--start", STARTS, "Start workers all at once, or one by one. Default: as many at once as fit in memory."),
        (
            "--grace",
            _SECONDS,
            "How long a worker may take to stop before it is killed. Default: --drain-timeout, "
            f"or {SHORT_GRACE:g} after a failure.",
        ),
        (
            "--drain-timeout",
            _SECONDS,
            "How long a worker may take to finish its requests before it is stopped. Default: "
            f"{_POLICY.drain_timeout:g}.",
        ),
        ("--signal-group", None, "Send the stop signal to a worker's whole process group at once."),
        ("--keep-going", None, "Let the other workers finish when one fails."),
        ("--restart", RESTART_POLICIES, "When to restart a worker. Default: no."),
        (
            "--max-restarts",
            types.Whole("n", 0, 10**9),
            "End the launch if a worker still exits after N restarts in a row.",
        ),
        (
            "--restart-delay",
            _SECONDS,
            f"The wait before a restart, which doubles with each failure in a row. Default: {_POLICY.restart_delay:g}.",
        ),
        (
            "--ready-timeout",
            _SECONDS,
            f"How long a new worker may take to become ready. Default: {_POLICY.ready_timeout:g}.",
        ),
        ("--replace", REPLACEMENTS, "Start a new worker before the old one stops (overlap), or after (stop-first)."),
        ("--health", types.URL_PATH, "Check each worker at this URL path, and kill one that hangs."),
        (
            "--health-timeout",
            _POSITIVE_SECONDS,
            f"Kill a worker after this long with no 2xx answer to --health. Default: {Serving().health_timeout:g}.",
        ),
        (
            "--request",
            http_request.REQUEST,
            "A new worker is ready once it answers this HTTP request with a 2xx status.",
        ),
        ("--body", types.PATH, "Send this file as the body of --request."),
        ("--header", http_request.HEADER, "Send this header with --request. Repeatable."),
        ("--notify", None, "A worker is ready once it sends READY=1 to NOTIFY_SOCKET."),
        ("--ready-after", _SECONDS, "A worker is ready once it has run this long."),
        ("--max-memory", types.SIZE, "Replace a worker whose memory grows past SIZE, such as 512M or 2G."),
    ],
    "Ports and output": [
        ("--expand", None, "Fill in {rank}, {ninstances}, {threads}, {cpus} and {port} in COMMAND and --env."),
        (
            "--base-port",
            types.Whole("p", 1, MAX_PORT),
            "Set each worker's PORT to P plus its number (rank). Implies --expand.",
        ),
        ("--listen", types.LISTEN_ADDRESS, "Serve all workers on HOST:PORT or unix:PATH."),
        (
            "--balance",
            BALANCES,
            "What --listen spreads over the workers. requests needs HAProxy. Default: connections.",
        ),
        ("--protocol", PROTOCOLS, "The protocol of the workers, for HAProxy and --health. Default: http."),
        (
            "--concurrency",
            types.Whole("k", 1, 4096),
            "With --balance requests, how many requests a worker gets at once. Default: 1.",
        ),
        ("--prefix", None, "Start each line of output with its worker's number."),
        ("--log-dir", types.PATH, "Also write each worker's output to a file in DIR."),
        ("--direct-output", None, "Let workers write straight to stdout and stderr."),
        ("--log-format", LOG_FORMATS, "The format of cpulaunch's own messages. Default: text."),
        ("--metrics", types.ADDRESS, "Serve Prometheus /metrics and /ready on this address."),
        (
            "--worker-metrics",
            types.URL_PATH,
            "Add each worker's own metrics, from this URL path, to the page of --metrics.",
        ),
    ],
    "Command": [
        ("-m --module", None, "COMMAND is a Python module."),
        ("--preload", None, "Have Python workers share libraries and model weights."),
        ("--preload-module", types.MODULE, "Have --preload import this module too. Repeatable. Implies --preload."),
        ("--no-python", None, "Run a .py COMMAND directly, by its #! line."),
        ("--python", types.PATH, "The Python that runs a .py file or a module. Default: the one on PATH."),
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
    return build(
        (
            "--sysroot",
            types.PATH,
            "Read another machine's /proc and /sys from a folder, "
            "or from an archive made by `cpulaunch topology --dump`.",
        )
    )
