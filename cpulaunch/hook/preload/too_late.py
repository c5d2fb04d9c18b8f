"""Warn when a worker prepares for an import that its template has made already, as by setting HF_HOME."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import os
import socket
import sys
from importlib.machinery import PathFinder
from typing import Any, Callable, Iterator

from ..worker import warn
from .libraries import READ_NATIVELY
from .program import Import


@contextlib.contextmanager
def recording() -> Iterator[set[str]]:
    """Collect the variables that are asked for by name, and those that a new library's native code may have read."""
    names: set[str] = set()
    environ_class: Any = type(os.environ)
    real_get, new_libraries = environ_class.__getitem__, READ_NATIVELY.keys() - sys.modules.keys()

    def get(environ: Any, name: Any) -> Any:
        if isinstance(name, (str, bytes)) and sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):
            names.add(os.fsdecode(name))
        return real_get(environ, name)

    environ_class.__getitem__ = get
    try:
        yield names
    finally:
        environ_class.__getitem__ = real_get
        names.update(*(READ_NATIVELY[library] for library in new_libraries & sys.modules.keys()))


class FirstImports:
    """Checks a worker's first import of each preloaded module. `reads` lists those in the order of their loading."""

    def __init__(self, reads: dict[str, set[str]]) -> None:
        self._pending = reads
        self._environ = dict(os.environ)
        self._said: set[str] = set()

    def watch(self) -> None:
        """Wrap the import functions. A finder would not do, since a loaded module reaches none."""
        self._wrap(builtins, "__import__")
        self._wrap(importlib, "import_module")

    def _wrap(self, owner: Any, attribute: str) -> None:
        original: Callable[..., Any] = getattr(owner, attribute)

        @functools.wraps(original)
        def watched(name: str, *args: Any, **kwargs: Any) -> Any:
            is_relative = args[3] if len(args) > 3 else kwargs.get("level")
            if self._pending and isinstance(name, str) and not is_relative:
                for module in Import(name).modules:
                    self._check(module)
            if not self._pending and getattr(owner, attribute) is watched:
                setattr(owner, attribute, original)
            return original(name, *args, **kwargs)

        setattr(owner, attribute, watched)

    def _check(self, module: str) -> None:
        pending = list(self._pending.items())
        if self._pending.pop(module, None) is None:
            return
        # The module may rest on any that the template imported before it.
        position = [name for name, _ in pending].index(module)
        reads = {name for _, names in pending[: position + 1] for name in names}
        changed = sorted({name for name, _ in os.environ.items() ^ self._environ.items()})
        names = [name for name in changed if name in reads or f"{name.partition('_')[0]}_*" in reads]
        if names:
            self._warn(module, f"sets {', '.join(names)}", "set that with --env instead")
        if socket.socket.__module__.startswith(("gevent", "eventlet")):
            self._warn(module, "patches for gevent or eventlet", "drop --preload")
        loggers = dict(sys.modules["logging"].root.manager.loggerDict) if "logging" in sys.modules else {}
        if any(Import(name).package == module and getattr(one, "disabled", False) for name, one in loggers.items()):
            self._warn(module, "disables the existing loggers", "set disable_existing_loggers to false")
        found = None if "." in module else PathFinder.find_spec(module)
        loaded = getattr(sys.modules.get(module), "__file__", None)
        if found and found.origin and loaded and os.path.realpath(found.origin) != os.path.realpath(loaded):
            self._warn(module, f"puts {found.origin} on its path", "set PYTHONPATH instead")

    def _warn(self, module: str, action: str, remedy: str) -> None:
        if action not in self._said:
            self._said.add(action)
            warn(f"the program {action} too late, since --preload has imported {module} already; {remedy}")
