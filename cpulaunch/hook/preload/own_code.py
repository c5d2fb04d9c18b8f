"""Tell the program's own code, which only workers may run, from its libraries."""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import FrameType

_INSTALL_FOLDERS = "site-packages", "dist-packages"
_STANDARD_FOLDER = os.path.dirname(os.__file__)


def top_level(module: str) -> str:
    return module.partition(".")[0]


def is_for_an_import(finder_frame: FrameType) -> bool:
    """Whether a finder is asked because a module is being imported, and not merely looked for."""
    caller = finder_frame.f_back and finder_frame.f_back.f_back
    return caller is not None and caller.f_code.co_name == "_find_and_load_unlocked"


def _places(spec: ModuleSpec | None) -> list[str]:
    """Return a package's folders, or a module's file. A built-in module has neither."""
    if spec is None:
        return []
    if spec.submodule_search_locations is not None:
        return list(spec.submodule_search_locations)
    return [spec.origin] if spec.has_location and spec.origin else []


def _is_standard_place(place: str) -> bool:
    folder = os.path.dirname(place)
    return folder == _STANDARD_FOLDER or os.path.basename(folder) == "lib-dynload"


def _is_installed_place(place: str) -> bool:
    return os.path.basename(os.path.dirname(place)) in _INSTALL_FOLDERS


class OwnCode:
    """A library is installed in site-packages or comes with Python. The package that a command starts is not one."""

    def __init__(self) -> None:
        self._claimed: set[str] = set()
        self._found: dict[str, list[str]] = {}

    def _places_of(self, module: str) -> list[str]:
        name = top_level(module)
        if not name.isidentifier():
            return []
        if not self._found.get(name):
            try:
                self._found[name] = _places(importlib.util.find_spec(name))
            except (ImportError, ValueError):
                self._found[name] = []
        return self._found[name]

    def claim(self, module: str) -> None:
        """Count a module's package as the program's, although it may be installed."""
        if self.is_installed(module):
            self._claimed.add(top_level(module))

    def is_installed(self, module: str) -> bool:
        return any(map(_is_installed_place, self._places_of(module)))

    def exists(self, module: str) -> bool:
        return top_level(module) in sys.builtin_module_names or module in sys.modules or bool(self._places_of(module))

    def holds(self, module: str) -> bool:
        if top_level(module) in self._claimed:
            return True
        return any(not (_is_standard_place(place) or _is_installed_place(place)) for place in self._places_of(module))

    def source_of(self, module: str) -> str | None:
        """Find a module's file without importing its package."""
        inner = module.split(".")[1:]
        for place in self._places_of(module):
            stem = os.path.join(place, *inner)
            for path in os.path.join(stem, "__init__.py"), f"{stem}.py" if inner else stem:
                if path.endswith(".py") and os.path.isfile(path):
                    return path
        return None


class ImportsOwnCode(BaseException):
    """Not an Exception, so that a library's `except` lets it through."""


class Guard:
    """A finder that keeps a library from importing the program's own code in the template."""

    def __init__(self, own: OwnCode) -> None:
        self._own = own
        self.refused: str | None = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if is_for_an_import(sys._getframe()) and self._own.holds(name):
            self.refused = name
            raise ImportsOwnCode
