"""Keep a template for each kind of worker, and fork from it. Where there is none, a worker starts the ordinary way.

A template that is lost is replaced when it is next needed. One that never got ready is not tried again until a reload.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from math import inf

from cpulaunch.console import Console
from cpulaunch.core.model import Note
from cpulaunch.core.supervision import Phase, State
from cpulaunch.host import sizes
from cpulaunch.jobs.job import Job
from cpulaunch.jobs.spawn import Start, spawn
from cpulaunch.linux.loop import Loop
from cpulaunch.linux.signals import CallerSignals
from cpulaunch.supervisor.processes.template import Template
from cpulaunch.supervisor.replanning import CurrentPlan

# Gives a template what it has in common with a worker: its output and its limits.
Links = Callable[[Job], AbstractContextManager[Start]]


class Templates:
    """Starts workers. Without `--preload` no job has a template, and `start` is plain fork and exec."""

    def __init__(self, current: CurrentPlan, loop: Loop, console: Console, caller: CallerSignals) -> None:
        self._current = current
        self._loop = loop
        self._console = console
        self._caller = caller
        self._templates: dict[object, Template] = {}
        self._said: set[Note] = set()

    def start_missing(self, state: State, links: Links) -> frozenset[int]:
        """Start the templates that are missing, and return the ranks that have to wait for one."""
        if not self._current.prepared.forks or state.stopping:
            self.drop_all()
            return frozenset()
        jobs = {rank: job for rank, job in self._current.jobs.items() if job.python}
        if state.change is None:
            for key in self._templates.keys() - {job.template for job in jobs.values()}:
                self._templates.pop(key).close()
        waiting = {state.slots[key].rank for key in state.ids(Phase.WAITING)} & jobs.keys()
        for rank in sorted(waiting):
            if jobs[rank].template not in self._templates:
                self._templates[jobs[rank].template] = self._new(jobs[rank], links)
        # A change must come to an end. A first start has no time limit, with or without a template.
        patience = (state.change and state.policy.ready_timeout) or inf
        for template in self._templates.values():
            if template.is_importing and time.monotonic() > template.began + patience:
                template.give_up(f"its imports take over {patience:g} s", "raise --ready-timeout")
        return frozenset(rank for rank in waiting if self._templates[jobs[rank].template].is_importing)

    def _new(self, job: Job, links: Links) -> Template:
        template = Template(self._loop, self._caller, self._say_once)
        try:
            with links(job) as start:
                template.start(job, start, self._current.prepared.settings)
        except OSError as error:
            template.give_up(f"no template can be started ({error.strerror})", "check the limits on processes")
        return template

    def _say_once(self, note: Note) -> None:
        if note not in self._said:
            self._said.add(note)
            self._console.notes([note])

    def memory_for(self, jobs: Iterable[Job], *, anew: bool) -> int:
        """Return what the templates that these jobs lack will take. The old ones' pages live on in their workers."""
        each = max((sizes.resident([one.pid]).unreclaimable for one in self._templates.values() if one.pid), default=0)
        return each * len({job.template for job in jobs if anew or job.template not in self._templates})

    def warning_for(self, rank: int) -> Note | None:
        """Return why this worker will not be forked."""
        job = self._current.jobs.get(rank)
        template = self._templates.get(job.template) if job else None
        return template.warning if template else None

    def start(self, job: Job, start: Start) -> int:
        """Start a worker, and return its pid."""
        template = self._templates.get(job.template)
        if template and template.is_ready:
            try:
                return template.fork(job, start)
            except (OSError, ValueError):
                self._lose(job.template, f"does not answer, so worker {job.rank} starts the ordinary way")
        return spawn(job, self._caller, start)

    def reaped(self, pid: int, cause: str) -> None:
        for key, template in list(self._templates.items()):
            if template.pid == pid:
                template.pid = None
                if template.is_ready:
                    self._lose(key, cause)
                else:
                    template.give_up(f"its template {cause}", "drop --preload")

    def _lose(self, key: object, cause: str) -> None:
        self._templates.pop(key).close()
        self._console.warn(f"the template of --preload {cause}; the next worker gets a new one", "template")

    def drop_all(self) -> None:
        """End all templates, so that the next worker gets a new one with the libraries as they are by then."""
        while self._templates:
            self._templates.popitem()[1].close()
        self._said.clear()
