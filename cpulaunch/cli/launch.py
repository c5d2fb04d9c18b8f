"""`cpulaunch [OPTIONS] -- COMMAND`: the main job."""

import click

from cpulaunch import __version__
from cpulaunch.cli import compat, options
from cpulaunch.cli.base import Command, Option, Values, command_argument, invocation, open_root, show, show_json
from cpulaunch.cli.request import read_launch
from cpulaunch.errors import UsageError
from cpulaunch.runtime.launch import launch
from cpulaunch.runtime.recipe import prepare

_EPILOG = """\
Verbs, in first position only (each has its own --help):
  topology  Show the machine and what limits it.
  doctor    Check limits, backends, variables and libraries.
  ps        Show running workers and what slows them.
  scale     Change the number of workers of a running launch.
  bench     Compare ways to launch a command.
  tune      Find the fastest workers x threads for a command.
  redirect  Run TorchServe so that it launches through cpulaunch.

Examples:
  cpulaunch --ninstances 4 -- python serve.py
  cpulaunch --ncores-per-instance 4 --dry-run
  cpulaunch -n 4 --listen :8000 --restart on-failure -- uvicorn app:app

Every option also reads CPULAUNCH_<OPTION>, such as CPULAUNCH_NINSTANCES=8.
The flags of torch's run_cpu and of ipexrun work too.
Completion: eval "$(_CPULAUNCH_COMPLETE=bash_source cpulaunch)", or zsh_source, or fish_source.
"""


def run(values: Values) -> int:
    """Start N copies of COMMAND, each on its own physical cores, with thread counts to match."""
    if values["version"]:
        show(f"cpulaunch {__version__}")
        return 0
    request, settings, notes = read_launch(click.get_current_context())
    if values["dry_run"]:
        from cpulaunch.cli import dry_run

        invocation().inherited.release()
        recipe = prepare(open_root(settings.sysroot), request, settings, notes)
        if values["json"]:
            show_json(recipe.document())
        else:
            show("\n".join(dry_run.lines(recipe)))
        return 0
    for flag, used in ("--json", values["json"]), ("--sysroot", settings.sysroot):
        if used:
            raise UsageError(f"{flag} is for showing a plan, not for launching", "add --dry-run")
    if not settings.command:
        raise UsageError("no command to launch", "try `cpulaunch -n 2 -- python serve.py`, or --help")
    return launch(prepare(open_root(None), request, settings, notes), request, invocation().inherited)


command = Command(
    "cpulaunch",
    run,
    [
        *options.launch_options(),
        *compat.compat_options(),
        options.build(("--dry-run", None, "Show the plan and start nothing.")),
        options.build(("--json", None, "With --dry-run, print JSON.")),
        options.sysroot_option(),
        Option("--version", is_flag=True, help="Show the version."),
        command_argument(),
    ],
    epilog=_EPILOG,
)
