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
        worker = job.worker
        if worker.rank not in started:
            command = "(not started here)"
        elif job.command:
            command = shlex.join(job.argv)
        else:
            command = shlex.join([*job.argv, "COMMAND"])
        memory = f"node {worker.memory_nodes}" if worker.memory_nodes else "any"
        rows.append((str(worker.rank), str(worker.cpus), memory, str(worker.threads), command))
    yield from maps.table(rows)
    yield ""
    yield from maps.plan_map(recipe.machine, recipe.plan)
    caveat = " (not tried: this is a dump)" if recipe.settings.sysroot else ""
    yield f"backend: {recipe.binding.backend}{caveat}"
    if recipe.settings.verbose:
        for job in jobs:
            yield f"\nvariables of worker {job.worker.rank}:"
            for name, value in job.changes.assign.items():
                yield printable(f"  {name}={shlex.quote(value)}")
    elif not recipe.settings.plain:
        yield f"variables: OMP_NUM_THREADS and {len(environment.THREAD_VARIABLES) - 1} more like it (-v lists all)"
    yield from maps.note_lines(recipe.notes)
