"""Run the real command, and wait on what it prints rather than on the clock."""

import contextlib
import glob
import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
CPULAUNCH = str(Path(sys.executable).with_name("cpulaunch"))
WORKER = [sys.executable, "-S", str(Path(__file__).with_name("worker.py"))]
SERVE = str(ROOT / "examples" / "serve.py")
PATIENCE = float(os.environ.get("TEST_PATIENCE", "30"))
# Root keeps its own files, where this Python may live, and loses every capability.
UNPRIVILEGED = ("setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs") if os.geteuid() == 0 else ()


def words(arguments):
    return [word if isinstance(word, bytes) else str(word) for word in arguments]


def run(*arguments, env=None, before=(), timeout=PATIENCE, **details):
    details = {
        "capture_output": True,
        "text": True,
        "stdin": None if "input" in details else subprocess.DEVNULL,
    } | details
    return subprocess.run(
        words([*before, CPULAUNCH, *arguments]), env=os.environ | (env or {}), timeout=timeout, **details
    )


def run_json(*arguments, **details):
    result = run(*arguments, **details)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def parse_reports(output):
    return sorted((json.loads(line) for line in output.splitlines() if line.startswith("{")), key=lambda r: r["rank"])


def reports(*options, command=(*WORKER, "report"), **details):
    """Return what each worker says of itself, by rank."""
    result = run(*options, "--", *command, **details)
    assert result.returncode == 0, result.stderr
    return parse_reports(result.stdout)


def assert_refused(result, *fragments, status=2):
    """One line that names the cause and a remedy, and nothing else."""
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert re.fullmatch(r"cpulaunch: .+; .+\n", result.stderr), result.stderr
    for fragment in fragments:
        assert fragment in result.stderr


def require(program):
    return shutil.which(program) or pytest.skip(f"needs {program}")


def oldest_python():
    candidates = [*glob.glob(os.path.expanduser("~/.pyenv/versions/3.8*/bin/python")), shutil.which("python3.8")]
    return os.environ.get("OLDEST_PYTHON") or next(filter(None, candidates), None) or pytest.skip("needs Python 3.8")


def until(condition, what="the condition"):
    """Wait for a state that announces itself in no other way."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def thread_masks(pid):
    masks = set()
    for thread in psutil.Process(pid).threads():
        with contextlib.suppress(ProcessLookupError):  # It has ended since.
            masks.add(tuple(sorted(os.sched_getaffinity(thread.id))))
    return masks


def free_ports(count=1):
    """Return the first of `count` free loopback ports in a row, below those that the kernel hands out."""
    for first in range(20000 + os.getpid() % 400 * 25, 32000, count):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise AssertionError("no free port")


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


class Transcript:
    """Reads a descriptor up to the text that a test expects next."""

    def __init__(self, descriptor):
        self.descriptor = descriptor
        self.text = ""

    def _read(self, deadline):
        assert select.select([self.descriptor], [], [], max(0, deadline - time.monotonic()))[0], self.text[-3000:]
        try:
            data = os.read(self.descriptor, 1 << 16)
        except OSError:  # A terminal ends with an error.
            data = b""
        self.text += data.decode(errors="replace")
        return bool(data)

    def expect(self, pattern, count=1):
        """Wait until the pattern has matched `count` times in all, and return the matches."""
        deadline = time.monotonic() + PATIENCE
        while len(found := re.findall(pattern, self.text, re.MULTILINE)) < count:
            assert self._read(deadline), f"ended before {pattern!r}:\n{self.text[-3000:]}"
        return found

    def so_far(self):
        while select.select([self.descriptor], [], [], 0)[0] and self._read(0):
            pass
        return self.text

    def events(self, name, count):
        return [json.loads(text) for text in self.expect(rf'(\{{"event": "{name}".*\}})\r?\n', count)]

    def drain(self):
        deadline = time.monotonic() + PATIENCE
        while self._read(deadline):
            pass


class Launch(Transcript):
    """A running command, with stdout and stderr as one stream."""

    def __init__(self, arguments, env=None, before=(), program=CPULAUNCH, **details):
        self.process = subprocess.Popen(
            words([*before, program, *arguments]),
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **details,
        )
        self.pid = self.process.pid
        super().__init__(self.process.stdout.fileno())

    def ready(self, count):
        """Return the latest worker of each rank, once `count` have been ready in all."""
        latest = {event["rank"]: event for event in self.events("ready", count)}
        return [latest[rank] for rank in sorted(latest)]

    def signal(self, number):
        self.process.send_signal(number)

    def finish(self):
        self.drain()
        return self.process.wait(PATIENCE)

    def scale(self, count):
        return run("scale", count, "--pid", self.pid, timeout=4 * PATIENCE)

    def status(self, *options):
        return run("status", "--pid", self.pid, *options)

    def pids(self):
        return [worker["pid"] for worker in json.loads(self.status("--json").stdout)["workers"]]

    def reload(self):
        return run("reload", "--pid", self.pid, timeout=4 * PATIENCE)

    def close(self):
        if self.process.poll() is None:
            for member in [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            self.process.wait()
        self.process.stdout.close()
