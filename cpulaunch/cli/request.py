"""Turn parsed launch options into a Request and Settings."""

from typing import NamedTuple

import click
from click.core import ParameterSource

from cpulaunch.cli import compat
from cpulaunch.cli.base import Option, Values, invocation
from cpulaunch.core.lifecycle import Policy
from cpulaunch.core.model import Note, Request
from cpulaunch.errors import UsageError
from cpulaunch.runtime.settings import Settings

_EXCLUSIVE = (
    ("quiet", "verbose"),
    ("module", "no_python"),
    *(("plain", other) for other in ("backend", "threads", "confine", "memory_allocator", "omp_runtime")),
)


class Asked(NamedTuple):
    """A launch as the user asked for it."""

    request: Request
    settings: Settings
    notes: tuple[Note, ...]


def given_options(context: click.Context) -> list[Option]:
    """List the launch options that a flag or a variable has set."""
    options = (param for param in context.command.params if isinstance(param, Option) and param.variable)
    return [option for option in options if _is_set(context.params[option.name or ""])]


def _is_set(value: object) -> bool:
    return value is not None and value is not False and value not in ("", ())


def read_launch(context: click.Context) -> Asked:
    given: Values = {option.name or "": context.params[option.name or ""] for option in given_options(context)}
    from_variables = {name for name in given if context.get_parameter_source(name) is ParameterSource.ENVIRONMENT}
    _settle_conflicts(given, from_variables)
    flags = {name: value for name, value in given.items() if name not in from_variables}
    values, notes = compat.translate(flags, {name: value for name, value in given.items() if name in from_variables})
    if "node_id" in values:
        values["node_ids"] = values.pop("node_id")
    if "max_restarts" in values and values.get("restart", "no") == "no":
        notes.append(Note("no-restarts", "--max-restarts has no effect without --restart", "add --restart on-failure"))
    if values.get("keep_memory") and values.get("memory_allocator") != "jemalloc":
        notes.append(Note("no-jemalloc", "--benchmark affects jemalloc only", "add --memory-allocator jemalloc"))

    def fields(names: tuple[str, ...]) -> Values:
        return {name: values[name] for name in names if name in values}

    variables = (param.variable for param in context.command.params if isinstance(param, Option))
    settings = Settings(**fields(Settings._fields))._replace(
        command=tuple(context.params.get("command", ())),
        python=values.get("python", invocation().python),
        expand="expand" in values or "base_port" in values,
        policy=Policy(**fields(Policy._fields)),
        option_variables=tuple(filter(None, variables)),
    )
    return Asked(Request(**fields(Request._fields)), settings, tuple(notes))


def _settle_conflicts(given: Values, from_variables: set[str]) -> None:
    """Of two options that exclude each other, a flag beats a variable. Two of a kind are an error."""
    for pair in _EXCLUSIVE:
        if given.keys() >= set(pair):
            weaker = from_variables.intersection(pair)
            if len(weaker) != 1:
                first, second = (f"--{name.replace('_', '-')}" for name in pair)
                raise UsageError(f"{first} conflicts with {second}", "give one of the two")
            del given[weaker.pop()]
