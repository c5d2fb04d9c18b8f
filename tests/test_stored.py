"""Files that earlier releases wrote must keep opening, whole. Add one for each new schema; never edit these."""

import json
import shutil
from pathlib import Path

import pytest

from cpulaunch.bench.gate import result_file
from cpulaunch.bench.measure import Measure
from tests.support.running import run, run_json

STORED = Path(__file__).with_name("stored")


def test_a_benchmark_result_of_schema_1():
    loaded = result_file.load(str(STORED / "bench-1.json"), Measure(r"rate (\d+)"))
    [night] = loaded.nights
    arms = {name: (arm.workers, arm.scores) for name, arm in night.arms.items()}
    assert arms == {"default": (2, [20, 20]), "pinned": (2, [22, 22])}
    assert (night.date, night.machine["brand"], round(night.arms["pinned"].value)) == (None, "AMD EPYC", 22)


@pytest.mark.slow
@pytest.mark.usefixtures("two_cpus")
def test_a_result_that_holds_values_compares_and_passes_none_on(tmp_path):
    old, new = STORED / "bench-749c8ce.json", tmp_path / "new.json"
    options = "-n", 2, "--no-python-hook", "--arms", "default,pinned", "--env", "API_TOKEN=stale-value"
    measure = "--rounds", 2, "--warmup", 0, "--metric", r"rate (\d+)", "--baseline", old, "--json", new
    assert run("bench", *options, *measure, *json.loads(old.read_text())["command"]).returncode == 0
    document = json.loads(new.read_text())
    assert (len(document["history"]), document["baseline"][0]["change"]["value"]) == (2, pytest.approx(1))
    assert "other-options" not in [note["code"] for note in document["notes"]]
    assert ("stale-value" in old.read_text(), "stale-value" in new.read_text()) == (True, False)


def test_a_capacity_of_schema_2():
    loaded = result_file.load(str(STORED / "bench-2.json"), Measure(request="GET /", finds_capacity=True))
    [night] = loaded.nights
    assert (round(night.arms["pinned"].value), night.client, loaded.percentile) == (394, ["GET /", "", "200 ms"], 99)


def test_a_dump_of_a_real_machine():
    report = run_json("doctor", "--json", "--sysroot", STORED / "dump-749c8ce.tar.gz")
    assert (report["topology"]["cores"], report["findings"]) == ([[0], [1]], [])


def test_a_topology_dump_of_schema_1():
    machine = run_json("topology", "--json", "--sysroot", STORED / "dump-1.tar.gz")
    assert (machine["cores"], machine["allowed"]) == ([[0, 4], [1, 5], [2, 6], [3, 7]], [1, 2, 3, 5, 6, 7])
    assert (machine["nodes"], machine["memory_nodes"]) == ({"0": [0, 1, 4, 5], "1": [2, 3, 6, 7]}, [1])
    assert machine["quota"] == 2.5


def test_an_unfinished_map_of_schema_1(tmp_path):
    for path in STORED.glob("map-1.txt*"):
        shutil.copy(path, tmp_path)
    result = run("map", "--output", "map-1.txt", "--resume", "--", "cat", input="a\nbad\nc\nd\n", cwd=tmp_path)
    assert ((tmp_path / "map-1.txt").read_text(), result.returncode) == ("A\n\nC\nd\n", 1)
    assert result.stderr.endswith("1 line failed: 2\n")
