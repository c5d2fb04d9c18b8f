"""Calls whose effect no source here shows, and which a later import may depend on."""

from __future__ import annotations

import ast
import re
from typing import Iterator

from .hazards import dotted, settings_of, text_of
from .own_code import OwnCode

_HARMLESS = re.compile(r"print|(warnings|logging|log|logger|faulthandler|sys\.std\w+)\..*")
_RUNS_UNKNOWN_CODE = re.compile(r"(.*\.)?(import_module|__import__|run_path|run_module|exec_module)|exec")
# These are called for their own state, such as a seed, and prepare nothing for other libraries.
_SELF_CONTAINED = "torch", "numpy", "uvicorn"


def bare_call(node: ast.AST) -> ast.Call | None:
    """Return the call that is this whole statement, unless it is known to do no harm."""
    if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
        return None
    return None if settings_of(node) or _HARMLESS.fullmatch(dotted(node.value)) else node.value


def sure_calls(value: ast.AST | None) -> Iterator[ast.Call]:
    """Yield the calls of `run(load().eval())` that are sure to be made, innermost first."""
    if isinstance(value, (ast.Attribute, ast.Await)):
        yield from sure_calls(value.value)
    elif isinstance(value, ast.Call):
        for part in (value.func, *value.args):
            yield from sure_calls(part)
        yield value


def runs_unknown_code(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Call) and _RUNS_UNKNOWN_CODE.fullmatch(dotted(node))):
        return False
    names_a_module = "import" in dotted(node) and node.args and text_of(node.args[0])
    return not names_a_module


def library_names(tree: ast.Module, own: OwnCode) -> set[str]:
    """Return the names by which a file knows installed libraries, or what it takes from them."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
            for alias in node.names:
                library = (getattr(node, "module", None) or alias.name).partition(".")[0]
                if library not in _SELF_CONTAINED and own.is_installed(library) and not own.holds(library):
                    names.add(alias.asname or alias.name.partition(".")[0])
    return names


def calls_a_library(node: ast.AST, names: set[str]) -> bool:
    """Whether this statement is like `django.setup()`."""
    call = bare_call(node)
    return call is not None and dotted(call).partition(".")[0] in names
