"""Refuse a request whose values are wrong in themselves, or whose ranks are not among the planned workers."""

from cpulaunch.core.model import MAX_WORKERS, MEMORY_POLICIES, REMAINDERS, Request, counted
from cpulaunch.errors import LimitError, UsageError


def check_request(request: Request) -> None:
    for flag, value, least in (
        ("--ninstances", request.ninstances, 1),
        ("--ncores-per-instance", request.ncores_per_instance, 1),
        ("--threads", request.threads, 1),
        ("--reserve-cores", request.reserve_cores or 0, 0),
    ):
        if value is not None and (not isinstance(value, int) or value < least):
            raise UsageError(f"{flag} cannot be {value!r}", f"give a whole number from {least} up")
    for flag, word, choices in (
        ("--remainder", request.remainder, REMAINDERS),
        ("--memory-policy", request.memory_policy, MEMORY_POLICIES),
    ):
        if word not in choices:
            raise UsageError(f"{flag} cannot be {word!r}", f"choose among {', '.join(choices)}")
    for flag, ids in ("--core-list", request.core_list), ("--node-id", request.node_ids):
        if ids is not None and not ids:
            raise UsageError(f"{flag} is empty", "list at least one, or leave it out")
    _check_count(request.ninstances or 1)


def _check_count(count: int) -> None:
    if count > MAX_WORKERS:
        raise LimitError(f"{count:,} workers is past the limit", f"ask for at most {MAX_WORKERS:,} with --ninstances")


def check_ranks(request: Request, count: int) -> None:
    _check_count(count)
    for rank in request.ranks or ():
        if not isinstance(rank, int) or not 0 <= rank < count:
            raise UsageError(
                f"there is no rank {rank!r} among {counted(count, 'worker')}",
                f"ranks run from 0 to {count - 1}; set --ninstances to plan more",
            )
