"""`cpulaunch [OPTIONS] -- COMMAND`: the main job."""

import click

from cpulaunch import __version__
from cpulaunch.cli.base import Command, Option, Values, command_argument, invocation, show
from cpulaunch.cli.drawing import dry_run
from cpulaunch.cli.launch_options import compat, options
from cpulaunch.cli.launch_options.request import interpret, read_given
from cpulaunch.console import Console
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.jobs.job import Asked
from cpulaunch.jobs.prepare import prepare
from cpulaunch.launch import launch

# What `-h` shows.
_COMMON_OPTIONS = (
    *("--ninstances", "--ncores-per-instance", "--core-list", "--threads", "--env", "--dry-run"),
    *("--listen", "--base-port", "--restart", "--health", "--request", "--prefix", "--quiet"),
)
_SHORT_EPILOG = """\
Example:  cpulaunch --ninstances 4 -- python serve.py
Verbs:    map, topology, doctor, ps, scale, reload, status, bench, tune, redirect
--help shows every option.
"""
_EPILOG = """\
Verbs, in first position only (each has its own --help):
  map       Spread the lines of a file over the workers, and keep their answers in order.
  topology  Show the machine and what limits it.
  doctor    Check limits, backends, variables and libraries.
  ps        Show running workers and what slows them.
  scale     Change the number of workers of a running launch.
  reload    Replace every worker of a running launch in turn.
  status    Exit 0 if every worker of a running launch serves.
  bench     Compare ways to launch a command.
  tune      Find the fastest workers x threads for a command.
  redirect  Run TorchServe so that it launches through cpulaunch.

Examples:
  cpulaunch --ninstances 4 -- python serve.py
  cpulaunch --ncores-per-instance 4 --dry-run
  cpulaunch -n 4 --listen :8000 --restart on-failure -- uvicorn app:app

Every option also reads CPULAUNCH_<OPTION>, such as CPULAUNCH_NINSTANCES=8.
The flags of torch's run_cpu work too, and most of ipexrun's.
Completion: eval "$(_CPULAUNCH_COMPLETE=bash_source cpulaunch)", or zsh_source, or fish_source.
"""


def run(values: Values) -> int:
    """Start N copies of COMMAND, each on its own physical cores, with thread counts to match."""
    if values["version"]:
        show(f"cpulaunch {__version__}")
        return 0
    return start(interpret(read_given(click.get_current_context())), values)


def start(asked: Asked, values: Values) -> int:
    """Run a launch and return its exit status, or with `--dry-run` show its plan."""
    if values["dry_run"]:
        invocation().caller.release()
        dry_run.show_plan(asked, as_json=values["json"])
        return 0
    for flag, used in ("--json", values["json"]), ("--sysroot", asked.settings.sysroot):
        if used:
            raise UsageError(f"{flag} is for showing a plan, not for launching", "add --dry-run")
    if not asked.settings.program.command:
        raise UsageError("no command to launch", "try `cpulaunch -n 2 -- python serve.py`, or -h")
    try:
        return launch(prepare(Sysroot(), asked, to_start=True), invocation().caller).status
    except CpulaunchError as error:
        if asked.settings.logging.log_format == "text":
            raise
        Console(log_format=asked.settings.logging.log_format).error(str(error))
        return error.exit_code


def _short_help(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    """Print the common options and exit, if `-h` was given."""
    if not wanted or context.resilient_parsing:
        return
    by_flag = {param.flag: param for param in command.params if isinstance(param, Option)}
    common = [by_flag[flag].get_help_record(context) for flag in _COMMON_OPTIONS]
    formatter = context.make_formatter()
    command.format_usage(context, formatter)
    command.format_help_text(context, formatter)
    with formatter.section("Common options"):
        formatter.write_dl([record for record in common if record])
    show(f"{formatter.getvalue()}\n{_SHORT_EPILOG}".rstrip())
    context.exit()


command = Command(
    "cpulaunch",
    run,
    [
        *options.launch_options(),
        *compat.compat_options(),
        *options.plan_options(),
        Option("--version", is_flag=True, help="Show the version."),
        click.Option(["-h"], is_flag=True, is_eager=True, callback=_short_help, help="Show the common options only."),
        command_argument(),
    ],
    epilog=_EPILOG,
)
