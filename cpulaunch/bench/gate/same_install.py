"""Notice when two versions of a command would import one and the same copy of the user's project."""

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from cpulaunch.core.model import Note
from cpulaunch.jobs import python_command
from cpulaunch.jobs.job import Job

# Without the first entry of sys.path, a json.py in the user's folder cannot stand in for Python's own.
_START = "import sys; sys.path[:] = filter(None, sys.path); exec(sys.argv.pop(1))"
_TIMEOUT = 30


def origins(job: Job, project: str) -> dict[str, str]:
    """Return where a job, in the current folder, finds each installed package of the project in that folder."""
    python = python_command.read(job.command, job.environ)
    if python is None:
        return {}
    first = os.path.dirname(os.path.realpath(python.target)) if python.kind == "script" else os.getcwd()
    code = Path(__file__).with_name("find_project.py").read_text()
    argv = [*python.interpreter, "-B", "-c", _START, code, first, project]
    try:
        result = subprocess.run(argv, env=job.environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT)
        return dict(json.loads(result.stdout))
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return {}  # A Python before 3.8 cannot tell.


def notes(old: dict[str, str], new: dict[str, str]) -> Iterator[Note]:
    if same := sorted(name for name in new if old.get(name) == new[name]):
        message = (
            f"both versions import the same installed {', '.join(same)}, so a change to that would not be measured"
        )
        yield Note("same-install", message, "use --against-ref REF --setup 'pip install .'", warning=True)
