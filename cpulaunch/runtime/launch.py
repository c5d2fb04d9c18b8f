"""Run a recipe: in place of this process where that is enough, and otherwise under a supervisor."""

import os
import shlex

from cpulaunch.core.model import Note, Request
from cpulaunch.host import executables
from cpulaunch.runtime import signals
from cpulaunch.runtime.console import Console
from cpulaunch.runtime.recipe import Recipe
from cpulaunch.runtime.spawn import become


def launch(recipe: Recipe, asked: Request, inherited: signals.Inherited) -> int:
    """Start the workers and return the exit status. After an exec in place it does not return."""
    settings, ranks = recipe.settings, sorted(recipe.ranks)
    environ = {**recipe.inherited, **dict(settings.env)}
    for program in {recipe.job(rank).command[0] for rank in (ranks if settings.expand else ranks[:1])}:
        path = executables.require(program, environ)
        if recipe.binding.backend in ("numactl", "taskset") and executables.is_foreign(path):
            # If the kernel refused it, those tools would hand it to a shell.
            message = f"{path!r} is not built for this machine, so it is pinned by system call, with no memory policy"
            notes = (*recipe.notes, Note("foreign-program", message, "check the image's architecture", warning=True))
            recipe = recipe._replace(binding=recipe.binding._replace(backend="syscall"), notes=notes)
    if settings.confine == "fence":
        from cpulaunch.runtime import fence

        fence.require()
    if len(ranks) == 1 and not settings.needs_supervisor and os.getpid() != 1:
        _announce(recipe, Console(settings.quiet))
        become(recipe, recipe.job(ranks[0]), inherited)

    from cpulaunch.runtime.supervisor import Supervisor  # An exec in place need not load it.

    supervisor = Supervisor(recipe, asked, inherited)
    _announce(supervisor.recipe, supervisor.console)
    return supervisor.run()


def _announce(recipe: Recipe, console: Console) -> None:
    console.notes(recipe.notes)
    if recipe.settings.listen:
        console.say(f"listening on {recipe.settings.listen}")
    for rank in sorted(recipe.ranks):
        console.say(recipe.summary(rank))
        if recipe.settings.verbose:
            job = recipe.job(rank)
            for name, value in job.changes.assign.items():
                console.say(f"  {name}={shlex.quote(value)}")
            console.say(f"  {shlex.join(job.argv)}")
