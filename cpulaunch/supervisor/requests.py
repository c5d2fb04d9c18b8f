"""Answer what comes in on the control socket: `scale`, and questions about the workers."""

from collections.abc import Callable

from cpulaunch.core.model import counted
from cpulaunch.core.supervision import State
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.serving.readiness import Ports
from cpulaunch.supervisor.control import Message, Reply
from cpulaunch.supervisor.descendants import Descendants
from cpulaunch.supervisor.lifecycle import Event, Replanned
from cpulaunch.supervisor.output import Output
from cpulaunch.supervisor.replanning import CurrentPlan
from cpulaunch.supervisor.workers import Workers


class Requests:
    """A `scale` is answered once it is done, and anything else at once."""

    def __init__(
        self,
        current: CurrentPlan,
        workers: Workers,
        descendants: Descendants,
        ports: Ports,
        output: Output,
        dispatch: Callable[[Event], None],
    ) -> None:
        self._current = current
        self._workers = workers
        self._descendants = descendants
        self._ports = ports
        self._output = output
        self._dispatch = dispatch
        self._scaling: Reply | None = None

    def handle(self, request: Message, reply: Reply, state: State) -> None:
        count = request.get("scale")
        try:
            if isinstance(count, int):
                self._scale(count, state)
                self._scaling = reply
            elif request.get("ask") == "serving":
                reply({"serving": self._ports.all_serve(state)})
            elif request.get("ask") == "status":
                reply(self._status())
            else:
                raise UsageError("the launch did not understand the request", "use the same version of cpulaunch")
        except CpulaunchError as error:
            reply({"error": error.message, "hint": error.hint})

    def answer_if_done(self, state: State) -> None:
        if self._scaling is None or not (state.stopping or state.steady):
            return
        if state.stopping:
            self._scaling(
                {"error": "the launch stopped while it was scaling", "hint": "see its output", "failed": True}
            )
        else:
            self._scaling(self._status())
        self._scaling = None

    def _scale(self, count: int, state: State) -> None:
        if state.stopping:
            raise UsageError("that launch is stopping", "start a new one")
        prepared = self._current.scaled(count)
        self._workers.make_room(prepared.settings, count)
        self._output.open_logs(prepared.started)
        if self._scaling:
            self._scaling({"error": f"a later request scaled the launch to {count}", "hint": "see `cpulaunch ps`"})
        self._output.console.say(f"scaling from {len(state.wanted)} to {counted(count, 'worker')}")
        self._current.adopt(prepared)
        stale = self._current.outdated(self._workers.jobs, threads_only=False)
        self._dispatch(Replanned(frozenset(prepared.started), stale))

    def _status(self) -> Message:
        prepared, pids = self._current.prepared, self._workers.pids
        processes: dict[int, list[int]] = {}
        for pid, rank in self._descendants.refresh().items():
            processes.setdefault(rank, []).append(pid)
        workers = [
            {
                "rank": rank,
                "pid": pids.get(rank),
                "processes": processes.get(rank, []),
                "cpus": list(job.worker.cpus),
                "threads": job.worker.threads,
            }
            for rank, job in self._current.jobs.items()
        ]
        notes = [note._asdict() for note in prepared.plan.notes]
        return {"backend": prepared.backend.name, "port": self._ports.port, "workers": workers, "notes": notes}
