"""Tell from a program's source whether it would try again if its server found the port taken.

Such a program looks for a free port, and each of its workers must find its own.
"""

from __future__ import annotations

import ast
import linecache
import os
import sys
from types import FrameType
from typing import Container, Iterator

_CATCH_A_TAKEN_PORT = {"OSError", "IOError", "EnvironmentError", "error", "Exception", "BaseException", "SystemExit"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def tries_again(innermost: FrameType, servers: Container[str]) -> bool:
    """Look for a handler around the running call that repeats the call, or that lies inside a loop."""
    caught = False
    for frame in _program_frames(innermost, servers):
        around = _nodes_around(frame)
        calls = {ast.dump(node.func) for node in around if isinstance(node, ast.Call)}
        for node in reversed(around):
            if caught and isinstance(node, (ast.For, ast.AsyncFor, ast.While)):
                return True
            for handler in _handlers(node, frame.f_lineno):
                caught = True
                if any(_calls_any(inner, calls, frame.f_code.co_name) for inner in handler):
                    return True
    return False


def _program_frames(frame: FrameType | None, servers: Container[str]) -> Iterator[FrameType]:
    while frame:
        path, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
        standard = path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
        if not standard and package not in servers:
            yield frame
        frame = frame.f_back


def _nodes_around(frame: FrameType) -> list[ast.AST]:
    """Return the nodes that span a frame's present line, outermost first, within its own function."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    if frame.f_code.co_filename == "<string>" and sys.argv[:1] == ["-c"] and hasattr(sys, "orig_argv"):
        source = sys.orig_argv[-len(sys.argv)]
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return []
    around: list[ast.AST] = []
    for node in ast.walk(tree):
        if _spans(node, frame.f_lineno):
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                around.clear()
            around.append(node)
    return around


def _spans(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", 0) <= line <= (getattr(node, "end_lineno", None) or 0))


def _handlers(node: ast.AST, line: int) -> Iterator[list[ast.stmt]]:
    """Yield the statements that would run if `line`, inside `node`, raised the error of a taken port."""
    if isinstance(node, ast.Try) and any(_spans(statement, line) for statement in node.body):
        for handler in node.handlers:
            if handler.type is None or _names(handler.type) & _CATCH_A_TAKEN_PORT:
                yield handler.body
    elif isinstance(node, ast.With):
        for item in node.items:
            names = _names(item.context_expr)
            if "suppress" in names and names & _CATCH_A_TAKEN_PORT:
                yield []


def _names(expression: ast.AST) -> set[str]:
    return {getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(expression)}


def _calls_any(statement: ast.stmt, calls: set[str], own_name: str) -> bool:
    """Tell whether a statement makes one of `calls` again, or calls the function that it is in."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Call) and (ast.dump(node.func) in calls or getattr(node.func, "id", "") == own_name):
            return True
    return False
