"""`cpulaunch bench`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click

from cpulaunch.bench import baseline
from cpulaunch.bench.results import Results
from cpulaunch.bench.rounds import run_round
from cpulaunch.cli import types
from cpulaunch.cli.arms import ArmMaker, launch_parameters, parse_options
from cpulaunch.cli.base import Command, Option, Values, command_argument
from cpulaunch.cli.measuring import Session, measuring_options
from cpulaunch.core.model import Note
from cpulaunch.errors import UsageError

_DEFAULT_MAX_REGRESSION = 5.0
_SHORT_TRIAL = 0.2

_EPILOG = """\
Arms:
  default         N plain copies, environment untouched
  omp1            the same, with OMP_NUM_THREADS=1
  pinned          cpulaunch with the launch options given (see cpulaunch --help)
  pinned-logical  the same, with SMT siblings

Examples:
  cpulaunch bench -n 4 --metric '([\\d.]+) items/s' -- python work.py
  cpulaunch bench -n 4 --listen 127.0.0.1:8000 --reserve-cores 1 \\
      --client 'wrk -d5 http://127.0.0.1:{port}/' --metric 'Requests/sec: *([\\d.]+)' -- python serve.py
"""


def run(values: Values) -> int:
    """Compare ways to launch COMMAND in interleaved rounds, and say which wins, if one does."""
    maker = ArmMaker(click.get_current_context())
    if values["max_regression"] is not None and values["baseline"] is None:
        raise UsageError("--max-regression has nothing to compare with", "add --baseline FILE")
    session = Session("bench", values, maker)
    results = session.results
    _choose_arms(results, maker, values["arms"], values["arm"])
    earlier = None
    if values["baseline"] is not None:
        earlier = baseline.load(values["baseline"], session.measure)
        session.protect(values["baseline"])
    arms = list(results.arms.values())

    def work() -> None:
        for arm in arms * values["warmup"]:
            session.trial(arm)
        for index in range(values["rounds"]):
            run_round(arms, index, session.trial, results.samples, session.recorded)

    def conclude() -> None:
        walls = [sample.wall_seconds for samples in results.samples.values() for sample in samples]
        if walls and max(walls) < _SHORT_TRIAL and not session.measure.metric:
            results.notes.append(Note("short", "trials this short mostly time process start-up", "give it more work"))
        if earlier and results.complete:
            limit = _DEFAULT_MAX_REGRESSION if values["max_regression"] is None else values["max_regression"]
            results.comparisons, notes = baseline.compare(results, earlier, limit)
            results.notes += notes

    status = session.run(work, conclude, steps=len(arms) * (values["warmup"] + values["rounds"]))
    return status or int(any(comparison.regressed for comparison in results.comparisons))


def _choose_arms(results: Results, maker: ArmMaker, picked: str | None, own: Sequence[tuple[str, str]]) -> None:
    known = {
        "default": maker.plain,
        "omp1": maker.plain.plus({"env": [("OMP_NUM_THREADS", "1")]}),
        "pinned": maker.common,
        "pinned-logical": maker.common.plus({"use_logical_cores": True}),
    }
    for name, text in own:
        if name in known:
            raise UsageError(f"--arm: there is already an arm named {name!r}", "choose another name")
        with _naming_the_arm(name):
            known[name] = maker.common.plus(parse_options(types.words(text)))
    names = list(known) if picked is None else [name.strip() for name in picked.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f"--arms: there is no arm named {unknown[0]!r}", f"choose among {', '.join(known)}")
    effects: dict[str, object] = {}
    for name in dict.fromkeys([*names, *(name for name, _ in own)]):
        with _naming_the_arm(name):
            arm, effect = maker.arm(name, known[name])
        twins = [other for other in effects if effects[other] == effect]
        if not twins:
            results.arms[name] = arm
            effects[name] = effect
        elif (name, twins[0]) == ("pinned-logical", "pinned"):
            results.left_out[name] = "the same as pinned, because there are no SMT siblings to add"
        else:
            results.left_out[name] = f"the same as {twins[0]}"


@contextmanager
def _naming_the_arm(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"arm {name!r}: {error.message}", error.hint) from None


command = Command(
    "bench",
    run,
    [
        Option("--arms", metavar="NAME,...", heading="Arms", help="Run these; the first is the reference."),
        Option(
            "--arm",
            type=types.ASSIGNMENT,
            multiple=True,
            metavar="NAME='OPTIONS'",
            heading="Arms",
            help="Add an arm with more launch options. Repeatable.",
        ),
        *measuring_options(),
        Option(
            "--baseline", type=types.PATH, metavar="FILE", heading="Reports", help="Compare with an earlier --json."
        ),
        Option(
            "--max-regression",
            type=types.Number("percent", most=100),
            heading="Reports",
            help=f"Exit 1 on a loss above this and beyond noise. Default: {_DEFAULT_MAX_REGRESSION:g}.",
        ),
        *launch_parameters(),
        command_argument(),
    ],
    epilog=_EPILOG,
)
