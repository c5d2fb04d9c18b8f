"""Run cpulaunch in place of `python -m torch.backends.xeon.run_cpu`, whose name TorchServe hard-codes."""

from __future__ import annotations

import os
import sys

from . import protocol

_MODULES = b"torch.backends.xeon.run_cpu", b"intel_extension_for_pytorch.cpu.launch"


def redirect() -> None:
    """Exec cpulaunch if this interpreter was asked for one of the old launchers."""
    try:
        # While site runs, sys.argv is "-m" and the module's arguments, without the module's name.
        with open("/proc/self/cmdline", "rb") as file:
            module = file.read().split(b"\0")[-len(sys.argv) - 1]
        if module.endswith(_MODULES):
            launcher = os.environ[protocol.REDIRECT_PYTHON]
            os.execv(launcher, [launcher, "-m", "cpulaunch", "--python", sys.executable, *sys.argv[1:]])
    except OSError as error:
        print(f"cpulaunch: warning: cannot redirect to cpulaunch ({error})", file=sys.stderr)
