"""Have a worker's Python load the hook, and say when the command itself would prevent that."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from cpulaunch.core.model import Note
from cpulaunch.host import executables

HOOK_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "hook")

_SHELLS = "sh", "bash", "dash", "zsh", "ash", "ksh"
_SCRIPT_LIMIT = 64 << 10
_ASSIGNMENT = r"""(?<![\w$])PYTHONPATH=((?:\$\([^\n]*\)|"[^"\n]*"|[^\s;"])*)"""


def path_with_hook(environ: Mapping[str, str]) -> str:
    """Return PYTHONPATH with the hook's folder first."""
    entries = environ["PYTHONPATH"].split(":") if environ.get("PYTHONPATH") else []
    return ":".join([HOOK_FOLDER, *(entry for entry in entries if entry != HOOK_FOLDER)])


def lost_to_a_wrapper(command: Sequence[str], environ: Mapping[str, str]) -> list[Note]:
    """Warn if `env` or a shell drops or hides the hook. Behind a wrapper in Python, the hook looks after itself."""
    for text, folder in _wrapper_texts(command, environ):
        if "PYTHONPATH=" not in text:
            continue
        for value in re.findall(_ASSIGNMENT, re.sub(r"(?m)^\s*#.*", "", text)):
            before, *rest = re.split(r"\$\{?PYTHONPATH", value.replace('"', "").replace("'", ""))
            if not rest:
                cause = "replaces PYTHONPATH"
            elif any(_may_hold_sitecustomize(entry, folder, environ) for entry in before.split(":") if entry):
                cause = "puts another sitecustomize first on PYTHONPATH"
            else:
                continue
            message = f"the command {cause}, so the worker hook may not size pools, share ports or tune malloc"
            hint = "use --env PYTHONPATH=FOLDER, or put the folder after $PYTHONPATH"
            return [Note("hook-lost", message, hint, warning=True)]
    return []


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
