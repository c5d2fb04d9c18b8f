"""`cpulaunch scale`."""

import click

from cpulaunch.cli import running, types
from cpulaunch.cli.base import Command, Values
from cpulaunch.core.model import MAX_WORKERS


def run(values: Values) -> int:
    """Change the number of workers of a running launch, and wait until that is done.

    A worker whose CPUs and threads stay the same is left alone, and the others are replaced in turn. If a new worker
    does not become ready, the old ones keep running and the exit status is 125. Ctrl-C cancels the change.
    """
    return running.change(values["pid"], {"scale": values["count"]})


command = Command(
    "scale", run, [running.pid_option(), click.Argument(["count"], type=types.Whole("n", 1, MAX_WORKERS), metavar="N")]
)
