"""Turn a request into each worker's exact command and variables. Nothing here starts a worker."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from cpulaunch.core import environment, outer
from cpulaunch.core.allocator import allocate
from cpulaunch.core.cpuset import NodeSet
from cpulaunch.core.expansion import expand
from cpulaunch.core.model import Machine, Note, Plan, Request, Worker, counted, refuse_warnings
from cpulaunch.errors import NotFoundError, UsageError
from cpulaunch.host import executables, processes
from cpulaunch.host.share import read_share
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.runtime import binding, tuning
from cpulaunch.runtime.settings import Settings

PLAN_SCHEMA = 1
LISTEN_FD = 3
MAX_PORT = 65535


class Job(NamedTuple):
    """All that it takes to start one worker."""

    worker: Worker
    command: tuple[str, ...]  # the user's part of argv
    argv: tuple[str, ...]
    changes: environment.Changes


class Recipe(NamedTuple):
    """A plan, made ready to run."""

    machine: Machine
    request: Request
    settings: Settings
    inherited: Mapping[str, str]
    plan: Plan
    binding: binding.Binding
    shared_variables: Mapping[str, str]
    notes: tuple[Note, ...]

    @property
    def ranks(self) -> frozenset[int]:
        """The ranks that this launcher starts."""
        return frozenset(self.request.ranks or range(len(self.plan.workers)))

    def job(self, rank: int) -> Job:
        settings, worker = self.settings, self.plan.workers[rank]
        # Under an outer launcher, workers are numbered across its ranks, so that names and ports stay distinct.
        (index, launches), size = self.request.share, len(self.plan.workers)
        named, count = worker._replace(rank=index * size + rank), launches * size
        if settings.plain:
            changes = environment.Changes({environment.RANK: str(named.rank), environment.COUNT: str(count)}, ())
        else:
            changes = environment.changes_for(named, count, self.inherited, settings.keep_env)
        assign, port = changes.assign, None
        if settings.listen:
            port = settings.listen[1]
            assign |= {"LISTEN_FDS": "1", "UVICORN_FD": str(LISTEN_FD)}
        if settings.base_port is not None:
            port = settings.base_port + rank
            assign["PORT"] = str(port)

        def filled(text: str) -> str:
            return expand(text, named, count, port) if settings.expand else text

        assign |= {name: filled(value) for name, value in settings.env}
        assign |= {name: filled(value) for name, value in self.shared_variables.items()}
        command = tuple(map(filled, settings.command))
        remove = tuple(name for name in changes.remove if name not in assign)
        argv = (*self.binding.wrapper(worker.cpus, worker.memory_nodes), *command)
        return Job(worker, command, argv, environment.Changes(assign, remove))

    def replanned(self, machine: Machine, request: Request) -> "Recipe":
        """Plan again, with the backend that is already known to work."""
        plan = _plan(machine, request, self.settings)
        return self._replace(machine=machine, request=request, plan=plan, notes=plan.notes)

    def document(self) -> dict[str, Any]:
        """Return the plan as `--dry-run --json` prints it. `env` holds only what the launcher sets."""
        started = self.ranks
        workers = [
            {
                "rank": job.worker.rank,
                "cpus": list(job.worker.cpus),
                "memory_nodes": list(job.worker.memory_nodes),
                "threads": job.worker.threads,
                "argv": list(job.argv),
                "env": job.changes.assign,
                "unset": list(job.changes.remove),
                "start": job.worker.rank in started,
            }
            for job in map(self.job, range(len(self.plan.workers)))
        ]
        return {
            "schema": PLAN_SCHEMA,
            "backend": self.binding.backend,
            "idle": list(self.plan.idle),
            "idle_reasons": {reason: list(cpus) for reason, cpus in self.plan.idle_reasons.items()},
            "notes": [note._asdict() for note in self.notes],
            "workers": workers,
        }

    def summary(self, rank: int) -> str:
        """Describe one worker in a line."""
        worker = self.plan.workers[rank]
        if self.settings.plain:
            return f"worker {rank}: a plain copy on CPUs {worker.cpus}"
        parts = [f"CPUs {worker.cpus}" if self.binding.backend != "none" else "not pinned"]
        parts.append(counted(worker.threads, "thread"))
        if self.binding.backend == "numactl" and worker.memory_nodes:
            parts.append(f"memory node {worker.memory_nodes}")
        if self.settings.base_port is not None:
            parts.append(f"port {self.settings.base_port + rank}")
        return f"worker {rank}: {', '.join(parts)} ({self.binding.backend})"


def caller_environment() -> dict[str, str]:
    """Return the environment as the caller passed it, without the LC_CTYPE that Python may have added."""
    environ = dict(os.environ)
    if "LC_CTYPE" in environ and (original := processes.environment(os.getpid())):
        del environ["LC_CTYPE"]
        environ |= {name: value for name, value in original.items() if name == "LC_CTYPE"}
    return environ


def prepare(root: Sysroot, request: Request, settings: Settings, notes: tuple[Note, ...] = ()) -> Recipe:
    """Read the machine, plan, and choose the backend."""
    inherited = caller_environment()
    environ = inherited | dict(settings.env)
    machine, request = read_share(root, request, inherited, not settings.no_outer_launcher)
    if settings.base_port is not None and request.share[0]:
        earlier_workers = request.share[0] * len(allocate(machine, request).workers)
        settings = settings._replace(base_port=settings.base_port + earlier_workers)
    plan = _plan(machine, request, settings)
    settings = settings._replace(command=under_python(settings, environ))

    started = [plan.workers[rank] for rank in request.ranks or range(len(plan.workers))]
    chosen = binding.choose(machine, started, request.memory_policy, settings, environ)
    notes += plan.notes + chosen.notes
    shared = outer.spend((*settings.option_variables, *outer.RANK_VARIABLES), inherited)
    if not settings.plain:
        program = executables.which(settings.command[0], environ) if settings.command else None
        shared |= tuning.variables(settings, environ, program)
        notes += tuple(environment.explain(started, inherited, settings.keep_env, [name for name, _ in settings.env]))
    elif settings.lends_sockets:
        shared["PYTHONPATH"] = tuning.with_hook(environ)
    if request.strict:
        refuse_warnings(notes)
    return Recipe(machine, request, settings, inherited, plan, chosen, shared, notes)


def _plan(machine: Machine, request: Request, settings: Settings) -> Plan:
    plan = allocate(machine, request)
    highest = MAX_PORT + 1 - len(plan.workers)
    if settings.base_port is not None and settings.base_port > highest:
        message = f"--base-port {settings.base_port} leaves no port for the last of {len(plan.workers)} workers"
        raise UsageError(message, f"use {highest} or lower")
    if not settings.plain:
        return plan
    # Plain copies all share what the user has left to the workers.
    idle = {reason: cpus for reason, cpus in plan.idle_reasons.items() if reason in ("not-selected", "reserved")}
    cpus = machine.allowed - plan._replace(idle_reasons=idle).idle
    return Plan(
        tuple(worker._replace(cpus=cpus, memory_nodes=NodeSet()) for worker in plan.workers), idle, machine.notes
    )


def under_python(settings: Settings, environ: Mapping[str, str]) -> tuple[str, ...]:
    """Put Python in front of a script or a module."""
    command = ("-m", *settings.command) if settings.module and settings.command else settings.command
    if not command or settings.no_python or not (command[0] == "-m" or command[0].endswith(".py")):
        return command
    if command[0] != "-m" and not (os.path.exists(command[0]) or settings.expand or settings.sysroot):
        raise NotFoundError(f"script not found: {command[0]!r}", "check its spelling and the current folder")
    python = settings.python or next((name for name in ("python", "python3") if executables.which(name, environ)), None)
    if python is None:
        raise NotFoundError(f"there is no python on PATH to run {command[0]!r}", "name one with --python")
    return (python, "-u", *command)
