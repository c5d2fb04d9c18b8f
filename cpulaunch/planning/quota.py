"""CPU quotas that the cgroups do not show: the one that the user declares, and where to suspect one."""

from collections.abc import Mapping

from cpulaunch.core.model import Limit, Machine, Note, Request
from cpulaunch.errors import UsageError

# Tells a cpulaunch inside a worker what was declared, since it cannot read that from the cgroups either.
DECLARED_QUOTA = "CPULAUNCH_WORKER_DECLARED_QUOTA"

_ABSURDLY_MANY = 1e300  # Unlike infinity, it also stops a whole number that no float can hold.
_ECS_VARIABLES = "ECS_CONTAINER_METADATA_URI_V4", "ECS_CONTAINER_METADATA_URI"


def with_declared_quota(machine: Machine, quota: float | None, source: str = "--quota") -> Machine:
    """Return the machine under the lower of its own quota and `quota`. Applying it twice changes nothing more."""
    if quota is None:
        return machine
    if isinstance(quota, bool) or not isinstance(quota, int | float) or not 0 < quota < _ABSURDLY_MANY:
        raise UsageError(f"{source} cannot be {quota!r}", "give a number of CPUs above 0, such as 2 or 0.5")
    if machine.quota is not None and machine.quota <= quota:
        return machine
    return machine._replace(quota=float(quota), limits=(*machine.limits, Limit("quota", f"{quota:g}", source)))


def declared_quota_variables(request: Request) -> dict[str, str]:
    """Return the variable that passes a declared quota on to the workers, if there is one."""
    if request.quota is None:
        return {}
    return {DECLARED_QUOTA: str(request.quota)}


def with_inherited_quota(machine: Machine, environ: Mapping[str, str]) -> Machine:
    """Apply the quota that was declared to an enclosing cpulaunch. A garbled value counts as none."""
    try:
        return with_declared_quota(machine, float(environ.get(DECLARED_QUOTA, "")), DECLARED_QUOTA)
    except (ValueError, UsageError):
        return machine


def hidden_quota_notes(machine: Machine, environ: Mapping[str, str]) -> tuple[Note, ...]:
    """Name `--quota` on ECS, which puts a task's limit on a cgroup above the one that its containers see."""
    if machine.quota is not None or len(machine.allowed) == 1 or not _is_on_ecs(environ):
        return ()
    message = f"ECS hides a task's CPU limit, so the plan counts on all {len(machine.allowed)} CPUs"
    return (Note("hidden-quota", message, "if the task has a limit, pass its vCPUs as --quota (cpu 2048 is 2)"),)


def _is_on_ecs(environ: Mapping[str, str]) -> bool:
    if environ.get("AWS_EXECUTION_ENV", "").startswith("AWS_ECS_"):
        return True
    return any(environ.get(name) for name in _ECS_VARIABLES)
