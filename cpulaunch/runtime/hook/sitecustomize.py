"""Runs at the start of every Python worker, because cpulaunch puts this folder on PYTHONPATH.

The worker's Python may be 3.8 and need not have cpulaunch. This file may have to be compiled at every start, so it
stays small: the patches are in a second file, read only when one of their libraries is imported.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

_HERE = os.path.dirname(__file__)


def _helper(name: str) -> "dict[str, Any]":
    path = os.path.join(_HERE, name)
    namespace: dict[str, Any] = {"__name__": "cpulaunch_hook"}
    with open(path, "rb") as source:
        exec(compile(source.read(), path, "exec"), namespace)
    return namespace


class _PoolFinder:
    """Finds nothing itself, but has a few libraries patched as soon as they are loaded."""

    busy = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name not in ("onnxruntime", "duckdb", "torch") or self.busy:
            return None
        self.busy = True
        try:
            spec: ModuleSpec | None = _helper("pools.py")["patched_spec"](name, path, target)
            return spec
        except Exception:
            return None  # The ordinary import goes ahead, and reports its own errors.
        finally:
            self.busy = False


def watch_imports() -> None:
    if not any(type(finder).__name__ == _PoolFinder.__name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, _PoolFinder())


def _main() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    if "CPULAUNCH_REDIRECT_PYTHON" in os.environ and getattr(sys, "argv", [])[:1] == ["-m"]:
        _helper("redirect.py")["redirect"]()
    if "CPULAUNCH_WORKER_THREADS" in os.environ:
        watch_imports()
    # Python runs only the first sitecustomize on its path, so the user's own is ours to run.
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _main()
