"""Real memory limits. The kernel must never have had to kill."""

import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from cpulaunch.errors import CpulaunchError
from cpulaunch.supervisor import control
from tests.guest.cgroups import TOP, Cgroup
from tests.support.load import get
from tests.support.running import PATIENCE, ROOT, alive, free_ports, run, run_json

HEAVY = sys.executable, "-S", str(ROOT / "tests" / "support" / "heavy.py")


@pytest.fixture
def limited(launch, tmp_path):
    """Launch heavy.py under a limit in MiB. A worker takes about 3 more than its model, and the launcher 13."""
    groups = []

    def start(limit, model, *options, port="--listen", cpus="0-15", env=None):
        groups.append(Cgroup(cpus, memory=f"{limit}M"))
        (tmp_path / "model").write_text(model)
        number, command = free_ports(), [*HEAVY, tmp_path / "model"]
        if port == "--listen":
            options += port, f"127.0.0.1:{number}"
        elif port == "for metrics":
            command, env = [word for word in command if word != "-S"], {"METRICS": str(number), **env}
        elif port == "its own":
            command = [word for word in (*command, number) if word != "-S"]
        # The emulated launcher needs a tenth of a second for a look, so the workers grow slowly too.
        env = {"SECONDS_A_MIB": "0.06", "CPULAUNCH_BACKEND": "syscall", **(env or {})}
        running = launch(*options, "--", *command, before=groups[-1].enter, env=env)
        running.port, running.model = number, tmp_path / "model"
        return running

    yield start
    assert [group.oom_kills for group in groups] == [0] * len(groups)


def ask(running, **request):
    return control.ask(running.pid, request, PATIENCE)


def pids(running):
    return [worker["pid"] for worker in ask(running, ask="status")["workers"]]


def test_the_limit_of_an_ancestor_is_read_without_the_page_cache():
    group = Cgroup(memory="350M")
    outer = group.folders["memory"]
    (outer / "inner").mkdir()
    # The guest's own writes stay in memory for good, so the cache must come from the host's files.
    fill = f'echo $$ >{outer}/inner/cgroup.procs; cat /usr/bin/qemu-system-x86_64 >/dev/null; exec "$@"'
    memory = run_json("topology", "--json", before=("sh", "-ec", fill, "sh"))["memory"]
    cache = int((outer / ("memory.current" if group.v2 else "memory.usage_in_bytes")).read_text())
    assert (memory["limit"], Path(memory["source"]).parent) == (350 << 20, outer)
    assert 5 << 20 < memory["used"] < 20 << 20
    assert cache > 15 << 20


def test_a_count_that_cannot_fit_fails_once_with_the_figures(limited):
    running = limited(150, "50 50", "-n", 3, "--restart", "always")
    assert running.finish() == 125
    (line,) = re.findall(".*do not fit.*", running.text)
    assert re.search(r"takes 5\d MiB.*limit is 150 MiB.*; 2 would fit.*--preload", line)
    assert "restarting" not in running.text


def test_workers_that_fit_once_loaded_take_turns_and_changes_find_room_or_refuse(limited):
    metrics = free_ports(2) + 1
    options = "-n", 2, "--restart", "on-failure", "--max-memory", "45M", "--metrics", f"127.0.0.1:{metrics}"
    running = limited(140, "70 30", *options)
    running.expect("all 2 workers serve")
    first = pids(running)
    assert f"cpulaunch_memory_limit_bytes {140 << 20}\n" in get(metrics, "/metrics").decode()
    with pytest.raises(CpulaunchError, match="2 would fit"):
        ask(running, scale=3)
    assert pids(running) == first
    second = [worker["pid"] for worker in ask(running, ask="reload")["workers"]]
    assert [alive(pid) for pid in first + second] == [False, False, True, True]
    grown = json.loads(get(running.port, "/grow/20"))["pid"]
    running.events("ready", 5)
    assert [alive(pid) for pid in second] == [pid != grown for pid in second]
    assert (running.text.count("no room to overlap"), "restarting" in running.text) == (2, False)


def test_a_larger_model_costs_no_worker_that_serves(limited):
    running = limited(75, "20 20")
    running.expect("the worker serves")
    (before,) = pids(running)
    running.model.write_text("300 300")
    with pytest.raises(CpulaunchError, match="ran out of memory"):
        ask(running, ask="reload")
    assert json.loads(get(running.port))["pid"] == before
    running.model.write_text("20 20")
    ask(running, ask="reload")
    (grown,) = pids(running)
    get(running.port, "/grow/25")
    get(running.port)
    with pytest.raises(CpulaunchError, match="no other worker serves"):
        ask(running, ask="reload")
    assert [alive(before), alive(grown)] == [False, True]


def test_auto_gives_every_core_to_the_workers_that_fit(limited):
    running = limited(135, "40 40", "-n", "auto", cpus="0-3")
    running.expect("(?s)auto: 2 workers, bounded by memory.*all 2 workers serve")
    current = pids(running)
    for pid in current:  # The launcher's own line may overtake a worker's.
        running.expect(rf'"ready", "pid": {pid},.*\n')
    workers = [one for one in running.events("ready", 2) if one["pid"] in current]
    assert sorted((one["count"], one["threads"], one["cpus"]) for one in workers) == [(2, 2, [0, 1]), (2, 2, [2, 3])]
    assert running.text.count("--ninstances auto") == 1


@pytest.mark.thorough
def test_map_takes_as_many_workers_as_fit_and_loses_no_line():
    group, lines = Cgroup("0-3", memory="135M"), [str(number) for number in range(200)]
    code = """if True:
        import os, sys, time
        model = [time.sleep(0.06) or b"x" * (1 << 20) for _ in range(40)]
        for line in sys.stdin:
            time.sleep(0.05)
            print(line.strip(), os.environ["CPULAUNCH_WORKER_COUNT"])
    """
    options = "map", "-n", "auto", "--backend", "syscall", "--", sys.executable, "-Sc", code
    result = run(*options, input="\n".join(lines), before=group.enter, timeout=4 * PATIENCE)
    assert (result.returncode, result.stdout.split()[::2], group.oom_kills) == (0, lines, 0), result.stderr
    assert result.stdout.split()[-1] == "2", result.stderr


@pytest.mark.thorough
def test_kernel_caches_are_not_use():
    group = Cgroup(memory="350M")
    # Each name that is looked up in vain leaves an entry in the kernel's cache. Long ones take the most.
    fill = "import os\nfor n in range(40000): os.access(f'/sys/{n:0250}', 0)"
    subprocess.run([*group.enter, sys.executable, "-S", "-c", fill], check=True)
    charged = int((group.folders["memory"] / ("memory.current" if group.v2 else "memory.usage_in_bytes")).read_text())
    assert run_json("topology", "--json", before=group.enter)["memory"]["used"] < 20 << 20 < charged


class TestOnV2:
    __test__ = (TOP / "cgroup.controllers").exists()  # The guest is slow, and these do not depend on the version.

    @pytest.mark.thorough
    def test_workers_that_wait_for_each_other_still_start(self, limited, tmp_path_factory):
        meeting = tmp_path_factory.mktemp("meeting")
        running = limited(130, "48 48", "-n", 2, env={"MEETING": str(meeting)})
        running.expect('"resumed"')
        assert time.time() - min(file.stat().st_mtime for file in meeting.iterdir()) < 8
        running.expect("all 2 workers serve")
        assert ("take turns" in running.text, running.text.count('"began"')) == (True, 2)

    def test_batch_workers_that_fit_are_never_paused(self, limited):
        running = limited(130, "20 15", "-n", 4, port=None, env={"ITEMS": "2"})
        assert (running.finish(), running.text.count('"done"'), '"resumed"' in running.text) == (0, 4, False)

    @pytest.mark.thorough
    def test_servers_that_stay_clear_of_the_limit_are_not_paused(self, limited):
        running = limited(130, "32 32", "-n", 2)
        running.expect("all 2 workers serve")
        assert '"resumed"' not in running.text

    @pytest.mark.thorough
    def test_paused_workers_that_hold_the_room_end_the_launch_with_the_remedy(self, limited):
        running = limited(130, "90 1", "-n", 2)
        assert (running.finish(), running.text.count('"began"')) == (125, 2)
        assert "--start in-turn" in running.text
        limited(130, "90 1", "-n", 2, "--start", "in-turn").expect("all 2 workers serve")

    @pytest.mark.thorough
    def test_a_port_of_one_worker_pauses_no_batch_job(self, limited):
        running = limited(200, "35 35", "-n", 4, port="for metrics", env={"ITEMS": "1", "SECONDS_A_MIB": "0.2"})
        assert (running.finish(), running.text.count('"done"'), '"resumed"' in running.text) == (0, 4, False)

    @pytest.mark.parametrize("port", [None, pytest.param("--listen", marks=pytest.mark.thorough)])
    def test_auto_counts_files_in_dev_shm(self, limited, port):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            running = limited(140, "36 36", "-n", "auto", port=port, cpus="0-3", env={"SHM": folder})
            count = int(running.expect(r"starting again with (\d) worker")[0])
            running.expect(f'"ready".*"count": {count}', count)
            running.close()

    @pytest.mark.thorough
    def test_auto_never_starts_again_on_top_of_files_that_leave_no_room(self, limited):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            running = limited(140, "75 75", "-n", "auto", cpus="0-1", env={"SHM": folder})
            assert (running.finish(), "starting again" in running.text) == (125, False)
            assert "in /dev/shm leave no room" in running.text

    @pytest.mark.thorough
    @pytest.mark.parametrize("port", [None, "--listen"])
    def test_auto_keeps_workers_whose_files_fit(self, limited, port):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            running = limited(140, "42 42", "-n", "auto", port=port, cpus="0-1", env={"SHM": folder})
            running.events("ready", 2)
            running.close()
            assert running.text.count('"began"') == 2

    @pytest.mark.thorough
    def test_auto_announces_only_the_count_that_it_settles_on(self, limited):
        running = limited(140, "90 10", "-n", "auto", cpus="0-1")
        running.expect("(?s)again with 1 worker.*auto: 2 workers.*all 2 workers serve")
        assert (running.text.count("--ninstances auto"), "the worker serves" in running.text) == (1, False)

    @pytest.mark.thorough
    def test_a_scale_counts_files_in_dev_shm(self, limited):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            running = limited(90, "40 40", env={"SHM": folder})
            running.expect("the worker serves")
            with pytest.raises(CpulaunchError, match=r"a worker takes 4\d MiB"):
                ask(running, scale=2)

    @pytest.mark.thorough
    def test_auto_starts_a_batch_job_again_only_at_the_limit(self, limited):
        fitting = limited(130, "20 15", "-n", "auto", port=None, cpus="0-3", env={"ITEMS": "3"})
        assert (fitting.finish(), fitting.text.count('"began"'), fitting.text.count('"done"')) == (0, 4, 4)
        large = limited(130, "40 35", "-n", "auto", port=None, cpus="0-3", env={"ITEMS": "3"})
        assert (large.finish(), [one["count"] for one in large.events("done", 2)]) == (0, [2, 2])

    @pytest.mark.thorough
    def test_auto_finds_the_count_of_servers_that_bind_their_own_port(self, limited):
        running = limited(260, "55 55", "-n", "auto", port="its own", cpus="0-3")
        running.expect("(?s)auto: 3 workers, bounded by memory.*all 3 workers serve")

    def test_a_stop_reaches_workers_that_are_paused(self, limited):
        running = limited(130, "65 1", "-n", 2, "--grace", 1000, "--notify", port=None)
        running.expect("take turns")
        running.signal(signal.SIGTERM)
        assert running.finish() == 128 + signal.SIGTERM

    def test_a_kill_by_the_kernel_ends_a_start_once(self, tmp_path):
        group = Cgroup(memory="60M")
        (tmp_path / "model").write_text("300 300")
        result = run("--notify", "--restart", "always", *HEAVY, tmp_path / "model", before=group.enter)
        assert (result.returncode, "not even one worker fits" in result.stderr, group.oom_kills) == (125, True, 1)

    def test_a_later_kill_by_the_kernel_is_named(self, launch, tmp_path):
        group, port = Cgroup(memory="60M"), free_ports()
        (tmp_path / "model").write_text("1 1")
        running = launch("--listen", f"127.0.0.1:{port}", *HEAVY, tmp_path / "model", before=group.enter)
        running.expect("the worker serves")
        get(port, "/grow/300")
        assert (running.finish(), "ran out of memory" in running.text) == (137, True)
