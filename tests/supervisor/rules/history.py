"""The lifecycle on a fake clock. The first workers have the slots of their ranks, and later ones count on."""

from cpulaunch.core.supervision import Change, Policy
from cpulaunch.supervisor.rules import lifecycle
from cpulaunch.supervisor.rules.events import (
    ChangeEnded,
    ChangeRequested,
    Drained,
    Exit,
    Exited,
    PortKnown,
    Report,
    Send,
    Serving,
    Spawn,
    Tick,
)


class History:
    def __init__(self, count=2, start=True, drains=False, must_serve=False, **policy):
        self.state = lifecycle.begin(Policy(**policy), frozenset(range(count)), must_serve)
        self.now = 0.0
        self.said = []
        self.answers = []
        if drains:
            self.feed(PortKnown())
        if start:
            assert self.tick() == [Spawn(key) for key in range(count)]
            self.serve(*range(count))

    def feed(self, event, after=0.0):
        """Return what is to be done to processes."""
        self.now += after
        self.state, self.actions = lifecycle.step(self.state, event, self.now)
        self.said += [action.message for action in self.actions if isinstance(action, Report)]
        self.answers += [action.failure for action in self.actions if isinstance(action, ChangeEnded)]
        return [action for action in self.actions if isinstance(action, Spawn | Send)]

    def tick(self, after=0.0):
        return self.feed(Tick(), after)

    def serve(self, *keys):
        return self.feed(Serving(self.state.serving | set(keys)))

    def drained(self, key, after=0.0):
        return self.feed(Drained(frozenset({key})), after)

    def exit(self, key, status, after=0.0):
        return self.feed(Exited((Exit(key, status, f"exited with status {status}"),)), after)

    def change(self, count, stale=(), overlap=False):
        return self.feed(ChangeRequested(Change(frozenset(range(count)), overlap), frozenset(stale)))

    @property
    def serving_ranks(self):
        return sorted(self.state.slots[key].rank for key in self.state.serving)

    @property
    def outcome(self):
        return self.state.status if self.state.finished else None
