"""Run one arm once, through the real launcher, and measure it."""

import os
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cpulaunch.bench import load_reports, trial_launcher
from cpulaunch.bench.child import OUTPUT_LIMIT, Child
from cpulaunch.bench.measure import Measure, Sample, read_outputs, without_colour
from cpulaunch.bench.memory import PeakMemory
from cpulaunch.bench.results import Arm
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.errors import CpulaunchError, TrialError
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.jobs.job import Asked
from cpulaunch.supervisor import control

_LOOK_INTERVAL = 0.1
_LEAST_SEARCH_SECONDS = 1.0  # for the output of a trial that ended just in time
_STOPPED_BY_US = 128 + signal.SIGTERM, 128 + signal.SIGKILL


class Setup(NamedTuple):
    """What all trials share."""

    measure: Measure
    timeout: float
    client_cpus: CpuSet | None


def run_trial(setup: Setup, arm: Arm, asked: Asked) -> Sample:
    """Return a measurement, or raise a TrialError. A trial that went wrong never counts as fast."""
    with tempfile.TemporaryDirectory(prefix="cpulaunch-") as folder:
        try:
            return _Trial(setup, arm, asked, Path(folder)).run()
        except TrialError as error:
            raise TrialError(f"arm {arm.name!r}: {error.message}", error.hint, error.output) from None


def _throttled_seconds() -> float:
    counters = Cgroups(Sysroot()).throttling()
    return counters.seconds if counters else 0.0


class _Trial:
    def __init__(self, setup: Setup, arm: Arm, asked: Asked, folder: Path) -> None:
        self._setup = setup
        self._arm = arm
        self._folder = folder
        self._grace = asked.settings.policy.grace
        self._deadline = time.monotonic() + setup.timeout
        self._socket_errors = 0
        self._throttled_before = _throttled_seconds()
        self._launcher = Child(trial_launcher.command_for(asked, folder), keep_stdout=False)
        self._memory = PeakMemory(self._launcher.pid)

    def run(self) -> Sample:
        launcher, measure = self._launcher, self._setup.measure
        try:
            wall, outputs = self._serve_client() if measure.client else self._run_to_end()
        finally:
            launcher.stop(self._grace + 5)
        if launcher.status and not (measure.client and launcher.status in _STOPPED_BY_US):
            raise self._launch_failed()
        throttled = _throttled_seconds() - self._throttled_before
        value, latency = read_outputs(measure, outputs, max(self._deadline, time.monotonic() + _LEAST_SEARCH_SECONDS))
        assert launcher.usage is not None
        return Sample(
            value=value or wall,
            score=measure.score(value or wall, self._arm.workers),
            latency=latency.value if latency else None,
            wall_seconds=wall,
            # The kernel's totals include processes too short-lived for sampling to see.
            cpu_seconds=launcher.usage.ru_utime + launcher.usage.ru_stime,
            peak_memory_bytes=self._memory.resident,
            involuntary_switches=launcher.usage.ru_nivcsw,
            throttled_seconds=throttled,
            peak_pss_bytes=self._memory.proportional,
            latency_unit=latency.time_unit if latency else "",
            socket_errors=self._socket_errors,
        )

    def _wait_for(self, done: Callable[[], bool], what: str) -> None:
        while not done():
            self._memory.look()
            if time.monotonic() > self._deadline:
                message = f"timed out after {self._setup.timeout:g} s, waiting for {what}"
                raise TrialError(message, "raise --timeout; a server needs --client", self._last_output())

    def _run_to_end(self) -> tuple[float, list[tuple[str, str]]]:
        launcher = self._launcher
        self._wait_for(lambda: launcher.wait(_LOOK_INTERVAL), "the workers to end")
        began = trial_launcher.read_record(self._folder).began or launcher.began
        outputs = [(f"worker {rank}", output) for rank, output in self._worker_outputs().items()]
        return launcher.ended - began, outputs

    def _serve_client(self) -> tuple[float, list[tuple[str, str]]]:
        self._wait_for(lambda: self._still_up(_LOOK_INTERVAL) and self._all_serve(), "every worker to serve")
        port = control.ask(self._launcher.pid, {"ask": "status"}, self._setup.timeout)["port"]
        argv = [word.replace("{ninstances}", str(self._arm.workers)) for word in self._setup.measure.client]
        argv = [word.replace("{port}", str(port)) for word in argv]
        client = Child(argv, keep_stdout=True, cpus=self._setup.client_cpus)
        try:
            self._wait_for(lambda: self._has_ended(client), "the client to end")
        finally:
            client.stop(1.0)
        self._still_up(0)
        if client.status:
            raise TrialError(
                f"the client exited with status {client.status}", "run it by hand to see why", client.output
            )
        report = without_colour(client.output)
        if failure := load_reports.failure(report):
            hint = "check its URL, and that the server bears the load"
            raise TrialError(f"the client reports failed requests ({failure})", hint, client.output)
        self._socket_errors = load_reports.socket_errors(report)
        return client.ended - client.began, [("the client", client.output)]

    def _has_ended(self, client: Child) -> bool:
        # A worker that logs each request must not stall on a full pipe, so the launcher is read often.
        for _ in range(10):
            self._still_up(0)
            if client.wait(_LOOK_INTERVAL / 10):
                return True
        return False

    def _still_up(self, seconds: float) -> bool:
        if self._launcher.wait(seconds):
            raise self._launch_failed()
        return True

    def _all_serve(self) -> bool:
        try:
            return bool(control.who_serves(self._launcher.pid)["serving"])
        except CpulaunchError:
            return False

    def _launch_failed(self) -> TrialError:
        status = self._launcher.status
        message = f"the launch failed with status {status}" if status else "the workers ended before the client did"
        return TrialError(message, "a failed trial has no speed, so fix the command first", self._last_output())

    def _worker_outputs(self) -> dict[int, str]:
        outputs = {}
        for path in self._folder.glob("worker-*.log"):
            with path.open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - OUTPUT_LIMIT))
                outputs[int(path.stem.removeprefix("worker-"))] = log.read().decode(errors="replace")
        return dict(sorted(outputs.items()))

    def _last_output(self) -> str:
        """Return the end of the output of the worker that the launcher blames, or the first, and its errors."""
        record, outputs = trial_launcher.read_record(self._folder), self._worker_outputs()
        suspects = [rank for rank in (*record.blamed_ranks, *outputs) if rank in outputs]
        lines = [outputs[rank].rstrip() for rank in suspects[:1]] + list(record.errors[:2])
        return "\n".join(lines) or self._launcher.output
