"""Tell from a program's source whether it would carry on if its server found the port taken.

Such a program looks for a free port, or lets the first worker lead, and sharing the port would change what it does.
"""

from __future__ import annotations

import ast
import linecache
import os
import sys
from types import FrameType
from typing import Container, Iterator

# For each way in which a server fails: the names that catch just that, and those that catch nearly anything.
_RAISES = {"OSError", "IOError", "EnvironmentError", "error"}, {"Exception", "BaseException"}
_EXITS = {"SystemExit"}, {"BaseException"}
_SERVERS_THAT_EXIT = "uvicorn", "werkzeug", "gunicorn"
_EXIT_CALLS = {"exit", "_exit", "quit", "abort"}
_REPORTING_CALLS = {"print", "print_exc", "write", "debug", "info", "warning", "error", "exception", "critical"}
_LOOPS = ast.For, ast.AsyncFor, ast.While, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def survives_a_taken_port(innermost: FrameType, servers: Container[str]) -> bool:
    """Follow the error outward from the running `bind`, through the program's own frames."""
    exact, broad = _RAISES
    caught = False
    for frame in _frames(innermost):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _SERVERS_THAT_EXIT and not caught:
            exact, broad = _EXITS
        if package in servers or package in _SERVERS_THAT_EXIT or _is_standard(frame):
            continue
        around = _nodes_around(frame)
        for position, node in reversed(list(enumerate(around))):
            if caught and isinstance(node, _LOOPS):
                return True
            names, handler = _handler(node, frame.f_lineno, exact | broad)
            if caught or handler is None:
                continue
            if _tries_again(handler, around, frame.f_code.co_name):
                return True
            if _gives_up(handler):
                continue
            if names & exact and not all(map(_only_reports, [*handler, *_following(node, around[:position])])):
                return True
            caught = True
    return False


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_standard(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return path.startswith(_STANDARD_LIBRARY) and "-packages" not in path


def _nodes_around(frame: FrameType) -> list[ast.AST]:
    """Return the frame's function or module, and the nodes in it that span the present line, outermost first."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    if frame.f_code.co_filename == "<string>" and sys.argv[:1] == ["-c"] and hasattr(sys, "orig_argv"):
        source = sys.orig_argv[-len(sys.argv)]
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return []
    around: list[ast.AST] = [tree]
    for node in ast.walk(tree):
        if _spans(node, frame.f_lineno):
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                around.clear()
            around.append(node)
    return around


def _spans(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", 0) <= line <= (getattr(node, "end_lineno", None) or 0))


def _names(expression: ast.AST) -> set[str]:
    return {_last_name(node) for node in ast.walk(expression)}


def _last_name(node: ast.AST) -> str:
    """Return `b` for both `b` and `a.b`."""
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def _handler(node: ast.AST, line: int, catching: set[str]) -> tuple[set[str], list[ast.stmt] | None]:
    """Return what `node` catches and then runs, if it catches the error of `line`."""
    if isinstance(node, ast.Try) and any(_spans(statement, line) for statement in node.body):
        for handler in node.handlers:
            names = _names(handler.type) if handler.type else {"BaseException"}
            if names & catching:
                return names, handler.body
    if isinstance(node, ast.With):
        for item in node.items:
            names = _names(item.context_expr)
            if "suppress" in names and names & catching:
                return names, []
    return set(), None


def _tries_again(handler: list[ast.stmt], around: list[ast.AST], function: str) -> bool:
    """Look for `continue`, a call of the function that the handler is in, or the same call with no exit after it."""
    failed_calls = [ast.dump(node.func) for node in around if isinstance(node, ast.Call)][:1]
    for node in (node for statement in handler for node in ast.walk(statement)):
        if isinstance(node, ast.Continue):
            return True
        if isinstance(node, ast.Call) and not _gives_up(handler):
            is_own = isinstance(node.func, ast.Name) or "self" in _names(node.func)
            if ast.dump(node.func) in failed_calls or (is_own and _last_name(node.func) == function):
                return True
    return False


def _gives_up(statements: list[ast.stmt]) -> bool:
    """Tell whether these end in a `raise`, an exit, or the return of a failing status."""
    last = statements[-1] if statements else None
    if isinstance(last, ast.If):
        return _gives_up(last.body) and _gives_up(last.orelse)
    if isinstance(last, ast.Return):
        return isinstance(last.value, ast.Constant) and type(last.value.value) is int and last.value.value > 0
    return isinstance(last, ast.Raise) or _called_by(last) in _EXIT_CALLS


def _called_by(statement: ast.stmt | None) -> str:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return _last_name(statement.value.func)
    return ""


def _only_reports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return all(map(_only_reports, [*statement.body, *statement.orelse]))
    return isinstance(statement, (ast.Pass, ast.Raise)) or _called_by(statement) in _REPORTING_CALLS | _EXIT_CALLS


def _following(node: ast.AST, outer: list[ast.AST]) -> list[ast.stmt]:
    """Return the statements after `node` in its block."""
    for parent in outer:
        for block in getattr(parent, "body", None), getattr(parent, "orelse", None):
            if isinstance(block, list) and node in block:
                return block[block.index(node) + 1 :]
    return []
