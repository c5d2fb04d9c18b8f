"""The one current plan of a running launch, and how it follows `scale` and the cgroup."""

from collections.abc import Callable, Mapping

from cpulaunch.console import Console
from cpulaunch.core.model import Machine, Request
from cpulaunch.core.supervision import SlotId
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.machine import read_affinity
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.jobs import claiming
from cpulaunch.jobs.job import Job, Prepared
from cpulaunch.jobs.outer_rank import read_own_part
from cpulaunch.jobs.prepare import prepare_again, with_reload_variables
from cpulaunch.linux import affinity

ListProcesses = Callable[[], Mapping[int, SlotId]]  # returns the slot of each descendant, by pid


class CurrentPlan:
    """Holds the plan, which every part of the supervisor reads from here."""

    def __init__(self, prepared: Prepared, list_processes: ListProcesses, console: Console) -> None:
        self.first = self.prepared = prepared
        self.jobs = prepared.started
        self.earlier_jobs: dict[int, Job] = {}  # the last job of each rank that a plan has dropped
        self._list_processes = list_processes
        self._console = console
        self._mounts = Cgroups(Sysroot()).mounts
        self._limits: object = None
        narrowed = any(limit.name == "affinity" for limit in prepared.machine.limits)
        self._callers_affinity = prepared.machine.allowed if narrowed else None

    def cgroups(self) -> Cgroups:
        return Cgroups(Sysroot(), mounts=self._mounts)

    def _read_limits(self) -> object:
        cgroups = self.cgroups()
        return read_affinity(Sysroot()), cgroups.cpus(), cgroups.mems(), cgroups.quota()

    def limits_have_changed(self) -> bool:
        return self._read_limits() != self._limits

    def _prepared_for(self, asked: Request) -> Prepared:
        machine, request = read_own_part(Sysroot(), asked, self.prepared.inherited, self.prepared.settings)
        # Kernels before 6.2 widen the launcher's own mask when the cpuset changes.
        if self._callers_affinity and not machine.allowed.isdisjoint(self._callers_affinity):
            machine = machine._replace(allowed=machine.allowed & self._callers_affinity)
        return prepare_again(self.prepared, machine, request)

    def scaled(self, count: int) -> Prepared:
        """Plan for `count` workers without changing anything."""
        if self.prepared.request.ranks is not None or self.prepared.has_outer_launcher:
            raise UsageError("that launch starts only some ranks of its plan", "scale the launcher that started it")
        return self._prepared_for(self.prepared.asked._replace(ninstances=count, one_per_node=False))

    def widened(self, count: int) -> Prepared:
        """Plan for fewer workers than the cores allow, which still divide them all."""
        asked = self.prepared.asked._replace(ninstances=count, ncores_per_instance=None, strict=False)
        return self._prepared_for(asked)._replace(asked=asked)

    def set_variables(self, added: tuple[tuple[str, str], ...]) -> None:
        """Give the workers that start from now on these variables of `reload --env`."""
        self.prepared = with_reload_variables(self.prepared, added)
        self.jobs = self.prepared.started

    def adopt(self, prepared: Prepared, running: dict[SlotId, Job], *, move_everyone: bool = False) -> None:
        """Switch to a new plan, and move the running workers to their CPUs in it."""
        self._console.notes(note for note in prepared.notes if note not in self.prepared.notes)
        earlier, self.prepared, self.jobs = self.jobs, prepared, prepared.started
        self.earlier_jobs |= {rank: job for rank, job in earlier.items() if rank not in self.jobs}
        self._console.notes(claiming.hold(prepared.machine, prepared.request, prepared.plan, prepared.settings))
        refused = set()
        for pid, key in self._list_processes().items():
            job = self.jobs.get(running[key].rank) if key in running else None
            if job is None or not job.pinned:
                continue
            stays = job.rank in earlier and job.worker.cpus == earlier[job.rank].worker.cpus
            if (move_everyone or not stays) and not affinity.pin_process(pid, job.worker.cpus):
                refused.add(job.rank)
        if refused:
            self._console.warn(f"the kernel refused to move part of worker {min(refused)}; restart the launch")

    def go_back(self, earlier: Prepared, running: dict[SlotId, Job]) -> None:
        """Undo a `scale`. The next periodic check sees to any limit that has changed meanwhile."""
        self.adopt(earlier._replace(notes=()), running)
        self._limits = None

    def outdated(
        self, running: dict[SlotId, Job], *, threads_only: bool, plan: Prepared | None = None
    ) -> frozenset[SlotId]:
        """Name the workers that were started with other threads or CPUs than `plan`, or the present one, gives."""
        if self.prepared.settings.plain:
            return frozenset()
        keys, jobs = set(), plan.started if plan else self.jobs
        for key, job in running.items():
            old, new = job.worker, jobs.get(job.rank, job).worker
            if old.threads != new.threads or (old.cpus != new.cpus and not threads_only):
                keys.add(key)
        return frozenset(keys)

    def follow_limits(self, running: dict[SlotId, Job]) -> bool:
        """Plan again if the cpuset or the quota has changed, and return whether one has."""
        known = self._limits
        try:
            self._limits = self._read_limits()
            if known == self._limits:
                return False
            prepared, misfit = self._fitted()
        except CpulaunchError as error:
            self._console.warn(f"cannot adapt the workers to the new CPU limits: {error}")
            return False
        before, after = _facts(self.prepared.machine), _facts(prepared.machine)
        changes = [
            f"{name} changed from {before[name]} to {after[name]}" for name in after if before[name] != after[name]
        ]
        if changes:
            self._console.say("; ".join(changes), "limits")
            if misfit:
                self._console.warn(f"{misfit}, so the workers divide the CPUs that are available")
        # A cpuset that was rewritten to the same effect has still reset the masks on older kernels.
        if changes or known is not None:
            self.adopt(prepared, running, move_everyone=True)
        return bool(changes)

    def _fitted(self) -> tuple[Prepared, str | None]:
        """Plan the same workers under the present limits. What no longer fits is dropped, and named."""
        asked = self.prepared.asked._replace(strict=False)
        outer_launcher_sets_count = self.prepared.request.ranks != asked.ranks
        if not outer_launcher_sets_count:
            asked = asked._replace(ninstances=len(self.prepared.jobs), one_per_node=False)
        try:
            return self._prepared_for(asked), None
        except UsageError as error:
            loose = asked._replace(ncores_per_instance=None, core_list=None, node_ids=None, reserve_cores=0)
            return self._prepared_for(loose), error.message


def _facts(machine: Machine) -> dict[str, str]:
    return {
        "the allowed CPUs": str(machine.allowed),
        "the memory nodes": str(machine.memory_nodes),
        "the CPU quota": f"{machine.quota:g}" if machine.quota else "none",
    }
