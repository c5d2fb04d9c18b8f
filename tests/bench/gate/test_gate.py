"""The nightly gate, on seeded simulations: 5% noise between nights, 2% within, and a limit of 10%."""

import json
import random

import pytest

from cpulaunch.bench import history
from cpulaunch.bench.gate import result_file, versions
from cpulaunch.bench.measure import Sample
from cpulaunch.bench.report import gate_summary
from cpulaunch.errors import UsageError
from tests.bench.gate.nights import MACHINE, MEASURE, SPEEDS, after, as_baseline, judged, night


@pytest.fixture
def dice():
    return random.Random(14)


def nightly(dice, speeds, **noise):
    """Yield each night's verdict. As in the workflow, only a night that passed becomes the next baseline."""
    earlier = as_baseline(night(dice, **noise))
    for speed in speeds:
        tonight = judged(night(dice, speed, **noise), earlier)
        yield tonight.regressed
        if not tonight.regressed:
            earlier = as_baseline(tonight)


@pytest.mark.parametrize(("nights", "runs"), [(1, 1000), (25, 24)])
def test_false_alarms_are_rare_from_the_first_night_on(dice, nights, runs):
    assert sum(sum(nightly(dice, [1] * nights)) for _ in range(runs)) <= 0.02 * nights * runs


@pytest.mark.parametrize(("nights", "runs"), [(1, 1000), (8, 200)])
def test_a_slowdown_of_a_quarter_in_all_arms_is_caught(dice, nights, runs):
    baselines = (after(night(dice) for _ in range(nights)) for _ in range(runs))
    assert sum(judged(night(dice, 0.75), earlier).regressed for earlier in baselines) >= 0.95 * runs


@pytest.mark.parametrize(("steady", "runs"), [(0, 100), (30, 10)])
def test_a_drift_of_2_percent_a_night_is_caught_within_15(dice, steady, runs):
    for _ in range(runs):
        verdicts = nightly(dice, [1] * steady + [0.98**count for count in range(1, 16)])
        assert any(regressed for index, regressed in enumerate(verdicts) if index >= steady)


def test_a_drift_too_slow_for_the_recent_nights_is_caught(dice):
    quiet = {"between": 0.01, "within": 0.01}
    earlier = after(night(dice, 0.992**count, **quiet) for count in range(25))
    tonight = judged(night(dice, 0.992**25, **quiet), earlier)
    assert {one.kind for one in tonight.comparisons if one.regressed} == {"drift"}
    assert not judged(night(dice, 1, **quiet), earlier).regressed


@pytest.mark.parametrize(("rounds", "within"), [(1, 0.02), (2, 0.05), (6, 0.15)])
def test_the_first_comparison_catches_half_the_speed_in_short_or_noisy_runs(dice, rounds, within):
    run = {"rounds": rounds, "within": within}
    assert all(judged(night(dice, 0.5, **run), as_baseline(night(dice, **run))).regressed for _ in range(100))


def test_one_stalled_round_hides_no_loss(dice):
    def stalled(results, name):
        results.samples[name][3] = Sample(20, 20)
        return results

    assert judged(night(dice, 0.6), as_baseline(stalled(night(dice, speeds={"pinned": 148}), "pinned"))).regressed
    both = stalled(night(dice, speeds={"old": 148, "new": 100}), "old")
    both.older_arms["new"] = "old"
    assert [one.regressed for one in versions.compare(both, 10)] == [True]


def test_the_noise_between_nights_is_learnt(dice):
    for between, least, most in (0.005, 0, 0.025), (0.12, 0.08, 0.16):
        earlier = after(night(dice, between=between) for _ in range(30))
        noises = [one.noise for one in judged(night(dice), earlier).comparisons if one.kind == "speed"]
        assert least < min(noises) <= max(noises) < most


def test_a_lasting_gain_or_an_accepted_regression_sets_the_standard(dice):
    faster = after(night(dice, speed) for speed in [1] * 12 + [1.4] * 3)
    assert judged(night(dice), faster).regressed
    lucky = after(night(dice, speed) for speed in [1] * 9 + [1.55])
    assert not judged(night(dice, between=0), lucky).regressed
    slow = judged(night(dice, 0.5), after(night(dice) for _ in range(12)))
    again = judged(night(dice, 0.5), as_baseline(slow))
    assert (slow.regressed, again.regressed, again.notes[0].code) == (True, False, "accepted")
    assert judged(night(dice, 0.3), as_baseline(again)).regressed


@pytest.mark.parametrize(
    ("then", "codes", "verdict"),
    [
        ({"machine": MACHINE | {"brand": "Other"}}, ["other-machine"], "not compared with the baseline: speed itself"),
        ({"machine": MACHINE | {"instruction_sets": ["avx2", "amx"]}}, ["other-machine"], "speed itself"),
        ({"measure": MEASURE._replace(client=("wrk",))}, ["other-client"], "speed itself"),
        ({"workers": 4}, ["other-launch"], "speed itself"),
        ({"speeds": {"a": 1}}, ["new-arm", "missing-arm", "no-comparison"], "not compared: the baseline"),
        ({"speeds": {"default": 86, "b": 1}}, ["new-arm", "missing-arm"], "the speed of omp1, pinned, b"),
        ({"complete": False}, ["incomplete-baseline"], "not shown either way"),
    ],
)
def test_what_was_not_compared_is_said(dice, then, codes, verdict):
    tonight = judged(night(dice, between=0), as_baseline(night(dice, between=0, **then)))
    assert [note.code for note in tonight.notes if note.warning] == codes
    assert verdict in gate_summary.headlines(tonight)[-1]


def test_runners_that_alternate_are_each_compared_with_their_own_kind(dice):
    earlier = after([night(dice), night(dice, 0.3, machine=MACHINE | {"brand": "Slow"})])
    assert not judged(night(dice), earlier).regressed
    assert judged(night(dice, 0.5), earlier).regressed


def two_versions(speeds, latencies=None):
    """Judge rounds in which the new version has these speeds, and latencies, and the old one has 1."""
    results = night(random.Random(0), speeds={"old": 1, "new": 1}, commit="new", older_commit="old", max_regression=10)
    pairs = list(zip(speeds, latencies or [None] * len(speeds), strict=True))
    results.samples = {
        "old": [Sample(1, 1, latency and 1) for _, latency in pairs],
        "new": [Sample(speed, speed, latency) for speed, latency in pairs],
    }
    results.older_arms["new"] = "old"
    results.comparisons = versions.compare(results, 10)
    return results


@pytest.mark.parametrize(
    ("speeds", "latencies", "verdict", "text", "reference"),
    [
        ([0.8, 0.81] * 3, None, "regression", "regression: new runs at 0.80x", "old"),
        ([0.93, 0.94] * 3, None, "within-limit", "no regression of more than 10%", "old"),
        ([0.99, 1.03] * 3, None, "within-limit", "no regression of more than 10%", "old"),
        ([1] * 6, None, "within-limit", "no regression of more than 10%", "new"),
        ([1.2, 1.25] * 3, [1, 0.9] * 3, "within-limit", "no regression of more than 10%", "new"),
        ([1.2, 1.25] * 3, [1.05] * 6, "within-limit", "no regression of more than 10%", "old"),
        ([1] * 6, [1.105] * 6, "regression", "regression: the latency", "old"),
        (
            [0.82, 1.245] * 6,
            None,
            "not-shown",
            "1.01x the old version's speed, and noise could hide a loss of up to 13%",
            "old",
        ),
        ([1] * 6, [0.8, 1.25] * 3, "not-shown", "noise could hide a rise of up to 38%", "old"),
    ],
)
def test_the_verdict_and_the_next_reference_follow_from_the_interval(speeds, latencies, verdict, text, reference):
    results = two_versions(speeds, latencies)
    document = results.document()
    assert (document["verdict"], document["next_reference"]) == (verdict, reference)
    assert text in gate_summary.headlines(results)[-1]
    assert versions.needs_more_rounds(results, 10) == (verdict == "not-shown")


def first_failing_night(dice, speeds):
    """Run the nights as the template does, with 3% noise in each round."""
    reference = 1
    for number, speed in enumerate(speeds, 1):
        results = two_versions([speed / reference * dice.lognormvariate(0, 0.03) for _ in range(6)])
        if results.regressed:
            return number
        reference = speed if results.next_reference == "new" else reference
    return None


def test_small_losses_do_not_add_up_and_unchanged_nights_pass(dice):
    assert {first_failing_night(dice, [0.93, 0.93**2, 0.93**3]) for _ in range(100)} <= {1, 2, 3}
    assert {first_failing_night(dice, [0.99**count for count in range(1, 21)]) for _ in range(20)} <= set(range(7, 17))
    assert {first_failing_night(dice, [1] * 20) for _ in range(20)} == {None}


def stored(results, path, change=lambda document: None):
    document = json.loads(json.dumps(results.document()))
    change(document)
    path.write_text(json.dumps(document))
    return result_file.load(str(path), MEASURE)


def test_the_history_is_bounded_and_survives_the_file(dice, tmp_path):
    tonight = judged(night(dice, date="2030-01-02"), after(night(dice) for _ in range(40)))
    loaded = stored(tonight, tmp_path / "out.json")
    assert len(tonight.history) == len(loaded.nights) == history.MAX_NIGHTS
    assert [one.document() for one in loaded.nights[:-1]] == [
        one.document() | {"client": []} for one in tonight.history[1:]
    ]
    assert (loaded.nights[-1].date, list(loaded.nights[-1].arms)) == ("2030-01-02", list(SPEEDS))


@pytest.mark.parametrize(
    "change",
    [
        lambda document: document.update(history="many"),
        lambda document: document.update(complete="false"),
        lambda document: document["history"][0].update(arms=[]),
        lambda document: document["history"][0]["arms"]["pinned"].update(scores=[]),
        lambda document: document["history"][0]["arms"]["pinned"].update(value=float("nan")),
        lambda document: document["machine"].update(instruction_sets=[[]]),
        lambda document: document["arms"][0].update(name=7),
        lambda document: document["arms"][0].update(name="pinned"),
    ],
)
def test_a_damaged_result_is_refused(dice, tmp_path, change):
    with pytest.raises(UsageError, match="not a whole"):
        stored(judged(night(dice), as_baseline(night(dice))), tmp_path / "out.json", change)


def test_a_result_past_the_limits_is_refused(tmp_path):
    (tmp_path / "lists.json").write_text("[" + "[]," * 2_000_000 + "[]]")
    for path in "/dev/zero", str(tmp_path / "lists.json"):
        with pytest.raises(UsageError, match="past the limit"):
            result_file.load(path, MEASURE)
