"""What the charts, the summary and the verdicts say."""

import random
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from cpulaunch.bench.measure import Sample
from cpulaunch.bench.report import markdown, summary, svg
from cpulaunch.bench.results import Arm, Results
from cpulaunch.bench.tune.search import Search, recommended
from cpulaunch.bench.tune.space import Choice
from cpulaunch.bench.tune.trials import Trials
from tests.bench.gate.nights import MACHINE, MEASURE, after, judged, night

EXACT = {"between": 0, "within": 0}


def texts(results):
    return ElementTree.fromstring(svg.render(results)).findall(".//{*}text")


def test_the_reports_show_values_the_baseline_and_every_night():
    dice = random.Random(1)
    earlier = after(night(dice, speeds={"a": 100 + day}, date=f"2030-01-{day:02}", **EXACT) for day in range(1, 21))
    tonight = judged(night(dice, speeds={"a": 50}, **EXACT), earlier)
    labels = {text.text for text in texts(tonight)}
    assert {"50 requests/s", "baseline 115.5", "2030-01-01", *map(str, range(101, 121))} <= labels
    page = markdown.render(tonight)
    assert "**regression: a runs at 0.43x the baseline's speed" in page
    assert "| 2030-01-20 | 120 ██████████ |" in page


def test_a_stored_nights_text_stays_text():
    dice = random.Random(1)
    earlier = after([night(dice, date="<b>|\n"), night(dice, machine=MACHINE | {"brand": "<img>\x1b"})])
    tonight = judged(night(dice), earlier)
    assert "<b>|\\n" in {text.text for text in texts(tonight)}
    assert "<" not in markdown.render(tonight)


@pytest.mark.parametrize("latency", [5.0, None])
def test_every_candidate_has_a_label_of_its_own_however_they_crowd(latency):
    results = Results("tune", ["work"], MEASURE, MACHINE)
    for count in range(1, 41):
        results.arms[f"{count} x 1"] = Arm(f"{count} x 1", (), {"workers": []})
        results.explored[f"{count} x 1"] = [Sample(100, 100, latency)]
    rows = sorted(float(text.get("y")) for text in texts(results) if " x 1" in (text.text or ""))
    assert len(rows) == 40
    assert all(lower - upper >= 14 for upper, lower in pairwise(rows))


def test_a_single_arm_is_reported_by_its_value():
    assert summary.verdict(night(random.Random(1), speeds={"pinned": 50}, **EXACT)) == "pinned: 50 requests/s"


@pytest.mark.parametrize(("gain", "expected"), [(1.002, "plain"), (1.2, "siblings +jemalloc")])
def test_tune_recommends_the_simplest_of_those_that_tie(gain, expected):
    def trial(arm):
        value = 100 * gain ** len(arm.options)
        return Sample(value, value)

    results = Results("tune", ["work"], MEASURE, MACHINE)
    search = Search(Trials(results, lambda choice: Arm(*choice, {}), trial, lambda: 0, budget=1), rounds=3)
    search.run([Choice("plain", ()), Choice("siblings", ("--a",))], [Choice("+jemalloc", ("--b",))], warmup=0)
    assert recommended(results).name == expected


def test_a_run_that_fails_on_a_busy_machine_still_has_a_report():
    results = night(random.Random(1), speeds={"slow": 1, "fast": 2}, complete=False)
    results.samples = {name: [one._replace(other_load=20) for one in ones] for name, ones in results.samples.items()}
    assert "**no verdict: the machine is busy" in markdown.render(results)
