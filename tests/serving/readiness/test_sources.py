"""What shows that a worker serves, on real processes, and what the launcher does when nothing shows it."""

import json
import sys

import pytest

from tests.support.running import PATIENCE, ROOT, WORKER, alive, assert_refused, free_ports, require

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus")]

FLAGS = "--health", "--notify", "--ready-after"
# A consumer of a queue: it has no port, and loads whatever the file in its argument says.
CONSUMER = """
import os, signal, socket, sys, time
model = open(sys.argv[1]).read()
os.write(1, b"up %d\\n" % os.getpid())
while model in ("loading", ""):
    time.sleep(0.01)
    model = open(sys.argv[1]).read()
if model == "bad":
    time.sleep(0.3)
    sys.exit(3)
if address := os.environ.get("NOTIFY_SOCKET"):
    socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"STATUS=loaded\\nREADY=1\\n", address.replace("@", "\\0"))
signal.pause()"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").write_text("good")
    return tmp_path / "model"


@pytest.fixture
def consumers(launch, model):
    def start(*options):
        running = launch("-n", 2, *options, sys.executable, "-c", CONSUMER, model)
        return running, [int(pid) for pid in running.expect(r"up (\d+)\n", 2)]

    return start


def states(running):
    return [worker["state"] for worker in json.loads(running.status("--json").stdout)["workers"]]


def test_workers_that_show_nothing_are_running_and_none_is_replaced(consumers, model):
    running, pids = consumers()
    model.write_text("bad")
    status = running.status("--wait", 1)
    assert (status.returncode, states(running)) == (1, ["running"] * 2)
    assert all(flag in status.stdout for flag in FLAGS)
    for result in running.reload(), running.scale(1), running.scale(3):
        assert_refused(result, *FLAGS, status=125)
    assert all(map(alive, pids))


def test_nor_does_max_memory_replace_one(consumers):
    running, pids = consumers("--max-memory", "1M")
    running.expect("past --max-memory, but is not replaced: .*--ready-after")
    assert all(map(alive, pids))


def test_a_launch_that_must_report_readiness_says_when_it_cannot(consumers):
    running, _ = consumers("--metrics", "127.0.0.1:0", "--ready-timeout", 0.1)
    assert running.expect("warning: cpulaunch cannot tell when .*--notify")


@pytest.mark.parametrize("source", [["--notify"], ["--ready-after", 2]], ids=str)
def test_with_a_source_the_first_bad_worker_stops_a_reload(consumers, model, source):
    running, pids = consumers(*source, "--replace", "overlap")
    running.expect("all 2 workers serve$")
    model.write_text("bad")
    assert (running.reload().returncode, all(map(alive, pids)), states(running)) == (125, True, ["serving"] * 2)
    model.write_text("good")
    assert (running.reload().returncode, any(map(alive, pids))) == (0, False)


def test_each_worker_serves_only_once_it_has_notified(launch, tmp_path):
    for rank, model in enumerate(["loading", "good"]):
        (tmp_path / str(rank)).write_text(model)
    running = launch("-n", 2, "--notify", "--expand", sys.executable, "-c", CONSUMER, tmp_path / "{rank}")
    running.expect("^up", 2)
    running.status("--wait", 0.5)
    assert states(running) == ["starting", "serving"]
    (tmp_path / "0").write_text("good")
    assert running.status("--wait", 20).returncode == 0


@pytest.mark.peers
def test_systemd_notify_works_from_a_script(launch):
    code = f"{require('systemd-notify')} --ready && echo notified && exec sleep 600"
    running = launch("--notify", "sh", "-c", code)
    running.expect("^notified")
    assert running.status().returncode == 0


def test_ready_after_is_added_to_the_timeout_of_a_change(launch):
    running = launch("--ready-after", 1, "--ready-timeout", 0.5, *WORKER, "serve")
    running.expect("the worker serves")
    assert running.reload().returncode == 0


def test_ready_timeout_0_takes_every_worker_to_serve(consumers):
    running, pids = consumers("--ready-timeout", 0)
    assert (running.status().returncode, running.reload().returncode, any(map(alive, pids))) == (0, 0, False)


def test_a_server_that_loads_before_it_binds_is_running_until_it_accepts(launch, tmp_path):
    code = f"from tests.support.http_server import *; load(sys.argv[1]); serve(bound({free_ports()}))"
    running = launch("-n", 2, sys.executable, "-c", code, tmp_path, cwd=ROOT)
    assert (running.status("--wait", 1).returncode, states(running)) == (1, ["running"] * 2)
    for rank in "01":
        (tmp_path / rank).touch()
    assert running.status("--wait", 20).returncode == 0


OWN_PORT = """
import os, signal, socket, sys
listener = socket.create_server(("127.0.0.1", 0))
print("listens", flush=True)
while sys.argv[1] == "accepts":
    listener.accept()[0].close()
    print("accepted", flush=True)
signal.pause()"""


@pytest.mark.parametrize(("behaviour", "state"), [("accepts", "serving"), ("holds", "running")])
def test_a_workers_own_port_counts_if_it_accepts_and_is_probed_only_when_someone_asks(launch, behaviour, state):
    running = launch("-n", 2, sys.executable, "-c", OWN_PORT, behaviour)
    running.expect("listens", 2)
    assert launch("ps", running.pid).finish() == 0
    assert "accepted" not in running.so_far()
    assert states(running) == [state] * 2
    assert running.reload().returncode == (0 if state == "serving" else 125)


@pytest.mark.parametrize("source", [[], ["--health", "/"]], ids=str)
def test_on_a_port_that_workers_share_by_themselves_none_answers_for_another(launch, tmp_path, source):
    code = f"""
from tests.support.http_server import *
import socket
listener = socket.create_server(("127.0.0.1", {free_ports()}), reuse_port=True)
print("listens", flush=True)
load(sys.argv[1])
server = HTTPServer(None, Who, bind_and_activate=False)
server.socket = listener
server.serve_forever()"""
    running = launch("-n", 4, *source, sys.executable, "-c", code, tmp_path, cwd=ROOT)
    running.expect("listens", 4)
    for rank in "123":
        (tmp_path / rank).touch()
    assert (running.status("--wait", 2).returncode, states(running)[0] != "serving") == (1, True)
    (tmp_path / "0").touch()
    assert running.status("--wait", 20).returncode == 0


def test_the_first_question_may_be_a_reload(launch):
    running = launch("--supervise", sys.executable, "-c", OWN_PORT, "accepts")
    running.expect("listens")
    assert running.reload().returncode == 0
    assert running.status("--wait", PATIENCE - 5).returncode == 0


def test_a_port_that_nobody_has_asked_about_is_not_reported_as_late(launch):
    code = f"from tests.support.http_server import *; one = bound({free_ports()}); time.sleep(2.5)"
    running = launch("--supervise", "--ready-timeout", 0.1, sys.executable, "-c", code, cwd=ROOT)
    assert (running.finish(), "warning" in running.text) == (0, False)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("count", "ports"),
    [
        (2, None),
        pytest.param(1, None, marks=pytest.mark.thorough),
        pytest.param(2, "--listen", marks=pytest.mark.thorough),
        pytest.param(2, "--base-port", marks=pytest.mark.thorough),
    ],
)
def test_a_server_that_reports_before_it_has_loaded_must_accept_too(service, count, ports):
    running = service("-n", count, "--notify", server="gunicorn", ports=ports).wait_until_serving()
    before = running.pids()
    running.model.write_text("late crash")
    assert running.reload().returncode == 125
    assert before[-1] in running.pids()
    assert ports == "--base-port" or running.versions() == {"one"}
