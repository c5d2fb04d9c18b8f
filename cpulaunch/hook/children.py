"""Keep the hook first on the PYTHONPATH of the programs that this one starts.

A wrapper such as opentelemetry-instrument puts a sitecustomize of its own in front, and Python runs only the first.
Ours runs the next one, so in this order both run.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_BOOT = os.path.join(os.path.dirname(__file__), "boot")


def _reordered(environ: Any) -> str | None:
    """Return PYTHONPATH with the hook first, or None if nothing hides the hook or the program has dropped it."""
    path = environ.get("PYTHONPATH") if isinstance(environ, (dict, type(os.environ))) else None
    if not isinstance(path, str):
        return None
    entries = path.split(":")
    if _BOOT not in entries:
        return None
    for entry in entries[: entries.index(_BOOT)]:
        stem = os.path.join(entry, "sitecustomize")
        if any(os.path.exists(stem + ending) for ending in (".py", ".pyc", "/__init__.py")):
            return ":".join([_BOOT, *(other for other in entries if other != _BOOT)])
    return None


def restore_order() -> None:
    path = _reordered(os.environ)
    if path:
        os.environ["PYTHONPATH"] = path


def _in_order(environ: Any) -> Any:
    """Return a child's variables with the hook first. For None, which means this process's own, reorder those."""
    if environ is None:
        restore_order()
        return None
    path = _reordered(environ)
    return {**environ, "PYTHONPATH": path} if path else environ


def execute(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Call `os.execv` or `os.execve` with the hook first on the new program's PYTHONPATH."""
    if len(args) == 3:
        args = *args[:2], _in_order(args[2])
    elif "env" in kwargs:
        kwargs["env"] = _in_order(kwargs["env"])
    else:
        restore_order()
    original(*args, **kwargs)


def _patch_subprocess(module: Any) -> None:
    import functools

    original = module.Popen.__init__

    @functools.wraps(original)
    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        environ = _in_order(kwargs.get("env"))
        if environ is not None:
            kwargs["env"] = environ
        original(self, *args, **kwargs)

    module.Popen.__init__ = start


PATCHES = {"subprocess": _patch_subprocess}
