"""Keep running workers where the plan says, and the plan in step with the cgroup."""

from collections.abc import Iterable

from cpulaunch.core.model import Machine, Request, Worker
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.machine import read_affinity
from cpulaunch.host.share import read_share
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.runtime import watch
from cpulaunch.runtime.console import Console
from cpulaunch.runtime.family import Family
from cpulaunch.runtime.recipe import Recipe

_MAX_STRAY_WARNINGS = 32


class Placement:
    """Owns the current recipe."""

    def __init__(self, recipe: Recipe, asked: Request, family: Family, console: Console) -> None:
        self.recipe = recipe
        self.started_as: dict[int, Worker] = {}
        self._asked = asked  # as the user gave it, before an outer launcher's share was taken
        self._family = family
        self._console = console
        self._mounts = Cgroups(Sysroot()).mounts
        self._limits: object = None
        self._warned: set[tuple[int, str]] = set()
        narrowed = any(limit.name == "affinity" for limit in recipe.machine.limits)
        self._inherited_affinity = recipe.machine.allowed if narrowed else None

    def cgroups(self) -> Cgroups:
        return Cgroups(Sysroot(), mounts=self._mounts)

    def _current_limits(self) -> object:
        cgroups = self.cgroups()
        return read_affinity(Sysroot()), cgroups.cpus(), cgroups.mems(), cgroups.quota()

    def _read(self, asked: Request) -> tuple[Machine, Request]:
        recipe = self.recipe
        machine, request = read_share(Sysroot(), asked, recipe.inherited, not recipe.settings.no_outer_launcher)
        # Kernels before 6.2 widen the launcher's own mask when the cpuset changes.
        if self._inherited_affinity and (kept := machine.allowed & self._inherited_affinity):
            machine = machine._replace(allowed=kept)
        return machine, request

    def scaled(self, count: int) -> Recipe:
        """Plan for `count` workers without changing anything."""
        if self.recipe.request.ranks is not None or self.recipe.request.share[1] > 1:
            raise UsageError("that launch starts only some ranks of its plan", "scale the launcher that started it")
        return self.recipe.replanned(*self._read(self._asked._replace(ninstances=count, one_per_node=False)))

    def adopt(self, recipe: Recipe, *, everyone: bool = False) -> None:
        """Switch to a new plan, and move the running workers to their CPUs in it."""
        before, self.recipe = self.recipe, recipe
        self._console.notes(note for note in recipe.notes if note not in before.notes)
        workers, earlier = recipe.plan.workers, before.plan.workers
        moved = {old.rank for old, new in zip(earlier, workers, strict=False) if everyone or old.cpus != new.cpus}
        if recipe.binding.backend != "none":
            members = self._family.refresh().items()
            refused = {r for pid, r in members if r in moved and not watch.pin_process(pid, workers[r].cpus)}
            if refused:
                self._console.warn(f"the kernel refused to move part of worker {min(refused)}; restart the launch")

    def outdated(self, ranks: Iterable[int], *, threads_only: bool) -> frozenset[int]:
        """Name the workers that were started with other threads or CPUs than they now should have."""
        if self.recipe.settings.plain:
            return frozenset()
        workers = self.recipe.plan.workers
        pairs = ((self.started_as[rank], workers[rank]) for rank in ranks if rank in self.started_as)
        return frozenset(
            old.rank for old, new in pairs if old.threads != new.threads or (old.cpus != new.cpus and not threads_only)
        )

    def follow_limits(self) -> bool:
        """Plan again if the cpuset or the quota has changed, and return whether one has."""
        try:
            known, self._limits = self._limits, self._current_limits()
            if known == self._limits:
                return False
            recipe, misfit = self._fitted()
        except CpulaunchError as error:
            self._console.warn(f"cannot follow the new limits: {error}")
            return False
        changes = [
            f"{name} changed from {before} to {after}"
            for (name, before), (_, after) in zip(_facts(self.recipe.machine), _facts(recipe.machine), strict=True)
            if before != after
        ]
        if changes:
            self._console.say("; ".join(changes))
            if misfit:
                self._console.warn(f"{misfit}, so the workers divide what there is")
        # A cpuset that was rewritten to the same effect has still reset the masks on older kernels.
        if changes or known is not None:
            self.adopt(recipe, everyone=True)
        return bool(changes)

    def _fitted(self) -> tuple[Recipe, str | None]:
        """Plan the same workers under the present limits. What no longer fits is dropped, and named."""
        count = len(self.recipe.plan.workers)
        if self.recipe.request.ranks is not None and self._asked.ranks is None:
            asked = self._asked._replace(strict=False)  # The outer launcher's rank count sets N.
        else:
            asked = self._asked._replace(ninstances=count, one_per_node=False, strict=False)
        try:
            return self.recipe.replanned(*self._read(asked)), None
        except UsageError as error:
            loose = asked._replace(ncores_per_instance=None, core_list=None, node_ids=None, reserve_cores=0)
            return self.recipe.replanned(*self._read(loose)), error.message

    def confine(self) -> None:
        """Pin strays back, and warn once for each worker and thread name."""
        members = self._family.refresh()
        if self.recipe.binding.backend == "none" or self.recipe.settings.confine == "off":
            return
        workers = self.recipe.plan.workers
        found = list(watch.strays(members, workers))
        # When the cpuset changes the kernel moves threads itself, and that is no fault of theirs.
        if found and self._current_limits() != self._limits:
            return
        for stray in found:
            cpus, name = workers[stray.rank].cpus, stray.name
            outcome = "pinned it back" if watch.pin(stray.thread, cpus) else "the kernel refuses to pin it back"
            kind = stray.rank, name.rstrip("0123456789")
            if name and kind not in self._warned and len(self._warned) < _MAX_STRAY_WARNINGS:
                self._warned.add(kind)
                self._console.warn(
                    f"thread {name!r} of worker {stray.rank} left CPUs {cpus} for {stray.cpus}; {outcome}; "
                    "set that library's thread count, or use --confine fence"
                )


def _facts(machine: Machine) -> list[tuple[str, str]]:
    return [
        ("the allowed CPUs", str(machine.allowed)),
        ("the memory nodes", str(machine.memory_nodes)),
        ("the CPU quota", f"{machine.quota:g}" if machine.quota else "none"),
    ]
