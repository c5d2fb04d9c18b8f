"""`cpulaunch bench`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os.path import realpath

import click

from cpulaunch.bench import baseline, result_file, versions
from cpulaunch.bench.results import Results
from cpulaunch.bench.rounds import run_round
from cpulaunch.cli import types
from cpulaunch.cli.arms import ArmMaker, launch_parameters, parse_options, require_program
from cpulaunch.cli.base import Command, Option, Values, command_argument
from cpulaunch.cli.measuring import Session, command_words, measuring_options
from cpulaunch.cli.request import Given
from cpulaunch.core.model import Note
from cpulaunch.errors import CpulaunchError, UsageError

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
  cpulaunch bench -n 4 --against 'python old/work.py' --max-regression 10 -- python work.py
  cpulaunch bench -n 4 --listen 127.0.0.1:8000 --reserve-cores 1 \\
      --client 'wrk -d5 http://127.0.0.1:{port}/' --metric 'Requests/sec: *([\\d.]+)' -- python serve.py
"""


def run(values: Values) -> int:
    """Compare ways to launch COMMAND in interleaved rounds, and say which wins, if one does."""
    maker = ArmMaker(click.get_current_context())
    is_gate = values["baseline"] is not None or values["against"] is not None
    if values["max_regression"] is not None and not is_gate:
        raise UsageError("--max-regression has nothing to compare with", "add --baseline FILE or --against 'COMMAND'")
    if values["against"] is not None and values["rounds"] < 2:
        raise UsageError("--against cannot tell a loss from noise in one round", "use --rounds 5 or more")
    for report in "svg", "markdown":
        if values[report] and values["baseline"] and realpath(values[report]) == realpath(values["baseline"]):
            raise UsageError(f"--{report} would overwrite the baseline", "give it a file of its own")
    limit = _DEFAULT_MAX_REGRESSION if values["max_regression"] is None else values["max_regression"]
    session = Session("bench", values, maker)
    results = session.results
    results.max_regression = limit if is_gate else None
    picked = values["arms"]
    if picked is None and values["against"] is not None:
        picked = "pinned"  # The question is the program, not the launch.
    launches = _choose_arms(results, maker, picked, values["arm"])
    if values["against"] is not None:
        _add_older_version(results, maker, launches, values["against"])
    earlier = None
    if values["baseline"] is not None:
        earlier = result_file.load(values["baseline"], session.measure)
        results.history = earlier.nights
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
        if results.older_arms and results.complete:
            results.comparisons += versions.compare(results, limit)
        if earlier and results.complete:
            comparisons, notes = baseline.compare(results, earlier, limit)
            results.comparisons += comparisons
            results.notes += notes

    status = session.run(work, conclude, steps=len(arms) * (values["warmup"] + values["rounds"]))
    return status or int(results.regressed)


def _choose_arms(
    results: Results, maker: ArmMaker, picked: str | None, own: Sequence[tuple[str, str]]
) -> dict[str, Given]:
    """Fill in the arms, and return the options of each."""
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
    return {name: known[name] for name in results.arms}


def _add_older_version(results: Results, maker: ArmMaker, launches: dict[str, Given], text: str) -> None:
    """Put before each arm one that launches the older command in the same way."""
    older_command = results.older_command = command_words("--against", text)
    if not older_command:
        raise UsageError("--against names no command", "write it like --against 'python old/work.py'")
    present, results.arms = results.arms, {}
    for name, given in launches.items():
        older_name = results.older_arms[name] = f"{name} (old)"
        if older_name in present:
            raise UsageError(f"--arm: --against needs the name {older_name!r}", "choose another name")
        older = given._replace(command=older_command)
        try:
            require_program(maker.prepared(older))
        except CpulaunchError as error:
            raise type(error)(f"--against: {error.message}", error.hint) from None
        results.arms[older_name], _ = maker.arm(older_name, older)
        results.arms[name] = present[name]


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
        Option("--baseline", type=types.PATH, metavar="FILE", heading="Gate", help="Compare with an earlier --json."),
        Option(
            "--against",
            metavar="'COMMAND'",
            heading="Gate",
            help="Compare with this older version of COMMAND, in the same rounds.",
        ),
        Option(
            "--max-regression",
            type=types.Number("percent", most=100),
            heading="Gate",
            help=f"Exit 1 on a loss above this and beyond noise. Default: {_DEFAULT_MAX_REGRESSION:g}.",
        ),
        *launch_parameters(),
        command_argument(),
    ],
    epilog=_EPILOG,
)
