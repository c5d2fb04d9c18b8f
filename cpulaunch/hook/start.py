"""Arrange the patches that the launcher's variables ask for.

This file may have to be compiled at every start, so it stays small: the patches are in other files, each read only
when one of its modules is imported.
"""

import os
import stat
import sys
from _frozen_importlib_external import SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any, Iterable

_HERE = os.path.dirname(__file__)
_LISTEN_FD = 3

# The file that patches a module, what is lost if it cannot, and the remedy.
_POOL = "pools.py", "size the pool of", "set its thread count in the program"
_PORT = "ports.py", "share a port through", "use --base-port"
_MALLOC = "malloc.py", "tune malloc for", "--memory-allocator default does without"
_WEIGHTS = "weights.py", "share the weights of", "each worker keeps a copy of its own"
_CHILDREN = "children.py", "pass the hook on through", "--no-python-hook does without"
# Importing one of these may load a library that prefers its own variable to OMP_NUM_THREADS.
_READ_FOLLOWERS = "numpy", "torch", "numexpr"


def _warn(message: str) -> None:
    """Write as the launcher's `-q` and `--log-format` ask. No helper does it, since one may be what failed."""
    style, line = os.environ.get("CPULAUNCH_WORKER_LOG"), f"cpulaunch: warning: {message}"
    if style == "json":
        import json
        from datetime import datetime, timezone

        time = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        rank = int(os.environ.get("CPULAUNCH_WORKER_RANK", "0"))
        line = json.dumps({"time": time, "level": "warning", "event": "hook", "rank": rank, "message": message})
    if sys.stderr and style != "quiet":
        sys.stderr.write(f"{line}\n")


# What every helper finds in its globals.
_GIVEN = {"__name__": "cpulaunch_hook", "warn": _warn, "shared": {}}


def _helper(name: str) -> "dict[str, Any]":
    """Run a file of this folder, without putting its name among the program's modules."""
    path = os.path.join(_HERE, name)
    namespace: dict[str, Any] = {**_GIVEN, "__file__": path, "helper": _helper}
    code: Any = SourceFileLoader(name, path).get_code(name)
    exec(code, namespace)
    return namespace


class _PatchFinder:
    """Finds nothing itself, but has a few modules patched as soon as they are loaded."""

    def __init__(self) -> None:
        self.patches: dict[str, list[tuple[str, str, str]]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name in _READ_FOLLOWERS and os.environ.get("CPULAUNCH_WORKER_FOLLOWERS"):
            _follow_openmp(name)
        if name not in self.patches or name in self._finding:
            return None
        self._finding.add(name)
        try:
            patched_spec = _helper("after_import.py")["patched_spec"]
            spec: ModuleSpec | None = patched_spec(name, path, target, lambda module: self._patch_all(name, module))
            return spec
        except Exception as error:
            _complain(self.patches[name][0], name, error)
            return None
        finally:
            self._finding.remove(name)

    def _patch_all(self, name: str, module: object) -> None:
        for patch in self.patches[name]:
            _apply(patch, name, module)


def _follow_openmp(name: str) -> None:
    try:
        _helper("followers.py")["follow_openmp"]()
    except Exception as error:
        _complain(_POOL, name, error)


def _apply(patch: "tuple[str, str, str]", name: str, module: object) -> None:
    try:
        _helper(patch[0])["PATCHES"][name](module)
    except Exception as error:
        _complain(patch, name, error)


def _complain(patch: "tuple[str, str, str]", name: str, error: Exception) -> None:
    _, task, remedy = patch
    _warn(f"cannot {task} {name} ({error!r}); {remedy}")


def _finder() -> "Any":
    """Return the one finder. `pin` runs this file a second time, so its class is known by name."""
    for finder in sys.meta_path:
        if type(finder).__name__ == _PatchFinder.__name__:
            return finder
    sys.meta_path.insert(0, _PatchFinder())
    return sys.meta_path[0]


def _arrange(patch: "tuple[str, str, str]", names: "Iterable[str]", if_loaded: bool = True) -> None:
    """Patch each module when it is imported, or with `if_loaded`, now if it has been."""
    for name in names:
        patches = _finder().patches.setdefault(name, [])
        if patch not in patches:
            patches.append(patch)
            if if_loaded and name in sys.modules:
                _apply(patch, name, sys.modules[name])


def size_pools() -> None:
    _arrange(_POOL, ["onnxruntime", "duckdb", "torch"], if_loaded=False)  # Their pools may be running.
    _arrange(_POOL, ["numba", "openvino", "llama_cpp", "llama_cpp.server.settings"])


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


def stay_first() -> None:
    """The user's sitecustomize may have put its folder first again, for this program's children."""
    if not os.environ.get("PYTHONPATH", _HERE).startswith(_HERE):
        _helper("children.py")["restore_order"]()


def _watch_exec(name: str) -> None:
    """`os` is always loaded, so its patch is read only at an exec. The other exec functions call these two."""
    original = getattr(os, name)

    def execute(*args: "Any", **kwargs: "Any") -> None:
        try:
            restoring = _helper("children.py")["execute"]
        except OSError:  # The program has changed its user or its root, as wrappers do before an exec.
            original(*args, **kwargs)
        else:
            restoring(original, *args, **kwargs)

    execute.__name__ = execute.__qualname__ = name
    execute.__module__, execute.__doc__ = "os", original.__doc__  # pickle finds it by these names.
    if original in os.supports_fd:
        os.supports_fd.add(execute)
    setattr(os, name, execute)


def start() -> None:
    if "CPULAUNCH_REDIRECT_PYTHON" in os.environ and getattr(sys, "argv", [])[:1] == ["-m"]:
        _helper("redirect.py")["redirect"]()
    if "CPULAUNCH_WORKER_THREADS" in os.environ:
        size_pools()
    if os.environ.get("CPULAUNCH_WORKER_CACHE"):
        _arrange(_WEIGHTS, ["onnxruntime"])
    if os.environ.get("CPULAUNCH_WORKER_MALLOC"):
        _arrange(_MALLOC, ["ctypes", "torch"])
    if "CPULAUNCH_WORKER_SOCKETS" in os.environ:
        _arrange(_PORT, ["socket", "gevent._socket3", "uvicorn", "flask", "aiohttp.web", "http.server"])
        if "LISTEN_FDS" in os.environ and os.environ["CPULAUNCH_WORKER_SOCKETS"].split()[-1:] not in ([], ["0"]):
            _correct_listen_variables()
    _arrange(_CHILDREN, ["subprocess"])
    _watch_exec("execv")
    _watch_exec("execve")


def be_a_template() -> None:
    _helper("enter_template.py")["enter"]()
