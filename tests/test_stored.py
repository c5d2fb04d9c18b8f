"""Files that earlier releases wrote must keep opening, whole. Add one for each new schema; never edit these."""

from pathlib import Path

from cpulaunch.bench import result_file
from cpulaunch.bench.measure import Measure
from tests.support.running import run_json

STORED = Path(__file__).with_name("stored")


def test_a_benchmark_result_of_schema_1():
    loaded = result_file.load(str(STORED / "bench-1.json"), Measure(r"rate (\d+)"))
    [night] = loaded.nights
    arms = {name: (arm.workers, arm.scores) for name, arm in night.arms.items()}
    assert arms == {"default": (2, [20, 20]), "pinned": (2, [22, 22])}
    assert (night.date, night.machine["brand"], round(night.arms["pinned"].value)) == (None, "AMD EPYC", 22)


def test_a_topology_dump_of_schema_1():
    machine = run_json("topology", "--json", "--sysroot", STORED / "dump-1.tar.gz")
    assert (machine["cores"], machine["allowed"]) == ([[0, 4], [1, 5], [2, 6], [3, 7]], [1, 2, 3, 5, 6, 7])
    assert (machine["nodes"], machine["memory_nodes"]) == ({"0": [0, 1, 4, 5], "1": [2, 3, 6, 7]}, [1])
    assert machine["quota"] == 2.5
