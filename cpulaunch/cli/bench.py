"""`cpulaunch bench`."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import click
from click.core import ParameterSource

from cpulaunch.bench.gate import versions
from cpulaunch.bench.results import Results
from cpulaunch.bench.rounds import run_round
from cpulaunch.cli import types
from cpulaunch.cli.base import Command, Option, Values, command_argument
from cpulaunch.cli.bench_options import gate
from cpulaunch.cli.bench_options.arms import ArmMaker, launch_parameters, parse_options
from cpulaunch.cli.bench_options.measuring import Session, measuring_options
from cpulaunch.cli.launch_options.request import Given
from cpulaunch.core.model import Note
from cpulaunch.errors import CpulaunchError, UsageError

_SHORT_TRIAL = 0.2
_MOST_BATCHES = 3  # of the default number of rounds, while two versions are not told apart

_EPILOG = """\
Arms:
  default         N plain copies, environment untouched
  omp1            the same, with OMP_NUM_THREADS=1
  pinned          cpulaunch with the launch options given (see cpulaunch --help)
  pinned-logical  the same, with SMT siblings

Examples:
  cpulaunch bench -n 4 --metric '([\\d.]+) items/s' -- python work.py
  cpulaunch bench -n 4 --against-ref v1.2 --setup 'pip install .' -- python work.py
  cpulaunch bench -n 4 --listen 127.0.0.1:8000 --request 'POST /embed' --body one.json --max-latency 200ms \\
      --peer now='taskset -c 0-3 uvicorn --workers 4 app:app' -- python serve.py
"""


def run(values: Values) -> int:
    """Compare ways to launch COMMAND in interleaved rounds, and say which wins, if one does."""
    context = click.get_current_context()
    maker, checks = ArmMaker(context), gate.Gate(values)
    session = Session("bench", values, maker)
    results, rounds = session.results, values["rounds"]
    session.percentile = checks.read_baseline(results)
    if values["baseline"] is not None:
        session.protect_baseline(values["baseline"])
    launches = _choose_arms(results, maker, values, only_ours=checks.has_versions or bool(values["peer"]))
    may_go_on = checks.has_versions and context.get_parameter_source("rounds") is ParameterSource.DEFAULT

    def work() -> None:
        arms = list(results.arms.values())
        for arm in arms * session.warmup:
            session.trial(arm, " (warm-up)")
        for index in range(rounds * (_MOST_BATCHES if may_go_on else 1)):
            if (
                index
                and not index % rounds
                and (results.is_busy or not versions.needs_more_rounds(results, checks.limit))
            ):
                break
            run_round(arms, index, session.trial, results.samples, session.save_progress)

    def conclude() -> None:
        walls = [sample.wall_seconds for sample in results.every_sample]
        if walls and max(walls) < _SHORT_TRIAL and not session.measure.metric:
            results.notes.append(
                Note("short", "trials this short mostly time process start-up", "give the command more work")
            )
        checks.compare(results)

    with ExitStack() as kept:
        if checks.has_versions:
            checks.add_older_version(results, maker, launches, kept, session.console.say)
        status = session.run(work, conclude, steps=len(results.arms) * (session.warmup + rounds))
    is_undecided = results.max_regression is not None and results.doubts
    return status or int(results.regressed) or (CpulaunchError.exit_code if is_undecided else 0)


def _choose_arms(results: Results, maker: ArmMaker, values: Values, only_ours: bool) -> dict[str, Given]:
    """Fill in the arms, and return the options of each that is no peer."""
    known = {
        "default": maker.plain,
        "omp1": maker.plain.plus({"env": [("OMP_NUM_THREADS", "1")]}),
        "pinned": maker.common,
        "pinned-logical": maker.common.plus({"use_logical_cores": True}),
    }
    own, picked, peers = values["arm"], values["arms"], {}
    for name, text in values["peer"]:
        if name in known or name in peers or name in dict(own):
            raise UsageError(f"--peer: there is already an arm named {name!r}", "choose another name")
        if not text.strip() or not re.fullmatch(r"[^\s=]+", name):
            raise UsageError(
                f"--peer {name[:40]!r} is not a name with a command", "write it like now='gunicorn app:app'"
            )
        peers[name] = maker.peer(name, text)
    for name, text in own:
        if name in known:
            raise UsageError(f"--arm: there is already an arm named {name!r}", "choose another name")
        with _naming_the_arm(name):
            known[name] = maker.common.plus(parse_options(types.words(text)))
    usual = ["pinned"] if only_ours else list(known)
    names = usual if picked is None else [name.strip() for name in picked.split(",")]
    if unknown := [name for name in names if name not in known and name not in peers]:
        raise UsageError(f"--arms: there is no arm named {unknown[0]!r}", f"choose among {', '.join([*known, *peers])}")
    effects: dict[str, object] = {}
    for name in dict.fromkeys([*(name for name in peers if name not in names), *names, *dict(own)]):
        if name in peers:
            results.arms[name] = peers[name]
            continue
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
    return {name: known[name] for name in results.arms if name in known}


@contextmanager
def _naming_the_arm(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"arm {name!r}: {error.message}", error.hint) from None


def _repeated(flag: str, metavar: str, text: str) -> Option:
    text += " Repeatable."
    return Option(flag, type=types.ASSIGNMENT, multiple=True, metavar=metavar, heading="Arms", help=text)


command = Command(
    "bench",
    run,
    [
        Option("--arms", metavar="NAME,...", heading="Arms", help="Run these arms; the first is the reference."),
        _repeated("--arm", "NAME='OPTIONS'", "Add an arm with more launch options."),
        _repeated("--peer", "NAME='COMMAND'", "Add an arm that is a whole shell command, such as your present setup."),
        *measuring_options(),
        *gate.options(),
        *launch_parameters(),
        command_argument(),
    ],
    epilog=_EPILOG,
)
