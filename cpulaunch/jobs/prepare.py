"""Turn a request into each worker's exact command and variables. Nothing here starts a worker."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

from cpulaunch.core.cpuset import CpuSet, NodeSet
from cpulaunch.core.model import MAX_PORT, Claim, Machine, Note, Plan, Request, Worker, refuse_warnings
from cpulaunch.errors import NotFoundError, UsageError
from cpulaunch.hook.protocol import LISTEN_FD, REDIRECT_PYTHON
from cpulaunch.host import executables, processes
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.jobs import backends, balancing, claiming, mirroring, placeholders, preload, python_hook
from cpulaunch.jobs.backends import Backend
from cpulaunch.jobs.job import Asked, Job, Prepared
from cpulaunch.jobs.libraries import hidden_cpus, malloc_and_openmp, speedups
from cpulaunch.jobs.outer_rank import read_own_part
from cpulaunch.jobs.settings import Settings
from cpulaunch.linux import endpoints
from cpulaunch.planning import auto_count, outer_launcher, sharing, variables
from cpulaunch.planning.allocator import allocate
from cpulaunch.planning.quota import declared_quota_variables
from cpulaunch.planning.variables import Changes


def caller_environment() -> dict[str, str]:
    """Return the environment as the caller passed it, without the LC_CTYPE that Python may have added."""
    environ = dict(os.environ)
    original = processes.environment(os.getpid())
    if original and "LC_CTYPE" in environ:
        del environ["LC_CTYPE"]
        if "LC_CTYPE" in original:
            environ["LC_CTYPE"] = original["LC_CTYPE"]
    return environ


def prepare(root: Sysroot, asked: Asked, *, to_start: bool = False) -> Prepared:
    """Read the machine, plan, choose the backend and write the jobs. `to_start` also takes CPUs and a port."""
    settings, inherited = asked.settings, caller_environment()
    environ = inherited | dict(settings.environment.env)
    machine, request = read_own_part(root, asked.request, inherited, settings)
    if request.auto:
        request = auto_count.with_most_workers(machine, request)
        asked = asked._replace(request=asked.request._replace(ninstances=request.ninstances))
    if REDIRECT_PYTHON in inherited:
        request = sharing.redirected(request)
    with claiming.turn(request, settings) if to_start else nullcontext(()) as claim_notes:
        claims = claiming.others(machine, settings)
        plan = _plan(machine, request, settings, claims)
        if to_start:
            claim_notes += claiming.hold(machine, request, plan, settings)
    settings = settings._replace(program=settings.program._replace(command=_under_python(settings, environ)))
    listen = settings.serving.listen
    if to_start and listen and listen.port == 0 and not listen.path:
        listen = listen._replace(port=endpoints.free_endpoints(listen, "--listen")[0].port)
        settings = settings._replace(serving=settings.serving._replace(listen=listen))

    started = [worker for worker in plan.workers if request.starts(worker.rank)]
    programs = {word for worker in started for word in _command(worker, plan, request, settings)[:1]}
    backend = backends.choose(machine, started, request.memory_policy, programs, settings, environ)
    notes = asked.notes + plan.notes + claim_notes + backend.notes
    if not settings.plain:
        given = dict(settings.environment.env)
        notes += tuple(variables.explain(started, inherited, settings.environment.keep_env, given))
    if settings.environment.hide_other_cpus:
        notes += tuple(hidden_cpus.notes(programs, environ))
    jobs = _jobs(machine, plan, request, settings, inherited, backend)
    notes += _mirror_notes(machine, settings, jobs)
    if settings.program.preload and settings.program.command and not settings.sysroot:
        forked = tuple(map(preload.forked, jobs))
        if obstacle := preload.obstacle(forked[0]):
            notes += (obstacle,)
        else:
            jobs = forked
    if request.strict:
        refuse_warnings(notes)
    if not settings.program.expand:
        notes += tuple(placeholders.unexpanded([*settings.program.command, *dict(settings.environment.env).values()]))
    balancer = balancing.balancer(settings, len(started), inherited) if settings.serving.haproxy_is_for else None
    return Prepared(asked.request, request, settings, inherited, machine, plan, backend, jobs, notes, balancer, claims)


def prepare_again(before: Prepared, machine: Machine, request: Request) -> Prepared:
    """Plan a running launch anew, with the backend that is already known to work."""
    claims = claiming.others(machine, before.settings)
    staying = [worker.cpus for worker in before.plan.workers] if claims or _has_avoided_other_launches(before) else []
    plan = _plan(machine, request, before.settings, claims, staying)
    jobs = _jobs(machine, plan, request, before.settings, before.inherited, before.backend)
    if before.forks:
        jobs = tuple(map(preload.forked, jobs))
    notes = plan.notes
    if before.mirrors:
        notes += tuple(mirroring.left_out(jobs))
    return before._replace(machine=machine, request=request, plan=plan, jobs=jobs, notes=notes)


def with_reload_variables(before: Prepared, added: tuple[tuple[str, str], ...]) -> Prepared:
    """Write the same plan's jobs anew, with these variables in place of those that earlier reloads have added."""
    wanted = before.settings.environment
    own = wanted.env[: len(wanted.env) - len(wanted.reload_env)]
    settings = before.settings._replace(environment=wanted._replace(env=own + added, reload_env=added))
    jobs = _jobs(before.machine, before.plan, before.request, settings, before.inherited, before.backend)
    return before._replace(settings=settings, jobs=tuple(map(preload.forked, jobs)) if before.forks else jobs)


def _mirror_notes(machine: Machine, settings: Settings, jobs: Sequence[Job]) -> tuple[Note, ...]:
    """Return the notes of `--mirror`. Refuse a wrong path on one node too, so that it shows before deployment."""
    if not (paths := settings.environment.mirror) or settings.sysroot:
        return ()
    for path in paths:
        mirroring.require(path)
    return tuple(mirroring.notes(paths, jobs)) if machine.has_several_nodes else ()


def _has_avoided_other_launches(prepared: Prepared) -> bool:
    """Tell whether a launch is on other cores than it would have taken alone."""
    alone = _plan(prepared.machine, prepared.request._replace(strict=False), prepared.settings)
    return alone.workers != prepared.plan.workers


def _plan(
    machine: Machine, request: Request, settings: Settings, claims: Sequence[Claim] = (), staying: Sequence[CpuSet] = ()
) -> Plan:
    plan = allocate(machine, request, claims, staying)
    base_port, count = settings.serving.base_port, _rank(plan.workers[-1], plan, request) + 1
    if base_port is not None and base_port + count - 1 > MAX_PORT:
        message = f"--base-port {base_port} leaves no port for the last of {count} workers"
        raise UsageError(message, f"use {MAX_PORT + 1 - count} or lower")
    if not settings.plain:
        return plan
    # Plain copies all run on whatever the user has left to the workers.
    idle = {reason: cpus for reason, cpus in plan.idle_reasons.items() if reason in ("not-selected", "reserved")}
    cpus = machine.allowed - plan._replace(idle_reasons=idle).idle
    workers = tuple(worker._replace(cpus=cpus, memory_nodes=NodeSet()) for worker in plan.workers)
    return Plan(workers, idle, machine.notes)


def _under_python(settings: Settings, environ: Mapping[str, str]) -> tuple[str, ...]:
    """Put Python in front of a script or a module."""
    program, command = settings.program, settings.program.command
    if not command or program.no_python:
        return command
    if program.module:
        command = ("-m", *command)
    if command[0] != "-m":
        if not command[0].endswith(".py"):
            return command
        if not (os.path.exists(command[0]) or program.expand or settings.sysroot):
            raise NotFoundError(f"script not found: {command[0]!r}", "check its spelling and the current folder")
    if program.python:
        return (program.python, "-u", *command)
    for python in "python", "python3":
        if executables.which(python, environ):
            return (python, "-u", *command)
    raise NotFoundError(f"there is no python on PATH to run {command[0]!r}", "name one with --python")


def _rank(worker: Worker, plan: Plan, request: Request) -> int:
    """Number workers across an outer launcher's ranks, so that their names, logs and ports stay distinct."""
    return request.outer_rank * len(plan.workers) + worker.rank


def _port(rank: int, settings: Settings) -> int | None:
    if settings.serving.base_port is not None:
        return settings.serving.base_port + rank
    return settings.serving.listen.port or None if settings.serving.listen else None


def _filled(texts: Sequence[str], worker: Worker, plan: Plan, request: Request, settings: Settings) -> tuple[str, ...]:
    if not settings.program.expand:
        return tuple(texts)
    rank, count = _rank(worker, plan, request), request.outer_ranks * len(plan.workers)
    port = "{port}" if settings.serving.has_private_ports else _port(rank, settings)  # Each start gets a new one.
    return tuple(placeholders.expand(text, worker._replace(rank=rank), count, port) for text in texts)


def _command(worker: Worker, plan: Plan, request: Request, settings: Settings) -> tuple[str, ...]:
    return _filled(settings.program.command, worker, plan, request, settings)


def _jobs(
    machine: Machine, plan: Plan, request: Request, settings: Settings, inherited: Mapping[str, str], backend: Backend
) -> tuple[Job, ...]:
    common = dict(settings.environment.env) | _common_variables(machine, settings, inherited)
    common |= declared_quota_variables(request)
    count = request.outer_ranks * len(plan.workers)
    jobs = []
    for worker in plan.workers:
        rank = _rank(worker, plan, request)
        values = _filled(list(common.values()), worker, plan, request, settings)
        given = dict(zip(common, values, strict=True))
        changes = _own_variables(worker._replace(rank=rank), count, settings, inherited, given)
        assign = changes.assign | given
        environ, command = {**inherited, **given}, _command(worker, plan, request, settings)
        node = None if settings.plain or backend.name == "none" else _one_of_several_nodes(machine, worker)
        onednn = speedups.onednn(machine, settings, environ).is_on
        assign |= python_hook.variables(settings, environ, variables.followers(changes), node, onednn)
        if settings.environment.mirror and node is not None:
            assign |= mirroring.variables(environ, executables.which(command[0], environ) if command else None, node)
        remove = tuple(name for name in changes.remove if name not in assign)
        job = Job(
            rank=rank,
            worker=worker,
            start=request.starts(worker.rank),
            port=_port(rank, settings),
            backend=backend.name,
            fenced=settings.pinning.confine == "fence",
            command=command,
            argv=(*backend.wrapper(worker.cpus, worker.memory_nodes), *command),
            changes=Changes(assign, remove),
            inherited=inherited,
            node=node,
        )
        jobs.append(job)
    return tuple(jobs)


def _one_of_several_nodes(machine: Machine, worker: Worker) -> int | None:
    nodes = machine.memory_near(worker.cpus) if machine.has_several_nodes else NodeSet()
    return min(nodes) if len(nodes) == 1 else None


def _own_variables(
    worker: Worker, count: int, settings: Settings, inherited: Mapping[str, str], given: Mapping[str, str]
) -> Changes:
    if settings.plain:
        assign, remove = {variables.RANK: str(worker.rank), variables.COUNT: str(count)}, []
    else:
        changes = variables.changes_for(worker, count, inherited, settings.environment.keep_env, given)
        assign, remove = changes.assign, list(changes.remove)
    if settings.serving.lent_address:
        assign |= {"LISTEN_FDS": "1", "UVICORN_FD": str(LISTEN_FD)}
    if settings.serving.listen:
        # LISTEN_PIDFDID identifies the launcher, so sd_listen_fds would give a worker no socket.
        remove += [name for name in ("LISTEN_FDS", "LISTEN_FDNAMES", "LISTEN_PIDFDID") if name in inherited]
    if settings.serving.base_port is not None:
        assign["PORT"] = str(_port(worker.rank, settings))
    return Changes(assign, tuple(remove))


def _common_variables(machine: Machine, settings: Settings, inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that are the same for all workers. They build on `--env`, and so come after it."""
    wanted, command = settings.environment, settings.program.command
    environ = {**inherited, **dict(wanted.env)}
    found = outer_launcher.spend((*wanted.option_variables, *outer_launcher.RANK_VARIABLES), inherited)
    if settings.map:
        # Answers that wait in a worker's buffer are lost when it crashes, which makes the line at fault slow to find.
        found["PYTHONUNBUFFERED"] = environ.get("PYTHONUNBUFFERED", "1")
    if settings.plain:
        return found | hidden_cpus.LIBRARY.removed_from(environ)
    program = executables.which(command[0], environ) if command else None
    found |= malloc_and_openmp.variables(wanted, environ, program)
    if speedups.huge_pages(machine, settings, environ).is_on:
        found |= speedups.huge_page_variables(environ | found)
    if wanted.hide_other_cpus:
        found |= hidden_cpus.LIBRARY.variables(environ | found, program)
    if settings.program.preload:
        # ONNX Runtime's telemetry starts a thread and opens a database at import, and neither survives a fork.
        found["ORT_DISABLE_TELEMETRY"] = environ.get("ORT_DISABLE_TELEMETRY", "1")
    return found
