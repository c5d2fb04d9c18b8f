"""Run one arm once, through the real launcher, and measure it."""

import contextlib
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from cpulaunch.bench.child import OUTPUT_LIMIT, Child
from cpulaunch.bench.measure import Measure, Sample, read_outputs
from cpulaunch.bench.results import Arm
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.errors import CpulaunchError, TrialError
from cpulaunch.host import usage
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.runtime import control

# Not `-m cpulaunch`, which would let a typing.py in the user's folder stand in for Python's own.
_START_LAUNCHER = (
    f"import sys; sys.path[:] = [*filter(None, sys.path), {str(Path(__file__).parents[2])!r}]; "
    "from cpulaunch.__main__ import main; main()"
)
_LOOK_INTERVAL = 0.1
# The launcher's own lines, without those that it prints at every start.
_VERDICT = re.compile(r"^cpulaunch: (?!note: |warning: |listening on |worker \d+: )(.*)", re.MULTILINE)
_STOPPED_BY_US = 0, 128 + signal.SIGTERM, 128 + signal.SIGKILL


class Setup(NamedTuple):
    """What all trials share."""

    command: Sequence[str]
    measure: Measure
    timeout: float
    grace: float
    client_cpus: CpuSet | None


def run_trial(setup: Setup, arm: Arm) -> Sample:
    """Return a measurement, or raise a TrialError. A trial that went wrong never counts as fast."""
    with tempfile.TemporaryDirectory(prefix="cpulaunch-") as logs:
        try:
            return _Trial(setup, arm, Path(logs)).run()
        except TrialError as error:
            raise TrialError(f"arm {arm.name!r}: {error.message}", error.hint, error.output) from None


def _throttled_seconds() -> float:
    counters = Cgroups(Sysroot()).throttling()
    return counters.seconds if counters else 0.0


class _Trial:
    def __init__(self, setup: Setup, arm: Arm, logs: Path) -> None:
        self._setup, self._arm, self._logs = setup, arm, logs
        self._deadline = time.monotonic() + setup.timeout
        self._peak_memory = 0
        self._throttled_before = _throttled_seconds()
        ours = "--prefix", "--log-dir", str(logs)
        launch = sys.executable, "-c", _START_LAUNCHER, *arm.options, *ours, "--", *setup.command
        self._launcher = Child(launch, keep_stdout=False)

    def run(self) -> Sample:
        launcher, measure = self._launcher, self._setup.measure
        try:
            wall, outputs = self._serve_client() if measure.client else self._run_to_end()
        finally:
            launcher.stop(self._setup.grace + 5)
        if launcher.status not in (_STOPPED_BY_US if measure.client else (0,)):
            raise self._launch_failed()
        value, latency = read_outputs(measure, outputs)
        assert launcher.usage is not None
        return Sample(
            value=value or wall,
            score=measure.score(value or wall, self._arm.workers),
            latency=latency,
            wall_seconds=wall,
            # The kernel's totals include processes too short-lived for sampling to see.
            cpu_seconds=launcher.usage.ru_utime + launcher.usage.ru_stime,
            peak_memory_bytes=self._peak_memory,
            involuntary_switches=launcher.usage.ru_nivcsw,
            throttled_seconds=_throttled_seconds() - self._throttled_before,
        )

    def _wait_for(self, done: Callable[[], bool], what: str) -> None:
        while not done():
            self._peak_memory = max(self._peak_memory, usage.resident_bytes(usage.tree(self._launcher.pid)[1:]))
            if time.monotonic() > self._deadline:
                message = f"timed out after {self._setup.timeout:g} s, waiting for {what}"
                raise TrialError(message, "raise --timeout; a server needs --client", self._last_output())

    def _run_to_end(self) -> tuple[float, list[tuple[str, str]]]:
        launcher = self._launcher
        self._wait_for(lambda: launcher.wait(_LOOK_INTERVAL), "the workers to end")
        # The launcher's first line comes just before its first worker, so its own start-up is left out.
        return launcher.ended - (launcher.first_output or launcher.began), self._worker_outputs()

    def _serve_client(self) -> tuple[float, list[tuple[str, str]]]:
        self._wait_for(lambda: self._still_up(_LOOK_INTERVAL) and self._all_serve(), "every worker to serve")
        port = control.ask(self._launcher.pid, {"ask": "status"}, self._setup.timeout)["port"]
        argv = [word.replace("{ninstances}", str(self._arm.workers)) for word in self._setup.measure.client]
        argv = [word.replace("{port}", str(port)) for word in argv]
        client = Child(argv, keep_stdout=True, cpus=self._setup.client_cpus)
        try:
            # A worker that logs each request must not stall on a full pipe, so the launcher is read often.
            self._wait_for(lambda: any(self._still_up(0) and client.wait(0.01) for _ in range(10)), "the client to end")
        finally:
            client.stop(1.0)
        self._still_up(0)
        if client.status:
            raise TrialError(
                f"the client exited with status {client.status}", "run it by hand to see why", client.output
            )
        return client.ended - client.began, [("the client", client.output)]

    def _still_up(self, seconds: float) -> bool:
        if self._launcher.wait(seconds):
            raise self._launch_failed()
        return True

    def _all_serve(self) -> bool:
        try:
            status = control.ask(self._launcher.pid, {"ask": "status"}, 1.0)
            if status["port"] is not None:
                return bool(control.ask(self._launcher.pid, {"ask": "serving"}, 1.0)["serving"])
        except CpulaunchError:
            return False
        return all(worker["pid"] and _listens(worker["pid"]) for worker in status["workers"])

    def _launch_failed(self) -> TrialError:
        status = self._launcher.status
        message = f"the launch failed with status {status}" if status else "the workers ended before the client did"
        return TrialError(message, "a failed trial has no speed, so fix the command first", self._last_output())

    def _worker_outputs(self) -> list[tuple[str, str]]:
        outputs = []
        for rank in (worker["rank"] for worker in self._arm.plan["workers"] if worker["start"]):
            with contextlib.suppress(FileNotFoundError), (self._logs / f"worker-{rank}.log").open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - OUTPUT_LIMIT))
                outputs.append((f"worker {rank}", log.read().decode(errors="replace")))
        return outputs

    def _last_output(self) -> str:
        """Return the end of the output of the worker that the launcher blames, or the first, and its verdict."""
        verdicts = _VERDICT.findall(self._launcher.output)[-2:]
        outputs = dict(self._worker_outputs())
        blamed = [who for who in outputs if any(line.startswith(f"{who} ") for line in verdicts)] or list(outputs)
        return "\n".join([*(outputs[who].rstrip() for who in blamed[:1]), *verdicts]) or self._launcher.output


def _listens(pid: int) -> bool:
    for member in usage.tree(pid):
        with contextlib.suppress(psutil.Error):
            if any(connection.status == psutil.CONN_LISTEN for connection in member.net_connections("tcp")):
                return True
    return False
