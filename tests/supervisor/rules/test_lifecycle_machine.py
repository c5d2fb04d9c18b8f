"""The lifecycle through random crashes, hangs, scales, reloads and stops, against a model of the processes."""

from signal import SIGKILL, SIGTERM

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from cpulaunch.core.supervision import LEAVING, UP, Change, Phase, Policy
from cpulaunch.supervisor.rules import events, lifecycle

picks = st.integers(0, 11)


class Launch(RuleBasedStateMachine):
    @initialize(
        count=st.integers(1, 3),
        restart=st.sampled_from(["no", "on-failure", "always"]),
        drains=st.booleans(),
        all_start=st.booleans(),
        max_restarts=st.sampled_from([2, None]),
    )
    def begin(self, count, restart, drains, all_start, max_restarts):
        policy = Policy(restart=restart, max_restarts=max_restarts, ready_timeout=5, grace=2, drain_timeout=20)
        self.state = lifecycle.begin(policy, frozenset(range(count)))._replace(drains=drains)
        self.now = 0.0
        self.alive = {}  # by slot: a number that no other process has
        self.accepting = set()
        self.killed = set()
        self.spawned = 0
        self.asked = None  # the change that waits for its answer, and the processes that it must replace
        self.feed(events.Tick())
        if all_start:
            self.accepting = set(self.alive)
            self.report()

    def feed(self, event):
        before = self.state
        self.state, actions = lifecycle.step(before, event, self.now)
        self.check_who_was_retired(before, event)
        for action in actions:
            if isinstance(action, events.Spawn):
                assert action.slot not in self.alive
                assert not self.state.stopping
                self.spawned += 1
                self.alive[action.slot] = self.spawned
            elif isinstance(action, events.Send):
                assert action.slot in self.alive
                if action.signal == SIGKILL:
                    self.killed.add(action.slot)
            elif isinstance(action, events.ChangeEnded):
                self.check_answer(action.failure)
        if self.state.stopping and not before.stopping and isinstance(event, events.Exited):
            (ending,) = event.exits
            others = before.ids(Phase.WAITING, *UP) - {ending.slot}
            is_new = before.change and before.slots[ending.slot].on_trial
            assert not (is_new and others), "a new worker ended the launch"
            if before.policy.restart != "no" and before.policy.max_restarts is None:
                assert not before.serving - {ending.slot}, "a worker that serves was given up for one that does not"
        if self.state.finished and before.policy.restart != "no" and not self.state.stop_requested:
            assert self.state.status or not before.has_served, "a service ended by itself, with status 0"

    def check_who_was_retired(self, before, event):
        if self.state.stopping:
            return
        served = event.slots & before.ids(*UP) if isinstance(event, events.Serving) else before.serving
        retired = served & self.state.ids(*LEAVING)
        if not retired:
            return
        change = before.change or event.change
        is_alone = len(before.ids(Phase.WAITING, *UP)) == 1
        # Only stop-first on a launch of one worker has no other way.
        assert self.state.serving or (is_alone and not change.overlap), "the last worker that served was stopped"
        if change.overlap:
            for key in retired:
                rank = self.state.slots[key].rank
                assert rank not in self.state.wanted or rank in {
                    self.state.slots[one].rank for one in self.state.serving
                }

    def check_answer(self, failure):
        assert self.asked, "an answer to no request"
        (change, outdated, earlier), self.asked = self.asked, None
        if failure is None:
            assert self.state.wanted == change.wanted
            assert sorted(slot.rank for slot in self.state.slots.values()) == sorted(change.wanted)
            assert outdated.isdisjoint(self.alive.values()), "success, with an old worker still running"
            assert not self.state.ids(Phase.WAITING, Phase.STARTING), "success, too early"
        elif not self.state.stopping:
            assert self.state.wanted in (earlier, change.wanted)
            assert sorted(slot.rank for slot in self.state.slots.values()) == sorted(self.state.wanted)

    def report(self):
        self.feed(events.Serving(frozenset(self.accepting)))

    def pick(self, keys, number):
        return sorted(keys)[number % len(keys)]

    def end(self, key, status):
        del self.alive[key]
        self.accepting.discard(key)
        self.killed.discard(key)
        self.feed(events.Exited((events.Exit(key, status, "ended"),)))

    @precondition(lambda self: self.alive.keys() - self.accepting)
    @rule(number=picks)
    def a_worker_serves(self, number):
        self.accepting.add(self.pick(self.alive.keys() - self.accepting, number))
        self.report()
        self.feed(events.Tick())

    @precondition(lambda self: self.state.change)
    @rule()
    def all_goes_well_for_a_moment(self):
        for key in self.state.ids(*LEAVING):
            self.end(key, 143)
        self.feed(events.Tick())
        self.accepting |= self.state.ids(Phase.STARTING)
        self.report()

    @precondition(lambda self: self.accepting)
    @rule(number=picks)
    def a_worker_hangs(self, number):
        self.accepting.remove(self.pick(self.accepting, number))
        self.report()

    @precondition(lambda self: self.alive)
    @rule(number=picks, status=st.sampled_from([0, 1, 1, 137]))
    def a_worker_ends(self, number, status):
        self.end(self.pick(self.alive, number), status)

    @rule(seconds=st.sampled_from([0, 0.3, 6]))
    def time_passes(self, seconds):
        self.now += seconds
        self.feed(events.Drained(self.state.ids(Phase.DRAINING)))
        self.feed(events.Tick())

    @precondition(lambda self: not (self.asked or self.state.stopping or self.state.finished))
    @rule(count=st.none() | st.integers(1, 4), everyone=st.booleans(), overlap=st.booleans())
    def a_change_is_asked_for(self, count, everyone, overlap):
        wanted = frozenset(range(count)) if count else self.state.wanted
        stale = frozenset(sorted(self.state.ids(*UP))[: None if everyone else 1])
        change = Change(wanted, overlap)
        self.asked = change, {self.alive[key] for key in stale}, self.state.wanted
        self.feed(events.ChangeRequested(change, stale))
        self.feed(events.Tick())

    @precondition(lambda self: self.asked)
    @rule()
    def the_change_is_given_up(self):
        served = {key for key in self.state.serving if self.state.slots[key].rank in self.state.wanted}
        self.feed(events.ChangeGivenUp("Ctrl-C"))
        assert served <= self.state.serving

    @precondition(lambda self: self.alive)
    @rule(number=picks)
    def a_worker_keeps_failing(self, number):
        key = self.pick(self.alive, number)
        for _ in range(7):
            if key in self.alive:
                self.end(key, 1)
                self.now += 11
                self.feed(events.Tick())

    @precondition(lambda self: self.spawned > 5)
    @rule()
    def a_stop_is_asked_for(self):
        self.feed(events.StopRequested(SIGTERM))

    @invariant()
    def the_state_knows_every_process(self):
        assert self.state.ids(*UP, *LEAVING) == self.alive.keys()
        assert (self.state.change is None) == (self.asked is None)
        assert self.state.serving <= self.accepting

    def teardown(self):
        """However the workers behave from here on, the request gets its answer. These only hang."""
        for _ in range(40 if getattr(self, "asked", None) else 0):
            self.now += 11
            self.feed(events.Tick())
            for key in list(self.killed):
                self.end(key, 137)
        assert not getattr(self, "asked", None), "a request was never answered"


pytestmark = pytest.mark.slow
TestLaunch = seed(12)(Launch).TestCase
TestLaunch.settings = settings(database=None, deadline=None, max_examples=200, stateful_step_count=40)
