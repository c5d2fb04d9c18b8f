"""Run one arm once, through the real launcher, and measure it."""

import json
import os
import pickle
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from cpulaunch.bench.load import http_load, load_reports
from cpulaunch.bench.load.capacity import Outcome
from cpulaunch.bench.load.http_load import Order
from cpulaunch.bench.measure import Measure, Sample, read_outputs, without_colour
from cpulaunch.bench.results import Arm
from cpulaunch.bench.trial import other_work, trial_launcher
from cpulaunch.bench.trial.checkouts import Checkout, inside
from cpulaunch.bench.trial.child import OUTPUT_LIMIT, Child, module_command
from cpulaunch.bench.trial.memory import PeakMemory
from cpulaunch.bench.trial.scratch import scratch_folder
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Machine, counted
from cpulaunch.errors import CpulaunchError, TrialError
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.jobs import placeholders
from cpulaunch.jobs.job import Asked
from cpulaunch.supervisor import control

_POLL_INTERVAL = 0.1
_LEAST_SEARCH_SECONDS = 1.0  # for the output of a trial that ended just in time
_STOPPED_BY_US = 128 + signal.SIGTERM, 128 + signal.SIGKILL


class Setup(NamedTuple):
    """The setup holds the settings that all trials of a run share."""

    measure: Measure
    machine: Machine
    timeout: float
    client_cpus: CpuSet | None
    has_latency_limit: bool = False
    port: int | None = None  # of --listen, for a peer that opens several
    order: Order | None = None  # for the built-in client
    show_step: Callable[[Arm, dict[str, Any]], None] = lambda arm, step: None


class Launch(NamedTuple):
    """A launch is what an arm starts, with the checkout to start it in under `--against-ref`."""

    asked: Asked
    checkout: Checkout | None = None


def run_trial(setup: Setup, arm: Arm, launch: Launch) -> Sample:
    """Run an arm once and return its sample. Raise TrialError on any failure, so that none counts as fast."""
    with scratch_folder() as folder:
        try:
            return _Trial(setup, arm, launch, folder).run()
        except TrialError as error:
            record, failure = trial_launcher.read_record(folder), error
            if record.fits is not None:
                failure = TrialError(*record.errors[0].split("; ", 1))
            named = TrialError(f"arm {arm.name!r}: {failure.message}", failure.hint, failure.output)
            named.fits = record.fits
            raise named from None


def _throttled_seconds() -> float:
    counters = Cgroups(Sysroot()).throttling()
    return counters.seconds if counters else 0.0


class _Trial:
    def __init__(self, setup: Setup, arm: Arm, launch: Launch, folder: Path) -> None:
        self._setup = setup
        self._arm = arm
        self._folder = folder
        self._settings = launch.asked.settings
        self._other_load = other_work.runnable()
        self._deadline = time.monotonic() + setup.timeout
        self._throttled_before = _throttled_seconds()
        with inside(launch.checkout):
            self._launcher = Child(trial_launcher.command_for(launch.asked, folder), keep_stdout=False)
        self._memory = PeakMemory(self._launcher.pid, setup.machine)

    def run(self) -> Sample:
        launcher, setup = self._launcher, self._setup
        try:
            if setup.order:
                sample = self._serve_built_in_client(setup.order)
            else:
                sample = self._serve_client() if setup.measure.client else self._run_to_end()
        finally:
            launcher.stop(self._settings.policy.short_grace + 5)
        if launcher.status and not (setup.measure.has_client and launcher.status in _STOPPED_BY_US):
            raise self._launch_failed()
        assert launcher.usage is not None
        return sample._replace(
            # The kernel's totals include processes too short-lived for sampling to see.
            cpu_seconds=launcher.usage.ru_utime + launcher.usage.ru_stime,
            peak_memory_bytes=self._memory.resident,
            involuntary_switches=launcher.usage.ru_nivcsw,
            throttled_seconds=_throttled_seconds() - self._throttled_before,
            peak_pss_bytes=self._memory.proportional,
            other_load=self._other_load,
            remote_files=tuple(sorted(self._memory.remote_files)),
        )

    def _read(self, wall: float, outputs: list[tuple[str, str]]) -> Sample:
        measure = self._setup.measure
        metric, latency = read_outputs(measure, outputs, max(self._deadline, time.monotonic() + _LEAST_SEARCH_SECONDS))
        value, unit = metric or (wall, "")
        sample = Sample(value, measure.score(value, self._arm.jobs), wall_seconds=wall, unit=unit)
        return sample._replace(latency=latency.value, latency_unit=latency.time_unit) if latency else sample

    def _wait_for(self, done: Callable[[], bool], what: str) -> None:
        while not done():
            self._memory.update()
            if time.monotonic() > self._deadline:
                message = f"timed out after {self._setup.timeout:g} s, waiting for {what}"
                raise TrialError(message, "raise --timeout; a server needs --request or --client", self._last_output())

    def _run_to_end(self) -> Sample:
        launcher = self._launcher
        self._wait_for(lambda: launcher.wait(_POLL_INTERVAL), "the workers to end")
        if launcher.status:
            raise self._launch_failed()
        began = trial_launcher.read_record(self._folder).began or launcher.began
        outputs = [(f"worker {rank}", text) for rank, text in self._worker_outputs().items()]
        return self._read(launcher.ended - began, outputs)

    def _ask_once_serving(self, question: str) -> control.Message:
        self._wait_for(lambda: self._still_up(_POLL_INTERVAL) and self._all_serve(), "every worker to serve")
        return control.ask(self._launcher.pid, {"ask": question}, self._setup.timeout)

    def _run_client(self, argv: list[str], follow: Callable[[Child], None] = lambda client: None) -> Child:
        client = Child(argv, keep_stdout=True, cpus=self._setup.client_cpus)

        def has_ended() -> bool:
            ended = self._has_ended(client)
            follow(client)
            return ended

        try:
            self._wait_for(has_ended, "the client to end")
        finally:
            client.stop(1.0)
        self._still_up(0)
        if client.status:
            message = f"the client exited with status {client.status}"
            raise TrialError(message, "run it by hand to see why", client.output)
        return client

    def _serve_client(self) -> Sample:
        measure, port = self._setup.measure, self._ask_once_serving("status")["port"]
        argv = [placeholders.fill(word, ninstances=self._arm.jobs, port=port) for word in measure.client]
        client = self._run_client(argv)
        report = load_reports.read(without_colour(client.output))
        if report.failure:
            hint = "check its URL, and that the server can handle the load"
            if "Length" in report.failure:
                hint = "ab counts answers that differ in length as errors, so if yours do, use --request"
            elif "Socket errors" in report.failure:
                hint += "; if your answers state no length, wrk counts them as errors, so use --request"
            raise TrialError(f"the client reports failed requests ({report.failure})", hint, client.output)
        if report.timeouts and not self._setup.has_latency_limit:
            message = f"the client reports {counted(report.timeouts, 'timeout')}, which its latencies leave out"
            raise TrialError(message, "use less load, or raise the client's --timeout", client.output)
        sample = self._read(client.ended - client.began, [("the client", client.output)])
        if report.timeouts and report.answers and measure.is_rate:
            rate = sample.value * max(1, report.answers - report.timeouts) / report.answers
            sample = sample._replace(value=rate, score=rate)
        return sample._replace(
            socket_errors=report.timeouts,
            over_limit=report.timeouts > 0,
            latency=None if report.timeouts else sample.latency,
            percentile=measure.percentile,
            requests=report.answers,
        )

    def _addresses(self) -> list[tuple[str, int]]:
        """Return the address at which each worker listens, so that requests go only to this launch."""
        chosen = []
        for own in self._ask_once_serving("addresses")["addresses"]:
            named = [address for address in own if address[1] == self._setup.port] or own
            ports = sorted({port for _, port in named})
            if len(ports) != 1:
                message = f"a worker listens on {'ports ' + ', '.join(map(str, ports)) if ports else 'no port'}"
                raise TrialError(message, "give the port that --request is for to --listen or --base-port")
            chosen.append((named[0][0], ports[0]))
        return chosen

    def _serve_built_in_client(self, order: Order) -> Sample:
        order_file, steps = self._folder / "order.pickle", list[dict[str, Any]]()
        order_file.write_bytes(pickle.dumps(order._replace(addresses=self._addresses(), workers=self._arm.jobs)))

        def follow(client: Child) -> None:
            for line in re.findall(r'^{"step".*\n', client.output, re.MULTILINE)[len(steps) :]:
                steps.append(json.loads(line)["step"])
                self._setup.show_step(self._arm, steps[-1])

        client = self._run_client(module_command(http_load.__name__, order_file), follow)
        last = json.loads(client.output.splitlines()[-1])
        if "error" in last:
            message, hint, answer = last["error"]
            raise TrialError(message, hint, f"{self._last_output()}\n{answer}")
        outcome, has_limit = Outcome(*last["outcome"]), order.goal.limit is not None
        return Sample(
            value=outcome.rate,
            score=outcome.rate,
            latency=outcome.latency and 1000 * outcome.latency,
            latency_unit="ms",
            wall_seconds=client.ended - client.began,
            percentile=outcome.percentile,
            requests=outcome.requests,
            over_limit=has_limit and outcome.latency is not None,
            client_bound=outcome.client_bound,
            capacity=(0.0 if outcome.latency else outcome.rate) if has_limit else None,
            capacity_interval=outcome.interval,
            steps=tuple(steps),
            throughput=outcome.throughput,
            unloaded_latency=outcome.unloaded_latency and 1000 * outcome.unloaded_latency,
            bodies_sent=outcome.bodies_sent,
            bodies_repeated=outcome.bodies_repeated,
        )

    def _has_ended(self, client: Child) -> bool:
        # A worker that logs each request must not stall on a full pipe, so the launcher is read often.
        for _ in range(10):
            self._still_up(0)
            if client.wait(_POLL_INTERVAL / 10):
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
        return TrialError(message, "remove the cause that its output shows, and try again", self._last_output())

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
