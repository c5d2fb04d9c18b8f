"""`cpulaunch map`: run a filter on every core, and keep its answers in order."""

import click

from cpulaunch.cli import launch, types
from cpulaunch.cli.base import Command, Values, command_argument
from cpulaunch.cli.launch_options import options
from cpulaunch.cli.launch_options.request import interpret, read_given
from cpulaunch.errors import UsageError
from cpulaunch.jobs.settings import MapFiles

_ROWS: list[options.Row] = [
    ("--input", types.PATH, "Read the lines from this file. Default: stdin."),
    ("--output", types.PATH, "Write the answers to this file, which must be new or empty. Default: stdout."),
    ("--resume", None, "Continue an interrupted job: skip the lines that --output already has answers for."),
]
_EPILOG = """\
COMMAND reads lines on stdin, and prints one line for each, in order. Anything else goes to stderr.
A line that kills its worker gives an empty line, and the exit status is then 1.

Examples:
  cpulaunch map -n auto --input texts.jsonl --output vectors.jsonl -- python embed.py
  find audio -name '*.wav' | cpulaunch map -n 4 -- python transcribe.py > transcripts.txt
"""


def run(values: Values) -> int:
    """Spread the lines of a file over N copies of COMMAND, and write their answers in the same order."""
    asked = interpret(read_given(click.get_current_context()))
    if not (asked.settings.program.command or values["dry_run"]):
        raise UsageError("no command to map the lines with", "try `cpulaunch map -n 2 --input FILE -- python embed.py`")
    input_path, output_path = (None if values[name] == "-" else values[name] for name in ("input", "output"))
    files = MapFiles(input_path, output_path, values["resume"])
    return launch.start(asked._replace(settings=asked.settings._replace(map=files)), values)


command = Command(
    "map",
    run,
    [
        *(options.build(row, heading="Lines") for row in _ROWS),
        *options.batch_options(),
        *options.plan_options(),
        command_argument(),
    ],
    epilog=_EPILOG,
)
