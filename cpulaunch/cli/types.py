"""Parse the values of options. Each error says what a valid value looks like."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from math import isnan
from typing import Any

import click

from cpulaunch.core.cpuset import IdSet
from cpulaunch.core.model import MAX_PORT, Address
from cpulaunch.errors import ParseError, UsageError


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


class _Paths(click.Path):
    """A path for a repeatable option. It expands `~`, which a shell leaves alone in a variable or after `=`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return os.path.expanduser(value)

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return words(rv)


class Whole(click.IntRange):
    """A whole number. The texts in `unset`, which other launchers use for "not given", become None."""

    def __init__(self, name: str, least: int, most: int, unset: Sequence[str] = ()) -> None:
        super().__init__(least, most)
        self.name = name
        self._unset = unset

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if str(value).strip() in self._unset:
            return None
        try:
            return super().convert(value, param, ctx)
        except click.BadParameter:
            self.fail(f"{value[:40]!r} is not a whole number in range; give one from {self.min} to {self.max:,}")


class WorkerCount(Whole):
    """A whole number, or `auto`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        value = str(value).removeprefix("=")  # click leaves the = of `-n=4` in the value.
        if value.strip().lower() == "auto":
            return "auto"
        try:
            return super().convert(value, param, ctx)
        except click.BadParameter as error:
            self.fail(f"{error.message}, or auto")


class Number(click.FloatRange):
    """A number that is not negative."""

    def __init__(self, name: str, *, zero: bool = True, most: int = 10**9) -> None:
        super().__init__(0, most, min_open=not zero)
        self.name = name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if isnan(number):  # It passes every comparison.
            self.fail(f"{value!r} is not a number")
        return number


def words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ParseError(f"cannot split {text[:60]!r} into words: {error}", "balance its quotes") from None


def id_list(kind: type[IdSet], name: str = "list") -> Parsed:
    """Return the type for a list of ids. Empty text and -1, which other launchers use for "not given", become None."""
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


def _listen_address(text: str) -> Address:
    if not text.strip().startswith("unix:"):
        return _address(text)
    if not (path := text.strip().removeprefix("unix:")):
        raise ParseError("unix: names no socket", "write it like unix:/run/app.sock")
    return Address("", 0, path=os.path.normpath(os.path.expanduser(path)))


def _size(text: str) -> int:
    """Read a size as Docker does (512M, 2G) or as Kubernetes does (2Gi). Both are powers of 1,024 here."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) ?(?:([kmgt])i?)?b?", text.strip().lower())
    size = int(float(match[1]) * 1024 ** (" kmgt".index(match[2] or " "))) if match else 0
    if size < 1 << 20:
        raise ParseError(f"{text[:40]!r} is not a size of at least 1M", "write it like 512M, 2G or 2Gi")
    return size


def _url_path(text: str) -> str:
    if not re.fullmatch(r"/[!-~]{0,2000}", text):
        raise ParseError(f"{text[:40]!r} is not the path of a URL", "write it like /health, with %20 for a space")
    return text


def _file_name(text: str) -> str:
    if "/" in text:
        raise ParseError(f"{text[:40]!r} contains a slash", "put the folder in --log-dir")
    return text


def _module(text: str) -> str:
    if text.endswith(".py") or not all(part.isidentifier() for part in text.split(".")):
        raise ParseError(
            f"{text[:40]!r} is not the name of a module", "write it as you would after `import`, like scipy.signal"
        )
    return text


ASSIGNMENT = Parsed("name=value", _assignment)
ADDRESS = Parsed("host:port", _address)
LISTEN_ADDRESS = Parsed("address", _listen_address)
FILE_NAME = Parsed("name", _file_name)
MODULE = Parsed("name", _module)
SIZE = Parsed("size", _size)
URL_PATH = Parsed("path", _url_path)
PID = Whole("pid", 1, 1 << 22)
PATH = click.Path(readable=False)
PATHS = _Paths()
