"""List what a program imports, from the import statements of its own files. None of them is run."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import os
import re
import textwrap
import warnings
from typing import Iterable, Iterator, NamedTuple

from ..protocol import Brief
from .libraries import SAFE

_APP = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w.]*(\(.*\))?")
_INSTALL_FOLDERS = "site-packages", "dist-packages"


class Import(NamedTuple):
    """`import module`, or with `names`, `from module import names`."""

    module: str
    names: tuple[str, ...] = ()

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def modules(self) -> list[str]:
        """The modules that this import may load, outermost first."""
        parts = self.module.split(".")
        packages = [".".join(parts[: length + 1]) for length in range(len(parts))]
        return packages + [f"{self.module}.{name}" for name in self.names]


def _outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                yield from _outside_functions(child)


def _imports_in(nodes: Iterable[ast.AST], package: str) -> Iterator[Import]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (Import(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            with contextlib.suppress(ImportError, ValueError):  # It has too many dots.
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield Import(module, tuple(alias.name for alias in node.names))


def _apps_in(tree: ast.AST) -> Iterator[Import]:
    for node in ast.walk(tree):  # as in uvicorn.run("main:app")
        app = isinstance(node, ast.Constant) and isinstance(node.value, str) and _APP.fullmatch(node.value)
        if app:
            yield Import(app[1])


def _places(package: str) -> list[str]:
    """Return a package's folders, or a module's path without its ending."""
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(package)
        if spec and spec.submodule_search_locations is not None:
            return list(spec.submodule_search_locations)
        if spec and spec.has_location and spec.origin:
            return [os.path.join(os.path.dirname(spec.origin), package)]
    return []


class Program:
    """Lists the `imports` that a program's own code makes: code that is not installed, or that its command names."""

    def __init__(self, brief: Brief) -> None:
        self.imports: dict[Import, None] = {}  # in their order
        self.mentioned: set[str] = set()  # the packages that its files import anywhere, in functions too
        self._read: set[str] = set()
        self._named: set[str] = set()
        if brief.kind == "code":
            self._read_text(os.fsencode(textwrap.dedent(brief.target)))  # as Python does from 3.14 on
        elif brief.kind == "module":
            main = Import(brief.target, ("__main__",))
            # The module that is to run must not have been imported before.
            self._follow(Import(main.package) if main.package in SAFE else main, is_named=True)
        else:  # A console script stands for the package that it starts.
            self._read_file(brief.target, names_packages=not brief.target.endswith(".py"))
        for word in brief.apps:
            app = _APP.fullmatch(word)
            if app and not app[1].endswith(".py"):
                self._follow(Import(app[1]), is_named=True)
            else:
                self._read_file(word.partition(":")[0])

    def _follow(self, wanted: Import, is_named: bool = False) -> None:
        places = _places(wanted.package)
        if is_named and wanted.package not in SAFE:
            self._named.add(wanted.package)
        folders = {os.path.dirname(place) for place in places}
        if os.path.dirname(os.__file__) in folders:
            return
        if wanted.package not in self._named and any(folder.endswith(_INSTALL_FOLDERS) for folder in folders):
            self.imports[wanted] = None
            return
        for module in wanted.modules:
            for place in places:
                stem = os.path.join(place, *module.split(".")[1:])
                self._read_file(os.path.join(stem, "__init__.py"), module)
                self._read_file(f"{stem}.py", module.rpartition(".")[0])

    def _read_file(self, path: str, package: str = "", names_packages: bool = False) -> None:
        if path not in self._read and os.path.isfile(path):  # Reading a pipe would take the program from its worker.
            self._read.add(path)
            with contextlib.suppress(OSError), open(path, "rb") as file:
                self._read_text(file.read(), package, names_packages)

    def _read_text(self, text: bytes, package: str = "", names_packages: bool = False) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(text)
        except (SyntaxError, ValueError):
            return  # The worker reports it, if it gets there.
        self.mentioned.update(wanted.package for wanted in _imports_in(ast.walk(tree), package))
        for wanted in (*_imports_in(_outside_functions(tree), package), *_apps_in(tree)):
            self._follow(wanted, is_named=names_packages)
