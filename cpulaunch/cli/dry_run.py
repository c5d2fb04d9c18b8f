"""`cpulaunch --dry-run`: show the plan and start nothing."""

import shlex
from collections.abc import Iterator

from cpulaunch.cli import maps
from cpulaunch.core import environment
from cpulaunch.runtime.console import printable
from cpulaunch.runtime.recipe import Recipe


def lines(recipe: Recipe) -> Iterator[str]:
    jobs = [recipe.job(worker.rank) for worker in recipe.plan.workers]
    started = recipe.ranks
    rows = [("worker", "CPUs", "memory", "threads", "command")]
    for job in jobs:
        rank, cpus, nodes, threads = job.worker
        command = shlex.join(job.argv if job.command else (*job.argv, "COMMAND"))
        shown = command if rank in started else "(not started here)"
        rows.append((str(rank), str(cpus), f"node {nodes}" if nodes else "any", str(threads), shown))
    yield from (*maps.table(rows), "", *maps.plan_map(recipe.machine, recipe.plan))
    yield f"backend: {recipe.binding.backend}{' (not tried: this is a dump)' if recipe.settings.sysroot else ''}"
    if recipe.settings.verbose:
        for job in jobs:
            yield f"\nvariables of worker {job.worker.rank}:"
            yield from (printable(f"  {name}={shlex.quote(value)}") for name, value in job.changes.assign.items())
    elif not recipe.settings.plain:
        yield f"variables: OMP_NUM_THREADS and {len(environment.THREAD_VARIABLES) - 1} more like it (-v lists all)"
    yield from maps.note_lines(recipe.notes)
