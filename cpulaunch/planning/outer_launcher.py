"""Recognise an enclosing launcher from its variables: torchrun, MPI, Slurm, or cpulaunch itself."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from zlib import crc32

from cpulaunch.core.cpuset import CpuSet, RankSet
from cpulaunch.core.model import Limit, Machine, Note, Request
from cpulaunch.errors import UsageError
from cpulaunch.planning.allocator import allocate
from cpulaunch.planning.quota import with_inherited_quota
from cpulaunch.planning.variables import THREADS, thread_count

# Names the variables that an enclosing cpulaunch has acted on, so that an inner one does not act on them again.
SPENT = "CPULAUNCH_WORKER_SPENT"

# Innermost first: srun may start mpirun, and either may start torchrun.
_LAUNCHERS = (
    ("torchrun", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("Open MPI", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # Only srun sets the step's variables. A batch script has a local id too, but is not one of several tasks.
    ("Slurm", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)
RANK_VARIABLES = tuple(rank for _, rank, _ in _LAUNCHERS)
# Slurm keeps the ids above this for sbatch's script, salloc's shell and the like, and prints them signed or unsigned.
_SLURM_LAST_ORDINARY_STEP = 0xFFFFFFF0
SLURM_TERMINAL = "SLURM_PTY_PORT"
_HINT = "correct it, or pass --no-outer-launcher"


class OuterRank(NamedTuple):
    """This process's place among those that another launcher started on this machine."""

    launcher: str
    variable: str
    rank: int
    size: int


def _mark(name: str, value: str) -> str:
    """Return a variable's name with a checksum of its value. The plan shows the mark, and a value may be a secret."""
    return f"{name}:{crc32(value.encode(errors='surrogateescape')):x}"


def is_spent(name: str, environ: Mapping[str, str]) -> bool:
    """Tell whether an enclosing cpulaunch has already acted on this variable's present value."""
    return SPENT in environ and name in environ and _mark(name, environ[name]) in environ[SPENT].split(",")


def spend(names: Iterable[str], environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that marks those of `names` that are set, if any are."""
    marks = [_mark(name, environ[name]) for name in names if environ.get(name)]
    return {SPENT: ",".join(marks)} if marks else {}


def detect(environ: Mapping[str, str], *, known_slurm_task: bool = False) -> OuterRank | None:
    """Find the innermost launcher that has several ranks on this machine.

    `known_slurm_task` says that the process tree shows a task of srun, even if the variables suggest a shell.
    """
    for launcher, rank_name, size_name in _LAUNCHERS:
        if launcher == "Slurm":
            if _is_special_slurm_step(environ) or (_is_slurm_terminal(environ) and not known_slurm_task):
                continue
            if environ.get("SLURM_STEP_ID") and not environ.get(size_name):
                size_name = "SLURM_TASKS_PER_NODE"
        if not (environ.get(rank_name) and environ.get(size_name)) or is_spent(rank_name, environ):
            continue
        rank = _number(environ, rank_name)
        size = _slurm_tasks_here(environ, size_name) if launcher == "Slurm" else _number(environ, size_name)
        if rank >= size:
            raise UsageError(f"{rank_name}={rank} is not below the {size} of {size_name}", _HINT)
        if size > 1:
            return OuterRank(launcher, rank_name, rank, size)
    return None


def _is_special_slurm_step(environ: Mapping[str, str]) -> bool:
    """Tell a script's or a shell's step, such as -5 or 4294967291, from one that srun started."""
    step = (environ.get("SLURM_STEP_ID") or environ.get("SLURM_STEPID") or "0").strip()
    return not (step.isdecimal() and len(step) <= 10 and int(step) <= _SLURM_LAST_ORDINARY_STEP)


def _is_slurm_terminal(environ: Mapping[str, str]) -> bool:
    """Tell whether this is task 0 of `srun --pty`, which alone gets the terminal. The other tasks end at once."""
    places = (environ.get(name, "").strip() for name in ("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID"))
    return bool(environ.get(SLURM_TERMINAL)) and all(place in ("", "0") for place in places)


def _number(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "0").strip()
    if not re.fullmatch("[0-9]{1,9}", text):
        raise UsageError(f"{name}={text[:40]!r} is not a whole number", _HINT)
    return int(text)


def _slurm_tasks_here(environ: Mapping[str, str], name: str) -> int:
    """Read this node's entry in a list like `2(x3),1`."""
    node = _number(environ, "SLURM_NODEID")
    for item in environ[name].split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", item.strip())
        if not match:
            break
        node -= int(match[2] or 1)
        if node < 0:
            return int(match[1])
    raise UsageError(f"{name}={environ[name][:40]!r} gives no task count for this SLURM_NODEID", _HINT)


def is_bound(outer: OuterRank, environ: Mapping[str, str], machine: Machine, whole: CpuSet) -> bool:
    """Tell whether this rank already has CPUs of its own. `whole` is what the outer launcher had to divide."""
    if outer.launcher == "Slurm":
        # Slurm's daemon sees the whole node, so a narrower mask may still be the whole job's.
        if masks := environ.get("SLURM_CPU_BIND_LIST"):
            return len(set(masks.split(","))) > 1
        if on_node := _number(environ, "SLURM_CPUS_ON_NODE"):
            return len(machine.allowed) < on_node
    return machine.allowed < whole


def own_part(machine: Machine, request: Request, outer: OuterRank, bound: bool) -> tuple[Machine, Request]:
    """Cut the machine or the request down to what is this rank's."""
    who = f"{outer.launcher} local rank {outer.rank} of {outer.size}"
    action = "keeps the CPUs it was bound to" if bound else "takes its share"
    note = Note("outer-launcher", f"{who} {action}", "--no-outer-launcher ignores it")
    machine = machine._replace(notes=(*machine.notes, note))
    if not bound and request.ninstances is None:
        return machine, request._replace(ninstances=outer.size, ranks=RankSet({outer.rank}), one_per_node=False)
    if not bound:
        machine = _narrowed_to_rank(machine, request, outer, who)
        core_list = machine.allowed if request.core_list else None
        request = request._replace(core_list=core_list, node_ids=None, reserve_cores=0)
    if machine.quota:
        machine = machine._replace(quota=machine.quota / outer.size)
    return machine, request._replace(outer_rank=outer.rank, outer_ranks=outer.size)


def _narrowed_to_rank(machine: Machine, request: Request, outer: OuterRank, who: str) -> Machine:
    # Not strict: this plan only cuts the machine, and the rank's own plan has the warnings that matter.
    one_each = request._replace(
        ninstances=outer.size, ncores_per_instance=None, one_per_node=False, use_logical_cores=True, strict=False
    )
    plan = allocate(machine, one_each)
    cpus = plan.workers[outer.rank].cpus
    overlaps = [note for note in plan.notes if note.code.startswith("shared-")]
    return machine._replace(
        allowed=cpus, limits=(*machine.limits, Limit("share", str(cpus), who)), notes=(*machine.notes, *overlaps)
    )


def within_worker(machine: Machine, environ: Mapping[str, str]) -> Machine:
    """Inside another cpulaunch's worker, keep to that worker's part of the quota. Its mask is inherited anyway."""
    machine = with_inherited_quota(machine, environ)
    text = environ.get(THREADS, "")
    threads = thread_count(text)
    if threads is None or machine.quota is None or threads >= machine.quota:
        return machine
    return machine._replace(quota=float(threads), limits=(*machine.limits, Limit("quota", text, THREADS)))
