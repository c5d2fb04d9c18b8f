"""Read the values of options. Each complaint says what would be right."""

import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any

import click

from cpulaunch.core.cpuset import IdSet
from cpulaunch.core.model import Address
from cpulaunch.errors import ParseError, UsageError
from cpulaunch.runtime.recipe import MAX_PORT


class Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A value read by a function that raises the project's own errors."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except UsageError as error:
            self.fail(str(error), param, ctx)

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return words(rv)


class _Path(Parsed):
    """Any text, completed as a file name. click's own path type would load its translations on every launch."""

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        return click.Path().shell_complete(ctx, param, incomplete)


def words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ParseError(f"cannot split {text[:60]!r} into words: {error}", "balance its quotes") from None


def whole(name: str, least: int, most: int, unset: Sequence[int] = ()) -> Parsed:
    """A whole number. Those in `unset` are how other launchers spell "not given"."""

    def parse(text: str) -> int | None:
        hint = f"give a whole number from {least} to {most:,}"
        if not re.fullmatch(r"[+-]?[0-9]{1,30}", text.strip()):
            raise ParseError(f"{text[:40]!r} is not a whole number", hint)
        if int(text) in unset:
            return None
        if not least <= int(text) <= most:
            raise ParseError(f"{int(text)} is {'past the limit' if int(text) > most else 'too low'}", hint)
        return int(text)

    return Parsed(name, parse)


def number(name: str, *, zero: bool = True, most: float = 1e9) -> Parsed:
    """A finite number that is not negative."""

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = -1.0
        if not 0 <= value <= most or not (value or zero):
            hint = f"give a number {'from 0' if zero else 'above 0'} up to {most:,.0f}"
            raise ParseError(f"{text[:40]!r} is not a number in range", hint)
        return value

    return Parsed(name, parse)


def id_list(kind: type[IdSet], name: str = "list") -> Parsed:
    """A list of ids. Nothing and -1 are how other launchers spell "not given"."""
    return Parsed(name, lambda text: None if text.strip() in ("", "-1") else kind.parse(text))


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise ParseError(f"{text[:40]!r} sets no variable", "write it as NAME=VALUE")
    return name, value


def _address(text: str) -> Address:
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^:\[\]]*)):([0-9]{1,5})", text.strip())
    if not match or int(match[3]) > MAX_PORT:
        raise ParseError(f"{text[:60]!r} is not an address", "write it like 127.0.0.1:8000, :8000 or [::1]:8000")
    return Address(match[1] or match[2] or "0.0.0.0", int(match[3]))


def _file_name(text: str) -> str:
    if "/" in text:
        raise ParseError(f"{text[:40]!r} holds a slash", "put the folder in --log-dir")
    return text


ASSIGNMENT = Parsed("name=value", _assignment)
ADDRESS = Parsed("host:port", _address)
FILE_NAME = Parsed("name", _file_name)
PID = whole("pid", 1, 1 << 22)
PATH = _Path("path", str)
