"""The variables that a worker gets, and the inherited ones that it must not."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cpulaunch.core.model import Note, Worker

RANK = "CPULAUNCH_WORKER_RANK"
COUNT = "CPULAUNCH_WORKER_COUNT"
CPUS = "CPULAUNCH_WORKER_CPUS"
THREADS = "CPULAUNCH_WORKER_THREADS"

OPENMP = "OMP_NUM_THREADS"
NUMBA = "NUMBA_NUM_THREADS"

# Each of these is set to the worker's thread count. The value says who reads it.
# None may change the CPUs that a program counts, as PYTHON_CPU_COUNT would: programs subtract from that count.
THREAD_VARIABLES = {
    OPENMP: "OpenMP, pyarrow",
    "MKL_NUM_THREADS": "MKL, PyTorch",
    "OPENBLAS_NUM_THREADS": "OpenBLAS",
    "BLIS_NUM_THREADS": "BLIS",
    "NUMEXPR_NUM_THREADS": "numexpr",
    "ORT_INTRA_OP_NUM_THREADS": "ONNX Runtime 1.29 and later",
    "ORT_INTER_OP_NUM_THREADS": "ONNX Runtime 1.29 and later",
    "LLAMA_ARG_THREADS": "llama.cpp",
    "TF_NUM_INTRAOP_THREADS": "TensorFlow",
    "TF_NUM_INTEROP_THREADS": "TensorFlow",
    "PJRT_NPROC": "JAX",
    "POLARS_MAX_THREADS": "polars",
    "OPENCV_FOR_THREADS_NUM": "OpenCV",
    "RAYON_NUM_THREADS": "rayon",
    "TOKIO_WORKER_THREADS": "tokio",
    "GOMAXPROCS": "Go",
    NUMBA: "numba",  # a ceiling, but numba has no other variable
}
# Without its variable, each of these libraries would go by OMP_NUM_THREADS.
_FOLLOWERS = "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS", "NUMEXPR_NUM_THREADS"
# Only ever raised, and only if the thread count would not fit under it.
_NUMEXPR_CEILING = "NUMEXPR_MAX_THREADS"
_NUMEXPR_DEFAULT_CEILING = 64
# Set to `nobind`, which keeps the mask and OMP_NUM_THREADS. A list would have to match vLLM's number of ranks,
# and under a quota would put every container on the same CPUs.
_VLLM_BINDING = "VLLM_CPU_OMP_THREADS_BIND"
# Inherited, each of these has a server start that many processes in every worker, and so is set to 1.
# Removing it would not do, since many a gunicorn.conf.py then goes by the host's CPUs.
PROCESS_VARIABLES = "WEB_CONCURRENCY", "UVICORN_WORKERS", "GRANIAN_WORKERS"
VARIABLES = (*THREAD_VARIABLES, *PROCESS_VARIABLES, _NUMEXPR_CEILING, _VLLM_BINDING)

# Inherited, each of these undoes the plan. The value says how.
HARMFUL_VARIABLES = {
    "OMP_PROC_BIND": "pins the main thread, and all that it starts, to one CPU",
    "OMP_PLACES": "pins the main thread, and all that it starts, to one CPU",
    "GOMP_CPU_AFFINITY": "moves threads to fixed CPUs, even outside the worker's own",
    "KMP_AFFINITY": "pins the main thread to one CPU, or moves threads off the worker's CPUs",
    "JULIA_EXCLUSIVE": "pins Julia's threads to the first CPUs",
    "OMP_THREAD_LIMIT": "caps OpenMP below the planned thread count",
}


class Changes(NamedTuple):
    """What the launcher does to the caller's environment for one worker."""

    assign: dict[str, str]
    remove: tuple[str, ...]

    def apply(self, inherited: Mapping[str, str]) -> dict[str, str]:
        kept = {name: value for name, value in inherited.items() if name not in self.remove}
        return kept | self.assign


def thread_count(text: str) -> int | None:
    """Read a thread count. Of OpenMP's list for nested regions, such as `4,2`, the first counts."""
    first = text.partition(",")[0].strip()
    if first.isascii() and first.isdecimal() and len(first) < 10 and int(first) > 0:
        return int(first)
    return None


def _chosen(inherited: Mapping[str, str], keep: bool, given: Mapping[str, str]) -> dict[str, str]:
    """Return the user's values, which override the plan. An empty count is dropped, since it aborts LLVM's OpenMP."""
    kept = {name: inherited[name] for name in VARIABLES if keep and inherited.get(name)}
    return kept | dict(given)


def planned_variables(worker: Worker, inherited: Mapping[str, str], chosen: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that size the libraries' pools, fitted to those that the user has `chosen`."""
    openmp = thread_count(chosen.get(OPENMP, "")) or worker.threads
    counts = {name: openmp if name in _FOLLOWERS else worker.threads for name in THREAD_VARIABLES}
    numexpr = thread_count(chosen.get("NUMEXPR_NUM_THREADS", "")) or openmp
    if ceiling := thread_count(chosen.get(_NUMEXPR_CEILING, "")):
        counts["NUMEXPR_NUM_THREADS"] = min(numexpr, ceiling)
    elif numexpr > (thread_count(inherited.get(_NUMEXPR_CEILING, "")) or _NUMEXPR_DEFAULT_CEILING):
        counts[_NUMEXPR_CEILING] = max(numexpr, _NUMEXPR_DEFAULT_CEILING)
    counts |= {name: 1 for name in PROCESS_VARIABLES if name in inherited}
    return {name: str(count) for name, count in counts.items()} | {_VLLM_BINDING: "nobind"}


def harmful(inherited: Mapping[str, str], threads: int) -> tuple[str, ...]:
    """Name the inherited variables that would work against a worker of `threads` threads."""
    present = [name for name in HARMFUL_VARIABLES if name in inherited]
    return tuple(name for name in present if not _is_harmless(name, inherited[name].strip(), threads))


def _is_harmless(name: str, value: str, threads: int) -> bool:
    if name == "OMP_THREAD_LIMIT":
        return (thread_count(value) or 0) >= threads
    return (name, value.lower()) in {("JULIA_EXCLUSIVE", "0"), ("OMP_PROC_BIND", "false")}


def changes_for(
    worker: Worker, count: int, inherited: Mapping[str, str], keep: bool, given: Mapping[str, str] | None = None
) -> Changes:
    """Decide one worker's variables, apart from those `given` by --env. With `keep`, inherited values win."""
    identity = {RANK: str(worker.rank), COUNT: str(count), CPUS: str(worker.cpus), THREADS: str(worker.threads)}
    chosen = _chosen(inherited, keep, given or {})
    planned = planned_variables(worker, inherited, chosen)
    assign = identity | {name: value for name, value in planned.items() if name not in chosen}
    return Changes(assign, () if keep else harmful(inherited, worker.threads))


def followers(changes: Changes) -> dict[str, str]:
    """Return the assignments that merely repeat OMP_NUM_THREADS."""
    return {name: value for name, value in changes.assign.items() if name in _FOLLOWERS}


def explain(
    workers: Sequence[Worker], inherited: Mapping[str, str], keep: bool, explicit: Mapping[str, str]
) -> list[Note]:
    """Say which inherited variables are replaced, removed or kept. `explicit` is what --env sets."""
    # An enclosing cpulaunch's own values are no surprise to anyone.
    expected = {inherited.get(THREADS), inherited.get(CPUS)}
    plans = [planned_variables(worker, inherited, explicit) for worker in workers]
    differing = []
    for name in VARIABLES:
        if name not in inherited or name in explicit or inherited[name] in expected:
            continue
        if any(name in plan and plan[name] != inherited[name] for plan in plans):
            differing.append(name)
    most_threads = max(worker.threads for worker in workers)
    damaging = [name for name in harmful(inherited, most_threads) if name not in explicit]

    def listed(names: Sequence[str]) -> str:
        return ", ".join(f"{name}={inherited[name][:40]}" for name in names)

    notes = []
    if keep:
        kept = [name for name in differing if inherited[name]] + damaging
        if kept:
            notes.append(
                Note("env-kept", f"--keep-env keeps {listed(kept)}, which conflicts with the planned threads or CPUs")
            )
        return notes
    if differing:
        notes.append(Note("env-replaced", f"the plan replaces inherited {listed(differing)}", "--keep-env prevents it"))
    if damaging:
        message = f"removed inherited {listed(damaging)}, which would undo the plan"
        notes.append(Note("env-removed", message, "--keep-env prevents it"))
    return notes
