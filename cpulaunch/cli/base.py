"""What every command shares: grouped options that read variables, and how a command line is parsed."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click

from cpulaunch.core import outer
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.runtime import signals

Values = dict[str, Any]


class Invocation(NamedTuple):
    """What the entry point knows and a command may need."""

    inherited: signals.Inherited
    python: str | None


class Option(click.Option):
    """An option under a heading of `--help`. A launch option also reads `CPULAUNCH_<OPTION>`."""

    def __init__(self, *flags: str, heading: str = "Options", from_environment: bool = False, **details: Any) -> None:
        self.heading = heading
        self.flag = next(flag for flag in flags if flag.startswith("--"))
        self.variable = "CPULAUNCH_" + self.flag[2:].upper().replace("-", "_") if from_environment else None
        super().__init__(flags, envvar=self.variable, **details)

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        if self.variable is None or outer.is_spent(self.variable, os.environ):
            return None
        return os.environ.get(self.variable) or None

    def get_error_hint(self, ctx: click.Context | None) -> str:
        source = ctx.get_parameter_source(self.name or "") if ctx else None
        return self.variable if self.variable and source is click.core.ParameterSource.ENVIRONMENT else self.flag


class Command(click.Command):
    """A command whose options end at the first other word, and whose help is grouped."""

    def __init__(
        self, name: str, run: Callable[[Values], int], params: Sequence[click.Parameter], **details: Any
    ) -> None:
        takes_command = any(param.name == "command" for param in params)
        context = {
            "allow_interspersed_args": not takes_command,
            "help_option_names": [],  # click's own would load its translations on every launch
            "token_normalize_func": lambda token: token.replace("_", "-"),
            "max_content_width": 110,
        }
        details.setdefault("help", run.__doc__)
        shown: Values = {"is_flag": True, "is_eager": True, "expose_value": False, "callback": _show_help}
        params = [*params, Option("-h", "--help", help="Show this help.", **shown)]
        super().__init__(name, context, lambda **values: run(values), params, **details)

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


def _show_help(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        show(context.get_help())
        context.exit()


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
    from cpulaunch.host.dump import open_dump  # tarfile is too slow to load on every launch

    return open_dump(sysroot)


def show(text: str) -> None:
    """Print to stdout, without colour unless it is a terminal. Bytes that are not UTF-8 pass through."""
    plain = not (sys.stdout and sys.stdout.isatty()) or os.environ.get("NO_COLOR")
    click.echo(os.fsencode(click.unstyle(text) if plain else text))


def show_json(document: object) -> None:
    import json

    show(json.dumps(document))
