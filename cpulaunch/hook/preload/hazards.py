"""Recognise the statements that could change what a later import does."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

VARIABLES = "may set variables"
_SEARCH = "changes where modules are found"
_PATCHING = "patches modules"
_NATIVE = "calls native code"
_PINNING = "sets its own CPUs"
_REDIRECTING = "replaces a standard stream"
LOGGING = "may disable the loggers that exist by then"

# By the end of a function's dotted name.
_CALLS = {
    r"environb?\.(update|setdefault|pop|popitem|clear|__\w+item__)": VARIABLES,
    r"putenv|unsetenv|load_dotenv|read_dotenv|read_env": VARIABLES,
    r"sys\.(meta_)?path\.(insert|append|extend|remove)|addsitedir|chdir": _SEARCH,
    r"patch_all|monkey_patch|monkey\.patch_\w+|sys\.modules\.\w*(update|pop|setdefault)": _PATCHING,
    r"CDLL|PyDLL|LoadLibrary|setdlopenflags": _NATIVE,
    r"sched_setaffinity|cpu_affinity": _PINNING,
    r"dictConfig|fileConfig": LOGGING,
}
# By what is assigned to, as a whole or in part. `raw_env` and the next two are settings of gunicorn.
_TARGETS = {
    r"environb?|raw_env": VARIABLES,
    r"sys\.(meta_)?path|pythonpath|chdir": _SEARCH,
    r"sys\.modules": _PATCHING,
    r"sys\.std(out|err)": _REDIRECTING,
}
KEEPS_LOGGERS = re.compile(rb"disable_existing_loggers\W*[Ff]alse")
GREEN_THREADS = re.compile(r"[\w.=-]*(gevent|eventlet)[\w.:#]*")


class Setting(NamedTuple):
    """A variable that the program sets to a value which stands in its source."""

    name: str
    value: str
    only_if_unset: bool = False


def dotted(node: ast.AST) -> str:
    """Return `os.environ.get` for that expression, and as much of its end as has names for any other."""
    if isinstance(node, ast.Call):
        return dotted(node.func)
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def text_of(node: ast.AST | None) -> str | None:
    if type(node).__name__ == "Index":  # Python 3.8 wraps a subscript.
        node = vars(node)["value"]
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _lookup(table: dict[str, str], name: str) -> str | None:
    return next((effect for pattern, effect in table.items() if re.search(rf"(^|\.)({pattern})$", name)), None)


def _is_environ(node: ast.AST | None) -> bool:
    return isinstance(node, (ast.Name, ast.Attribute)) and dotted(node).rpartition(".")[2] == "environ"


def effect_of(node: ast.AST) -> str | None:
    """Say what this one node does that an import could notice, if anything."""
    if isinstance(node, ast.Call):
        return _lookup(_CALLS, dotted(node.func))
    if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
        return _lookup(_TARGETS, dotted(node.value if isinstance(node, ast.Subscript) else node))
    if isinstance(node, (ast.Assign, ast.AnnAssign)) and _is_environ(node.value):
        return VARIABLES  # Under its new name it would go unseen.
    if isinstance(node, ast.ImportFrom):
        renamed = [f"{node.module}.{alias.name}" for alias in node.names if alias.asname or node.module == "sys"]
        renamed = [name for name in renamed if not name.startswith("sys.std")]
        return next(filter(None, (_lookup(_TARGETS, name) or _lookup(_CALLS, name) for name in renamed)), None)
    if GREEN_THREADS.fullmatch(text_of(node) or ""):
        return _PATCHING
    return None


def settings_of(statement: ast.stmt) -> list[Setting] | None:
    """Read `os.environ["A"] = "1"`, or the like with `setdefault` or `update`. Return None for anything else."""
    pairs: list[tuple[str | None, str | None]] = []
    method = ""
    if isinstance(statement, ast.Assign):
        for target in statement.targets:
            if not (isinstance(target, ast.Subscript) and _is_environ(target.value)):
                return None
            pairs.append((text_of(target.slice), text_of(statement.value)))
    elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        call = statement.value
        if isinstance(call.func, ast.Attribute) and _is_environ(call.func.value):
            method = call.func.attr
            pairs = _pairs(method, call)
    settings = [Setting(name, value, method == "setdefault") for name, value in pairs if name and value is not None]
    return settings if pairs and len(settings) == len(pairs) else None


def _pairs(method: str, call: ast.Call) -> list[tuple[str | None, str | None]]:
    if method == "setdefault" and len(call.args) == 2:
        return [(text_of(call.args[0]), text_of(call.args[1]))]
    if method != "update":
        return []
    pairs: list[tuple[str | None, str | None]] = []
    for table in call.args:
        if not isinstance(table, ast.Dict):
            return []
        pairs += zip(map(text_of, table.keys), map(text_of, table.values))
    return pairs + [(keyword.arg, text_of(keyword.value)) for keyword in call.keywords]
