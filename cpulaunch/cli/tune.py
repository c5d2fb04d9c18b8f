"""`cpulaunch tune`."""

import os
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from statistics import fmean

import click

from cpulaunch.bench.measure import Sample
from cpulaunch.bench.report import summary
from cpulaunch.bench.results import Arm, Results, without_values
from cpulaunch.bench.tune import budget, space
from cpulaunch.bench.tune.rate_search import RateSearch
from cpulaunch.bench.tune.search import Search, recommended, tied_for_fastest
from cpulaunch.bench.tune.sizing import Demand
from cpulaunch.bench.tune.trials import Trials
from cpulaunch.cli import types
from cpulaunch.cli.base import Command, Option, Values, command_argument, flag_of, show
from cpulaunch.cli.bench_options.arms import ArmMaker, as_words, launch_parameters, parse_options
from cpulaunch.cli.bench_options.measuring import Session, measuring_options
from cpulaunch.cli.drawing import tune_report
from cpulaunch.core.model import Note
from cpulaunch.diagnosis.placement import is_our_copy, path_to_mirror
from cpulaunch.errors import UsageError

_EPILOG = """\
Launch options (see cpulaunch --help) apply to every candidate, and what they fix is not searched.

Examples:
  cpulaunch tune --listen 127.0.0.1:8000 --request 'POST /embed' --bodies sample.jsonl \\
      --rate 200 --max-latency 200ms -- python serve.py
  cpulaunch tune --input sample.jsonl -- python embed.py
  cpulaunch tune --budget 300 --metric '([\\d.]+) items/s' --latency 'p95 ([\\d.]+)' -- python work.py
"""


def run(values: Values) -> int:
    """Find the fastest workers x threads, matrix kernels, allocator and OpenMP runtime for COMMAND.

    With --rate, find the fewest cores that hold that rate. The last line on stdout is the launch command.
    """
    began = time.monotonic()
    if values["rate"] and not (values["request"] and values["max_latency"]):
        raise UsageError("--rate needs a request and a limit", "add --request 'POST /embed' and --max-latency 200ms")
    maker = ArmMaker(click.get_current_context(), searches_count=True)
    session = Session("tune", values, maker, values["budget"])
    results = session.results
    results.rate = values["rate"]
    rate_search = _rate_search(maker, results.rate) if results.rate else None
    if not session.measure.metric and not session.measure.has_client and not session.measure.split_work:
        message = "each worker runs the whole command, so speed is the number of workers divided by the wall time"
        results.notes.append(Note("wall-time", message, "if the workers divide one job, pass --split-work"))
    choices: dict[str, space.Choice] = {}
    best: space.Choice | None = None

    def make_arm(choice: space.Choice) -> Arm:
        choices[choice.name] = choice
        return maker.arm(choice.name, maker.common.plus(parse_options(choice.options)))[0]

    left = budget.PLANNED * values["budget"] - (time.monotonic() - began)
    trials = Trials(results, make_arm, session.trial, time.monotonic, left, session.save_progress)

    def work() -> None:
        if rate_search:
            rate_search.run(trials, values["rounds"], session.warmup)
        else:
            search = Search(trials, values["rounds"], partial(_mirrored, trials))
            search.run(space.layouts(maker.base.machine, maker.base.request), _libraries(maker), session.warmup)

    def command_line(given: Sequence[str], choice: space.Choice) -> str:
        verb = ("map",) if values["input"] else ()
        return " ".join(map(_quoted, ("cpulaunch", *verb, *given, *choice.options, "--", *results.command)))

    def conclude() -> None:
        nonlocal best
        best = rate_search.conclude(results) if rate_search else choices.get(_conclude_fastest(results) or "")
        if best:
            results.launch_command = command_line(without_values(as_words(maker.as_given)), best)
        if trials.durations:
            goal = session.goal._replace(percentile=session.percentile) if session.measure.request else None
            hint = budget.advice(values["budget"], values["timeout"], trials.wanted, fmean(trials.durations), goal)
            results.notes = budget.with_advice(results.notes, hint)

    lines = partial(tune_report.lines, verbose=values["verbose"])
    status = session.run(work, conclude, round(values["budget"]), lambda: int(time.monotonic() - began), lines)
    if best:
        show(f"\n{command_line(as_words(maker.as_given), best)}")
    return status or int(best is None)


def _rate_search(maker: ArmMaker, rate: float) -> RateSearch:
    serving = maker.asked.settings.serving
    shares_requests = serving.balance == "requests" or (serving.base_port is None and serving.balance != "clients")
    return RateSearch(maker.base.machine, maker.base.request, Demand(rate, workers_share_requests=shares_requests))


def _mirrored(trials: Trials, choice: space.Choice, sample: Sample) -> space.Choice | None:
    """Return the choice with --mirror for the files that its trial read from another node, if there are any."""
    paths = sorted({path_to_mirror(one) for one in sample.remote_files if os.path.exists(one) and not is_our_copy(one)})
    if not paths or "--mirror" in trials.arm(choice).options:
        return None
    options = choice.options + tuple(word for path in paths for word in ("--mirror", path))
    twin = space.Choice(f"{choice.name} +mirror", options)
    try:
        trials.arm(twin)
    except UsageError as error:
        trials.results.left_out[twin.name] = str(error)
        return None
    return twin


def _conclude_fastest(results: Results) -> str | None:
    """Put the recommended arm in `results` and return its name, or add a note if all are over the latency limit."""
    if best := recommended(results):
        results.recommended = best.name
        if len(tied := tied_for_fastest(results)) > 1:
            message = f"the command is for {best.name}, the simplest of the {len(tied)} launches that tie for fastest"
            results.notes.append(Note("simplest", message))
    elif results.explored and all(map(results.is_over_limit, filter(None, results.every_arm))):
        limit = summary.with_unit(results.max_latency, summary.latency_unit(results))
        hint = "raise --max-latency"
        if results.measure.client:
            hint = "use less load, as with fewer connections in --client, or let --request find the rate"
        results.notes.append(Note("latency", f"no candidate has a latency within {limit}", hint, warning=True))
    return results.recommended


def _libraries(maker: ArmMaker) -> list[space.Choice]:
    """List the speed-ups, allocators, OpenMP runtimes and `--preload` that are available and not fixed by the user."""

    def installed(option: str, names: tuple[str, ...]) -> list[str]:
        if getattr(maker.asked.settings.environment, option) != "auto":
            return []
        found = []
        for name in names:
            with suppress(UsageError):  # That is how a missing library shows.
                maker.prepared(maker.common.plus({option: name}))
                found.append(name)
        return found

    allocators = installed("memory_allocator", ("keep", "tcmalloc", "jemalloc"))
    choices = [*_other_speedups(maker), *space.library_choices(allocators, installed("omp_runtime", ("intel",)))]
    with suppress(UsageError):  # It conflicts with one of the user's options.
        if not maker.asked.settings.program.preload and maker.prepared(maker.common.plus({"preload": True})).forks:
            choices.append(space.Choice("+preload", ("--preload",)))
    return choices


def _other_speedups(maker: ArmMaker) -> Iterator[space.Choice]:
    """Yield the values of `--matmul` and `--huge-pages` that change the launch, unless the user has given one."""
    for option, value in ("matmul", "onednn"), ("matmul", "default"), ("huge_pages", "off"):
        if option not in maker.common.values:
            with suppress(UsageError):  # It conflicts with one of the user's options.
                if maker.prepared(maker.common.plus({option: value})).jobs[0].environ != maker.base.jobs[0].environ:
                    yield space.Choice(f"+{flag_of(option)[2:]}-{value}", (flag_of(option), value))


def _quoted(word: str) -> str:
    """Quote a word for a shell, on one line even if it holds a newline."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = ""
    for byte in word.encode(errors="surrogateescape"):
        is_plain = 32 <= byte < 127 and chr(byte) not in "\\'"
        escaped += chr(byte) if is_plain else f"\\x{byte:02x}"
    return f"$'{escaped}'"


command = Command(
    "tune",
    run,
    [
        Option(
            "--budget",
            type=types.Number("seconds", zero=False),
            default=300.0,
            heading="Search",
            help="Search for at most this many seconds. Default: 300.",
        ),
        Option(
            "--rate",
            type=types.Number("r", zero=False),
            heading="Search",
            help="Find the fewest cores that answer R requests a second within --max-latency.",
        ),
        *measuring_options(),
        *launch_parameters(),
        command_argument(),
    ],
    epilog=_EPILOG,
)
