"""Follow the program's own code in the order in which it will run, to find what can be imported ahead of it.

import os, numpy                    preloaded
os.environ["HF_HUB_OFFLINE"] = "1"  set for the imports that follow
import torch                        preloaded
load_dotenv()                       the barrier: nobody knows what it sets
import transformers                 left to each worker
"""

from __future__ import annotations

import ast
from typing import Container, NamedTuple

from . import calls, hazards
from .hazards import Setting, dotted
from .own_code import OwnCode
from .sources import Import, Source, Sources

_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_IMPORTS = ast.Import, ast.ImportFrom


class Barrier(NamedTuple):
    """Why nothing from here on may be imported early, and what the user can do."""

    cause: str
    remedy: str


def _barrier(place: str, effect: str) -> Barrier:
    remedy = "do that after the imports"
    if effect == hazards.VARIABLES:
        remedy = "pass them with --env, or assign plain text to os.environ at the top of the file"
    elif effect == hazards.LOGGING:
        remedy = "set disable_existing_loggers to False there"
    return Barrier(f"{place} {effect}", remedy)


def _call_barrier(node: ast.AST, source: Source) -> Barrier:
    name = dotted(node.value if isinstance(node, ast.Expr) else node).strip(".")
    return _barrier(source.place(node), f"calls {name}() before an import")


def _is_main_guard(test: ast.expr) -> bool:
    if not (isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq)):
        return False
    sides = {dotted(side) or hazards.text_of(side) for side in (test.left, *test.comparators)}
    return sides == {"__name__", "__main__"}


def _before_an_import(statements: list[ast.stmt]) -> list[ast.stmt]:
    imports = [index for index, one in enumerate(statements) if isinstance(one, _IMPORTS)]
    return statements[: imports[-1]] if imports else []


class Scan:
    """Collects `steps` up to the first barrier, and the installed libraries that are `left` behind it."""

    def __init__(self, own: OwnCode, sources: Sources, binding_variables: Container[str]) -> None:
        self._own = own
        self._sources = sources
        self._binding_variables = binding_variables
        self._definitions: dict[str, list[tuple[ast.stmt, Source]]] = {}
        self._followed: set[ast.AST] = set()
        self._searched: set[ast.AST] = set()
        self._library_names: dict[str, set[str]] = {}
        self._suspect: Barrier | None = None  # becomes the barrier if a new library is imported after it
        self.steps: list[Import | Setting] = []
        self.barrier: Barrier | None = None
        self.left: list[str] = []

    def stop(self, barrier: Barrier) -> None:
        self.barrier = self.barrier or barrier

    def run(self, source: Source) -> None:
        if source.tree not in self._followed:
            self._followed.add(source.tree)
            self._block(source.tree.body, source)

    def load(self, wanted: Import) -> None:
        if self._own.holds(wanted.module):
            for source in self._sources.run_by(wanted):
                self.run(source)
            return
        is_new = wanted.module not in {step.module for step in self.steps if isinstance(step, Import)}
        if self._suspect and is_new and self._own.is_installed(wanted.module):
            self.stop(self._suspect)
        if self.barrier is None:
            self.steps.append(wanted)
        elif self._own.is_installed(wanted.module):
            self.left.append(wanted.module)

    def search_functions(self) -> None:
        """From here on any function may be called: by a server, or before a library imports something lazily."""
        for definitions in list(self._definitions.values()):
            for definition, source in list(definitions):
                self._look_once(definition, source)

    def _block(self, statements: list[ast.stmt], source: Source) -> None:
        early = set(_before_an_import(statements))
        for statement in statements:
            self._statement(statement, source)
            if statement in early and calls.bare_call(statement):
                self.stop(_call_barrier(statement, source))  # Whoever puts a call there usually needs that order.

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
            self._try(statement, source)
        elif isinstance(statement, ast.With):
            for item in statement.items:
                self._look(item, source)
            self._block(statement.body, source)
        else:
            self._follow_calls(statement, source)
            self._look(statement, source)

    def _try(self, statement: ast.Try, source: Source) -> None:
        """The body is sure to run up to a module that is missing. Whether it gets as far as a setting is unknown."""
        sure = 0
        for one in statement.body:
            imports = self._sources.imports_in(one, source)
            if hazards.settings_of(one) or not all(self._own.exists(wanted.module) for wanted in imports):
                break
            sure += 1
        self._block(statement.body[:sure], source)
        for rest in (*statement.body[sure:], *statement.handlers, *statement.orelse, *statement.finalbody):
            self._look(rest, source)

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
        for call in calls.sure_calls(statement.value):
            for definition, home in self._definitions.get(dotted(call.func), [])[-1:]:
                is_function = isinstance(definition, (ast.FunctionDef, ast.AsyncFunctionDef))
                if is_function and home is source and definition not in self._followed:
                    for argument in (*call.args, *call.keywords):
                        self._look(argument, source)
                    self._followed.add(definition)
                    self._function(definition, source)
            is_server = dotted(call) in ("uvicorn.run", "run") and call.args and not _sets_up_first(call)
            for wanted in self._sources.imports_in(call.args[0] if is_server else call, source):
                self.load(wanted)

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
        if tree not in self._followed and tree not in self._searched:
            self._searched.add(tree)
            self._look(tree, source)

    def _notice(self, node: ast.AST, source: Source) -> None:
        if self.barrier:
            return
        effect = hazards.effect_of(node)
        if effect and not (effect == hazards.LOGGING and source.keeps_loggers):
            self.stop(_barrier(source.place(node), effect))
        if source.path not in self._library_names:
            self._library_names[source.path] = calls.library_names(source.tree, self._own)
        libraries = self._library_names[source.path]
        if calls.runs_unknown_code(node) or calls.calls_a_library(node, libraries):
            self._suspect = self._suspect or _call_barrier(node, source)
        body = getattr(node, "body", None)
        for statement in _before_an_import(body) if isinstance(body, list) else ():
            if calls.calls_a_library(statement, libraries):
                self.stop(_call_barrier(statement, source))  # That import must not be learned.


def _sets_up_first(call: ast.Call) -> bool:
    return any(keyword.arg in ("env_file", "app_dir", "log_config", None) for keyword in call.keywords)
