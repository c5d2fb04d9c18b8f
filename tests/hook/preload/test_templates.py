"""A template through the life of a launch."""

import os
import signal

import psutil
import pytest

from tests.support.running import alive, free_ports, run_json, until

pytestmark = pytest.mark.slow

SERVER = """
import tokenizers, signal, telling
telling.report("ready", template=tokenizers.PID, version=getattr(tokenizers, "VERSION", 1))
signal.pause()
"""
STALLS = "import signal\nos.write(1, b'importing in %d\\n' % PID)\nsignal.pause()"


@pytest.fixture
def start(project, launch):
    project.write("main.py", SERVER)
    return lambda *options: launch("-n", 2, "--preload", *options, "python", "main.py", **project.details)


def templates(workers):
    assert all(worker["preloaded"] == ["tokenizers"] for worker in workers)
    return {worker["template"] for worker in workers}


def test_a_restart_and_a_scale_fork_from_the_same_template(start):
    running = start("--restart", "on-failure", "--ready-timeout", 0)
    workers = running.ready(2)
    os.kill(workers[1]["pid"], signal.SIGKILL)
    restarted = running.ready(3)
    assert restarted[1]["pid"] != workers[1]["pid"]
    assert running.scale(3).returncode == 0
    running.expect(r'"rank": 2\b.*\n')
    assert len(templates(running.events("ready", 4))) == 1


def test_a_scale_to_other_thread_counts_ends_the_old_template(start):
    running = start("--ready-timeout", 0)
    (old,) = templates(running.ready(2))
    assert running.scale(1).returncode == 0
    assert templates(running.ready(3)[:1]) != {old}
    until(lambda: not alive(old))


def test_a_reload_loads_new_libraries(start, project):
    running = start("--ready-timeout", 0)
    (old,) = templates(running.ready(2))
    project.install("tokenizers.py", "VERSION = 2")
    assert running.reload().returncode == 0
    assert [worker["version"] for worker in running.ready(4)] == [2, 2]
    assert len(templates(running.ready(4))) == 1
    until(lambda: not alive(old))


def test_a_template_that_dies_is_replaced_and_no_worker_notices(start):
    running = start("--restart", "on-failure")
    workers = running.ready(2)
    (old,) = templates(workers)
    os.kill(old, signal.SIGKILL)
    running.expect("the next worker gets a new one")
    os.kill(workers[0]["pid"], signal.SIGKILL)
    assert templates(running.ready(3)[:1]) != {old}
    assert alive(workers[1]["pid"])


def test_ps_lists_the_workers_and_not_the_template(start):
    running = start()
    pids = [worker["pid"] for worker in running.ready(2)]
    assert [worker["pid"] for worker in run_json("ps", "--json", running.pid)["workers"]] == pids


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL], ids=lambda n: n.name)
def test_a_stop_during_the_imports_leaves_nothing(start, project, number):
    project.install("tokenizers.py", STALLS)
    running = start()
    template = int(running.expect(r"importing in (\d+)")[0])
    running.signal(number)
    assert running.finish() == (-number if number == signal.SIGKILL else 128 + number)
    until(lambda: not alive(template))


TEMPORARY = "import tempfile\nKEPT = tempfile.TemporaryDirectory(dir='.'), tempfile.mkdtemp(dir='.')\n"


def test_temporary_folders_last_as_long_as_a_worker_of_their_template(start, project):
    project.install("tokenizers.py", TEMPORARY)
    project.write("main.py", "import signal, sys\nsignal.signal(signal.SIGUSR1, lambda *_: sys.exit())" + SERVER)
    running = start("--ready-timeout", 0)
    first, second = running.ready(2)
    os.kill(first["template"], signal.SIGKILL)
    os.kill(first["pid"], signal.SIGUSR1)
    until(lambda: not alive(first["pid"]))
    assert len(list(project.folder.glob("tmp*"))) == 2
    os.kill(second["pid"], signal.SIGUSR1)
    assert (running.finish(), list(project.folder.glob("tmp*"))) == (0, [])


@pytest.mark.parametrize(("rest", "line"), [("", '"ready"'), (STALLS, "importing")], ids=["running", "importing"])
def test_a_kill_leaves_no_temporary_folder(start, project, rest, line):
    project.install("tokenizers.py", TEMPORARY + rest)
    running = start()
    running.expect(line)
    assert list(project.folder.glob("tmp*"))
    running.signal(signal.SIGKILL)
    until(lambda: not list(project.folder.glob("tmp*")))


@pytest.mark.parametrize(
    ("library", "options"),
    [(STALLS, ["--ready-timeout", 1]), ("log = open('log', 'a')", ["--strict"])],
    ids=["hangs", "strict"],
)
def test_a_reload_that_fails_in_its_template_keeps_the_old_workers(start, project, library, options):
    port = free_ports()
    project.write(
        "main.py", SERVER.replace("signal.pause()", f"import http.server as s\ns.test(port={port}, bind='127.0.0.1')")
    )
    running = start(*options)
    running.expect("all 2 workers serve")
    workers = running.ready(2)
    project.install("tokenizers.py", library)
    assert running.reload().returncode == 125
    assert running.status().returncode == 0
    assert [psutil.Process(worker["pid"]).ppid() for worker in workers] == [running.pid] * 2
