"""Make arms from launch options, checking each as a launch would before anything is measured."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import click

from cpulaunch.bench.results import Arm, without_values
from cpulaunch.bench.trial.checkouts import Checkout, inside, require_own_python
from cpulaunch.bench.trial.trial import Launch
from cpulaunch.cli import launch
from cpulaunch.cli.base import Option, Values, flag_of, invocation
from cpulaunch.cli.launch_options import compat, http_request, options
from cpulaunch.cli.launch_options.request import REPEATED, Given, interpret, read_given
from cpulaunch.core.model import Note
from cpulaunch.errors import UsageError
from cpulaunch.host import executables
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.jobs import placeholders
from cpulaunch.jobs.job import Asked, Prepared
from cpulaunch.jobs.prepare import prepare
from cpulaunch.jobs.settings import MapFiles
from cpulaunch.planning import variables

# A trial reads the workers' output itself, and a restart would hide a failure.
_NOT_IN_TRIALS = "restart", "max_restarts", "log_dir", "log_path", "log_file_prefix", "prefix", "direct_output"
_ABOUT_THE_REPORT = "quiet", "verbose"
_NOT_IN_ARMS = *_NOT_IN_TRIALS, *_ABOUT_THE_REPORT, "dry_run", "json", "sysroot", *http_request.NAMES
# Plain copies keep the count, the ports, and the CPUs that the workers may use.
_NOT_IN_PLAIN_COPIES = (
    *("threads", "confine", "hide_other_cpus", "preload", "preload_module", "backend", "multi_task_manager"),
    *("memory_allocator", "omp_runtime", "enable_tcmalloc", "enable_jemalloc", "benchmark", "mirror"),
    *("matmul", "huge_pages"),
)
_FOR_PEERS = "health", "ready_after", "ready_timeout", "grace"
# Any other variable may build on a value of the user's, as PYTHONPATH does.
_COMPUTED = {variables.RANK, variables.COUNT, variables.CPUS, variables.THREADS, *variables.VARIABLES}


def launch_parameters() -> list[Option]:
    """Return the launch options, but for `--request` and its parts, which here say what to measure."""
    own = [option for option in options.launch_options(hidden=True) if option.name not in http_request.NAMES]
    return [*own, *compat.compat_options()]


def parse_options(words: Sequence[str]) -> Values:
    """Read launch options that were written out, as in `--arm`."""
    if "-h" in words or "--help" in words:
        raise UsageError("an arm cannot use --help", "see cpulaunch --help for the launch options")
    with launch.command.make_context("cpulaunch", list(words), obj=invocation()) as context:
        given = read_given(context)
        if given.command or context.params["version"]:
            raise UsageError("an arm holds something other than launch options", "write it like fast='--threads 2'")
    for name in _NOT_IN_ARMS:
        if name in given.flags:
            raise UsageError(f"an arm cannot use {flag_of(name)}", "leave it out")
    return given.flags


def as_words(given: Given) -> tuple[str, ...]:
    """Write options as a user would, for reports and for the command that `tune` prints."""
    words = []
    for name, value in given.values.items():
        if value is True:
            words.append(flag_of(name))
        elif name in REPEATED:
            for one in value:
                words += [flag_of(name), "=".join(one) if name == "env" else one]
        else:
            words += [flag_of(name), str(value)]
    return tuple(words)


def require_program(prepared: Prepared, checkout: Checkout | None = None) -> None:
    first_job = next(iter(prepared.started.values()))
    with inside(checkout):
        executables.require(first_job.command[0], first_job.environ)
        if checkout:
            require_own_python(checkout, first_job.command)


def _stored_notes(prepared: Prepared) -> Iterator[Note]:
    """Yield the notes without the inherited values that some of them quote."""
    for note in prepared.notes:
        for name in prepared.inherited.keys() & {*variables.VARIABLES, *variables.HARMFUL_VARIABLES}:
            note = note._replace(message=note.message.replace(f"{name}={prepared.inherited[name][:40]}", name))
        yield note


def _stored_plan(prepared: Prepared) -> dict[str, Any]:
    """Return the plan with the name of each variable, and only the values that the launcher computed."""
    plan = prepared._replace(notes=tuple(_stored_notes(prepared))).document()
    del plan["memory"]  # Free memory changes from moment to moment, and does not describe the arm.
    shown = _COMPUTED - dict(prepared.settings.environment.env).keys()
    for worker in plan["workers"]:
        worker["env"] = {name: value if name in shown else None for name, value in worker["env"].items()}
    return plan


def _map_files(path: str) -> MapFiles:
    """Return the files for trials of `map`, whose answers are thrown away."""
    if not (os.path.isfile(path) and os.path.getsize(path)):
        hint = "name a regular file with one input on each line, since each trial reads it again"
        raise UsageError(f"--input {path!r} is not a file with lines", hint)
    return MapFiles(os.path.abspath(path), os.devnull, resume=False)


def _asked(given: Given, checkout: Checkout | None, map_files: MapFiles | None) -> Asked:
    """Return the launch that the options ask for. In a checkout, it uses that checkout's paths and Python."""
    if map_files and (others := given.flags.keys() - {option.name for option in options.batch_options()}):
        raise UsageError(f"--input measures `cpulaunch map`, which has no {flag_of(min(others))}", "leave that out")
    if checkout:
        env = [(name, checkout.moved(value)) for name, value in given.values.get("env", ())]
        given = given.without(["env"]).plus({"python": given.values.get("python"), "env": env})
        given = given._replace(command=tuple(map(checkout.moved, given.command)))
    asked = interpret(given)
    return asked._replace(settings=asked.settings._replace(map=map_files))


class ArmMaker:
    """This makes arms from the given launch options, and keeps each arm's launch in `launches`."""

    def __init__(self, context: click.Context, *, searches_count: bool = False) -> None:
        given = read_given(context)
        if searches_count and given.values.get("ninstances") == "auto":
            given = given.without(["ninstances"])
        if not given.command:
            raise UsageError("no command to measure", f"try `{context.info_name} -n 2 -- python work.py`")
        self.asked = interpret(given)
        self._map_files = None if context.params["input"] is None else _map_files(context.params["input"])
        self.as_given = given.without(_ABOUT_THE_REPORT)
        self.common = self.as_given.without(_NOT_IN_TRIALS)
        self.plain = self.common.without(_NOT_IN_PLAIN_COPIES).plus({"plain": True})
        self.launches: dict[str, Launch] = {}
        self.base = self.prepared(self.common)
        if context.params.get("against_ref") is None:  # Otherwise --setup may yet install it.
            require_program(self.base)

    @property
    def notes(self) -> list[Note]:
        notes = list(_stored_notes(self.base))
        if unused := [flag_of(name) for name in _NOT_IN_TRIALS if name in self.as_given.values]:
            notes.append(Note("not-in-trials", f"trials run without {', '.join(unused)}"))
        return notes

    def prepared(self, given: Given, checkout: Checkout | None = None) -> Prepared:
        with inside(checkout):
            return prepare(Sysroot(), _asked(given, checkout, self._map_files))

    def peer(self, name: str, command: str) -> Arm:
        """Return an arm that runs a shell command as one plain worker, to be watched and stopped like any arm."""
        listen = self.asked.settings.serving.listen
        if placeholders.names_a_port([command]) and not (listen and listen.port):
            raise UsageError("{port} in --peer has no value", "give --listen a port other than 0")
        flags = {name: value for name, value in self.common.values.items() if name in _FOR_PEERS}
        words = "sh", "-c", placeholders.fill(command, port=listen.port) if listen else command
        given = Given(flags | {"plain": True, "ninstances": 1, "no_outer_launcher": True}, {}, words, ())
        arm = self.arm(name, given)[0]
        return arm._replace(options=(), peer=command, peer_jobs=len(self.base.started))

    def arm(self, name: str, given: Given, checkout: Checkout | None = None) -> tuple[Arm, object]:
        """Return an arm, and a value that is equal for arms that would run the same."""
        prepared = self.prepared(given, checkout)
        # A trial must run the count that its result names, so `auto` may not lower it.
        asked = _asked(given, checkout, self._map_files)._replace(request=prepared.asked._replace(auto=False))
        self.launches[name] = Launch(asked, checkout)
        workers = [(job.argv, job.environ, job.pinned and job.worker.cpus) for job in prepared.started.values()]
        settings = prepared.settings
        confine = settings.pinning.confine or "watch"
        mirrored = prepared.mirrors and settings.environment.mirror
        effect = workers, confine, settings.serving, settings.policy, settings.program.preload_module, mirrored
        python = invocation().python
        if python and not checkout and "python" not in given.values:
            given = given.plus({"python": python})
        return Arm(name, without_values(as_words(given)), _stored_plan(prepared)), effect
