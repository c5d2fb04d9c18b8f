"""Choose how workers are pinned, by trying each backend with the plan's own CPUs and memory policy."""

import os
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from cpulaunch.core.cpuset import CpuSet, NodeSet
from cpulaunch.core.model import Machine, Note, Worker
from cpulaunch.errors import CpulaunchError
from cpulaunch.host import executables
from cpulaunch.host.machine import read_affinity
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.runtime import probes
from cpulaunch.runtime.settings import BACKENDS, Settings

NOT_INSTALLED = "it is not installed"
MEMORY_REMEDY = "install numactl, and in a container add --cap-add SYS_NICE"


class Binding(NamedTuple):
    """A backend that works here."""

    backend: str
    memory_policy: str
    notes: tuple[Note, ...] = ()

    def wrapper(self, cpus: CpuSet, memory_nodes: NodeSet) -> list[str]:
        """Return the words that go before the worker's command."""
        if self.backend == "numactl":
            return ["numactl", f"--physcpubind={cpus}", *self._memory_flags(memory_nodes), "--"]
        return ["taskset", "-c", str(cpus)] if self.backend == "taskset" else []

    def _memory_flags(self, nodes: NodeSet) -> list[str]:
        if self.memory_policy == "none" or not nodes:
            return []
        # --preferred takes one node. For several, each thread's own node is the same preference.
        if self.memory_policy == "local" or (self.memory_policy == "preferred" and len(nodes) > 1):
            return ["--localalloc"]
        return [f"--{'membind' if self.memory_policy == 'bind' else self.memory_policy}={nodes}"]


def choose(
    machine: Machine, workers: Sequence[Worker], policy: str, settings: Settings, environ: Mapping[str, str]
) -> Binding:
    """Return the first backend that works. A named one works or fails."""
    if settings.plain:
        return Binding("none" if workers[0].cpus == read_affinity(Sysroot()) else "syscall", policy)
    if settings.backend == "none":
        return Binding("none", policy)
    named = settings.backend != "auto"
    faults: dict[str, str] = {}
    for backend in [settings.backend] if named else [b for b in BACKENDS if b not in settings.disabled_backends]:
        binding = Binding(backend, policy)
        if backend == "numactl" and not named and machine.nodes is None:
            fault: str | None = "the kernel has no NUMA support"
        else:
            # A dump's CPUs cannot be tried here.
            fault = None if settings.sysroot else probe(binding, workers, environ)
        if fault is None:
            return binding._replace(notes=_memory_notes(machine, binding, faults.get("numactl")))
        if named:
            raise CpulaunchError(
                f"--backend {backend} does not work here: {fault}", "--backend auto finds one that does"
            )
        faults[backend] = fault
    reasons = "; ".join(f"{backend}: {fault}" for backend, fault in faults.items())
    message = f"nothing can pin here, so workers get thread counts alone ({reasons})"
    return Binding("none", policy, (Note("not-pinned", message, "allow sched_setaffinity in the sandbox", True),))


def _memory_notes(machine: Machine, binding: Binding, fault: str | None) -> tuple[Note, ...]:
    if binding.backend == "numactl" or binding.memory_policy == "none" or len(machine.nodes or ()) < 2:
        return ()
    if len(machine.memory_nodes or ()) < 2:
        return (Note("memory-unbound", "memory is not bound, but only one node's is allowed anyway", MEMORY_REMEDY),)
    why = f"numactl does not work: {fault}" if fault else f"{binding.backend} pins CPUs only"
    hint = f"{MEMORY_REMEDY}, or pass --memory-policy none"
    return (Note("memory-unbound", f"memory is not bound to the workers' nodes ({why})", hint, warning=True),)


def probe(binding: Binding, workers: Sequence[Worker], environ: Mapping[str, str]) -> str | None:
    """Return why a backend does not work, or None if it does."""
    if binding.backend != "syscall" and not executables.which(binding.backend, environ):
        return NOT_INSTALLED
    # The first worker alone shows a tool that does nothing. The rest are tried together, a memory setting at a time.
    together: dict[NodeSet, set[int]] = defaultdict(set)
    for worker in workers[1:]:
        together[worker.memory_nodes] |= worker.cpus
    trials = [(workers[0].cpus, workers[0].memory_nodes), *((CpuSet(cpus), nodes) for nodes, cpus in together.items())]
    nothing = executables.which("true", environ)
    idle = [nothing] if nothing else [sys.executable, "-ISc", ""]
    try:
        running = [
            probes.calling(partial(os.sched_setaffinity, 0, cpus))
            if binding.backend == "syscall"
            else probes.running([*binding.wrapper(cpus, nodes), *idle], environ)
            for cpus, nodes in trials
        ]
    except OSError as error:
        return f"it cannot be started ({error.strerror})"
    outcomes = [(cpus, *one.outcome()) for (cpus, _), one in zip(trials, running, strict=True)]
    faults = (
        fault or f"asked for CPUs {cpus}, it gave {mask}" for cpus, fault, mask in outcomes if fault or mask != cpus
    )
    return next(faults, None)
