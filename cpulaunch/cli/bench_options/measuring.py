"""What `bench` and `tune` share: the options of the measure, the progress display and the reports."""

import contextlib
import json
import os
import random
import signal
import sys
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from math import inf
from typing import Any

import click

from cpulaunch.bench.load.capacity import TRIAL_SECONDS, Goal
from cpulaunch.bench.load.http_load import Order
from cpulaunch.bench.measure import Measure, Sample, check_pattern, require_one_unit, require_units_or_none
from cpulaunch.bench.report import gate_summary, markdown, summary, svg
from cpulaunch.bench.results import Arm, Results
from cpulaunch.bench.trial.trial import Setup, run_trial
from cpulaunch.cli import topology, types
from cpulaunch.cli.base import Option, Values, invocation, show
from cpulaunch.cli.bench_options import load
from cpulaunch.cli.bench_options.arms import ArmMaker
from cpulaunch.cli.drawing import maps
from cpulaunch.console import Console, printable
from cpulaunch.errors import TrialError, UsageError
from cpulaunch.host import executables
from cpulaunch.host.processor import read_processor
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.jobs import placeholders
from cpulaunch.linux import files
from cpulaunch.planning.cores import cores_within

_BAR_WIDTH = 20
_SHELL_OPERATORS = {"|", "||", "&&", ";", ">", ">>", "<", "2>&1", "&"}
_ARM_SECONDS = 120.0  # of the searches for one arm's capacity, in all rounds together
_RENDERERS: dict[str, Callable[[Results], str]] = {
    "json": lambda results: json.dumps(results.document(), indent=1) + "\n",
    "markdown": markdown.render,
    "svg": svg.render,
}


def measuring_options() -> list[Option]:
    def measure(flag: str, text: str, **details: Any) -> Option:
        return Option(flag, help=text, heading="Measure (default: wall time)", **details)

    def report(flag: str, text: str) -> Option:
        return Option(flag, help=text, heading="Reports", type=types.PATH, metavar="FILE")

    pattern, seconds = types.Parsed("regex", check_pattern), types.Number("seconds", zero=False)
    return [
        *load.options(),
        measure("--metric", "Read a speed from each worker's output, and add them up.", type=pattern),
        measure("--lower-is-better", "The metric is a time or a cost.", is_flag=True),
        measure("--latency", "Read a latency from each worker's output, and take the worst.", type=pattern),
        measure("--client", "Start the workers as a server, and measure this command.", metavar="'COMMAND'"),
        measure("--split-work", "The workers divide one job, rather than each doing all of it.", is_flag=True),
        measure("--input", "Time `cpulaunch map` on the lines of this file.", type=types.PATH, metavar="FILE"),
        measure("--rounds", "Trials of each arm. Default: 6.", type=types.Whole("n", 1, 10_000), default=6),
        measure(
            "--warmup", "Rounds to discard first. Default: 1, or 0 with --request.", type=types.Whole("n", 0, 10_000)
        ),
        measure("--timeout", "Fail a trial that takes longer. Default: 600.", type=seconds, default=600.0),
        report("--json", "Write every sample, each plan and the machine as JSON."),
        report("--markdown", "Write a summary, as for $GITHUB_STEP_SUMMARY."),
        report("--svg", "Write a chart."),
    ]


def command_words(flag: str, text: str) -> tuple[str, ...]:
    """Split a command that was given as one option."""
    words = tuple(types.words(text))
    if operators := _SHELL_OPERATORS.intersection(words):
        raise UsageError(f"{flag} runs no shell, so {min(operators)!r} would be an argument", "wrap it in sh -c")
    return words


def _read_measure(values: Values, has_port: bool) -> Measure:
    client = command_words("--client", values["client"] or "")
    if values["client"] is not None:
        if not has_port and placeholders.names_a_port(client):
            raise UsageError("{port} in --client has no value", "give --listen or --base-port")
        executables.require(client[0] if client else "", os.environ)
    if values["lower_is_better"] and not values["metric"]:
        raise UsageError("--lower-is-better describes --metric", "add --metric, or leave out --lower-is-better")
    if client and values["input"]:
        raise UsageError("--input is for a filter, and --client is for a server", "give one of the two")
    split_work = values["split_work"] or values["input"] is not None
    return Measure(values["metric"], values["lower_is_better"], values["latency"], client, split_work)


class Session:
    """A session runs the trials of one `bench` or `tune`, shows their progress, and writes the reports."""

    def __init__(self, verb: str, values: Values, maker: ArmMaker, budget: float = inf) -> None:
        base, machine = maker.base, maker.base.machine
        settings = maker.asked.settings
        self._paths = {kind: values[kind] for kind in _RENDERERS if values[kind] is not None}
        for path in self._paths.values():
            files.check_writable(path)
        regular = [os.path.realpath(path) for path in self._paths.values() if not files.is_stream(path)]
        if len(set(regular)) < len(regular):
            raise UsageError("two reports would be written to the same file", "give each report its own file")
        request, limit, listen = load.read_request(values), values["max_latency"], settings.serving.listen
        has_port = not listen.path if listen else settings.serving.base_port is not None
        bodies = load.read_bodies(values)
        self.measure = load.measure_of(request, bodies, values) if request else _read_measure(values, has_port)
        self.warmup: int = int(not request) if values["warmup"] is None else values["warmup"]
        # A budget holds about a dozen trials, and at least a few.
        most_seconds = min(values["timeout"] / 2, budget / 4)
        seconds = max(TRIAL_SECONDS, _ARM_SECONDS / values["rounds"])
        goal = Goal(limit and limit / 1000, min(seconds, budget / 12, most_seconds), most_seconds)
        self.goal = goal = goal._replace(is_for_sizing=bool(values.get("rate")))
        reserved = base.plan.idle_reasons.get("reserved") if base.jobs[0].pinned else None
        self._setup = Setup(
            self.measure,
            machine,
            values["timeout"],
            reserved,
            limit is not None,
            listen and listen.port,
            request and Order(request, goal, random.getrandbits(32), bodies=bodies),
            self._show_step,
        )
        self._launches = maker.launches
        self.console = Console(settings.logging.quiet)
        self._shows_bar = not settings.logging.quiet and os.isatty(2)
        self._advance: Callable[[str, int], None] = lambda line, _: self.console.say(line)
        self._baseline_path: str | None = None
        self.percentile: int | None = None  # of the built-in client: the baseline's, or else the first trial's
        invocation().caller.interrupt_on_stop()
        facts = read_processor(Sysroot())._asdict() | {
            "allowed_cpus": len(machine.allowed),
            "allowed_cores": len(cores_within(machine, machine.allowed)),
            "quota": machine.quota,
            "topology": topology.document(machine),
        }
        self.results = Results(verb, settings.program.command, self.measure, facts, notes=maker.notes)
        self.results.max_latency = limit
        self.results.date = datetime.now(timezone.utc).isoformat(timespec="seconds")

    def protect_baseline(self, path: str) -> None:
        """Mark the baseline's file, so that only a complete run can overwrite it."""
        self._baseline_path = os.path.realpath(path)

    def trial(self, arm: Arm, remark: str = "") -> Sample:
        setup, results = self._setup, self.results
        if order := setup.order:
            rounds = results.samples[arm.name] if arm.name in results.samples else results.explored.get(arm.name, ())
            number = 2 * len(rounds) + (arm.name in results.samples)
            goal = order.goal._replace(percentile=self.percentile)
            setup = setup._replace(order=order._replace(round=number, goal=goal))
        sample = run_trial(setup, arm, self._launches[arm.name])
        self.percentile = self.percentile or (int(sample.percentile) if sample.percentile else None)
        require_one_unit(one.unit for one in (sample, *results.every_sample))
        require_units_or_none(one.latency_unit for one in (sample, *results.every_sample) if one.latency)
        figure = summary.with_unit(sample.value, sample.unit or self.measure.unit)
        self._advance(f"{arm.name}: {'over the limit' if sample.over_limit else figure}{remark}", 1)
        return sample

    def _show_step(self, arm: Arm, step: dict[str, Any]) -> None:
        latency = f"p{step['percentile']} {summary.figure(step['latency'])} ms"
        outcome = f"{step['failed']} failed" if step["failed"] else latency
        self._advance(f"{arm.name}: at {summary.figure(step['rate'])} requests/s, {outcome}", 0)

    def save_progress(self) -> None:
        """Write the JSON report of the samples so far, so that even a KILL loses none."""
        if "json" in self._paths and not files.is_stream(self._paths["json"]):
            self._write("json")

    def _write(self, kind: str) -> None:
        if self.results.complete or os.path.realpath(self._paths[kind]) != self._baseline_path:
            files.write_whole(self._paths[kind], _RENDERERS[kind](self.results).encode())

    @contextlib.contextmanager
    def _progress(self, length: int, position: Callable[[], int] | None) -> Iterator[None]:
        if not self._shows_bar:
            yield
            return
        with click.progressbar(range(length), file=sys.stderr, width=24) as bar:

            def advance(outcome: str, trials: int) -> None:
                bar.label = printable(outcome)[:44].ljust(44)
                bar.update(position() - bar.pos if position else trials)
                bar.render_progress()

            self._advance = advance
            yield

    def run(
        self,
        work: Callable[[], None],
        conclude: Callable[[], None],
        steps: int,
        position: Callable[[], int] | None = None,
        lines: Callable[[Results], Iterator[str]] | None = None,
    ) -> int:
        """Do the trials, then report whatever was measured. Return 0, or the status of an interruption."""
        status = 0
        try:
            with self._progress(steps, position):
                work()
            self.results.complete = True
        except KeyboardInterrupt as interruption:
            status = 128 + (interruption.args[0] if interruption.args else signal.SIGINT)
        except TrialError:
            self.results.notes += self.results.caveats()
            self._write_reports()
            raise
        self.results.notes += self.results.caveats()
        conclude()
        try:
            if self.results.scores or self.results.explored:
                show("\n".join((lines or _lines)(self.results)))
        finally:
            self._write_reports()
        return status

    def _write_reports(self) -> None:
        if self.results.scores or self.results.explored:
            for kind in self._paths:
                self._write(kind)


def _lines(results: Results) -> Iterator[str]:
    yield from (*map(printable, summary.commands(results)), summary.heading(results), "")
    if comparison := summary.comparison_table(results):
        bars = ["", *_bars([ratio.value for ratio in results.ratios().values()])]
        yield from maps.table([[row[0], bar, *row[1:]] for row, bar in zip(comparison, bars, strict=True)])
        yield ""
    if curve := summary.rate_table(results):
        yield from (*maps.table(curve), "")
    if checks := gate_summary.table(results):
        yield from (*maps.table(checks), "")
    for verdict in gate_summary.headlines(results):
        yield click.style(printable(verdict), bold=True)
    yield from map(printable, summary.remarks(results))


def _bars(speeds: list[float]) -> list[str]:
    block = "█" if "utf" in sys.getfilesystemencoding() else "#"
    return [block * max(1, round(_BAR_WIDTH * speed / max(speeds))) if speed else "" for speed in speeds]
