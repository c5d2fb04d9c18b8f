"""Scripted histories on a fake clock."""

from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM

import pytest

from cpulaunch.supervisor.rules import exits, lifecycle
from cpulaunch.supervisor.rules.events import HungUp, Send, Spawn, StopRequested
from tests.supervisor.rules.history import History


def test_a_clean_exit_stops_nobody():
    history = History()
    assert history.exit(0, 0) == history.tick(100) == []
    assert history.outcome is None
    history.exit(1, 0)
    assert history.outcome == 0


def test_the_first_failure_stops_the_rest_and_sets_the_status():
    history = History(3)
    assert history.exit(1, 3) == [Send(0, SIGTERM), Send(2, SIGTERM)]
    history.exit(0, 143)
    history.exit(2, 9)
    assert history.outcome == 3


@pytest.mark.parametrize(
    ("policy", "status", "seconds"),
    [({}, 0, 300), ({"drain_timeout": 60}, 0, 60), ({"drain_timeout": 1}, 0, 8), ({"grace": 2}, 0, 2), ({}, 125, 8)],
)
def test_whoever_sent_term_owns_the_deadline(policy, status, seconds):
    history = History(1, **policy)
    history.feed(StopRequested(SIGTERM, status=status))
    assert (history.tick(seconds - 0.1), history.tick(0.2)) == ([], [Send(0, SIGKILL)])


def test_kill_follows_the_grace_once():
    history = History(1, grace=5)
    assert history.feed(StopRequested(SIGTERM)) == [Send(0, SIGTERM)]
    assert lifecycle.next_wake(history.state, history.now) == 5
    assert history.tick(4.9) == []
    assert history.tick(0.2) == [Send(0, SIGKILL)]
    assert history.tick(50) == []
    history.exit(0, 137)
    assert history.outcome == 137


def test_a_second_interrupt_kills():
    history = History(1)
    assert history.feed(StopRequested(SIGINT)) == [Send(0, SIGINT)]
    assert history.feed(StopRequested(SIGINT)) == [Send(0, SIGKILL)]


def test_a_worker_that_heard_the_terminal_is_not_told_again():
    history = History(1, grace=8)
    assert history.feed(StopRequested(SIGINT, informed=frozenset({0}))) == history.tick(100) == []
    assert history.feed(StopRequested(SIGTERM)) == [Send(0, SIGTERM)]
    assert history.tick(8) == [Send(0, SIGKILL)]


def test_a_stop_during_start_up_starts_no_more_and_is_no_success():
    history = History(40, start=False)
    started = len(history.tick())
    assert len(history.feed(StopRequested(SIGTERM))) == started < 40
    assert history.tick() == []
    for rank in range(started):
        history.exit(rank, 0)
    assert history.outcome == 143


def test_a_crash_loop_backs_off_and_ends_with_the_workers_status():
    history = History(restart="on-failure", max_restarts=3, restart_delay=1)
    for delay in 1, 2, 4:
        assert history.exit(0, 7) == history.tick(delay - 0.25) == []
        assert history.tick(0.25) == [Spawn(0)]
    assert history.exit(0, 7) == [Send(1, SIGTERM)]
    history.exit(1, 0)
    assert history.outcome == 7


def test_a_long_healthy_run_resets_the_count():
    history = History(1, restart="on-failure", max_restarts=1)
    for _ in range(3):
        history.exit(0, 1, after=lifecycle.HEALTHY_AFTER + 1)
        assert history.tick(0.11) == [Spawn(0)]


def test_only_always_restarts_a_job_that_has_finished():
    always, on_failure = History(1, False, restart="always"), History(1, False, restart="on-failure")
    always.tick(), on_failure.tick()
    for _ in range(20):
        always.exit(0, 0)
        assert always.tick(exits.MAX_BACKOFF + 0.01) == [Spawn(0)]
    on_failure.exit(0, 0)
    assert on_failure.outcome == 0


def test_clean_exits_do_not_count_toward_the_default_limit():
    history = History(1, restart="always")
    for status in [0] * 9 + [1] * 5:
        history.serve(0)
        history.exit(0, status)
        assert history.tick(exits.MAX_BACKOFF + 0.01) == [Spawn(0)]
    history.exit(0, 1)
    assert history.outcome == 1


def test_a_stop_during_backoff_ends_at_once_with_the_last_status():
    history = History(1, restart="always")
    history.exit(0, 1)
    history.feed(StopRequested(SIGTERM))
    assert history.outcome == 1


def test_after_a_failure_too_the_others_have_most_of_the_grace_to_answer():
    history = History(drains=True)
    assert history.exit(0, 3) == history.tick(5.9) == []
    assert history.tick(0.2) == [Send(1, SIGTERM)]


def test_once_all_have_served_one_that_serves_keeps_the_launch_ready():
    history = History(start=False, restart="on-failure")
    history.tick()
    history.serve(0)
    assert not history.state.is_ready
    history.serve(1)
    history.exit(0, 1)
    assert (history.state.is_ready, history.state.all_serve) == (True, False)
    history.exit(1, 1)
    assert not history.state.is_ready


def test_a_worker_that_dies_of_a_relayed_hup_is_not_restarted():
    history = History(restart="always")
    assert history.feed(HungUp()) == history.tick(100) == []
    assert history.exit(0, 128 + SIGHUP) == [Send(1, SIGTERM)]


def test_a_second_stop_during_a_drain_sends_one_signal():
    history = History(1, drains=True)
    assert history.feed(StopRequested(SIGTERM)) == []
    assert history.feed(StopRequested(SIGTERM)) == [Send(0, SIGTERM)]
