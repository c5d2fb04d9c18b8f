"""`cpulaunch --dry-run`: show the plan and start nothing."""

import shlex
from collections.abc import Iterator

from cpulaunch.cli.base import open_root, show, show_json
from cpulaunch.cli.drawing import maps
from cpulaunch.console import printable
from cpulaunch.jobs import balancing
from cpulaunch.jobs.job import Asked, Prepared
from cpulaunch.jobs.libraries import speedups
from cpulaunch.jobs.prepare import prepare
from cpulaunch.planning import auto_count, variables


def show_plan(asked: Asked, as_json: bool) -> None:
    prepared = prepare(open_root(asked.settings.sysroot), asked)
    if as_json:
        show_json(prepared.document() | {"claims": maps.claim_documents(prepared.claims)})
    else:
        show("\n".join(_lines(prepared)))


def _lines(prepared: Prepared) -> Iterator[str]:
    rows = [("worker", "CPUs", "memory", "threads", "command")]
    for job in prepared.jobs:
        worker = job.worker
        if not job.start:
            command = "(not started here)"
        elif job.command:
            command = shlex.join(job.argv)
        else:
            command = shlex.join([*job.argv, "COMMAND"])
        memory = f"node {worker.memory_nodes}" if worker.memory_nodes else "any"
        rows.append((str(worker.rank), str(worker.cpus), memory, str(worker.threads), command))
    yield from maps.table(rows)
    yield ""
    yield from maps.plan_map(prepared.machine, prepared.plan)
    yield from maps.claim_lines(prepared.claims)
    if prepared.machine.memory:
        yield printable(f"memory: {prepared.machine.memory}")
    if prepared.asked.auto:
        bound = auto_count.bound(prepared.machine, prepared.request, len(prepared.jobs))
        yield f"{bound}; a launch takes fewer if memory is short"
    caveat = " (not tried: this is a dump)" if prepared.settings.sysroot else ""
    yield f"backend: {prepared.backend.name}{caveat}"
    yield from (f"{label}: {text}" for label, text in speedups.rows(prepared.speedups))
    if prepared.settings.logging.verbose:
        for job in prepared.jobs:
            yield f"\nvariables of worker {job.worker.rank}:"
            for name, value in job.changes.assign.items():
                yield printable(f"  {name}={shlex.quote(value)}")
    elif not prepared.settings.plain:
        yield f"variables: OMP_NUM_THREADS and {len(variables.THREAD_VARIABLES) - 1} more like it (-v lists all)"
    if prepared.balancer:
        yield printable(
            f"balancer: {prepared.balancer.program} on CPUs {balancing.cpus(prepared.plan)}, configured with:"
        )
        yield ""
        yield from (f"    {line}".rstrip() for line in prepared.balancer.configuration.splitlines())
    yield from maps.note_lines(prepared.notes)
