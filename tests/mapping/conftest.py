import sys
from pathlib import Path

import pytest

from tests.support.running import run, until

LINE_BY_LINE, IN_BATCHES, ALL_AT_ONCE = READERS = 1, 32, 0


def filter_command(batch=LINE_BY_LINE):
    return "--", sys.executable, "-S", Path(__file__).with_name("filter.py"), batch


def numbered(count, **replaced):
    """Return `count` lines. `at7="bad"` replaces the seventh."""
    return [replaced.get(f"at{number}", f"line {number}") for number in range(1, count + 1)]


def in_capitals(lines):
    """Return what filter.py gives for these lines under `map`."""
    return ["" if line.startswith(("bad", "crash", "complain")) else line.upper() for line in lines]


class Job:
    """An input and an output in a test's folder."""

    def __init__(self, folder, launch):
        self.folder, self._launch = folder, launch
        self.input, self.output = folder / "in.txt", folder / "out.txt"
        self.options = "map", "-n", 2, "--input", self.input, "--output", self.output

    def write(self, lines):
        self.input.write_text("".join(f"{line}\n" for line in lines))
        return lines

    def run(self, *words, **details):
        return run(*self.options, *words, cwd=self.folder, **details)

    def start(self, *words, **details):
        return self._launch(*self.options, *words, cwd=self.folder, **details)

    @property
    def answers(self):
        return self.output.read_text().splitlines() if self.output.exists() else []

    def until_answered(self, count):
        until(lambda: len(self.answers) >= count, f"{count} answers")


@pytest.fixture
def job(tmp_path, launch, two_cpus):
    return Job(tmp_path, launch)
