"""Patch a module as soon as the program has imported it, and no sooner.

The module that holds a patch is imported only then too, so that its own imports do not precede the program's.
"""

import sys

from . import worker
from .followers import follow_openmp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any, Iterable

    Patch = tuple[str, str, str]

# Each names the hook's module whose PATCHES has the functions, what is lost if one fails, and the remedy.
POOLS = "pools", "size the pool of", "set its thread count in the program"
PORTS = "sockets.ports", "share a port through", "use --base-port"
CLIENTS = "sockets.clients", "show the addresses of clients through", "--balance connections does not need this"
KEEP_ALIVE = "sockets.keep_alive", "close keep-alive connections gracefully in", "--balance requests does it instead"
GRPC_CALLS = "sockets.grpc_calls", "finish calls at a stop in", "have the program call server.stop at TERM"
WEIGHTS = "weights.sessions", "share the weights of", "each worker keeps a copy of its own"
MATMUL = "matmul.activation", "use oneDNN for the matrix products of", "--matmul default turns oneDNN off"
SEEDS = "preload.seeds", "give each worker its own seed in", "drop --preload"
CHILDREN = "children", "pass the hook on through", "--no-python-hook turns the hook off"
# Importing one of these may load a library that prefers its own variable to OMP_NUM_THREADS.
_READ_FOLLOWERS = "numpy", "torch", "numexpr"

_patches: "dict[str, list[Patch]]" = {}  # by the name of the module to patch


class _PatchFinder:
    """An import finder that leaves the search to the other finders, and wraps the loader of each module to patch."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name in _READ_FOLLOWERS and worker.settings.followers:
            try:
                follow_openmp()
            except Exception as error:
                _warn_of_failure(POOLS, name, error)
        if name not in _patches or name in self._finding:
            return None
        self._finding.add(name)
        try:
            for finder in sys.meta_path:
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _PatchLoader(name, spec)  # type: ignore[assignment]
                    return spec
        except Exception as error:
            _warn_of_failure(_patches[name][0], name, error)
        finally:
            self._finding.remove(name)
        return None


class _PatchLoader:
    """A loader that puts the real loader back, has it run the module, and then applies the module's patches."""

    def __init__(self, name: str, spec: "Any") -> None:
        self._name, self._spec, self._real = name, spec, spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: "Any") -> None:
        self._spec.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        for patch in _patches[self._name]:
            _apply(patch, self._name, module)


_finder = _PatchFinder()


def _apply(patch: "Patch", name: str, module: object) -> None:
    try:
        __import__(patch[0], globals(), fromlist=["PATCHES"], level=1).PATCHES[name](module)
    except Exception as error:
        _warn_of_failure(patch, name, error)


def _warn_of_failure(patch: "Patch", name: str, error: Exception) -> None:
    _, task, remedy = patch
    worker.warn(f"cannot {task} {name} ({error!r}); {remedy}")


def arrange(patch: "Patch", names: "Iterable[str]", if_loaded: bool = True) -> None:
    """Patch each named module when it is imported. With `if_loaded`, patch one that is already loaded at once."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    for name in names:
        patches = _patches.setdefault(name, [])
        if patch not in patches:
            patches.append(patch)
            if if_loaded and name in sys.modules:
                _apply(patch, name, sys.modules[name])
