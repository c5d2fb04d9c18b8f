"""The variables that a worker gets, and the inherited ones that it must not."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Note, Worker

RANK = "CPULAUNCH_WORKER_RANK"
COUNT = "CPULAUNCH_WORKER_COUNT"
CPUS = "CPULAUNCH_WORKER_CPUS"
THREADS = "CPULAUNCH_WORKER_THREADS"

# Each of these is set to the worker's thread count. The value names what reads it.
THREAD_VARIABLES = {
    "OMP_NUM_THREADS": "OpenMP, pyarrow",
    "MKL_NUM_THREADS": "MKL, PyTorch",
    "OPENBLAS_NUM_THREADS": "OpenBLAS",
    "BLIS_NUM_THREADS": "BLIS",
    "ORT_INTRA_OP_NUM_THREADS": "ONNX Runtime 1.29 and later",
    "ORT_INTER_OP_NUM_THREADS": "ONNX Runtime 1.29 and later",
    "LLAMA_ARG_THREADS": "llama.cpp",
    "NUMEXPR_NUM_THREADS": "numexpr",
    "NUMEXPR_MAX_THREADS": "numexpr",
    "PYTHON_CPU_COUNT": "os.cpu_count() in Python 3.13 and later",
    "TF_NUM_INTRAOP_THREADS": "TensorFlow",
    "TF_NUM_INTEROP_THREADS": "TensorFlow",
    "PJRT_NPROC": "JAX",
    "NUMBA_NUM_THREADS": "numba",
    "POLARS_MAX_THREADS": "polars",
    "OPENCV_FOR_THREADS_NUM": "OpenCV",
    "RAYON_NUM_THREADS": "rayon",
    "TOKIO_WORKER_THREADS": "tokio",
    "GOMAXPROCS": "Go",
    "LOKY_MAX_CPU_COUNT": "joblib",
}
# vLLM starts a thread on each CPU of this list, and does not check the list against the mask.
VLLM_CPUS = "VLLM_CPU_OMP_THREADS_BIND"

# Inherited, each of these undoes the plan. The value says how.
HARMFUL_VARIABLES = {
    "OMP_PROC_BIND": "pins the main thread, and all that it starts, to one CPU",
    "OMP_PLACES": "pins the main thread, and all that it starts, to one CPU",
    "GOMP_CPU_AFFINITY": "moves threads to fixed CPUs, even outside the mask",
    "KMP_AFFINITY": "pins the main thread to one CPU, or leaves the mask",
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


def planned_variables(worker: Worker) -> dict[str, str]:
    """Return the variables that size the libraries' thread pools."""
    variables = dict.fromkeys(THREAD_VARIABLES, str(worker.threads))
    one_cpu_a_thread = list(worker.cpus)[: worker.threads]
    variables[VLLM_CPUS] = str(CpuSet(one_cpu_a_thread))
    return variables


def harmful(inherited: Mapping[str, str], threads: int) -> tuple[str, ...]:
    """Name the inherited variables that would work against a worker of `threads` threads."""
    present = [name for name in HARMFUL_VARIABLES if name in inherited]
    return tuple(name for name in present if not _is_harmless(name, inherited[name].strip(), threads))


def _is_harmless(name: str, value: str, threads: int) -> bool:
    if name == "OMP_THREAD_LIMIT":
        return value.isdecimal() and len(value) < 10 and int(value) >= threads
    return (name, value.lower()) in {("JULIA_EXCLUSIVE", "0"), ("OMP_PROC_BIND", "false")}


def changes_for(worker: Worker, count: int, inherited: Mapping[str, str], keep: bool) -> Changes:
    """Decide one worker's variables. With `keep`, inherited values win."""
    identity = {RANK: str(worker.rank), COUNT: str(count), CPUS: str(worker.cpus), THREADS: str(worker.threads)}
    planned = planned_variables(worker)
    if keep:
        # An empty count aborts LLVM's OpenMP, so it is not a value worth keeping.
        missing = {name: value for name, value in planned.items() if not inherited.get(name)}
        return Changes(identity | missing, ())
    return Changes(identity | planned, harmful(inherited, worker.threads))


def explain(workers: Sequence[Worker], inherited: Mapping[str, str], keep: bool, explicit: Sequence[str]) -> list[Note]:
    """Say which inherited variables are replaced, removed or kept. `explicit` names those that --env sets."""
    # An enclosing cpulaunch's own values are no surprise to anyone.
    expected = {inherited.get(THREADS), inherited.get(CPUS)}
    plans = [planned_variables(worker) for worker in workers]
    differing = []
    for name in plans[0]:
        if name not in inherited or name in explicit or inherited[name] in expected:
            continue
        if any(plan[name] != inherited[name] for plan in plans):
            differing.append(name)
    most_threads = max(worker.threads for worker in workers)
    damaging = [name for name in harmful(inherited, most_threads) if name not in explicit]

    def listed(names: Sequence[str]) -> str:
        return ", ".join(f"{name}={inherited[name][:40]}" for name in names)

    notes = []
    if keep:
        kept = [name for name in differing if inherited[name]] + damaging
        if kept:
            notes.append(Note("env-kept", f"--keep-env keeps {listed(kept)}, against the plan"))
        return notes
    if differing:
        notes.append(Note("env-replaced", f"the plan replaces inherited {listed(differing)}", "--keep-env prevents it"))
    if damaging:
        message = f"removed inherited {listed(damaging)}, which would undo the plan"
        notes.append(Note("env-removed", message, "--keep-env prevents it"))
    return notes
