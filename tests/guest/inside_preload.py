import pytest

from tests.guest.cgroups import Cgroup
from tests.hook.preload.project import Project
from tests.support.running import PATIENCE, ROOT, parse_reports, run


@pytest.mark.thorough  # CI has it in the peers tier, unpinned.
def test_forked_workers_compute_with_several_threads_in_every_library(tmp_path):
    command = "-n", 2, "--preload", "--strict", "--", "python", "-m", "tests.hook.preload.libraries"
    env = {"XDG_CACHE_HOME": str(tmp_path)}
    result = run(*command, cwd=ROOT, env=env, before=Cgroup("4-7").enter, timeout=2 * PATIENCE)
    assert result.returncode == 0, result.stderr
    first, second = parse_reports(result.stdout)
    assert [(worker["forked"], worker["masks"]) for worker in (first, second)] == [(True, [[4, 5]]), (True, [[6, 7]])]
    assert set(first["pools"]) == set(second["pools"]) == {2}
    assert first["threads"] >= 6  # its own, tokenizers' two, and one more each for numpy, torch and ONNX Runtime
    assert first["results"] == second["results"]


def test_each_memory_node_has_a_template_of_its_own(tmp_path):
    project = Project(tmp_path)
    memory = "open('/proc/self/numa_maps').readline().split()[1]"
    project.program(
        "import tokenizers, os", f"template=tokenizers.PID, cpus=sorted(os.sched_getaffinity(0)), memory={memory}"
    )
    workers = parse_reports(run("-n", 4, "--preload", "--strict", "main.py", **project.details).stdout)
    assert [worker["cpus"] for worker in workers] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert [worker["memory"] for worker in workers] == ["prefer:0", "prefer:0", "prefer:1", "prefer:1"]
    first, second, third, fourth = (worker["template"] for worker in workers)
    assert first == second != third == fourth
