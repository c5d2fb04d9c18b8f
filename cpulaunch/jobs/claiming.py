"""Read the CPUs that other launches hold, and claim the CPUs of this launch's plan."""

import contextlib
from collections.abc import Iterator

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Claim, Machine, Note, Plan, Request
from cpulaunch.jobs.settings import Settings
from cpulaunch.linux import claims
from cpulaunch.planning import sharing
from cpulaunch.planning.allocator import has_wide_masks

_NAME_THEM = "give each launch its own CPUs with --core-list"


def _takes_part(settings: Settings) -> bool:
    return not (settings.sysroot or settings.plain or settings.pinning.backend == "none")


def others(machine: Machine, settings: Settings) -> tuple[Claim, ...]:
    return claims.of_others(machine.online) if _takes_part(settings) else ()


@contextlib.contextmanager
def turn(request: Request, settings: Settings, patience: float = 30.0) -> Iterator[tuple[Note, ...]]:
    """Keep other launches from choosing cores meanwhile, if this one has a choice. Yield a warning if that fails."""
    if not (_takes_part(settings) and sharing.may_move(request)):
        yield ()
        return
    with claims.turn(patience) as has_turn:
        message = (
            "another process has the lock for choosing cores, so a launch that starts just now may take the same cores"
        )
        yield () if has_turn else (Note("no-turn", message, _NAME_THEM, warning=True),)


def hold(machine: Machine, request: Request, plan: Plan, settings: Settings) -> tuple[Note, ...]:
    """Claim the CPUs of the workers that this launch starts. Under a quota their masks are wide, and claim none."""
    cpus: set[int] = set()
    if _takes_part(settings) and not has_wide_masks(machine, request):
        cpus = {cpu for one in plan.workers if request.starts(one.rank) for cpu in one.cpus}
    try:
        claims.hold(CpuSet(cpus))
    except OSError as error:
        if sharing.may_move(request):
            message = f"launches cannot see each other's cores here: no Unix socket ({error.strerror})"
            return (Note("no-claims", message, _NAME_THEM),)
    return ()
