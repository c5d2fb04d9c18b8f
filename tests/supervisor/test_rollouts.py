"""Releases that have to prove themselves, and that can be taken back, on real processes."""

import json
import os
import re
import signal
import socket
import sys
import time

import pytest

from tests.supervisor.test_reporting import fetch, metrics_port
from tests.support.releasing import SERVER, Clients, ask, releases, reload, report, serving
from tests.support.running import alive, assert_refused, free_ports, require, run, until

pytestmark = pytest.mark.usefixtures("two_cpus")
slow = pytest.mark.slow
REQUEST = "--request", "GET /embed"


@pytest.fixture
def start(launch):
    def started(*options, model="one", count=2, **details):
        port = free_ports()
        listen = "--listen", f"127.0.0.1:{port}"
        running = launch("-n", count, *listen, *options, "--env", f"MODEL={model}", "--", *SERVER, port, **details)
        running.port = port
        return running

    return started


def versions(running):
    return {json.loads(ask(running.port)[1])["version"] for _ in range(10)}


@slow
def test_a_model_that_answers_500_is_refused_and_no_secret_is_shown(start, tmp_path):
    folder = tmp_path / 'a "b" \\ c'
    folder.mkdir()
    options = "--health", "/health", "--header", "Authorization: Bearer s3cr3t", "--metrics", "127.0.0.1:0", "-v"
    running = serving(start(*REQUEST, *options, cwd=folder))
    old, began = running.pids(), time.monotonic()
    with Clients(running.port) as clients:
        result = reload(running, "MODEL=broken", "TOKEN=t0ps3cr3t")
    assert (result.returncode, set(clients.outcomes), running.pids()) == (125, {200}, old)
    assert time.monotonic() - began < 30
    assert 'GET /embed gave status 500: no "tensor" for [hidden] [hidden]' in result.stderr
    status, page = running.status(), fetch(metrics_port(running), "/metrics")[1]
    assert (status.returncode, releases(running), report(running)["last_failure"]["release"]) == (0, [1, 1], 2)
    assert re.search(r"^last failure: the reload to release 2 at .*status 500", status.stdout, re.M)
    assert re.search(r'last_failed_change_time_seconds\{kind="reload",release="2",reason=".*no \\"tensor\\" for', page)
    assert 'a \\"b\\" \\\\ c"}' in page and 'cpulaunch_worker_release{rank="1"} 1' in page
    assert "s3cr3t" not in result.stderr + status.stdout + page + running.so_far() + json.dumps(report(running))


@slow
@pytest.mark.parametrize("model", ["late", "lazy"])
def test_no_client_reaches_a_worker_that_is_loading_or_cold(start, model):
    # The first request outlasts --health-timeout, which is not to be taken for a hang.
    options = ("--health", "/health", "--health-timeout", 1) if model == "lazy" else ()
    running = start(*REQUEST, "--restart", "on-failure", *options, model=model, count=1)
    running.expect("listening on")
    with Clients(running.port) as clients:
        clients.next_answers(1)
        result = reload(running)
    assert (result.returncode, report(running)["workers"][0]["restarts"]) == (0, 0)
    assert "starting the new worker 0 (1 of 1)" in result.stderr
    assert "each new worker answered GET /embed with a 2xx" in result.stdout
    os.kill(running.pids()[0], signal.SIGKILL)
    running.expect("restarting it")
    status, body = ask(running.port)
    assert {status, *clients.outcomes} == {200}
    assert not any(json.loads(one)["first"] for one in (body, *clients.answers))


@slow
@pytest.mark.parametrize(
    "ports",
    ["no flag", "{port}", *(pytest.param(one, marks=pytest.mark.thorough) for one in ("--base-port", "--balance"))],
)
def test_the_request_arrives_whole_on_each_kind_of_port(launch, tmp_path, ports):
    port, body = free_ports(2), tmp_path / "one.json"
    body.write_bytes(b"1" * 8_000_000)
    listen = "--listen", f"127.0.0.1:{port}"
    options = {"no flag": (), "--base-port": (ports, port), "{port}": listen, "--balance": (*listen, ports, "requests")}
    if ports in ("{port}", "--balance"):
        require("haproxy")
    command = *SERVER, "{port}" if ports in ("--base-port", "{port}") else port
    if ports == "{port}":  # As in mosec, the port is bound by a child that the hook does not reach.
        parent = "import subprocess, sys; subprocess.run([sys.executable, '-S', *sys.argv[1:]])"
        command = command[0], "-c", parent, *command[1:]
    env = {"MODEL": "one", "CPULAUNCH_HEADER": "X-Key: a b\nHost: model", "XDG_RUNTIME_DIR": str(tmp_path)}
    running = launch("-n", 2, *options[ports], "--request", "post /embed", "--body", body, "--", *command, env=env)
    workers, seen = report(serving(running))["workers"], running.events("request", 2)
    assert [[one["size"] for one in seen if one["pid"] in worker["processes"]] for worker in workers] == [[8e6]] * 2
    wanted = {"Content-Type": "application/json", "X-Key": "a b", "Host": "model"}
    assert wanted.items() <= seen[0]["headers"].items()


@slow
def test_auto_takes_a_workers_size_only_once_its_model_has_loaded_on_first_use(start):
    running = start("--request", "POST /embed", model="lazy", count="auto")
    running.expect("--ninstances auto: 2 workers")
    assert '"event": "request"' in running.text.partition("--ninstances auto")[0]


@slow
@pytest.mark.thorough
def test_on_a_socket_that_workers_share_only_a_workers_own_answer_counts(launch):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        passing = f'exec 3<&{listening.fileno()}; LISTEN_FDS=1 LISTEN_PID=$$ exec "$@"'
        command = "--request", "POST /embed", "--ready-timeout", 2, "--", *SERVER, listening.getsockname()[1]
        details = {"before": ("bash", "-c", passing, "bash"), "pass_fds": [listening.fileno()], "env": {"MODEL": "one"}}
        running = serving(launch(*command, **details))
    assert (reload(running, "MODEL=broken").returncode, releases(running)) == (125, [1])
    assert (reload(running, "MODEL=two").returncode, releases(running)) == (0, [3])


@slow
def test_a_server_that_exits_0_when_it_cannot_load_never_ends_the_launch_with_0(start):
    running = serving(start("--restart", "on-failure", "--max-restarts", 1, count=1))
    result = reload(running, "MODEL=quits")
    assert result.returncode == 0
    assert re.search("accepted a connection, which does not show .* --request", result.stdout)
    assert running.finish() == 1
    assert start(*REQUEST, "--restart", "on-failure", "--max-restarts", 0, model="quits").finish() == 1


@slow
@pytest.mark.parametrize("restart", ["on-failure", "no"])
def test_a_worker_that_ends_itself_after_some_requests(launch, restart):
    port = free_ports()
    running = launch("-n", 1 + (restart == "no"), "--restart", restart, "--", *SERVER, port, env={"MODEL": "tired"})
    if restart == "no":
        serving(running)
        with Clients(port, count=1, pause=0.1):
            assert running.finish() == 0
        assert len(running.expect(r"worker \d has served, and exited with status 0; --restart")) == 2
    else:
        with Clients(port, count=1, pause=0.1):
            running.expect(r"worker 0 exited with status 0; restarting it in 0.1 s", 2)


@slow
def test_status_does_not_turn_a_batch_job_with_a_port_of_its_own_into_a_server(launch, tmp_path):
    job = (
        "import os, socket, sys\n"
        "port = socket.create_server(('127.0.0.1', 0))\n"
        "port.settimeout(0.05)\n"
        "while not os.path.exists(sys.argv[1]):\n"
        "    try: port.accept()[0].close()\n"
        "    except OSError: pass"
    )
    options = "--restart", "on-failure", "--max-restarts", 0
    running = serving(launch(*options, "--", sys.executable, "-c", job, tmp_path / "done"))
    (tmp_path / "done").touch()
    assert running.finish() == 0


@slow
def test_a_worker_that_runs_out_of_time_has_its_answer_shown_without_values_of_env(start):
    running = serving(start(*REQUEST, "--env", "TOKEN=t0ps3cr3t", "--ready-timeout", 5, count=1))
    assert 'status 500: no "tensor" for None [hidden]' in reload(running, "MODEL=broken").stderr


@slow
def test_a_release_that_hangs_is_given_up_by_ctrl_c_or_a_newer_reload_and_not_by_a_lost_terminal(start, launch):
    running = serving(start(*REQUEST))
    old = running.pids()

    def hanging(count):
        command = launch("reload", "--pid", running.pid, "--env", "MODEL=hang")
        command.expect(r"starting the new worker 0 \(1 of 2\)")
        return command, int(running.expect(r"hanging in (\d+)", count)[-1])

    with Clients(running.port) as clients:
        command, hung = hanging(1)
        assert re.search(r"under way: the reload to release 2 since .*, at worker 0", running.status().stdout)
        command.signal(signal.SIGINT)
        assert (command.finish(), alive(hung), running.pids()) == (130, False, old)
        assert "given up with Ctrl-C" in command.text

        command, hung = hanging(2)
        assert (reload(running).returncode, command.finish(), alive(hung)) == (0, 125, False)
        assert "a newer reload took its place" in command.text
        assert (releases(running), versions(running)) == ([4, 4], {"one"})

        command = launch("reload", "--pid", running.pid, "--env", "MODEL=late")
        command.expect("starting the new worker 0")
        command.signal(signal.SIGHUP)
        running.expect("the reload is done", 2)
    assert (set(clients.outcomes), versions(running)) == ({200}, {"late"})


@slow
def test_ctrl_c_gives_up_a_scale_and_a_worker_that_cannot_restart_costs_no_other(start, launch, tmp_path):
    (tmp_path / "kind").write_text("one")
    running = serving(start(*REQUEST, "--restart", "on-failure", "--restart-delay", 0, model=tmp_path))
    old = running.pids()
    (tmp_path / "kind").write_text("hang")
    command = launch("scale", 1, "--pid", running.pid)
    command.expect("starting the new worker 0")
    command.signal(signal.SIGINT)
    assert (command.finish(), running.pids()) == (130, old)

    (tmp_path / "kind").write_text("crash")
    assert reload(running).returncode == 125
    os.kill(old[0], signal.SIGKILL)
    running.expect("keeps failing, while the others go on; restarting it in 30 s")
    assert (running.status().returncode, running.pids(), versions(running)) == (1, [None, old[1]], {"one"})
    (tmp_path / "kind").write_text("two")
    assert (reload(running).returncode, running.status().returncode, versions(running)) == (0, 0, {"two"})


@slow
def test_a_variable_lasts_only_if_its_reload_succeeds_and_a_mixed_service_is_plain_to_see(start):
    running = serving(start(*REQUEST, "--restart", "on-failure"))
    assert (reload(running, "MODEL=two").returncode, versions(running)) == (0, {"two"})
    result = reload(running, "MODEL=good, as worker 0 only")
    assert (result.returncode, releases(running)) == (125, [3, 2])
    assert "1 on the failed release" in result.stderr
    assert "releases 2 and 3 in use; a restarted worker gets release 2" in running.status().stdout
    os.kill(running.pids()[0], signal.SIGKILL)
    until(lambda: releases(running) == [2, 2])
    assert (versions(serving(running)), report(running)["release"]["variables"]) == ({"two"}, ["MODEL"])


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        (("--header", "Key: s3cr3t"), "--header needs --request"),
        ((*REQUEST, "--header", "s3cr3t"), "not one header"),
        ((*REQUEST, "--body", "missing.json"), "cannot read 'missing.json'"),
        ((*REQUEST, "--protocol", "grpc"), "use --health"),
        (("bench", "--arm", "a=--request 'GET /'"), "an arm cannot use --request"),
    ],
)
def test_a_wrong_request_is_refused(arguments, fragment):
    result = run(*arguments, "--", "true")
    assert_refused(result, fragment)
    assert "s3cr3t" not in result.stderr


def test_a_dry_run_shows_no_header_of_its_own_launch_or_of_another(launch):
    options = *REQUEST, "--header", "K: s3cr3t"
    launch(*options[2:], *REQUEST, "sleep", "60").expect("worker 0")
    result = run(*options, "--dry-run", "--json", "--", "true")
    assert (result.returncode, "K:[hidden]" in result.stdout, "s3cr3t" in result.stdout) == (0, True, False)
