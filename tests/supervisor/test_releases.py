"""Releases side by side, and a link `current` through which the launch was started."""

import pytest

from tests.support.running import CPULAUNCH, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus", "either_start")]

PROGRAM = """
import os, release, signal, socket
print("release", release.NAME, os.getpid(), flush=True)
socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"READY=1", os.environ["NOTIFY_SOCKET"].replace("@", "\\0"))
signal.pause()"""


def test_a_reload_follows_the_link_and_a_failed_one_leaves_the_old_release_for_restarts(launch, tmp_path):
    for name, code in {"one": "NAME = 'one'", "two": "NAME = 'two'", "bad": "raise SystemExit(3)"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "serve.py").write_text(PROGRAM)
        (tmp_path / name / "release.py").write_text(code)

    def point_at(name):
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(name)

    point_at("one")
    options = "--notify --replace overlap --restart on-failure --log-dir logs"
    running = launch("-c", f"cd current && exec {CPULAUNCH} {options} -- python serve.py", program="sh", cwd=tmp_path)
    running.expect("the worker serves")
    point_at("two")
    assert running.reload().returncode == 0
    for broken in "bad", "missing":
        point_at(broken)
        assert running.reload().returncode == 125
    launch("-9", running.expect(r"release two (\d+)")[0], program="kill").finish()
    assert running.expect(r"release (\w+) \d", 3) == ["one", "two", "two"]
    until(lambda: (tmp_path / "one" / "logs" / "worker-0.log").read_text().count("release two") == 2)
