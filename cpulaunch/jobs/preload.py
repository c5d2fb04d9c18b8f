"""`--preload`: decide whether workers can be forked, and which of them may come from the same template."""

import os
import re
from collections.abc import Mapping

from cpulaunch.core.model import Note
from cpulaunch.hook import protocol
from cpulaunch.host import executables, processes
from cpulaunch.jobs import placeholders, python_command
from cpulaunch.jobs.job import Job
from cpulaunch.jobs.settings import Settings
from cpulaunch.linux import trial_run
from cpulaunch.planning import variables

# With one of these, OpenMP works out as it is loaded which CPU each of its threads will take.
_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
# Native code reads these, where no template can see it happen.
_READ_NATIVELY = re.compile(
    r"(LD|MALLOC|GLIBC|TCMALLOC|PYTHON|OMP|GOMP|KMP|MKL|OPENBLAS|BLIS|DNNL|ONEDNN|ATEN|TORCH|ORT|TF|XLA|CUDA|RAYON).*"
)
_NAMES_CODE = re.compile(r".*\.py|.*:[A-Za-z_].*")


def cannot_fork(cause: str, remedy: str) -> Note:
    return Note("not-preloaded", f"--preload cannot fork the workers, since {cause}", remedy, warning=True)


def obstacle(job: Job) -> Note | None:
    """Return why this job's workers must start the ordinary way, as far as can be told before a template runs."""
    environ = job.environ
    bindings = [name for name in variables.harmful(environ, job.worker.threads) if name in _BINDING_VARIABLES]
    if not executables.which(job.command[0], environ):
        return None  # The launch itself reports the missing program.
    if job.python is None:
        cause = f"{job.command[0]!r} is neither Python with a program, nor a script for Python"
        hint = "start Python itself, with --env for what a wrapper would set"
    elif job.python.kind == "code" and placeholders.names_a_port([job.python.target]) and job.port:
        cause, hint = "their code differs in its {port}", "pass {port} as an argument instead"
    elif bindings:
        cause, hint = f"{bindings[0]} would bind them all to the same CPUs", "unset it"
    elif not processes.can_be_listed():
        cause, hint = "without /proc cpulaunch cannot tell whether a fork is safe", "mount /proc"
    elif not _loads_the_hook(job.python.interpreter, environ):
        cause = f"{' '.join(job.python.interpreter)!r} does not load the worker hook in its own process"
        hint = "name a Python of 3.8 or later, without -I, -E or -S"
    else:
        return None
    return cannot_fork(cause, hint)


def _loads_the_hook(interpreter: tuple[str, ...], environ: Mapping[str, str]) -> bool:
    """Tell whether an interpreter loads the hook. A template that did not would run the program itself."""
    trial = {**environ, protocol.VARIABLE: protocol.Settings(trial_of=os.getpid()).encode()}
    try:
        return trial_run.running([*interpreter, "-c", "raise SystemExit(1)"], trial).outcome()[0] is None
    except OSError:
        return False


def _personal_variables(settings: Settings) -> list[str]:
    """Name the variables that a template must do without, because they differ from worker to worker."""
    names = [variables.RANK, variables.COUNT, variables.CPUS]
    if settings.serving.base_port is not None:
        names.append("PORT")
    if settings.program.expand:
        names += [name for name, value in settings.environment.env if "{" in value and not _shapes_a_template(name)]
    return names


def _shapes_a_template(name: str) -> bool:
    return name in variables.VARIABLES or bool(_READ_NATIVELY.fullmatch(name))


def forked(job: Job) -> Job:
    """Return the job as one to be forked, if its command is Python."""
    worker, python = job.worker, python_command.read(job.command, job.environ)
    if python is None:
        return job
    code = python._replace(arguments=tuple(filter(_NAMES_CODE.fullmatch, python.arguments)))
    shaping = frozenset((name, value) for name, value in job.changes.assign.items() if _shapes_a_template(name))
    return job._replace(
        python=python, template=(job.node, worker.memory_nodes, worker.threads, len(worker.cpus), code, shaping)
    )


def brief(job: Job, settings: Settings) -> protocol.Brief:
    assert job.python
    words = [word.partition("=")[2] if word.startswith("-") else word for word in job.python.arguments]
    return protocol.Brief(
        kind=job.python.kind,
        target=job.python.target,
        apps=list(filter(_NAMES_CODE.fullmatch, words)),
        modules=list(settings.program.preload_module),
        personal=_personal_variables(settings),
        bindings=[name for name in _BINDING_VARIABLES if name not in job.environ],
    )
