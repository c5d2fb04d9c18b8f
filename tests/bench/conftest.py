import json

import pytest

from cpulaunch.bench.trial import other_work
from tests.support.running import run, until

QUICK = "--rounds", 2, "--warmup", 0


@pytest.fixture
def bench(tmp_path):
    """Run a benchmark, and return its JSON and what it printed."""

    def measured(*arguments, verb="bench", status=0, **details):
        for _ in range(3):  # Other tests may load the machine for a moment.
            result = run(verb, *QUICK, "--json", tmp_path / "out.json", *arguments, **details)
            if status == 125 or "no verdict: the machine is busy" not in result.stdout:
                break
            until(lambda: other_work.runnable() < 3, "a quiet moment")
        assert result.returncode == status, result.stdout + result.stderr
        return json.loads((tmp_path / "out.json").read_text()), result.stdout

    return measured
