"""Turn parsed launch options into a Request and Settings."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import click
from click.core import ParameterSource

from cpulaunch.cli.base import Option, Values, flag_of, invocation
from cpulaunch.cli.launch_options import compat, http_request, spelling
from cpulaunch.core.model import Note, Request
from cpulaunch.core.supervision import Policy
from cpulaunch.errors import UsageError
from cpulaunch.jobs import placeholders
from cpulaunch.jobs.job import Asked
from cpulaunch.jobs.settings import Environment, Logging, Pinning, Program, Serving, Settings
from cpulaunch.linux import endpoints

REPEATED = {"env", "preload_module", "mirror"}

_EXCLUSIVE = (
    ("quiet", "verbose"),
    ("module", "no_python"),
    ("direct_output", "prefix"),
    ("direct_output", "log_dir"),
    ("plain", "backend"),
    ("plain", "threads"),
    ("plain", "confine"),
    ("plain", "hide_other_cpus"),
    ("plain", "memory_allocator"),
    ("plain", "omp_runtime"),
    ("plain", "mirror"),
    ("plain", "preload"),
    ("plain", "preload_module"),
    ("no_python_hook", "preload"),
    ("no_python_hook", "preload_module"),
)


class Given(NamedTuple):
    """The launch options that were set, by name, and the command."""

    flags: Values
    variables: Values
    command: tuple[str, ...]
    option_variables: tuple[str, ...]  # all that could have been set
    notes: tuple[Note, ...] = ()

    @property
    def values(self) -> Values:
        return self.variables | self.flags

    def without(self, names: Iterable[str]) -> "Given":
        unwanted = set(names)
        return self._replace(
            flags={name: value for name, value in self.flags.items() if name not in unwanted},
            variables={name: value for name, value in self.variables.items() if name not in unwanted},
        )

    def plus(self, flags: Values) -> "Given":
        """Add flags, as if they came last on the command line."""
        for name in flags.keys() & REPEATED:
            flags = flags | {name: (*self.values.get(name, ()), *flags[name])}
        return self._replace(flags=self.flags | flags, variables=self.without(flags).variables)


def read_given(context: click.Context) -> Given:
    flags, variables, option_variables = {}, {}, []
    for option in context.command.params:
        if not (isinstance(option, Option) and option.variable and option.name):
            continue
        option_variables.append(option.variable)
        value = context.params[option.name]
        if value is None or value is False or value in ("", ()):
            continue
        if context.get_parameter_source(option.name) is ParameterSource.ENVIRONMENT:
            variables[option.name] = value
        else:
            flags[option.name] = value
    notes = tuple(spelling.misspelt(os.environ, option_variables))
    return Given(flags, variables, tuple(context.params["command"]), tuple(option_variables), notes)


def interpret(given: Given) -> Asked:
    given = _without_conflicts(given)
    values, notes = compat.translate(given.flags, given.variables)
    if "max_restarts" in values and values.get("restart", "no") == "no":
        notes.append(Note("no-restarts", "--max-restarts has no effect without --restart", "add --restart on-failure"))
    if values.get("keep_memory") and values.get("memory_allocator") != "jemalloc":
        notes.append(Note("no-jemalloc", "--benchmark affects jemalloc only", "add --memory-allocator jemalloc"))
    notes += _settle_address(values, given.command)
    if "concurrency" in values and values.get("balance") != "requests":
        notes.append(
            Note("no-queue", "--concurrency has no effect without --balance requests", "add --balance requests")
        )
    sources = [flag_of(name) for name in ("health", "notify", "ready_after") if name in values]
    if len(sources) > 1:
        notes.append(Note("one-source", f"{sources[0]} decides when a worker serves", f"leave out {sources[-1]}"))
    values["request"] = http_request.read(values)
    if values["request"] and values.get("protocol") == "grpc":
        raise UsageError("--request speaks HTTP/1.1, and --protocol is grpc", "use --health, which speaks gRPC")
    if values.get("ninstances") == "auto":
        if values.get("start") == "together":
            raise UsageError("--ninstances auto conflicts with --start together", "give a number, or leave out --start")
        values |= {"ninstances": None, "auto": True, "supervise": True}
    values |= {
        "node_ids": values.get("node_id"),
        "command": given.command,
        "python": values.get("python", invocation().python),
        "expand": "expand" in values or "base_port" in values or values["has_private_ports"],
        "preload": "preload" in values or "preload_module" in values,
        "option_variables": given.option_variables,
    }

    def among(names: Iterable[str]) -> Values:
        return {name: values[name] for name in names if name in values}

    settings = Settings(
        program=Program(**among(Program._fields)),
        pinning=Pinning(**among(Pinning._fields)),
        environment=Environment(**among(Environment._fields)),
        serving=Serving(**among(Serving._fields)),
        logging=Logging(**among(Logging._fields)),
        policy=Policy(**among(Policy._fields)),
        **among(["plain", "sysroot"]),
    )
    return Asked(Request(**among(Request._fields)), settings, (*given.notes, *notes))


def _settle_address(values: Values, command: tuple[str, ...]) -> list[Note]:
    """Add the listening address and what follows from it to `values`. Refuse options that cannot work with it."""
    passed_in, notes = endpoints.passed_in(os.environ)
    if passed_in:
        if "listen" in values:
            notes.append(Note("passed-in", f"the socket that was passed in, {passed_in}, takes the place of --listen"))
        values["listen"] = passed_in
    listen, texts = values.get("listen"), [*command, *dict(values.get("env", ())).values()]
    values["has_private_ports"] = bool(listen) and "base_port" not in values and placeholders.names_a_port(texts)
    if values.get("balance") == "requests" and not listen:
        raise UsageError("--balance requests needs an address to listen on", "add --listen HOST:PORT")
    if values.get("protocol", "http") != "http" and not (listen or "health" in values):
        notes.append(
            Note("no-front", "--protocol has no effect without --listen or --health", "add --listen HOST:PORT")
        )
    if "worker_metrics" in values and "metrics" not in values:
        raise UsageError("--worker-metrics needs --metrics", "add --metrics HOST:PORT")
    if values.get("balance") == "clients" and ("base_port" in values or (listen and listen.path)):
        raise UsageError("--balance clients needs one TCP port for all workers", "use --listen HOST:PORT")
    return notes


def _without_conflicts(given: Given) -> Given:
    """Drop each variable that conflicts with a flag. Two flags or two variables that conflict are an error."""
    needs_hook = [("plain", "matmul"), ("no_python_hook", "matmul")] if given.values.get("matmul") == "onednn" else []
    for first, second in (*_EXCLUSIVE, *needs_hook):
        if first in given.values and second in given.values:
            weaker = given.variables.keys() & {first, second}
            if len(weaker) != 1:
                raise UsageError(f"{flag_of(first)} conflicts with {flag_of(second)}", "give one of the two")
            given = given.without(weaker)
    return given
