"""How the launch is: as an answer on the control socket, and as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator

from cpulaunch.console import printable
from cpulaunch.core.supervision import UP, SlotId, State
from cpulaunch.host import memory, processes, sizes
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.serving import advice
from cpulaunch.serving.readiness import judge
from cpulaunch.serving.service import Service
from cpulaunch.supervisor.control import Message
from cpulaunch.supervisor.processes.descendants import Descendants
from cpulaunch.supervisor.processes.workers import Workers
from cpulaunch.supervisor.releases import Releases
from cpulaunch.supervisor.replanning import CurrentPlan

# The name, the kind, the key of a worker's figure, and the help.
_WORKER_METRICS = (
    ("worker_restarts_total", "counter", "restarts", "Times that the rank was started again after an exit."),
    ("worker_cpu_seconds_total", "counter", "cpu_seconds", "CPU time of the worker's processes."),
    ("worker_resident_memory_bytes", "gauge", "pss_bytes", "Memory of the worker, with its share of shared pages."),
    ("worker_waiting_connections", "gauge", "waiting_connections", "Connections that the worker has yet to accept."),
)

Sample = tuple[str, float]  # the labels and the value


class Status:
    """Describes the launch from the supervisor's parts, and changes none of them."""

    def __init__(
        self, current: CurrentPlan, workers: Workers, descendants: Descendants, service: Service, releases: Releases
    ) -> None:
        self._releases = releases
        self._current = current
        self._workers = workers
        self._descendants = descendants
        self._service = service
        self.restarts: Counter[int] = Counter()

    def document(self, state: State) -> Message:
        self._descendants.refresh_if_stale()
        prepared, slots = self._current.prepared, _slot_of_each_rank(state)
        verdicts = self._service.verdicts(state)
        stuck = [rank for rank, key in slots.items() if verdicts[key].is_not_accepting]
        return {
            "serving": state.all_serve,
            "changing": state.change is not None,
            "release": self._releases.current.document(),
            "change": self._releases.change,
            "last_failure": self._releases.last_failure,
            "backend": prepared.backend.name,
            "port": self._service.port(state),
            "workers": [self._worker(state, key, verdicts[key]) for _, key in sorted(slots.items())],
            "notes": [note._asdict() for note in prepared.plan.notes],
            "findings": [advice.not_accepting(rank)._asdict() for rank in stuck],
        }

    def _worker(self, state: State, key: SlotId, verdict: judge.Verdict) -> Message:
        slot, pids = state.slots[key], self._descendants.pids_of(key)
        job = self._current.jobs.get(slot.rank) or self._workers.job_of(key)
        release = self._releases.of_worker(key) if self._workers.pid_of(key) else None
        return {
            "rank": slot.rank,
            "pid": self._workers.pid_of(key),
            "state": verdict.state,
            "restarts": self.restarts[slot.rank],
            "release": release and release.document(),
            "processes": pids,
            "cpus": list(job.worker.cpus) if job else [],
            "threads": job.worker.threads if job else 0,
            "cpu_seconds": round(sum(map(processes.cpu_seconds, pids)), 2),
            "memory_bytes": sum(map(processes.resident_bytes, pids)),
            "waiting_connections": self._service.waiting_for(key),
        }

    def metrics(self, state: State) -> str:
        workers = [one | {"pss_bytes": sizes.proportional(one["processes"])} for one in self.document(state)["workers"]]
        lines = [*_metric("ready", "gauge", "Whether every worker serves.", [("", int(state.all_serve))])]
        states = [
            (f'{{rank="{worker["rank"]}",state="{name}"}}', int(worker["state"] == name))
            for worker in workers
            for name in judge.STATES
        ]
        lines += _metric("worker_state", "gauge", "1 for the state that the worker is in.", states)
        for name, kind, figure, text in _WORKER_METRICS:
            samples = [(f'{{rank="{worker["rank"]}"}}', worker[figure] or 0) for worker in workers]
            lines += _metric(name, kind, text, samples)
        lines += _release_metrics(self._releases, workers)
        if self._service.haproxy:
            traffic = self._service.haproxy.traffic()
            lines += _metric("queued_requests", "gauge", "Requests that wait for a worker.", [("", traffic.queued)])
            active = [("", sum(traffic.active.values()))]
            lines += _metric("active_requests", "gauge", "Requests that workers are handling.", active)
            rejected = [("", traffic.rejected)]
            lines += _metric("rejected_requests_total", "counter", "Requests that found the queue full.", rejected)
        if limit := memory.tightest(Sysroot(), self._current.cgroups()):
            lines += _metric(
                "memory_limit_bytes", "gauge", "The memory limit that is closest to being reached.", [("", limit.limit)]
            )
            lines += _metric(
                "memory_used_bytes", "gauge", "Memory in use under that limit, without page cache.", [("", limit.used)]
            )
        throttling = self._current.cgroups().throttling()
        periods, seconds = (throttling.throttled_periods, throttling.seconds) if throttling else (0, 0)
        lines += _metric("throttled_periods_total", "counter", "Periods in which the quota ran out.", [("", periods)])
        lines += _metric(
            "throttled_seconds_total", "counter", "Time that the quota paused the cgroup.", [("", seconds)]
        )
        return "\n".join(lines) + "\n"


def _release_metrics(releases: Releases, workers: list[Message]) -> Iterator[str]:
    running = {worker["rank"]: worker["release"] for worker in workers if worker["release"]}
    numbers = [(_labels(rank=rank), release["number"]) for rank, release in running.items()]
    yield from _metric("worker_release", "gauge", "The number of the release that the worker runs.", numbers)
    yield from _metric("release", "gauge", "The release that a restart gets.", [("", releases.current.number)])
    known = {one["number"]: one for one in (*running.values(), releases.current.document())}
    times = [(_labels(release=number, folder=one["folder"]), one["started"]) for number, one in sorted(known.items())]
    yield from _metric("release_start_time_seconds", "gauge", "When the release was begun.", times)
    under_way = releases.change and releases.change["kind"]
    kinds = [(_labels(kind=kind), int(kind == under_way)) for kind in ("reload", "scale", "recycle", "refit")]
    yield from _metric("change_in_progress", "gauge", "1 for the change that is under way.", kinds)
    yield from _metric("failed_changes_total", "counter", "Changes that failed.", [("", releases.failures)])
    if last := releases.last_failure:
        sample = _labels(kind=last["kind"], release=last["release"] or "", reason=last["reason"]), last["time"]
        yield from _metric("last_failed_change_time_seconds", "gauge", "When the last change failed.", [sample])


def _labels(**values: object) -> str:
    """Write labels, so that no character of a folder or a reason can end one."""
    texts = {name: printable(str(value)).replace("\\", "\\\\").replace('"', '\\"') for name, value in values.items()}
    return "{" + ",".join(f'{name}="{text}"' for name, text in texts.items()) + "}"


def _slot_of_each_rank(state: State) -> dict[int, SlotId]:
    """Choose the worker to show for each rank. Of two, that is the one that serves, or else the one that stays."""
    ordered = sorted(state.slots, key=lambda key: (state.slots[key].serves, state.slots[key].phase in UP, -key))
    return {state.slots[key].rank: key for key in ordered}


def _metric(name: str, kind: str, text: str, samples: Iterable[Sample]) -> Iterator[str]:
    yield f"# HELP cpulaunch_{name} {text}"
    yield f"# TYPE cpulaunch_{name} {kind}"
    for labels, value in samples:
        yield f"cpulaunch_{name}{labels} {value}"
