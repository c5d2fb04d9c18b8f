"""Read a command line as Python would, to find the program in it and that program's arguments."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cpulaunch.host import executables

_PYTHON = re.compile(r"python[\d.]*t?")
_KINDS = {"m": "module", "c": "code"}
# Switches may run together, and the last may take a value: `-uBm app`, `-Wignore`.
_OPTION = re.compile(r"-[bBdEiIOPqRsSuv]*(?:([cmWX])(.*))?", re.DOTALL)


class PythonCommand(NamedTuple):
    """A parsed Python command. `python -u -m app --fast` is ("python", "-u"), "module", "app" and ("--fast",)."""

    interpreter: tuple[str, ...]
    kind: str  # script, module or code
    target: str
    arguments: tuple[str, ...]


def is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(word)))


def read(command: Sequence[str], environ: Mapping[str, str]) -> PythonCommand | None:
    """Parse Python with a program, or a script whose #! line names Python. Return None for any other command."""
    if is_python(command[0]):
        return _after_options(command)
    path = executables.which(command[0], environ)
    interpreter = executables.interpreter_line(path) if path else []
    if path and any(map(is_python, " ".join(interpreter).split())):
        return PythonCommand(tuple(interpreter), "script", path, tuple(command[1:]))
    return None


def _after_options(command: Sequence[str]) -> PythonCommand | None:
    interpreter, rest = [command[0]], list(command[1:])
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        option = _OPTION.fullmatch(word)
        if option is None or word == "-" or (option[1] and not option[2] and not rest):
            return None
        letter = option[1]
        value = (option[2] or rest.pop(0)) if letter else ""
        if letter in _KINDS:
            switches = word[: option.start(1)]
            if switches != "-":
                interpreter.append(switches)
            return PythonCommand(tuple(interpreter), _KINDS[letter], value, tuple(rest))
        interpreter += [word, value] if letter and not option[2] else [word]
    return PythonCommand(tuple(interpreter), "script", rest[0], tuple(rest[1:])) if rest else None
