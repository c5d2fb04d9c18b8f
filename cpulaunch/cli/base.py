"""What every command shares: grouped options that read variables, and how a command line is parsed."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from cpulaunch.host.sysroot import Sysroot
from cpulaunch.linux import signals
from cpulaunch.planning import outer_launcher

Values = dict[str, Any]


class Invocation(NamedTuple):
    """An invocation passes the caller's signal state and the Python for scripts from `main` to a command."""

    caller: signals.CallerSignals
    python: str | None


class Option(click.Option):
    """An option under a heading of `--help`. A launch option also reads `CPULAUNCH_<OPTION>`."""

    def __init__(self, *flags: str, heading: str = "Options", from_environment: bool = False, **details: Any) -> None:
        self.heading = heading
        self.flag = max(flags, key=len)
        self.variable: str | None = None
        if from_environment:
            self.variable = "CPULAUNCH_" + self.flag.removeprefix("--").upper().replace("-", "_")
        super().__init__(flags, envvar=self.variable, **details)

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        if self.variable is None or outer_launcher.is_spent(self.variable, os.environ):
            return None
        return os.environ.get(self.variable) or None

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        """Return the option's help without the range of a number, which the error for a bad value gives."""
        record = super().get_help_record(ctx)
        return record and (record[0], self.help or "")

    def get_error_hint(self, ctx: click.Context | None) -> str:
        if ctx and self.variable and ctx.get_parameter_source(self.name or "") is ParameterSource.ENVIRONMENT:
            return self.variable
        return self.flag


class Command(click.Command):
    """A command whose options end at the first other word, and whose help is grouped."""

    def __init__(
        self, name: str, run: Callable[[Values], int], params: Sequence[click.Parameter], **details: Any
    ) -> None:
        takes_command = any(param.name == "command" for param in params)
        context = {
            "allow_interspersed_args": not takes_command,
            "token_normalize_func": lambda token: token.replace("_", "-"),
            "max_content_width": 110,
            "help_option_names": ["--help"] if name == "cpulaunch" else ["-h", "--help"],
        }
        details.setdefault("help", run.__doc__)
        super().__init__(name, context, lambda **values: run(values), list(params), **details)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict(list)
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                sections[getattr(param, "heading", "Options")].append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.epilog:
            formatter.write(f"\n{self.epilog}")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def command_argument() -> click.Argument:
    return click.Argument(["command"], nargs=-1, type=click.UNPROCESSED, metavar="[--] COMMAND [ARG...]")


def json_option() -> Option:
    return Option("--json", is_flag=True, help="Print JSON.")


def invocation() -> Invocation:
    found: Invocation = click.get_current_context().obj
    return found


def open_root(sysroot: str | None) -> Sysroot:
    if not sysroot:
        return Sysroot()
    from cpulaunch.host.dump import open_dump  # It brings tarfile and three compressors, which a launch never needs.

    return open_dump(sysroot)


def show(text: str) -> None:
    """Print to stdout, without colour unless it is a terminal. Bytes that are not UTF-8 pass through."""
    if not os.isatty(1) or os.environ.get("NO_COLOR"):
        text = click.unstyle(text)
    click.echo(text.encode(errors="surrogateescape"))


def show_json(document: object) -> None:
    show(json.dumps(document))
