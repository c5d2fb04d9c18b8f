"""Find where the program's own code begins, for a script, a module, or a server that is given an app."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import Any

from .hazards import GREEN_THREADS, KEEPS_LOGGERS, LOGGING
from .own_code import OwnCode, top_level
from .scan import Barrier, Scan
from .sources import Import, Sources, app_module

# Libraries that run an app, each with the modules in which it looks for one by itself.
_SERVERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["uvicorn", "gunicorn", "hypercorn", "granian", "daphne", "waitress"], ()),
    "flask": ("wsgi", "app"),
    "fastapi": ("main", "app", "api", "app.main", "app.app", "app.api"),
}
_SETS_VARIABLES = re.compile(r"--env(-files?)?(=.*)?|-e.*")
_CHANGES_FOLDER = re.compile(r"--(app-dir|chdir|pythonpath|working-dir)(=.*)?")
_CONSOLE_SCRIPT = re.compile(rb"^\s*from ([\w.]+) import (\w+)\s.*sys\.exit\(\2\b", re.MULTILINE | re.DOTALL)


def first_folders(kind: str, target: str) -> list[str]:
    """Return what Python will put first on sys.path, which it has not done while `sitecustomize` runs."""
    if getattr(sys.flags, "safe_path", False):
        return []
    return [os.path.dirname(os.path.realpath(target)) if kind == "script" else os.getcwd()]


def follow(brief: dict[str, Any], own: OwnCode, sources: Sources, scan: Scan) -> None:
    """Scan all that will run, from the start."""
    for module in "sitecustomize", "usercustomize":
        path = own.source_of(module)
        if path:
            scan.run(sources.file(path))
    kind, target = brief["kind"], brief["target"]
    package = ""
    if kind == "code":
        scan.run(sources.parse(os.fsencode(target), "-c", is_main=True))
    elif kind == "script":
        script = sources.file(target, is_main=True)
        package = _started_by(script.path)
        if package not in _SERVERS:
            own.claim(package)
        scan.run(script)
    elif top_level(target) in _SERVERS and not own.holds(target):
        package = top_level(target)
        scan.load(Import(package))
    else:
        own.claim(target)
        if own.holds(target):
            for source in sources.run_by(Import(target, ("__main__",)), is_main=True):
                scan.run(source)
    if package in _SERVERS:
        _follow_app(package, brief["arguments"], own, sources, scan)
    scan.search_functions()


def _started_by(script: str) -> str:
    """Return the package whose `main` a console script calls."""
    with open(script, "rb") as file:
        match = _CONSOLE_SCRIPT.search(file.read(2000))
    return top_level(match[1].decode()) if match else ""


def _follow_app(server: str, arguments: list[str], own: OwnCode, sources: Sources, scan: Scan) -> None:
    words = [*arguments, *_words_from_variables(server)]
    for word, following in zip(words, [*words[1:], ""]):
        barrier = _barrier_in_option(server, word, following)
        if barrier:
            scan.stop(barrier)
    if server == "flask" and own.is_installed("dotenv") and any(map(os.path.exists, (".env", ".flaskenv"))):
        scan.stop(Barrier("flask sets variables from a file", "pass them with cpulaunch --env"))
    values = [word.partition("=")[2] if word.startswith("-") else word for word in words]
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # As the server will.
    if server == "gunicorn":
        values = _follow_gunicorns_settings(values, own, sources, scan)
    apps = list(filter(None, map(app_module, values)))
    if server == "gunicorn" and arguments and "." in arguments[-1] and not apps:
        apps = [word for word in values if word == arguments[-1] and own.source_of(word)]  # as in `site.wsgi`
    for app in apps:
        own.claim(app)
    named = [re.sub(r"\.py(:.*)?$", "", os.path.normpath(value)).replace("/", ".") for value in values if value]
    found = [app for app in apps if own.source_of(app)]
    found = found or [name for name in (*named, *_SERVERS[server]) if own.holds(name) and own.source_of(name)][:1]
    if not found:
        scan.stop(Barrier(f"nothing in the command names {server}'s app", "name it as module:app"))
    for app in found:
        scan.load(Import(app))


def _barrier_in_option(server: str, word: str, following: str) -> Barrier | None:
    flag, _, value = word.partition("=")
    if _SETS_VARIABLES.fullmatch(word):
        return Barrier(f"{server}'s {flag} sets variables", "pass them with cpulaunch --env")
    if _CHANGES_FOLDER.fullmatch(word):
        return Barrier(f"{server}'s {flag} changes folder", "start in the app's folder")
    if GREEN_THREADS.fullmatch(word):
        return Barrier(f"{word} has to patch modules before they are imported", "use another kind of worker")
    if flag == "--log-config" and (value or following).endswith((".json", ".yaml", ".yml")):
        with contextlib.suppress(OSError), open(value or following, "rb") as file:  # The server reports that.
            if not KEEPS_LOGGERS.search(file.read()):
                return Barrier(f"{server}'s {flag} {LOGGING}", "set disable_existing_loggers to false there")
    return None


def _follow_gunicorns_settings(values: list[str], own: OwnCode, sources: Sources, scan: Scan) -> list[str]:
    """Scan its configuration, whose hooks may run before the app is imported. Return the other words."""
    others = []
    for value in ("gunicorn.conf.py", *values):
        path = own.source_of(value[7:]) if value.startswith("python:") else re.sub("^file:", "", value)
        if path and path.endswith(".py") and os.path.isfile(path):
            scan.run(sources.file(path))
        else:
            others.append(value)
    scan.search_functions()
    return others


def _words_from_variables(server: str) -> list[str]:
    """Return the options that a server takes from its environment, as if they were on its command line."""
    words = os.environ.get("GUNICORN_CMD_ARGS", "").split() if server == "gunicorn" else []
    prefix = f"{server.upper()}_"
    for name, value in os.environ.items():
        if name.startswith(prefix):
            words.append(f"--{name[len(prefix) :].lower().replace('_', '-')}={value}")
    return words
