"""Keep a template for each kind of worker, and fork from it. Where there is none, a worker starts the ordinary way."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from math import inf
from typing import Any

from cpulaunch.console import Console
from cpulaunch.core.model import Note
from cpulaunch.core.supervision import Phase, State
from cpulaunch.jobs import preload
from cpulaunch.jobs.job import Job
from cpulaunch.jobs.spawn import Start, spawn
from cpulaunch.linux.loop import Loop
from cpulaunch.linux.signals import CallerSignals
from cpulaunch.supervisor.replanning import CurrentPlan
from cpulaunch.supervisor.template import Template

# Gives a template what it has in common with a worker: its output and its limits.
Links = Callable[[Job], AbstractContextManager[Start]]

_MOST_DEATHS = 3
_HEALTHY_AFTER = 30.0  # a template that has been ready this long ends a run of deaths


class _Kind:
    """What is known of the workers that can share a template."""

    def __init__(self) -> None:
        self.template: Template | None = None
        self.verdict: str | None = None  # `ready` or `unfit`, once a template has given one
        self.since = time.monotonic()  # the first start, or the verdict
        self.deaths = 0
        self.unsafe: dict[str, str] = {}  # imports that spoiled a template, each with what it did
        self.sources: dict[str, list[int]] = {}
        self.warning: Note | None = None

    def end_template(self, *, is_reaped: bool = False) -> None:
        if self.template:
            self.template.close(is_reaped=is_reaped)
            self.template = None

    @property
    def is_outdated(self) -> bool:
        """Whether the program has been edited, so that what was safe to import may no longer be."""
        return any(_stamp(path) != stamp for path, stamp in self.sources.items())


def _stamp(path: str) -> list[int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns]


class Templates:
    """Without `--preload` no job has a template, and `start` is plain fork and exec."""

    def __init__(self, current: CurrentPlan, loop: Loop, console: Console, caller: CallerSignals) -> None:
        self._current = current
        self._loop = loop
        self._console = console
        self._caller = caller
        self._kinds: dict[object, _Kind] = {}
        self._said: set[Note] = set()

    def tend(self, state: State, links: Links) -> frozenset[int]:
        """Start the templates that are missing, and return the ranks that have to wait for one."""
        if not self._current.prepared.forks or state.stopping:
            self.drop_all()
            return frozenset()
        keys = {rank: job.template for rank, job in self._current.jobs.items() if job.python}
        waiting = {state.slots[key].rank for key in state.ids(Phase.WAITING)} & keys.keys()
        needed = {keys[rank] for rank in waiting}
        for key, kind in list(self._kinds.items()):
            if (key in needed and kind.is_outdated) or (key not in keys.values() and state.change is None):
                self._kinds.pop(key).end_template()
        for key in needed:
            self._kinds.setdefault(key, _Kind())
        # A change must come to an end. A first start has no time limit, with or without a template.
        patience = (state.change and state.policy.ready_timeout) or inf
        for rank, key in keys.items():
            if key in self._kinds and self._kinds[key].verdict is None:
                self._bring_up(self._kinds[key], self._current.jobs[rank], links, patience)
        return frozenset(rank for rank in waiting if self._kinds[keys[rank]].verdict is None)

    def _bring_up(self, kind: _Kind, job: Job, links: Links, patience: float) -> None:
        if time.monotonic() > kind.since + patience:
            self._give_up(kind, f"its imports take over {patience:g} s", "raise --ready-timeout")
        if kind.template or kind.verdict:
            return
        settings = self._current.prepared.settings
        template = Template(self._loop, self._caller, partial(self._on_verdict, kind))
        brief = preload.brief(job, settings) | {"unsafe": kind.unsafe}
        try:
            with links(job) as start:
                template.start(job, start, brief, bool(settings.serving.listen))
        except OSError as error:
            self._give_up(kind, f"no template can be started ({error.strerror})", "check the limits on processes")
        else:
            kind.template = template

    def _on_verdict(self, kind: _Kind, message: dict[str, Any]) -> None:
        if message["verdict"] != "ready":
            kind.end_template()
        if message["verdict"] == "again":
            kind.unsafe[message["module"]] = message["effect"]
            return
        kind.sources = message["sources"]
        self._decide(kind, message["verdict"], [Note("not-preloaded", *note) for note in message["notes"]])

    def _give_up(self, kind: _Kind, cause: str, remedy: str) -> None:
        kind.end_template()
        note = Note("not-preloaded", f"--preload cannot fork the workers, since {cause}", remedy, warning=True)
        self._decide(kind, "unfit", [note])

    def _decide(self, kind: _Kind, verdict: str, notes: list[Note]) -> None:
        kind.verdict, kind.since = verdict, time.monotonic()
        kind.warning = next((note for note in notes if note.warning), None)
        self._console.notes(note for note in notes if note not in self._said)
        self._said.update(notes)

    def warning_for(self, job: Job) -> Note | None:
        """Return what `--strict` would refuse in a start of this job."""
        kind = self._kinds.get(job.template)
        return kind.warning if kind else None

    def start(self, job: Job, start: Start) -> int:
        """Start a worker, and return its pid."""
        kind = self._kinds.get(job.template)
        if kind and kind.template and kind.verdict == "ready":
            try:
                return kind.template.fork(job, start)
            except OSError:
                self._lost(kind, f"does not answer, so worker {job.rank} starts the ordinary way")
        return spawn(job, self._caller, start)

    def reaped(self, pid: int, cause: str) -> None:
        for kind in self._kinds.values():
            if kind.template and kind.template.pid == pid:
                kind.end_template(is_reaped=True)
                self._lost(kind, cause)

    def _lost(self, kind: _Kind, cause: str) -> None:
        kind.end_template()
        was_healthy = kind.verdict == "ready" and time.monotonic() > kind.since + _HEALTHY_AFTER
        kind.deaths = 1 if was_healthy else kind.deaths + 1
        if kind.deaths >= _MOST_DEATHS:
            self._give_up(kind, f"{_MOST_DEATHS} templates in a row were lost: the last {cause}", "drop --preload")
        else:
            kind.verdict, kind.since = None, time.monotonic()
            self._console.warn(f"the template of --preload {cause}; starting another", "template")

    def drop_all(self) -> None:
        """The next worker gets a new template, with the libraries as they are by then."""
        while self._kinds:
            self._kinds.popitem()[1].end_template()
        self._said.clear()
