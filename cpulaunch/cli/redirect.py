"""`cpulaunch redirect`."""

import os
import sys

from cpulaunch.cli.base import Command, Values, command_argument, invocation
from cpulaunch.errors import UsageError
from cpulaunch.hook import protocol
from cpulaunch.host import executables
from cpulaunch.jobs import python_hook
from cpulaunch.jobs.prepare import caller_environment


def run(values: Values) -> int:
    """Run COMMAND so that, anywhere below it, `python -m torch.backends.xeon.run_cpu` starts cpulaunch.

    This is for TorchServe, which hard-codes that name. COMMAND itself is not pinned, and no package is edited.
    """
    if not values["command"]:
        raise UsageError("no command to run", "try `cpulaunch redirect -- torchserve --start`")
    environ = caller_environment()
    environ |= {"PYTHONPATH": python_hook.path_with_hook(environ), protocol.REDIRECT_PYTHON: sys.executable}
    program = executables.require(values["command"][0], environ)
    invocation().caller.restore_for_exec()
    os.execve(program, values["command"], environ)


command = Command("redirect", run, [command_argument()])
