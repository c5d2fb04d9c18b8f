"""`cpulaunch reload`."""

from cpulaunch.cli import running
from cpulaunch.cli.base import Command, Values


def run(values: Values) -> int:
    """Replace every worker of a running launch in turn, as for a new model, and wait until the new ones serve.

    If one does not, the old workers go on and the status is 125.
    """
    return running.change(values["pid"], {"ask": "reload"})


command = Command("reload", run, [running.pid_option()])
