"""`cpulaunch tune`."""

import shlex
import time

import click

from cpulaunch.bench import space
from cpulaunch.bench.results import Arm
from cpulaunch.bench.search import Search, recommended
from cpulaunch.cli import types
from cpulaunch.cli.arms import ArmMaker, launch_parameters
from cpulaunch.cli.base import Command, Option, Values, command_argument, show
from cpulaunch.cli.measuring import Session, measuring_options
from cpulaunch.core.model import Note
from cpulaunch.errors import UsageError

_EPILOG = """\
Launch options (see cpulaunch --help) apply to every candidate, and what they fix is not searched.

Example:
  cpulaunch tune --budget 300 --metric '([\\d.]+) items/s' --latency 'p95 ([\\d.]+)' -- python work.py
"""


def run(values: Values) -> int:
    """Find the fastest workers x threads, allocator and OpenMP runtime for COMMAND.

    The last line on stdout is the launch command.
    """
    began = time.monotonic()
    maker = ArmMaker(click.get_current_context())
    if values["max_latency"] is not None and not values["latency"]:
        raise UsageError("--max-latency has nothing to limit", "add --latency REGEX")
    session = Session("tune", values, maker)
    results = session.results
    results.max_latency = values["max_latency"]
    if not session.measure.metric and not session.measure.client and not session.measure.split_work:
        message = "each worker runs the whole command, so speed is N divided by the wall time"
        results.notes.append(Note("wall-time", message, "if the workers divide one job, pass --split-work"))
    chosen: dict[str, space.Choice] = {}

    def make_arm(choice: space.Choice) -> Arm:
        chosen[choice.name] = choice
        return maker.arm(choice.name, (*maker.shared, *choice.options))[0]

    def work() -> None:
        left = values["budget"] - (time.monotonic() - began)
        search = Search(results, make_arm, session.trial, time.monotonic, left, values["rounds"], session.recorded)
        search.run(space.layouts(maker.base.machine, maker.base.request), _libraries(maker), values["warmup"])

    def conclude() -> None:
        if best := recommended(results):
            words = "cpulaunch", *maker.as_given, *chosen[best.name].options, "--", *results.command
            results.launch_command = " ".join(map(_quoted, words))
        elif results.explored:
            message = f"no candidate has a latency of {results.max_latency:g} or less"
            results.notes.append(Note("latency", message, "raise --max-latency", warning=True))

    status = session.run(work, conclude, steps=round(values["budget"]), position=lambda: int(time.monotonic() - began))
    if results.launch_command:
        show(f"\n{results.launch_command}")
    return status or int(results.launch_command is None)


def _libraries(maker: ArmMaker) -> list[space.Choice]:
    """Offer what is installed and what the user has not fixed."""

    def usable(flag: str, fixed: str, names: tuple[str, ...]) -> list[str]:
        found = []
        for name in names if fixed == "auto" else ():
            try:
                maker.recipe((*maker.shared, flag, name))
            except UsageError:
                continue
            found.append(name)
        return found

    settings = maker.asked.settings
    return space.library_choices(
        usable("--memory-allocator", settings.memory_allocator, ("default", "tcmalloc", "jemalloc")),
        usable("--omp-runtime", settings.omp_runtime, ("intel",)),
    )


def _quoted(word: str) -> str:
    """Quote a word for a shell, on one line even if it holds a newline."""
    if word.isprintable():
        return shlex.quote(word)
    encoded = word.encode(errors="surrogateescape")
    return "$'" + "".join(chr(b) if 32 <= b < 127 and chr(b) not in "\\'" else f"\\x{b:02x}" for b in encoded) + "'"


command = Command(
    "tune",
    run,
    [
        Option(
            "--budget",
            type=types.number("seconds", zero=False),
            default=300.0,
            heading="Search",
            help="Start no trial that would end later than this. Default: 300.",
        ),
        Option(
            "--max-latency",
            type=types.number("value", zero=False),
            heading="Search",
            help="Choose only among candidates whose --latency is at most this.",
        ),
        *measuring_options(),
        *launch_parameters(),
        command_argument(),
    ],
    epilog=_EPILOG,
)
