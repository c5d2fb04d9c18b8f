"""Follow the program's own code in the order in which it will run, to find what can be imported ahead of it.

import os, numpy                    preloaded
os.environ["HF_HUB_OFFLINE"] = "1"  set for the imports that follow
import torch                        preloaded
load_dotenv()                       the barrier: nobody knows what it sets
import transformers                 left to each worker
"""

from __future__ import annotations

import ast
import re
from typing import Container, Iterator, NamedTuple

from . import hazards
from .hazards import Setting, dotted
from .own_code import OwnCode
from .sources import Import, Source, Sources

_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_IMPORTS = ast.Import, ast.ImportFrom
_HARMLESS_CALL = re.compile(r"print|(warnings|logging|log|logger|faulthandler|sys\.std\w+)\..*")


class Barrier(NamedTuple):
    """Why nothing from here on may be imported early, and what the user can do."""

    cause: str
    remedy: str


def _barrier(place: str, effect: str) -> Barrier:
    remedy = "do that after the imports"
    if effect == hazards.VARIABLES:
        remedy = "pass them with --env, or assign plain text to os.environ at the top of the file"
    return Barrier(f"{place} {effect}", remedy)


def _is_main_guard(test: ast.expr) -> bool:
    if not (isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq)):
        return False
    sides = {dotted(side) or hazards.text_of(side) for side in (test.left, *test.comparators)}
    return sides == {"__name__", "__main__"}


def _bare_call(statement: ast.stmt) -> ast.Call | None:
    return statement.value if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call) else None


def _is_understood(statement: ast.stmt, call: ast.Call) -> bool:
    return bool(hazards.settings_of(statement) or _HARMLESS_CALL.fullmatch(dotted(call.func)))


class Scan:
    """Collects `steps` up to the first barrier, and the installed libraries that are `left` behind it."""

    def __init__(self, own: OwnCode, sources: Sources, binding_variables: Container[str]) -> None:
        self._own = own
        self._sources = sources
        self._binding_variables = binding_variables
        self._definitions: dict[str, list[tuple[ast.stmt, Source]]] = {}
        self._seen: set[ast.AST] = set()
        self.steps: list[Import | Setting] = []
        self.barrier: Barrier | None = None
        self.left: list[str] = []

    def stop(self, barrier: Barrier) -> None:
        self.barrier = self.barrier or barrier

    def run(self, source: Source) -> None:
        if source.tree not in self._seen:
            self._seen.add(source.tree)
            self._block(source.tree.body, source)

    def load(self, wanted: Import) -> None:
        if self._own.holds(wanted.module):
            for source in self._sources.run_by(wanted):
                self.run(source)
        elif self.barrier is None:
            self.steps.append(wanted)
        elif self._own.is_installed(wanted.module):
            self.left.append(wanted.module)

    def finish(self) -> None:
        """Any function may be called before a library imports something lazily."""
        for definitions in list(self._definitions.values()):
            for definition, source in list(definitions):
                self._look_once(definition, source)

    def _block(self, statements: list[ast.stmt], source: Source) -> None:
        imports = [index for index, one in enumerate(statements) if isinstance(one, _IMPORTS)]
        for index, statement in enumerate(statements):
            self._statement(statement, source)
            call = _bare_call(statement)
            if call and imports and index < imports[-1] and not _is_understood(statement, call):
                # Whoever puts a call above an import usually needs that order.
                self.stop(_barrier(source.place(call), f"calls {dotted(call.func).strip('.')}() before an import"))

    def _statement(self, statement: ast.stmt, source: Source) -> None:
        settings = hazards.settings_of(statement)
        if settings:
            self._set(settings, source.place(statement))
        elif isinstance(statement, _IMPORTS):
            self._notice(statement, source)
            for wanted in self._sources.imports_in(statement, source):
                self.load(wanted)
            for alias in statement.names:
                if alias.asname and alias.name in self._definitions:
                    self._definitions[alias.asname] = self._definitions[alias.name]
        elif isinstance(statement, _DEFINITIONS):
            self._define(statement, source)
        elif isinstance(statement, ast.If) and _is_main_guard(statement.test):
            self._block(statement.body if source.is_main else statement.orelse, source)
        elif isinstance(statement, ast.If) and dotted(statement.test).endswith("TYPE_CHECKING"):
            self._block(statement.orelse, source)
        elif isinstance(statement, ast.Try):
            self._block(statement.body, source)
            for rest in (*statement.handlers, *statement.orelse, *statement.finalbody):
                self._look(rest, source)
        elif isinstance(statement, ast.With):
            for item in statement.items:
                self._look(item, source)
            self._block(statement.body, source)
        else:
            self._follow_calls(statement, source)
            self._look(statement, source)

    def _set(self, settings: list[Setting], place: str) -> None:
        for setting in settings:
            if setting.name in self._binding_variables:  # OpenMP would bind every worker to the template's CPUs.
                self.stop(Barrier(f"{place} sets {setting.name}", "remove that, since each worker is pinned already"))
            elif self.barrier is None:
                self.steps.append(setting)

    def _define(self, definition: ast.stmt, source: Source) -> None:
        """All of a definition runs now, but for the bodies of functions."""
        self._definitions.setdefault(vars(definition)["name"], []).append((definition, source))
        for part in ast.iter_child_nodes(definition):
            if not isinstance(part, ast.stmt):
                self._look(part, source)
            elif isinstance(definition, ast.ClassDef) and isinstance(part, _DEFINITIONS):
                self._define(part, source)
            elif isinstance(definition, ast.ClassDef):
                self._look(part, source)

    def _follow_calls(self, statement: ast.stmt, source: Source) -> None:
        """Go on inside `main()` or `model = load()`, if that is a function of the same file, or `run("a:app")`."""
        if not isinstance(statement, (ast.Expr, ast.Assign, ast.AnnAssign, ast.Return)):
            return
        for call in _nested_calls(statement.value):
            for definition, home in self._definitions.get(dotted(call.func), [])[-1:]:
                is_function = isinstance(definition, (ast.FunctionDef, ast.AsyncFunctionDef))
                if is_function and home is source and definition not in self._seen:
                    for argument in (*call.args, *call.keywords):
                        self._look(argument, source)
                    self._seen.add(definition)
                    self._function(definition, source)
            if dotted(call.func) == "uvicorn.run" and call.args and not _sets_up_first(call):
                for app in self._sources.imports_in(call.args[0], source):
                    self.load(app)

    def _function(self, definition: ast.stmt, source: Source) -> None:
        """What follows a `return` under some condition may never run."""
        body = vars(definition)["body"]
        returns = [index for index, one in enumerate(body) if any(isinstance(n, ast.Return) for n in ast.walk(one))]
        certain = returns[0] + 1 if returns else len(body)
        self._block(body[:certain], source)
        for statement in body[certain:]:
            self._look(statement, source)

    def _look(self, tree: ast.AST, source: Source) -> None:
        """Search code that may or may not run for a barrier, and so the code that it names. Preload nothing for it."""
        for node in ast.walk(tree):
            self._notice(node, source)
            if isinstance(node, (ast.Name, ast.Attribute)):
                for definition, home in list(self._definitions.get(dotted(node).rpartition(".")[2], ())):
                    self._look_once(definition, home)
            for wanted in self._sources.imports_in(node, source):
                if self._own.holds(wanted.module):
                    for imported in self._sources.run_by(wanted):
                        self._look_once(imported.tree, imported)

    def _look_once(self, tree: ast.AST, source: Source) -> None:
        if tree not in self._seen:
            self._seen.add(tree)
            self._look(tree, source)

    def _notice(self, node: ast.AST, source: Source) -> None:
        effect = hazards.effect_of(node) if self.barrier is None else None
        if effect:
            self.stop(_barrier(source.place(node), effect))


def _sets_up_first(call: ast.Call) -> bool:
    return any(keyword.arg in ("env_file", "app_dir", None) for keyword in call.keywords)


def _nested_calls(value: ast.AST | None) -> Iterator[ast.Call]:
    """Yield the calls of `run(load().eval())` that are sure to be made, innermost first."""
    if isinstance(value, (ast.Attribute, ast.Await)):
        yield from _nested_calls(value.value)
    elif isinstance(value, ast.Call):
        for part in (value.func, *value.args):
            yield from _nested_calls(part)
        yield value
