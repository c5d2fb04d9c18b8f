"""How the launch is: as an answer on the control socket, and as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator

from cpulaunch.core.supervision import UP, Phase, SlotId, State
from cpulaunch.host import processes
from cpulaunch.serving import stalls
from cpulaunch.serving.ports import Ports
from cpulaunch.supervisor.control import Message
from cpulaunch.supervisor.descendants import Descendants
from cpulaunch.supervisor.replanning import CurrentPlan
from cpulaunch.supervisor.workers import Workers

WORKER_STATES = ("waiting", "starting", "serving", "unresponsive", "draining", "stopping", "ended")
_STATE_OF_PHASE = {
    Phase.WAITING: "waiting",
    Phase.STARTING: "starting",
    Phase.DRAINING: "draining",
    Phase.STOPPING: "stopping",
    Phase.DONE: "ended",
}
# The name, the kind, the key of a worker's figure, and the help.
_WORKER_METRICS = (
    ("worker_restarts_total", "counter", "restarts", "Times that the rank was started again after an exit."),
    ("worker_cpu_seconds_total", "counter", "cpu_seconds", "CPU time of the worker's processes."),
    ("worker_resident_memory_bytes", "gauge", "memory_bytes", "Resident memory of the worker's processes."),
    ("worker_waiting_connections", "gauge", "waiting_connections", "Connections that the worker has yet to accept."),
)

Sample = tuple[str, float]  # the labels and the value


class Status:
    """Reads the supervisor's parts, and changes none."""

    def __init__(self, current: CurrentPlan, workers: Workers, descendants: Descendants, ports: Ports) -> None:
        self._current = current
        self._workers = workers
        self._descendants = descendants
        self._ports = ports
        self.restarts: Counter[int] = Counter()

    def document(self, state: State) -> Message:
        self._descendants.refresh_if_stale()
        prepared, slots = self._current.prepared, _slot_of_each_rank(state)
        stalled = [rank for rank, key in slots.items() if self._ports.stalls.is_reported(key)]
        return {
            "serving": state.all_serve,
            "changing": state.change is not None,
            "sees_readiness": self._ports.sees_readiness,
            "backend": prepared.backend.name,
            "port": self._ports.port,
            "workers": [self._worker(state, key) for _, key in sorted(slots.items())],
            "notes": [note._asdict() for note in prepared.plan.notes],
            "findings": [stalls.finding(rank)._asdict() for rank in stalled],
        }

    def _worker(self, state: State, key: SlotId) -> Message:
        slot, pids = state.slots[key], self._descendants.pids_of(key)
        job = self._current.jobs.get(slot.rank) or self._workers.job_of(key)
        return {
            "rank": slot.rank,
            "pid": self._workers.pid_of(key),
            "state": self._state_of(state, key),
            "restarts": self.restarts[slot.rank],
            "processes": pids,
            "cpus": list(job.worker.cpus) if job else [],
            "threads": job.worker.threads if job else 0,
            "cpu_seconds": round(sum(map(processes.cpu_seconds, pids)), 2),
            "memory_bytes": sum(map(processes.resident_bytes, pids)),
            "waiting_connections": self._ports.waiting_for(key),
        }

    def _state_of(self, state: State, key: SlotId) -> str:
        slot = state.slots[key]
        if slot.phase is not Phase.RUNNING:
            return _STATE_OF_PHASE[slot.phase]
        if slot.serves:
            return "serving"
        # With no flag, a worker may be found to be loading only when the others open their port.
        return "unresponsive" if self._ports.stalls.is_reported(key) or self._ports.last_health(key) else "starting"

    def metrics(self, state: State) -> str:
        workers = self.document(state)["workers"]
        lines = [*_metric("ready", "gauge", "Whether every worker serves.", [("", int(state.all_serve))])]
        states = [
            (f'{{rank="{worker["rank"]}",state="{name}"}}', int(worker["state"] == name))
            for worker in workers
            for name in WORKER_STATES
        ]
        lines += _metric("worker_state", "gauge", "1 for the state that the worker is in.", states)
        for name, kind, figure, text in _WORKER_METRICS:
            samples = [(f'{{rank="{worker["rank"]}"}}', worker[figure] or 0) for worker in workers]
            lines += _metric(name, kind, text, samples)
        if traffic := self._ports.traffic():
            lines += _metric("queued_requests", "gauge", "Requests that wait for a worker.", [("", traffic.queued)])
            active = [("", sum(traffic.active.values()))]
            lines += _metric("active_requests", "gauge", "Requests that workers have in hand.", active)
            rejected = [("", traffic.rejected)]
            lines += _metric("rejected_requests_total", "counter", "Requests that found the queue full.", rejected)
        throttling = self._current.cgroups().throttling()
        periods, seconds = (throttling.throttled_periods, throttling.seconds) if throttling else (0, 0)
        lines += _metric("throttled_periods_total", "counter", "Periods in which the quota ran out.", [("", periods)])
        lines += _metric(
            "throttled_seconds_total", "counter", "Time that the quota paused the cgroup.", [("", seconds)]
        )
        return "\n".join(lines) + "\n"


def _slot_of_each_rank(state: State) -> dict[int, SlotId]:
    """While a rank has two workers, the one that serves stands for it, or else the one that is to stay."""
    ordered = sorted(state.slots, key=lambda key: (state.slots[key].serves, state.slots[key].phase in UP, -key))
    return {state.slots[key].rank: key for key in ordered}


def _metric(name: str, kind: str, text: str, samples: Iterable[Sample]) -> Iterator[str]:
    yield f"# HELP cpulaunch_{name} {text}"
    yield f"# TYPE cpulaunch_{name} {kind}"
    for labels, value in samples:
        yield f"cpulaunch_{name}{labels} {value}"
