"""Runs at the start of every Python worker, because cpulaunch puts this folder on PYTHONPATH.

The worker's Python may be 3.8 and need not have cpulaunch. This file may have to be compiled at every start, so it
stays small: the patches are in other files, each read only when one of its modules is imported.
"""

import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

_HERE = os.path.dirname(__file__)
_LISTEN_FD = 3

# The file that patches each module, what is lost if it cannot, and the remedy.
_POOL = "pools.py", "size the pool of", "set its thread count in the program"
_PORT = "ports.py", "share a port through", "use --base-port"
_POOL_PATCHES = {"onnxruntime": _POOL, "duckdb": _POOL, "torch": _POOL}
_PORT_PATCHES = {"socket": _PORT, "gevent._socket3": _PORT}


def _warn(message: str) -> None:
    if sys.stderr:
        sys.stderr.write(f"cpulaunch: warning: {message}\n")


def _helper(name: str) -> "dict[str, Any]":
    """Run a file of this folder, without putting its name among the program's modules."""
    path = os.path.join(_HERE, name)
    namespace: dict[str, Any] = {"__name__": "cpulaunch_hook", "warn": _warn, "helper": _helper}
    with open(path, "rb") as source:
        exec(compile(source.read(), path, "exec"), namespace)
    return namespace


class _PatchFinder:
    """Finds nothing itself, but has a few modules patched as soon as they are loaded."""

    def __init__(self) -> None:
        self.patches: dict[str, tuple[str, str, str]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name not in self.patches or name in self._finding:
            return None
        self._finding.add(name)
        try:
            patched_spec = _helper("after_import.py")["patched_spec"]
            spec: ModuleSpec | None = patched_spec(name, path, target, lambda module: self.patch(name, module))
            return spec
        except Exception as error:
            self._complain(name, error)
            return None
        finally:
            self._finding.remove(name)

    def patch(self, name: str, module: object) -> None:
        try:
            _helper(self.patches[name][0])["PATCHES"][name](module)
        except Exception as error:
            self._complain(name, error)

    def _complain(self, name: str, error: Exception) -> None:
        _, task, remedy = self.patches[name]
        _warn(f"cannot {task} {name} ({error!r}); {remedy}")


def _finder() -> "Any":
    """Return the one finder. `pin` runs this file a second time, so its class is known by name."""
    for finder in sys.meta_path:
        if type(finder).__name__ == _PatchFinder.__name__:
            return finder
    sys.meta_path.insert(0, _PatchFinder())
    return sys.meta_path[0]


def size_pools() -> None:
    _finder().patches.update(_POOL_PATCHES)


def _borrow_sockets() -> None:
    finder = _finder()
    finder.patches.update(_PORT_PATCHES)
    for name in _PORT_PATCHES.keys() & sys.modules.keys():
        finder.patch(name, sys.modules[name])


def _correct_listen_variables() -> None:
    """Behind a wrapper that does not exec, LISTEN_PID names the wrapper, and fd 3 may have been closed."""
    try:
        has_socket = stat.S_ISSOCK(os.fstat(_LISTEN_FD).st_mode)
    except OSError:
        has_socket = False
    if has_socket:
        os.environ["LISTEN_PID"] = str(os.getpid())
    elif os.environ.get("UVICORN_FD") == str(_LISTEN_FD):
        del os.environ["UVICORN_FD"]


def _run_the_users_sitecustomize() -> None:
    """Python runs only the first on its path."""
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


def _main() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    if "CPULAUNCH_REDIRECT_PYTHON" in os.environ and getattr(sys, "argv", [])[:1] == ["-m"]:
        _helper("redirect.py")["redirect"]()
    if "CPULAUNCH_WORKER_THREADS" in os.environ:
        size_pools()
    if "CPULAUNCH_WORKER_SOCKETS" in os.environ:
        _borrow_sockets()
        if "LISTEN_FDS" in os.environ and not os.environ["CPULAUNCH_WORKER_SOCKETS"].endswith(" 0"):
            _correct_listen_variables()
    _run_the_users_sitecustomize()


if __name__ == "sitecustomize":
    _main()
