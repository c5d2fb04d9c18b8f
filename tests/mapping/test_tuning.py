"""`bench` and `tune` time `map` on a sample of its input."""

import shlex

import pytest

from tests.mapping.conftest import numbered
from tests.support.running import assert_refused, run


@pytest.mark.slow
@pytest.mark.usefixtures("two_cpus")
def test_tune_feeds_every_trial_the_whole_sample_and_prints_a_map_command_that_runs(tmp_path):
    sample, seen = tmp_path / "sample.txt", tmp_path / "seen.txt"
    sample.write_text("".join(f"{line}\n" for line in numbered(50)))
    script = 'while read -r line; do echo "$line" >>"$0"; echo "$line"; done'
    result = run("tune", "--budget", 3, "--rounds", 2, "--input", sample, "--", "sh", "-c", script, seen)
    trials = len(result.stderr.splitlines())
    assert sorted(seen.read_text().splitlines()) == sorted(numbered(50) * trials)
    _, verb, *rest = shlex.split(result.stdout.splitlines()[-1])
    assert (verb, run(verb, *rest, input="a\nb\n").stdout) == ("map", "a\nb\n")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--input", "/dev/null"), "not a file with lines"),
        (("--input", __file__, "--client", "true"), "--client is for a server"),
        (("--input", __file__, "--request", "GET /"), "conflicts with --input"),
        (("--input", __file__, "--base-port", 8000), "which has no --base-port"),
    ],
)
def test_a_measure_that_map_cannot_take_is_refused(options, cause):
    assert_refused(run("bench", *options, "--", "cat"), cause)
