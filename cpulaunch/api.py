"""The Python API, on the same allocator as the command."""

import os
import sys
import warnings
from collections.abc import Iterable
from math import floor
from typing import Any, TypeVar

from cpulaunch.core.cpuset import CpuSet, IdSet, NodeSet, RankSet
from cpulaunch.core.model import Machine, Note, Plan, Request, Worker
from cpulaunch.errors import CpulaunchError
from cpulaunch.hook import protocol, start
from cpulaunch.host import libraries
from cpulaunch.host.dump import open_dump
from cpulaunch.host.machine import read_machine
from cpulaunch.linux import affinity
from cpulaunch.planning import outer_launcher, variables
from cpulaunch.planning.allocator import allocate
from cpulaunch.planning.quota import hidden_quota_notes, with_declared_quota

__all__ = ["CpuSet", "CpulaunchError", "CpulaunchWarning", "Note", "Plan", "Worker", "available_cpus", "pin", "plan"]

_Ids = TypeVar("_Ids", bound=IdSet)

# What `pin` last divided and what it took. A second call, here or after a fork, divides the same whole again.
_pinned: tuple[Machine, Worker] | None = None


class CpulaunchWarning(UserWarning):
    """Something that `pin` could not deliver."""


def _machine(quota: float | None) -> Machine:
    machine = outer_launcher.within_worker(with_declared_quota(read_machine(), quota), os.environ)
    return machine._replace(notes=machine.notes + hidden_quota_notes(machine, os.environ))


def _fit_numba(threads: int) -> dict[str, str]:
    """Lower the thread count of a numba that is already imported, and return the variable that agrees with it."""
    parallel: Any = sys.modules.get("numba.np.ufunc.parallel")
    if parallel is None:
        return {}
    threads = min(threads, parallel.NUM_THREADS)
    if not parallel._is_initialized:
        parallel.NUM_THREADS = threads
        return {variables.NUMBA: str(threads)}
    parallel.set_num_threads(threads)
    # Each compile reads the variable again, and raises if it, or without it the mask, differs from the running pool.
    return {variables.NUMBA: str(parallel.config.NUMBA_NUM_THREADS)}


def _ids(kind: type[_Ids], ids: str | int | Iterable[int] | None) -> _Ids | None:
    if ids is None:
        return None
    if isinstance(ids, str | int):
        return kind.parse(str(ids))
    return kind.parse(",".join(map(str, ids)))


def plan(
    ninstances: int | None = None,
    *,
    ncores_per_instance: int | None = None,
    core_list: str | Iterable[int] | None = None,
    node_id: str | int | Iterable[int] | None = None,
    use_logical_cores: bool = False,
    use_e_cores: bool = False,
    reserve_cores: int = 0,
    remainder: str = "spread",
    threads: int | None = None,
    memory_policy: str = "preferred",
    strict: bool = False,
    quota: float | None = None,
    sysroot: str | os.PathLike[str] | None = None,
) -> Plan:
    """Return the plan that the options of the same names give. It starts and changes nothing."""
    request = Request(
        ninstances=ninstances,
        ncores_per_instance=ncores_per_instance,
        core_list=_ids(CpuSet, core_list),
        node_ids=_ids(NodeSet, node_id),
        use_logical_cores=use_logical_cores,
        use_e_cores=use_e_cores,
        reserve_cores=reserve_cores,
        remainder=remainder,
        threads=threads,
        memory_policy=memory_policy,
        strict=strict,
    )
    if sysroot:
        return allocate(with_declared_quota(read_machine(open_dump(os.fspath(sysroot))), quota), request)
    return allocate(_machine(quota), request)


def available_cpus(*, quota: float | None = None) -> int:
    """Return how many threads can run at once: the allowed CPUs, or the whole part of a lower quota."""
    machine = _machine(quota)
    return max(1, min(len(machine.allowed), floor(machine.quota or len(machine.allowed))))


def pin(
    rank: int,
    ninstances: int,
    *,
    ncores_per_instance: int | None = None,
    use_logical_cores: bool = False,
    use_e_cores: bool = False,
    reserve_cores: int = 0,
    threads: int | None = None,
    strict: bool = False,
    quota: float | None = None,
) -> Worker:
    """Make this process worker `rank` of `ninstances`: pin every thread and set the thread variables.

    Call it after the fork and before importing numerical libraries, which read the variables once.
    """
    global _pinned
    machine = _machine(quota)
    if _pinned and machine.allowed == _pinned[1].cpus:
        machine = with_declared_quota(_pinned[0], quota)
    request = Request(
        ninstances=ninstances,
        ncores_per_instance=ncores_per_instance,
        ranks=RankSet({rank}),
        use_logical_cores=use_logical_cores,
        use_e_cores=use_e_cores,
        reserve_cores=reserve_cores,
        threads=threads,
        strict=strict,
    )
    planned = allocate(machine, request)
    worker = planned.workers[rank]
    problems = [str(note) for note in planned.notes if note.warning]
    if not affinity.pin_process(os.getpid(), worker.cpus) or CpuSet(os.sched_getaffinity(0)) != worker.cpus:
        refusal = CpulaunchError(f"cannot pin to CPUs {worker.cpus}", "allow sched_setaffinity in the sandbox")
        if strict:
            raise refusal
        problems.append(str(refusal))
    _pinned = machine, worker

    changes = variables.changes_for(worker, ninstances, os.environ, keep=False)
    early = libraries.loaded_pools()
    if early and os.environ.get("OMP_NUM_THREADS") != str(worker.threads):
        message = f"{', '.join(early)} loaded before pin() and may keep a pool sized for the whole machine"
        problems.append(f"{message}; import them after pin(), or set their thread count to {worker.threads}")
    numba_variable = _fit_numba(worker.threads)
    if int(numba_variable.get(variables.NUMBA, 0)) > worker.threads:
        message = "numba's pool started before pin(), so only this thread's count is lowered"
        problems.append(f"{message}; call numba.set_num_threads({worker.threads}) in any other, or pin() earlier")
    os.environ.update(changes.assign | numba_variable)
    for name in changes.remove:
        del os.environ[name]
    if numba := sys.modules.get("numba"):
        numba.config.reload_config()  # Once the pool has started, it would be too late.
    hook = protocol.settings_in(os.environ).replace(followers=variables.followers(changes))
    os.environ[protocol.VARIABLE] = hook.encode()
    sys.modules.get("_cpulaunch_hook.start", start).size_pools()  # Inside a launch, the hook is loaded already.
    for problem in problems:
        warnings.warn(problem, CpulaunchWarning, stacklevel=2)
    return worker
