"""Scripted changes on a fake clock."""

from signal import SIGKILL, SIGTERM

import pytest

from cpulaunch.core.supervision import Phase
from cpulaunch.supervisor.rules.events import ChangeStopped, HungUp, Paused, Send, Serving, Spawn, StopRequested
from tests.supervisor.rules.history import History


def test_scaling_up_starts_the_new_and_then_replaces_one_at_a_time():
    history = History()
    assert history.change(3, stale={0, 1}) == []
    assert history.tick() == [Spawn(2)]
    for ready, replaced in (2, 0), (0, 1):
        assert history.tick(1) == []
        assert history.serve(ready) == [Send(replaced, SIGTERM)]
        assert history.exit(replaced, 143) == []
        assert history.tick() == [Spawn(replaced)]
    assert history.answers == []
    history.serve(1)
    assert (history.answers, history.serving_ranks, history.state.status) == ([None], [0, 1, 2], 0)


def test_with_overlap_a_successor_serves_before_its_predecessor_stops():
    history = History()
    assert history.change(2, stale={0, 1}, overlap=True) == []
    for predecessor, successor in (0, 2), (1, 3):
        assert history.tick() == [Spawn(successor)]
        assert history.serve(successor) == [Send(predecessor, SIGTERM)]
        assert history.tick(1) == []
        assert history.state.all_serve
        history.exit(predecessor, 143)
    assert (history.answers, sorted(history.state.slots)) == ([None], [2, 3])


def test_scaling_down_drains_first_and_ignores_the_status():
    history = History(drains=True)
    assert history.change(1) == history.drained(1, after=0.1) == history.tick(1) == []
    assert history.drained(1) == [Send(1, SIGTERM)]
    history.exit(1, 143)
    assert (history.answers, history.state.status, list(history.state.slots)) == ([None], 0, [0])


def test_serving_and_having_drained_are_different_events():
    history = History(drains=True)
    history.change(3, stale={0})
    history.tick()
    history.drained(2, after=1)
    assert history.state.slots[2].phase is Phase.STARTING
    history.serve(2)
    history.tick(1)
    assert (history.serve(0), history.state.slots[0].phase) == ([], Phase.DRAINING)


def test_scaling_down_retires_nobody_until_those_that_stay_serve():
    history = History()
    assert history.change(1, stale={0}, overlap=True) == []
    history.tick()
    history.exit(2, 3)
    assert (history.answers, history.serving_ranks) == (["new worker 0 exited with status 3"], [0, 1])


@pytest.mark.parametrize("restart", ["no", "on-failure", "always"])
@pytest.mark.parametrize("status", [0, 3])
def test_a_new_worker_that_exits_stops_the_change_and_no_other_worker(restart, status):
    history = History(1, restart=restart)
    history.change(2, stale={0})
    history.tick()
    assert history.exit(1, status) == []
    assert ChangeStopped(1, rolls_back=True) in history.actions
    assert history.tick(100) == []
    assert (history.answers, history.state.all_serve) == ([f"new worker 1 exited with status {status}"], True)


def test_a_replacement_that_never_serves_is_stopped_and_holds_nothing_up_for_ever():
    history = History(1, ready_timeout=3)
    history.change(2, stale={0})
    history.tick()
    assert history.tick(3) == [Send(1, SIGTERM)]
    history.exit(1, 143)
    assert "does not serve" in history.answers[0]
    assert "--ready-timeout" in history.answers[0]
    assert history.serving_ranks == [0]


def test_time_spent_suspended_does_not_count_against_a_new_worker():
    history = History(1, ready_timeout=3)
    history.change(2)
    history.tick()
    assert history.feed(Paused(60), after=61) == history.tick() == []


def test_stop_first_loses_one_worker_at_most_and_the_next_change_brings_it_back():
    history = History(3, restart="on-failure", max_restarts=1)
    history.change(3, stale={0, 1, 2})
    history.exit(0, 143)
    for _ in range(2):
        assert history.tick(1) == [Spawn(0)]
        assert history.exit(0, 3) == []
    assert (history.tick(100), history.serving_ranks, history.outcome) == ([], [1, 2], None)
    assert history.change(3, stale={1, 2}) == []
    assert history.tick() == [Spawn(0)]


def test_a_rank_that_a_failed_change_has_lost_fails_the_launch_in_the_end():
    history = History()
    history.change(2, stale={0})
    history.exit(0, 143)
    history.tick()
    history.exit(0, 3)
    history.exit(1, 0)
    assert history.outcome == 3


def test_a_worker_that_does_not_serve_is_replaced_first_but_with_overlap_not_given_up():
    stop_first, overlap = History(), History()
    for history in stop_first, overlap:
        history.feed(Serving(frozenset({0})))
    assert stop_first.change(2, stale={0, 1}) == [Send(1, SIGTERM)]
    assert (overlap.change(2, stale={0, 1}, overlap=True), overlap.state.slots[2].replaces) == ([], 1)


def test_a_worker_that_a_failed_change_left_hanging_blocks_no_later_change():
    history = History(ready_timeout=3)
    history.change(2, stale={0, 1})
    history.exit(0, 143)
    history.tick()
    history.tick(3)
    assert history.change(2) == [Send(0, SIGTERM)]


def test_a_model_that_keeps_crashing_just_after_it_serves_takes_no_old_worker_with_it():
    history = History(restart="on-failure", max_restarts=2)
    history.change(2, stale={0, 1}, overlap=True)
    history.tick()
    history.serve(2)
    history.exit(0, 143)
    history.tick()
    history.exit(2, 7)
    history.exit(3, 143)
    for _ in range(2):
        assert history.tick(1) == [Spawn(2)]
        history.serve(2)
        assert history.exit(2, 7, after=2) == []
    assert (history.serving_ranks, history.outcome) == ([1], None)


def test_a_change_answers_for_a_server_that_restarts_meanwhile():
    history = History(restart="on-failure", ready_timeout=3)
    history.change(3)
    history.tick()
    history.exit(0, 1)
    history.tick(1)
    history.serve(2)
    assert history.answers == []
    history.tick(3)
    history.exit(2, 143)
    assert "worker 0 does not serve" in history.answers[0]


def test_a_hup_that_kills_a_successor_stops_only_the_change():
    history = History()
    history.change(2, stale={0}, overlap=True)
    history.tick()
    history.feed(HungUp())
    assert (history.exit(2, 129), history.serving_ranks) == ([], [0, 1])


def test_by_default_a_model_may_load_for_minutes():
    history = History(1)
    history.change(1, stale={0}, overlap=True)
    history.tick()
    assert history.tick(590) == []
    assert history.serve(1) == [Send(0, SIGTERM)]


@pytest.mark.parametrize(("drained_after", "killed_after"), [(20, 300), (299, 307)])
def test_a_predecessor_has_the_drain_timeout_and_at_least_the_grace_after_its_signal(drained_after, killed_after):
    history = History(drains=True)
    history.change(1)
    assert history.drained(1, after=drained_after) == [Send(1, SIGTERM)]
    assert history.tick(killed_after - drained_after - 1) == []
    assert history.tick(1) == [Send(1, SIGKILL)]
    history.exit(1, 137)
    assert history.actions[-1].cut_short == {1}


def test_a_stop_shortens_a_predecessors_time_to_the_grace():
    history = History(grace=8)
    history.change(1)
    history.feed(StopRequested(SIGTERM))
    assert history.tick(8) == [Send(0, SIGKILL), Send(1, SIGKILL)]


def test_under_restart_always_a_new_worker_that_has_served_may_end_cleanly():
    history = History(1, restart="always")
    history.change(2, stale={0})
    history.tick()
    history.serve(1)
    history.exit(1, 0)
    history.exit(0, 0)
    assert history.tick() == [Spawn(0), Spawn(1)]
    history.serve(0, 1)
    assert history.answers == [None]


def test_with_overlap_a_worker_that_has_not_been_seen_to_serve_is_not_given_up():
    history = History(1, start=False)
    history.tick()
    assert history.change(1, stale={0}, overlap=True) == []
    assert history.tick() == [Spawn(1)]
    assert (history.exit(1, 3), history.state.slots[0].phase) == ([], Phase.STARTING)


def test_a_stop_during_a_roll_replaces_nobody():
    history = History()
    assert history.change(2, stale={0, 1}) == [Send(0, SIGTERM)]
    assert history.feed(StopRequested(SIGTERM)) == [Send(1, SIGTERM)]
    history.exit(0, 0)
    history.exit(1, 0)
    assert (history.tick(), history.outcome, history.answers) == ([], 0, ["the launch stopped during the change"])
