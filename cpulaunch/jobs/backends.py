"""Choose how workers are pinned, by trying each backend with the plan's own CPUs and memory policy."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from cpulaunch.core.cpuset import CpuSet, NodeSet
from cpulaunch.core.model import Machine, Note, Worker
from cpulaunch.errors import CpulaunchError
from cpulaunch.host import executables
from cpulaunch.host.machine import read_affinity
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.jobs.settings import BACKENDS, Settings
from cpulaunch.linux import trial_run

NOT_INSTALLED = "it is not installed"
MEMORY_REMEDY = "install numactl, and in a container add --cap-add SYS_NICE"


class Backend(NamedTuple):
    """A way to pin that works here: one of BACKENDS, or `none`."""

    name: str
    memory_policy: str
    notes: tuple[Note, ...] = ()

    def wrapper(self, cpus: CpuSet, memory_nodes: NodeSet) -> list[str]:
        """Return the words that go before the worker's command."""
        if self.name == "numactl":
            return ["numactl", f"--physcpubind={cpus}", *self._memory_flags(memory_nodes), "--"]
        if self.name == "taskset":
            return ["taskset", "-c", str(cpus)]
        return []

    def _memory_flags(self, nodes: NodeSet) -> list[str]:
        if self.memory_policy == "none" or not nodes:
            return []
        # --preferred takes one node. For several, each thread's own node is the same preference.
        if self.memory_policy == "local" or (self.memory_policy == "preferred" and len(nodes) > 1):
            return ["--localalloc"]
        flag = "membind" if self.memory_policy == "bind" else self.memory_policy
        return [f"--{flag}={nodes}"]


def choose(
    machine: Machine,
    workers: Sequence[Worker],
    policy: str,
    programs: Iterable[str],
    settings: Settings,
    environ: Mapping[str, str],
) -> Backend:
    """Return the first backend that works for these workers and the programs that they run."""
    if settings.plain:
        return Backend("none" if workers[0].cpus == read_affinity(Sysroot()) else "syscall", policy)
    if settings.pinning.backend == "none":
        return Backend("none", policy)
    backend = _first_that_works(machine, workers, policy, settings, environ)
    if backend.name in ("numactl", "taskset") and not settings.sysroot:
        for program in sorted(programs):
            path = executables.which(program, environ)
            if path and executables.is_foreign(path):
                # If the kernel refused it, those tools would hand it to a shell.
                message = (
                    f"{path!r} is not built for this machine, so it is pinned by system call, with no memory policy"
                )
                note = Note("foreign-program", message, "check the image's architecture", warning=True)
                return Backend("syscall", policy, (*backend.notes, note))
    return backend


def _first_that_works(
    machine: Machine,
    workers: Sequence[Worker],
    policy: str,
    settings: Settings,
    environ: Mapping[str, str],
) -> Backend:
    named = settings.pinning.backend != "auto"
    if named:
        candidates = [settings.pinning.backend]
    else:
        candidates = [name for name in BACKENDS if name not in settings.pinning.disabled_backends]
    faults: dict[str, str] = {}
    for name in candidates:
        backend = Backend(name, policy)
        if name == "numactl" and not named and machine.nodes is None:
            fault: str | None = "the kernel has no NUMA support"
        elif settings.sysroot:
            fault = None  # A dump's CPUs cannot be tried here.
        else:
            fault = probe(backend, workers, environ)
        if fault is None:
            return backend._replace(notes=_memory_notes(machine, backend, faults.get("numactl")))
        if named:
            raise CpulaunchError(f"--backend {name} does not work here: {fault}", "--backend auto finds one that does")
        faults[name] = fault
    reasons = "; ".join(f"{name}: {fault}" for name, fault in faults.items())
    message = f"nothing can pin workers to CPUs here, so only their thread counts are set ({reasons})"
    return Backend("none", policy, (Note("not-pinned", message, "allow sched_setaffinity in the sandbox", True),))


def _memory_notes(machine: Machine, backend: Backend, fault: str | None) -> tuple[Note, ...]:
    if backend.name == "numactl" or backend.memory_policy == "none" or len(machine.nodes or ()) < 2:
        return ()
    if len(machine.memory_nodes or ()) < 2:
        return (Note("memory-unbound", "memory is not bound, but only one node's is allowed anyway", MEMORY_REMEDY),)
    why = f"numactl does not work: {fault}" if fault else f"{backend.name} pins CPUs only"
    hint = f"{MEMORY_REMEDY}, or pass --memory-policy none"
    return (Note("memory-unbound", f"memory is not bound to the workers' nodes ({why})", hint, warning=True),)


def probe(backend: Backend, workers: Sequence[Worker], environ: Mapping[str, str]) -> str | None:
    """Return why a backend does not work, or None if it does."""
    if backend.name != "syscall" and not executables.which(backend.name, environ):
        return NOT_INSTALLED
    # The first worker alone shows a tool that does nothing. The rest are tried together, a memory setting at a time.
    together: dict[NodeSet, set[int]] = defaultdict(set)
    for worker in workers[1:]:
        together[worker.memory_nodes] |= worker.cpus
    trials = [(workers[0].cpus, workers[0].memory_nodes)]
    trials += [(CpuSet(cpus), nodes) for nodes, cpus in together.items()]
    try:
        running = [(cpus, _start_trial(backend, cpus, nodes, environ)) for cpus, nodes in trials]
    except OSError as error:
        return f"it cannot be started ({error.strerror})"
    faults = []
    for cpus, trial in running:
        fault, mask = trial.outcome()
        if fault or mask != cpus:
            faults.append(fault or f"asked for CPUs {cpus}, it gave {mask}")
    return faults[0] if faults else None


def _start_trial(backend: Backend, cpus: CpuSet, nodes: NodeSet, environ: Mapping[str, str]) -> trial_run.TrialRun:
    if backend.name == "syscall":
        return trial_run.calling(partial(os.sched_setaffinity, 0, cpus))
    true = executables.which("true", environ)
    idle_program = [true] if true else [sys.executable, "-ISc", ""]
    return trial_run.running([*backend.wrapper(cpus, nodes), *idle_program], environ)
