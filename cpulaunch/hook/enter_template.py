"""Hand this Python over to the preload package. Whatever goes wrong, the template must not run the program."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# Both are from start.py.
helper: Callable[[str], dict[str, Any]] = globals()["helper"]
warn: Callable[[str], None] = globals()["warn"]

_PACKAGE = "cpulaunch_preload"
_FAILED = 125


def enter() -> None:
    """The variable holds the descriptor of the launcher's channel, or in a trial, the launcher's pid."""
    kind, _, number = os.environ.pop("CPULAUNCH_WORKER_TEMPLATE").partition(" ")
    if kind == "trial":
        os._exit(0 if os.getppid() == int(number) else _FAILED)
    loaded_at_start = set(sys.modules)
    try:
        package = sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
        package.__path__ = [os.path.join(os.path.dirname(__file__), "preload")]
        template = __import__(f"{_PACKAGE}.template", fromlist=["run"])
        template.run(int(number), loaded_at_start, helper("cache.py")["private_folder"])
        if os.environ.get("CPULAUNCH_WORKER_SOCKETS"):
            helper("ports.py")["greet_after_fork"]()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        warn(f"--preload failed with {error!r}; start without it")
        os._exit(_FAILED)
