"""Arrange the patches that the settings ask for.

This file may have to be compiled at every start, so it stays small: the patches are in other modules, each imported
only when the program imports something that it patches.
"""

import os
import stat
import sys

from . import protocol, worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any, Iterable

# The module that has the patches, what is lost if one fails, and the remedy.
_POOL = "pools", "size the pool of", "set its thread count in the program"
_PORT = "ports", "share a port through", "use --base-port"
_CLIENTS = "clients", "show the addresses of clients through", "--balance connections does without"
_WEIGHTS = "weights", "share the weights of", "each worker keeps a copy of its own"
_KEEP_ALIVE = "keep_alive", "end keep-alive gently in", "--balance requests does it instead"
_SEEDS = "preload.seeds", "give each worker its own seed in", "drop --preload"
_CHILDREN = "children", "pass the hook on through", "--no-python-hook does without"
# Importing one of these may load a library that prefers its own variable to OMP_NUM_THREADS.
_READ_FOLLOWERS = "numpy", "torch", "numexpr"


class _PatchFinder:
    """Finds nothing itself, but has a few modules patched as soon as they are loaded."""

    def __init__(self) -> None:
        self.patches: dict[str, list[tuple[str, str, str]]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name in _READ_FOLLOWERS and worker.settings.followers:
            _follow_openmp(name)
        if name not in self.patches or name in self._finding:
            return None
        self._finding.add(name)
        try:
            from .after_import import patched_spec

            return patched_spec(name, path, target, lambda module: self._patch_all(name, module))
        except Exception as error:
            _complain(self.patches[name][0], name, error)
            return None
        finally:
            self._finding.remove(name)

    def _patch_all(self, name: str, module: object) -> None:
        for patch in self.patches[name]:
            _apply(patch, name, module)


_finder = _PatchFinder()


def _follow_openmp(name: str) -> None:
    try:
        from .followers import follow_openmp

        follow_openmp()
    except Exception as error:
        _complain(_POOL, name, error)


def _apply(patch: "tuple[str, str, str]", name: str, module: object) -> None:
    try:
        __import__(f"{__package__}.{patch[0]}", fromlist=["PATCHES"]).PATCHES[name](module)
    except Exception as error:
        _complain(patch, name, error)


def _complain(patch: "tuple[str, str, str]", name: str, error: Exception) -> None:
    _, task, remedy = patch
    worker.warn(f"cannot {task} {name} ({error!r}); {remedy}")


def _arrange(patch: "tuple[str, str, str]", names: "Iterable[str]", if_loaded: bool = True) -> None:
    """Patch each module when it is imported, or with `if_loaded`, now if it has been."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    for name in names:
        patches = _finder.patches.setdefault(name, [])
        if patch not in patches:
            patches.append(patch)
            if if_loaded and name in sys.modules:
                _apply(patch, name, sys.modules[name])


def size_pools() -> None:
    """Size the pools that read no variable. `cpulaunch.pin` calls this too."""
    worker.read_settings()
    _arrange(_POOL, ["onnxruntime", "duckdb", "torch"], if_loaded=False)  # Their pools may be running.
    _arrange(_POOL, ["numba", "joblib._parallel_backends", "openvino", "llama_cpp", "llama_cpp.server.settings"])


def watch_seeds() -> None:
    """A template has to know which generators its imports give a seed."""
    _arrange(_SEEDS, ["random", "numpy.random", "torch"])


def _correct_listen_variables() -> None:
    """Behind a wrapper that does not exec, LISTEN_PID names the wrapper, and fd 3 may have been closed."""
    try:
        has_socket = stat.S_ISSOCK(os.fstat(protocol.LISTEN_FD).st_mode)
    except OSError:
        has_socket = False
    if has_socket:
        os.environ["LISTEN_PID"] = str(os.getpid())
    elif os.environ.get("UVICORN_FD") == str(protocol.LISTEN_FD):
        del os.environ["UVICORN_FD"]


def stay_first() -> None:
    """The user's sitecustomize may have put its folder first again, for this program's children."""
    if not os.environ.get("PYTHONPATH", __file__).startswith(os.path.dirname(__file__)):
        from .children import restore_order

        restore_order()


def _watch_exec(name: str) -> None:
    """`os` is always loaded, so its patch is read only at an exec. The other exec functions call these two."""
    original = getattr(os, name)

    def execute(*args: "Any", **kwargs: "Any") -> None:
        try:
            from .children import execute as restoring
        except (ImportError, OSError):  # The program has changed its user or its root, as wrappers do before an exec.
            original(*args, **kwargs)
        else:
            restoring(original, *args, **kwargs)

    execute.__name__ = execute.__qualname__ = name
    execute.__module__, execute.__doc__ = "os", original.__doc__  # pickle finds it by these names.
    if original in os.supports_fd:
        os.supports_fd.add(execute)
    setattr(os, name, execute)


def start() -> None:
    """In a template this returns in each forked worker, whose Python then runs the program as usual."""
    worker.read_settings()
    settings = worker.settings
    if protocol.REDIRECT_PYTHON in os.environ and getattr(sys, "argv", [])[:1] == ["-m"]:
        from .redirect import redirect

        redirect()
    if "CPULAUNCH_WORKER_THREADS" in os.environ:
        size_pools()
    if settings.cache:
        _arrange(_WEIGHTS, ["onnxruntime"])
    if settings.launcher or settings.template_channel:
        _arrange(_PORT, ["socket", "gevent._socket3"])
        _arrange(_KEEP_ALIVE, ["uvicorn"])
    if settings.private_port or settings.template_channel:
        _arrange(_CLIENTS, ["socket", "gevent._socket3"])
    if (settings.listen_port or settings.listen_path) and "LISTEN_FDS" in os.environ:
        _correct_listen_variables()
    _arrange(_CHILDREN, ["subprocess"])
    _watch_exec("execv")
    _watch_exec("execve")
    if settings.template_channel or settings.trial_of:
        from .enter_template import enter

        enter()
