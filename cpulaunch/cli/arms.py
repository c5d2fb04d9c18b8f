"""Make arms from launch options, checking each as a launch would before anything is measured."""

import os
from collections.abc import Iterable, Sequence

import click

from cpulaunch.bench.results import Arm
from cpulaunch.cli import compat, launch, options
from cpulaunch.cli.base import Option, invocation
from cpulaunch.cli.request import given_options, read_launch
from cpulaunch.core.model import Note
from cpulaunch.errors import UsageError
from cpulaunch.host import executables
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.runtime.recipe import Recipe, prepare

# A trial reads the workers' output itself, and a restart would hide a failure.
_NOT_IN_TRIALS = "--restart", "--max-restarts", "--log-dir", "--log-path", "--log-file-prefix", "--prefix"
_ABOUT_THE_REPORT = "--quiet", "--verbose"
# What plain copies go without. They keep the count, the ports, and the CPUs that the workers may use.
_TUNING = {
    *("--threads", "--confine", "--memory-allocator", "--omp-runtime", "--backend", "--multi-task-manager"),
    *("--enable-tcmalloc", "--enable-jemalloc", "--benchmark", "--plain"),
}


def launch_parameters() -> list[Option]:
    return [*options.launch_options(hidden=True), *compat.compat_options()]


class ArmMaker:
    """Holds the launch options that were given, as flags, whether they came as flags or as variables."""

    def __init__(self, context: click.Context) -> None:
        self._command: tuple[str, ...] = context.params["command"]
        if not self._command:
            raise UsageError("no command to measure", f"try `{context.info_name} -n 2 -- python work.py`")
        self.asked = read_launch(context)
        self._given = {
            option.flag: _words(option, context.params[option.name or ""]) for option in given_options(context)
        }
        for parameter in launch.command.params:
            if isinstance(parameter, Option) and parameter.variable:
                os.environ.pop(parameter.variable, None)
        # The trials' launcher has to choose the same Python for a script as this one would.
        python = invocation().python
        self._python = ("--python", python) if python else ()
        self.base = self.recipe(self.shared)
        executables.require(
            self.base.job(min(self.base.ranks)).command[0], {**os.environ, **dict(self.base.settings.env)}
        )

    def words(self, flags: Iterable[str]) -> tuple[str, ...]:
        return tuple(word for flag in flags for word in self._given.get(flag, ()))

    @property
    def as_given(self) -> tuple[str, ...]:
        return self.words(flag for flag in self._given if flag not in _ABOUT_THE_REPORT)

    @property
    def shared(self) -> tuple[str, ...]:
        return self.words(flag for flag in self._given if flag not in _NOT_IN_TRIALS + _ABOUT_THE_REPORT)

    @property
    def plain(self) -> tuple[str, ...]:
        unwanted = {*_TUNING, *_NOT_IN_TRIALS, *_ABOUT_THE_REPORT}
        return *self.words(flag for flag in self._given if flag not in unwanted), "--plain"

    @property
    def notes(self) -> list[Note]:
        unused = ", ".join(flag for flag in _NOT_IN_TRIALS if flag in self._given)
        return [*self.base.notes, *([Note("not-in-trials", f"trials run without {unused}")] if unused else [])]

    def recipe(self, words: Sequence[str]) -> Recipe:
        if not {"-h", "--help"}.isdisjoint(words):
            raise UsageError("an arm cannot use --help", "see cpulaunch --help for the launch options")
        arguments = [*self._python, *words, "--", *self._command]
        with launch.command.make_context("cpulaunch", arguments, obj=invocation()) as context:
            unfit = (*_NOT_IN_TRIALS, *_ABOUT_THE_REPORT, "--dry-run", "--json", "--sysroot")
            if refused := [option.flag for option in given_options(context) if option.flag in unfit]:
                raise UsageError(f"an arm cannot use {refused[0]}", "leave it out")
            if context.params["command"] != self._command or context.params["version"]:
                raise UsageError("an arm holds something other than launch options", "write it like fast='--threads 2'")
            return prepare(Sysroot(), *read_launch(context))

    def arm(self, name: str, words: Sequence[str]) -> tuple[Arm, object]:
        """Return an arm, and a value that is equal for arms that would run the same."""
        recipe = self.recipe(words)
        pinned, settings = recipe.binding.backend != "none", recipe.settings
        jobs = [recipe.job(rank) for rank in sorted(recipe.ranks)]
        effect = [(job.argv, job.changes.apply(recipe.inherited), pinned and job.worker.cpus) for job in jobs]
        return Arm(name, (*self._python, *words), recipe.document()), (
            effect,
            settings.confine or "watch",
            settings.listen,
        )


def _words(option: Option, value: object) -> list[str]:
    if value is True:
        return [option.flag]
    if isinstance(value, tuple) and option.multiple:
        return [word for name, text in value for word in (option.flag, f"{name}={text}")]
    return [option.flag, str(value)]
