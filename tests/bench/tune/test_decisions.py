"""The statistics and the search, on seeded simulations."""

import random
import re
from functools import partial
from math import ceil, exp, inf, log

import click
import pytest

from cpulaunch.bench import statistics
from cpulaunch.bench.gate import baseline
from cpulaunch.bench.load.capacity import Goal
from cpulaunch.bench.measure import Measure, Sample, read_number
from cpulaunch.bench.report import summary
from cpulaunch.bench.results import Arm, Results
from cpulaunch.bench.rounds import run_round
from cpulaunch.bench.tune import budget, space
from cpulaunch.bench.tune.search import Search, recommended
from cpulaunch.bench.tune.trials import Trials
from cpulaunch.cli.drawing import tune_report
from cpulaunch.core.model import Note, Request
from cpulaunch.errors import TrialError
from tests.support.machines import machine

FACTS = {"brand": "Example", "allowed_cpus": 2, "allowed_cores": 2, "quota": None}
ROUNDS = 6


def simulate(speeds, noise, dice, facts=FACTS):
    results = Results("bench", ["work"], Measure("x"), facts)
    results.arms = {name: Arm(name, (), {"workers": []}) for name in speeds}
    arms = list(results.arms.values())
    for index in range(ROUNDS):
        mood = dice.gauss(0, 0.1)  # what the whole round shares

        def trial(arm, mood=mood):
            value = speeds[arm.name] * exp(mood + dice.gauss(0, noise))
            return Sample(value, value)

        run_round(arms, index, trial, results.samples, lambda: None)
    return results


@pytest.mark.parametrize(("degrees", "t"), [(1, 12.706), (2, 4.303), (5, 2.571), (10, 2.228), (120, 1.980)])
def test_t_quantiles_match_the_tables(degrees, t):
    assert statistics.t_quantile(0.025, degrees) == pytest.approx(t, abs=0.001)


@pytest.mark.parametrize("noise", [0.02, 0.3])
@pytest.mark.parametrize("arms", ["ab", "abcd"])
def test_identical_arms_rarely_have_a_winner(arms, noise):
    dice = random.Random(1)
    assert sum(simulate(dict.fromkeys(arms, 1), noise, dice).winner is not None for _ in range(1000)) <= 50


def test_a_planted_gain_is_found_and_the_interval_covers_it():
    dice = random.Random(2)
    runs = [simulate({"a": 1, "b": 1, "c": 1.1}, 0.02, dice) for _ in range(400)]
    assert sum(run.winner == "c" for run in runs) >= 396
    assert 368 <= sum(run.ratios()["c"].low < 1.1 < run.ratios()["c"].high for run in runs) <= 392


def test_rounds_rotate():
    order = []
    for index in range(3):
        run_round([Arm(name, (), {}) for name in "abc"], index, lambda arm: order.append(arm.name), {}, lambda: None)
    assert "".join(order) == "abcbcacab"


@pytest.mark.parametrize(
    ("speeds", "noise", "least", "most"),
    [
        ({"a": 0.5, "b": 1.0}, 0.02, 0, 0),  # all arms half as fast, which is for the check of speed to catch
        ({"a": 1, "b": 2}, 0.2, 0, 40),  # nothing but noise
        ({"a": 1, "b": 1.96}, 0.002, 0, 0),  # real, but within the allowance
        ({"a": 1, "b": 1.6}, 0.02, 1000, 1000),
    ],
)
def test_only_a_fall_in_a_ratio_beyond_noise_counts(speeds, noise, least, most):
    dice, regressions = random.Random(3), 0
    for _ in range(1000):
        before = baseline.Baseline([simulate({"a": 1, "b": 2}, noise, dice).night()], ["work"])
        regressions += baseline.compare(simulate(speeds, noise, dice), before, 6)[0][0].regressed
    assert least <= regressions <= most


def test_another_machine_is_named_and_its_absolute_values_are_not_compared():
    dice = random.Random(4)
    before = baseline.Baseline([simulate({"a": 9}, 0.01, dice, FACTS | {"brand": "Other"}).night()], ["work"])
    comparisons, notes = baseline.compare(simulate({"a": 1}, 0.01, dice), before, 5)
    assert (comparisons, [note.code for note in notes]) == ([], ["other-machine", "no-comparison"])


@pytest.mark.parametrize(
    ("flag", "output", "value"),
    [
        ("--metric", "got 1\ngot 2.5\r\n", 2.5),
        ("--metric", "got \x1b[1m1e3\x1b[0m", 1000),
        ("--metric", "got 1,234.5", 1234.5),
        ("--latency", "got 750.0us", 0.75),
        ("--latency", "got 1.5 s", 1500),
    ],
)
def test_numbers_in_output(flag, output, value):
    assert read_number(flag, "got (.+)$", output, "worker 0").value == value


@pytest.mark.parametrize("output", ["", "got nan", "got inf", "got 0", "got -3", "got 1,234", "got 1,5", "got 3ms"])
def test_what_is_no_number_never_counts(output):
    with pytest.raises(TrialError):
        read_number("--metric", "got (.+)$", output, "worker 0")


def test_wall_time_compares_across_worker_counts():
    assert Measure().score(3.0, workers=4) == 2 * Measure().score(3.0, workers=2)
    assert Measure(split_work=True).score(3.0, workers=4) == Measure(split_work=True).score(3.0, workers=2)


LAYOUTS = space.layouts(machine((64, 64), l3=8), Request())
LIBRARIES = space.library_choices(["keep", "tcmalloc", "jemalloc"], ["intel"])


def test_the_most_workers_are_tried_second():
    assert [choice.name for choice in LAYOUTS[:2]] == ["1 x 128", "128 x 1"]


def search(seed, best=16, budget=1e9, max_latency=None, fails=lambda workers, trials: False, fit=inf, layouts=LAYOUTS):
    """Throughput peaks at `best` workers with siblings and jemalloc. Latency grows with the number of workers."""
    dice, trials = random.Random(seed), []

    def trial(arm):
        trials.append(arm.name)
        count = int(arm.name.split()[0])
        if fails(count, len(trials)):
            raise TrialError("arm 'x': out of memory")
        if count > fit:
            error = TrialError("arm 'x': they do not fit")
            error.fits = fit
            raise error
        gains = {"--use-logical-cores": 1.1, "jemalloc": 1.1, "intel": 0.92, "--ncores-per-instance": 0.5}
        speed = sum(log(gain) for word, gain in gains.items() if word in arm.options) - 0.15 * abs(log(count / best))
        value = exp(speed + dice.gauss(0, 0.02))
        return Sample(value, value, latency=count)

    results = Results("tune", ["work"], Measure("x", latency="y"), FACTS, max_latency=max_latency)

    def arm(choice):
        return Arm(*choice, {"workers": [{"start": True}] * int(choice.name.split()[0])})

    runner = Trials(results, arm, trial, lambda: len(trials), budget)
    Search(runner, ROUNDS).run(layouts, LIBRARIES, warmup=1)
    return runner, trials


def tune(*arguments, **details):
    runner, trials = search(*arguments, **details)
    return runner.results, trials


@pytest.mark.parametrize("best", [1, 16, 128])
def test_tune_finds_a_planted_best_on_128_cores_in_a_fraction_of_a_grid(best):
    runs = [tune(seed, best) for seed in range(40)]
    expected = f"{best} x {256 // best} +siblings +jemalloc"
    assert sum(recommended(results).name == expected for results, _ in runs) >= 38
    # Even a grid that tried each point only once.
    assert max(len(trials) for _, trials in runs) <= len(LAYOUTS) * (len(LIBRARIES) + 1) * 0.4


def test_tune_confirms_on_fresh_rounds():
    results, trials = tune(0)
    assert results.winner == recommended(results).name
    assert {len(samples) for samples in results.samples.values()} == {ROUNDS}
    assert set(trials[-ROUNDS * len(results.samples) :]) == results.samples.keys()


def test_a_wide_lead_in_noisy_rounds_is_recommended_and_not_called_close():
    arms = {"plain": Arm("plain", (), {}), "tuned": Arm("tuned", ("--preload",), {})}
    rates = {"plain": (67, 65, 64, 54), "tuned": (77, 77, 69, 95)}
    results = Results("tune", ["work"], Measure("x"), FACTS, arms)
    results.samples = {name: [Sample(rate, rate) for rate in rates[name]] for name in arms}
    assert (recommended(results).name, "tuned leads plain by 1.27x" in summary.verdict(results)) == ("tuned", True)


def test_tune_keeps_to_the_latency_limit():
    assert recommended(tune(0, max_latency=5)[0]).name.startswith("4 x")
    assert recommended(tune(0, max_latency=0.5)[0]) is None


def test_tune_keeps_to_its_budget_and_says_what_it_missed():
    results, trials = tune(0, budget=15)
    assert len(trials) <= 15
    assert [note.code for note in results.notes] == ["budget"]
    assert results.samples


def test_tune_spends_a_short_budget_on_layouts_and_allocators_and_on_confirming_them():
    results, trials = tune(0, budget=len(LAYOUTS) + 16)
    others = set(trials) - {layout.name for layout in LAYOUTS}
    assert set(trials) >= {layout.name for layout in LAYOUTS}
    assert {name.split()[-1] for name in others} == {"+keep", "+tcmalloc", "+jemalloc"}
    assert min(map(len, results.samples.values())) >= 2


def test_tune_finds_an_allocator_in_the_19_trials_that_a_server_gets_by_default():
    results, trials = tune(0, best=2, budget=19, layouts=space.layouts(machine((2,), smt=1), Request()))
    assert (recommended(results).name, len(trials) <= 19) == ("2 x 1 +jemalloc", True)


def test_tune_drops_a_candidate_that_fails_but_not_a_command_that_always_does():
    results, _ = tune(0, best=128, fails=lambda workers, trials: workers > 32 or trials == 1)
    assert recommended(results).name.startswith("32 x")
    assert "128 x 1" in results.left_out
    results, _ = tune(0, fails=lambda _, trials: trials <= 2)
    assert (list(results.left_out), recommended(results).name.startswith("16 x")) == (["1 x 128"], True)
    with pytest.raises(TrialError):
        tune(0, fails=lambda *_: True)


def test_tune_tries_no_count_that_a_trial_has_shown_not_to_fit():
    results, trials = tune(0, best=128, fit=8, fails=lambda _, trials: trials == 2)
    assert [name for name in trials if int(name.split()[0]) > 8] == ["128 x 1"]
    assert recommended(results).name.startswith("8 x")
    assert "at most 8" in results.left_out["16 x 8"]


def test_tune_survives_a_finalist_that_fails():
    last = len(tune(0)[1])
    results, _ = tune(0, fails=lambda _, trials: trials == last - 2)
    assert len(results.left_out) == 1
    assert recommended(results).name in results.samples.keys() - results.left_out.keys()


@pytest.mark.parametrize(
    ("host", "asked", "names"),
    [
        (machine((2,), smt=1), Request(), {"1 x 2", "2 x 1", "1 x 1"}),
        (machine((32, 32), quota=4.0), Request(), {"1 x 4", "2 x 2", "4 x 1", "1 x 2", "1 x 1"}),
        (machine((12,), smt=1), Request(threads=4), {"1 x 4", "2 x 4", "3 x 4"}),
        (machine(), Request(2), {"2 x 4", "2 x 8 +siblings", "2 x 2", "2 x 1"}),
        (
            machine((2,), smt=1, efficient=2),
            Request(),
            {"1 x 2", "2 x 1", "1 x 1", "1 x 4 +e-cores", "2 x 2 +e-cores", "4 x 1 +e-cores"},
        ),
    ],
)
def test_the_search_stays_inside_the_limits_and_what_the_user_fixed(host, asked, names):
    assert {choice.name for choice in space.layouts(host, asked)} == names


@pytest.mark.parametrize("failing", range(1, 7))
def test_only_whole_rounds_are_paired_when_a_finalist_fails(failing):
    results = Results("tune", ["work"], Measure("x"), FACTS, {name: Arm(name, (), {}) for name in "abc"})
    arms, trials = list(results.arms.values()), []

    def trial(arm, attempt):
        trials.append(arm.name)
        if len(trials) == failing:
            raise TrialError("arm 'x': it crashed")
        return Sample(attempt, attempt)

    for attempt in range(1, 5):
        done = min(map(len, results.samples.values()), default=0)
        arms = Trials(results, None, partial(trial, attempt=attempt), lambda: 0, 1).run_round(arms, done)
    whole = [attempt for attempt in range(1, 5) if attempt != ceil(failing / 3)]
    assert list(results.scores.values()) == [whole, whole]


def test_tune_prints_its_answer_then_one_figure_for_each_layout_and_one_line_about_the_budget():
    results, _ = tune(0, budget=6)
    results.recommended, results.complete = recommended(results).name, True
    results.notes = budget.with_advice(
        [*results.notes, Note("lower-percentile", "only p95", "more")], "give --budget 90"
    )
    lines = [click.unstyle(line) for line in tune_report.lines(results, verbose=False)]
    figure = summary.figure(results.value(results.samples[results.recommended]))
    assert lines[0] == f"best: {results.recommended}, at {figure}"
    rows = [re.split(r"  +", line) for line in lines if re.match(r"\d+ x ", line)]
    assert sorted(row[0] for row in rows) == sorted(results.explored)
    assert [row[2] for row in rows if row[-1] == "chosen"] == [figure]
    [advice] = [line for line in lines if "budget" in line]
    assert advice.endswith("; only p95; give --budget 90")
    assert any(line.startswith("arm ") for line in map(click.unstyle, tune_report.lines(results, verbose=True)))


def test_the_advised_budget_leaves_nothing_out():
    wanted = search(0, budget=15)[0].wanted
    advised = int(budget.advice(15, 600, wanted, 1, None).split()[-1])
    assert [tune(seed, budget=advised * budget.PLANNED)[0].notes for seed in range(10)] == [[]] * 10


@pytest.mark.parametrize(
    ("goal", "hint"),
    [
        (Goal(0.2, 25, 75, 99), "give --budget 530"),
        (Goal(0.2, 25, 75, 98), "give --budget 1600"),
        (Goal(0.2, 25, 75, 90), "give --budget 8300 --timeout 1600"),
    ],
)
def test_the_advice_allows_for_longer_trials_and_for_a_p99(goal, hint):
    assert budget.advice(300, 600, 10, 30, goal) == hint
