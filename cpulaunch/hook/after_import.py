"""Have a module patched as soon as the program has imported it, and no sooner."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any, Callable


def patched_spec(name: str, path: Any, target: Any, patch: Callable[[Any], None]) -> ModuleSpec | None:
    """Find a module as Python would, and arrange for `patch` to follow its import."""
    for finder in sys.meta_path:
        spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
        if spec is not None:
            if hasattr(spec.loader, "exec_module"):
                spec.loader = _Loader(spec, patch)  # type: ignore[assignment]
            return spec
    return None


class _Loader:
    """Stands in for the real loader until the import, and then gives it its place back."""

    def __init__(self, spec: Any, patch: Callable[[Any], None]) -> None:
        self._spec = spec
        self._real = spec.loader
        self._patch = patch

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: Any) -> None:
        self._spec.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        self._patch(module)
