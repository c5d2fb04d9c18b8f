"""Have a worker's Python load the hook, and say when the command itself would prevent that."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from cpulaunch.core.model import Note
from cpulaunch.host import executables
from cpulaunch.jobs.settings import Logging

HOOK_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "hook")

_LOG_STYLE = "CPULAUNCH_WORKER_LOG"
_SHELLS = "sh", "bash", "dash", "zsh", "ash", "ksh"
_CLEARING = r"(?:^|[\s/])env (?:-i|--ignore-environment|-u ?PYTHONPATH|--unset[= ]PYTHONPATH)\s"
_SCRIPT_LIMIT = 64 << 10
_ASSIGNMENT = r"""(?<![\w$])PYTHONPATH=((?:\$\([^\n]*\)|"[^"\n]*"|[^\s;"])*)"""


def path_with_hook(environ: Mapping[str, str]) -> str:
    """Return PYTHONPATH with the hook's folder first."""
    entries = environ["PYTHONPATH"].split(":") if environ.get("PYTHONPATH") else []
    return ":".join([HOOK_FOLDER, *(entry for entry in entries if entry != HOOK_FOLDER)])


def variables(environ: Mapping[str, str], logging: Logging) -> dict[str, str]:
    """Return what loads the hook, and tells it how to write its warnings."""
    found = {"PYTHONPATH": path_with_hook(environ)}
    style = "quiet" if logging.quiet else logging.log_format
    if style != environ.get(_LOG_STYLE, "text"):
        found[_LOG_STYLE] = style
    return found


def lost_to_a_wrapper(command: Sequence[str], environ: Mapping[str, str]) -> list[Note]:
    """Warn if `env` or a shell drops or hides the hook. Behind a wrapper in Python, the hook looks after itself."""
    causes = [_cause(text, folder, environ) for text, folder in _wrapper_texts(command, environ)]
    if re.search(_CLEARING, " ".join(command)):
        causes.append("clears PYTHONPATH")
    for cause in filter(None, causes):
        message = f"the command {cause}, so the worker hook may not size pools, share ports or tune malloc"
        hint = "use --env PYTHONPATH=FOLDER, or put the folder after $PYTHONPATH"
        return [Note("hook-lost", message, hint, warning=True)]
    return []


def _cause(text: str, folder: str, environ: Mapping[str, str]) -> str | None:
    if "PYTHONPATH=" not in text:
        return None
    values = re.findall(_ASSIGNMENT, re.sub(r"(?m)^\s*#.*", "", text))
    parts = [re.split(r"\$\{?PYTHONPATH", value.replace('"', "").replace("'", "")) for value in values]
    fronts = [front for front, *rest in parts if rest]
    if values and not fronts:  # Beside one that keeps the path, a plain assignment is the branch for an empty one.
        return "replaces PYTHONPATH"
    entries = [entry for front in fronts for entry in front.split(":") if entry]
    if any(_may_hold_sitecustomize(entry, folder, environ) for entry in entries):
        return "puts another sitecustomize first on PYTHONPATH"
    return None


def _wrapper_texts(command: Sequence[str], environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield what `env` or a shell will read, each with the folder of its script."""
    if not command:
        return
    programs = {os.path.basename(word) for word in command}
    has_shell = not programs.isdisjoint(_SHELLS)
    for word in command:
        if has_shell or ("env" in programs and word.startswith("PYTHONPATH=")):
            yield word, "."
    scripts = [executables.which(command[0], environ)]
    if os.path.basename(command[0]) in _SHELLS:
        scripts += [word for word in command[1:] if not word.startswith("-")][:1]
    for script in scripts:
        if script and os.path.isfile(script):
            text = _start_of(script)
            is_shell_script = re.match(rf"#!.*\b({'|'.join(_SHELLS)})\b", text) if text.startswith("#!") else has_shell
            if is_shell_script and "\0" not in text:
                yield text, os.path.dirname(script) or "."


def _start_of(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(_SCRIPT_LIMIT))
    except OSError:
        return ""


def _may_hold_sitecustomize(entry: str, script_folder: str, environ: Mapping[str, str]) -> bool:
    """What only the shell can work out, as in `$(dirname $0)/boot`, is taken to be the script's own folder."""
    entry = re.sub(r"\$\(.*\)|`.*`", lambda _: script_folder, entry)
    entry = re.sub(r"\$\{?(\w+)\}?", lambda match: environ.get(match[1], script_folder), entry)
    return os.path.exists(os.path.join(entry, "sitecustomize.py"))
