"""The program's own files: read and parsed, and never run."""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import os
import re
import warnings
from typing import Iterator, NamedTuple

from .hazards import KEEPS_LOGGERS, dotted, text_of
from .own_code import OwnCode

MOST_FILES = 500
_APP = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w.]*(\(.*\))?")


class Unreadable(Exception):
    """What the program will do cannot be told from its source."""


class Source(NamedTuple):
    """One file. `package` is what its relative imports start from."""

    path: str
    package: str
    tree: ast.Module
    is_main: bool
    keeps_loggers: bool

    def place(self, node: ast.AST) -> str:
        shown = os.path.relpath(self.path)
        return f"{self.path if shown.startswith('..') else shown}:{getattr(node, 'lineno', 1)}"


class Import(NamedTuple):
    """`import module`, or with `names`, `from module import names`."""

    module: str
    names: tuple[str, ...] = ()


def app_module(word: str) -> str | None:
    """Return `main` for a server's `main:app`."""
    match = _APP.fullmatch(word)
    return match[1] if match else None


class Sources:
    """Reads each file once, and can tell later whether any has changed."""

    def __init__(self, own: OwnCode) -> None:
        self._own = own
        self._read: dict[str, Source] = {}
        self.stamps: dict[str, list[int]] = {}
        self.digest = hashlib.sha256()

    def parse(self, text: bytes, path: str, package: str = "", is_main: bool = False) -> Source:
        self.digest.update(text)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The worker has its say when it compiles the file.
                return Source(path, package, ast.parse(text, path), is_main, bool(KEEPS_LOGGERS.search(text)))
        except (SyntaxError, ValueError) as error:
            raise Unreadable(f"{path} is not valid Python ({error})") from None

    def file(self, path: str, package: str = "", is_main: bool = False) -> Source:
        path = os.path.abspath(path)
        if path not in self._read:
            if len(self._read) >= MOST_FILES:
                raise Unreadable(f"the program has over {MOST_FILES} files of its own")
            if not os.path.isfile(path):  # Reading a pipe would take the program away from its worker.
                raise Unreadable(f"{path} is not a plain file")
            try:
                with open(path, "rb") as file:
                    status = os.fstat(file.fileno())
                    self.stamps[path] = [status.st_ino, status.st_size, status.st_mtime_ns]
                    self._read[path] = self.parse(file.read(), path, package, is_main)
            except OSError as error:
                raise Unreadable(f"{path} cannot be read ({error.strerror})") from None
        return self._read[path]

    def run_by(self, wanted: Import, is_main: bool = False) -> Iterator[Source]:
        """Yield the files that an import of own code runs, packages first."""
        parts = wanted.module.split(".")
        modules = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
        for module in modules + [f"{wanted.module}.{name}" for name in wanted.names]:
            path = self._own.source_of(module)
            if path and path.endswith(f"{os.sep}__init__.py"):
                yield self.file(path, module)
            elif path:
                yield self.file(path, module.rpartition(".")[0], is_main)

    def imports_in(self, node: ast.AST, source: Source) -> list[Import]:
        """Return what this one node imports. A server imports the `main:app` that it is given as text."""
        if isinstance(node, ast.Import):
            return [Import(alias.name) for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            try:
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), source.package)
            except (ImportError, ValueError):
                return []
            return [Import(module, tuple(alias.name for alias in node.names))]
        if isinstance(node, ast.Call) and node.args and dotted(node.func).endswith(("import_module", "__import__")):
            module = text_of(node.args[0]) or "."
            return [] if module.startswith(".") else [Import(module)]
        app = app_module(text_of(node) or "")
        return [Import(app)] if app and self._own.holds(app) else []
