"""Run the launch of one trial in a process of its own. It reads a pickled launch, and writes a record of the end."""

import json
import pickle
import sys
from pathlib import Path
from typing import NamedTuple

from cpulaunch.bench.trial.child import module_command
from cpulaunch.errors import CpulaunchError
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.jobs.job import Asked
from cpulaunch.jobs.prepare import prepare
from cpulaunch.jobs.settings import Logging
from cpulaunch.launch import launch
from cpulaunch.linux import signals


class Record(NamedTuple):
    """A record holds the start time and the errors of a trial's launch."""

    began: float | None = None  # when its first worker started, on the monotonic clock
    errors: tuple[str, ...] = ()
    blamed_ranks: tuple[int, ...] = ()
    fits: int | None = None


def command_for(asked: Asked, folder: Path) -> list[str]:
    """Return the command that runs a launch, with each worker's output and the record going to a private `folder`."""
    settings = asked.settings._replace(logging=Logging(prefix=True, log_dir=str(folder)))
    (folder / "launch.pickle").write_bytes(pickle.dumps(asked._replace(settings=settings)))
    return module_command(__name__, folder)


def read_record(folder: Path) -> Record:
    """Return the record that the launcher wrote, or an empty one if it was killed first."""
    try:
        return Record(**json.loads((folder / "record.json").read_text()))
    except (FileNotFoundError, json.JSONDecodeError):
        return Record()


def main() -> None:
    caller, folder = signals.hold(), Path(sys.argv[1])
    asked = pickle.loads((folder / "launch.pickle").read_bytes())
    try:
        outcome = launch(prepare(Sysroot(), asked, to_start=True), caller)
    except CpulaunchError as error:
        status, record = error.exit_code, Record(errors=(str(error),))
    else:
        messages = tuple(report.message for report in outcome.errors)
        ranks = tuple(report.rank for report in outcome.errors if report.rank is not None)
        status, record = outcome.status, Record(outcome.began, messages, ranks, outcome.fits)
    (folder / "record.json").write_text(json.dumps(record._asdict()))
    sys.exit(status)
