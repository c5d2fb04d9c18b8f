"""What `prepare` decides: each worker's job, and the launch that they make up."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from cpulaunch.core.model import Claim, Machine, Note, Plan, Request, Worker, counted
from cpulaunch.jobs import balancing, placeholders
from cpulaunch.jobs.backends import Backend
from cpulaunch.jobs.libraries import speedups
from cpulaunch.jobs.python_command import PythonCommand
from cpulaunch.jobs.settings import Settings
from cpulaunch.planning.variables import Changes

PLAN_SCHEMA = 1


class Job(NamedTuple):
    """All that it takes to start one worker. Only a private port is filled in later."""

    rank: int  # counted across an outer launcher's ranks, unlike `worker.rank`, which is its place in this plan
    worker: Worker
    start: bool  # false for the workers that --rank leaves to other launches
    port: int | None
    backend: str
    fenced: bool
    command: tuple[str, ...]  # the user's part of argv
    argv: tuple[str, ...]
    changes: Changes
    inherited: Mapping[str, str]
    node: int | None = None  # if it is pinned to one of several
    # Both are set if the worker is to be forked. Jobs that one template can serve have an equal `template`.
    python: PythonCommand | None = None
    template: Hashable = None

    @property
    def environ(self) -> dict[str, str]:
        return self.changes.apply(self.inherited)

    @property
    def pinned(self) -> bool:
        return self.backend != "none"

    def on_port(self, port: int) -> "Job":
        def filled(texts: Iterable[str]) -> tuple[str, ...]:
            return tuple(placeholders.fill(text, port=port) for text in texts)

        assign = dict(zip(self.changes.assign, filled(self.changes.assign.values()), strict=True))
        return self._replace(
            port=port,
            command=filled(self.command),
            argv=filled(self.argv),
            changes=self.changes._replace(assign=assign),
            python=self.python and self.python._replace(arguments=filled(self.python.arguments)),
        )


class Asked(NamedTuple):
    """A launch as the user asked for it, with any notes about the options themselves."""

    request: Request
    settings: Settings
    notes: tuple[Note, ...] = ()


class Prepared(NamedTuple):
    """A launch that is ready to run."""

    asked: Request
    request: Request  # `asked`, cut down to what an outer launcher leaves to this one
    settings: Settings
    inherited: Mapping[str, str]
    machine: Machine
    plan: Plan
    backend: Backend
    jobs: tuple[Job, ...]
    notes: tuple[Note, ...]
    balancer: balancing.Balancer | None = None
    claims: tuple[Claim, ...] = ()  # of the other launches, when this one was first planned

    @property
    def started(self) -> dict[int, Job]:
        """The jobs that this launcher starts, by rank."""
        return {job.rank: job for job in self.jobs if job.start}

    @property
    def forks(self) -> bool:
        return self.jobs[0].python is not None

    @property
    def mirrors(self) -> bool:
        return bool(self.settings.environment.mirror) and self.machine.has_several_nodes

    @property
    def has_outer_launcher(self) -> bool:
        return self.request.outer_ranks > 1 or self.request.ranks != self.asked.ranks

    @property
    def speedups(self) -> dict[str, speedups.Decision]:
        """What `--matmul` and `--huge-pages` come to in this launch."""
        return speedups.decide(self.machine, self.settings, {**self.inherited, **dict(self.settings.environment.env)})

    def document(self) -> dict[str, Any]:
        """Return the plan as `--dry-run --json` prints it. `env` holds only what the launcher sets."""
        workers = [
            {
                "rank": job.worker.rank,
                "cpus": list(job.worker.cpus),
                "memory_nodes": list(job.worker.memory_nodes),
                "threads": job.worker.threads,
                "argv": list(job.argv),
                "env": job.changes.assign,
                "unset": list(job.changes.remove),
                "start": job.start,
            }
            for job in self.jobs
        ]
        document = {
            "schema": PLAN_SCHEMA,
            "backend": self.backend.name,
            "idle": list(self.plan.idle),
            "idle_reasons": {reason: list(cpus) for reason, cpus in self.plan.idle_reasons.items()},
            "notes": [note._asdict() for note in self.notes],
            "workers": workers,
            "memory": self.machine.memory and self.machine.memory._asdict(),
            "speedups": speedups.document(self.speedups),
        }
        if self.balancer:
            document["balancer"] = {**self.balancer._asdict(), "cpus": list(balancing.cpus(self.plan))}
        return document

    def summary(self, job: Job) -> str:
        """Describe one worker in a line."""
        worker = job.worker
        if self.settings.plain:
            return f"worker {job.rank}: a plain copy on CPUs {worker.cpus}"
        parts = [f"CPUs {worker.cpus}" if job.pinned else "not pinned", counted(worker.threads, "thread")]
        if job.backend == "numactl" and worker.memory_nodes:
            parts.append(f"memory node {worker.memory_nodes}")
        if self.settings.serving.base_port is not None:
            parts.append(f"port {job.port}")
        return f"worker {job.rank}: {', '.join(parts)} ({job.backend})"
