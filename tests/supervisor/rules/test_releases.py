"""Exits that nobody asked for, and changes that are given up, on a fake clock."""

from signal import SIGKILL, SIGTERM

import pytest

from cpulaunch.supervisor.rules import exits
from cpulaunch.supervisor.rules.events import ChangeGivenUp, Send, Spawn
from tests.supervisor.rules.history import History

CTRL_C = ChangeGivenUp("Ctrl-C")


@pytest.mark.parametrize(
    ("policy", "has_served", "outcome", "said"),
    [
        ({"restart": "on-failure"}, True, None, "restarting it"),
        ({"restart": "on-failure"}, False, 0, ""),
        ({"restart": "on-failure", "must_serve": True}, False, None, "restarting it"),
        ({"restart": "on-failure", "max_restarts": 0}, True, 1, "keeps failing"),
        ({"restart": "always", "max_restarts": 0}, True, 1, "keeps failing"),
        ({"restart": "always", "max_restarts": 0}, False, 0, ""),
        ({}, True, 0, "worker 0 has served, and exited with status 0"),
        ({}, False, 0, ""),
    ],
)
def test_an_exit_with_status_0(policy, has_served, outcome, said):
    history = History(1, start=has_served, **policy)
    history.tick()
    history.exit(0, 0)
    assert (history.outcome, len(history.said), said in "".join(history.said)) == (outcome, bool(said), True)


def test_a_server_that_ends_itself_again_and_again_is_always_restarted_at_once():
    history = History(1, restart="on-failure")
    for _ in range(20):
        history.exit(0, 0)
        assert history.tick(0.11) == [Spawn(0)]
        history.serve(0)


def fail(history, key, times, status=1):
    for _ in range(times):
        history.exit(key, status)
        history.tick(exits.MAX_BACKOFF + 0.01)


@pytest.mark.parametrize("status", [0, 1])
def test_a_worker_that_cannot_restart_is_tried_slowly_until_no_other_can_serve(status):
    history = History(restart="on-failure")
    fail(history, 0, 1)
    fail(history, 0, 4, status)
    for _ in range(3):
        assert history.exit(0, status) == history.tick(exits.SLOW_RETRY - 1) == []
        assert (history.tick(1.1), history.serving_ranks) == ([Spawn(0)], [1])
    history.exit(1, 1)
    assert (history.exit(0, status), history.state.stopping) == ([], False)  # The other may yet come back.
    history.tick(1)
    fail(history, 1, 5)
    history.exit(0, 1)
    assert history.outcome == 1


def test_a_batch_job_that_keeps_failing_still_ends_the_launch():
    history = History(start=False, restart="on-failure")
    history.tick()
    fail(history, 0, 5)
    assert history.exit(0, 1) == [Send(1, SIGTERM)]


def test_giving_up_kills_the_worker_that_loads_and_keeps_the_old_ones():
    history = History()
    history.change(2, stale=(0, 1), overlap=True)
    assert (history.tick(), history.feed(CTRL_C)) == ([Spawn(2)], [Send(2, SIGKILL)])
    assert history.exit(2, 137) == history.tick(1000) == []
    assert (history.answers, history.state.serving) == (["Ctrl-C"], {0, 1})


def test_giving_up_fills_the_place_of_a_worker_that_was_stopped_first():
    history = History()
    history.change(2, stale=(0, 1))
    history.exit(0, 143)
    assert (history.tick(), history.feed(CTRL_C)) == ([Spawn(0)], [Send(0, SIGKILL)])
    history.exit(0, 137)
    assert (history.answers, history.tick(), history.state.serving) == (["Ctrl-C"], [Spawn(0)], {1})


def test_giving_up_a_scale_takes_its_ranks_away():
    history = History(1)
    history.change(2)
    history.tick()
    history.feed(CTRL_C)
    history.exit(1, 137)
    assert (history.answers, history.state.wanted, history.tick()) == (["Ctrl-C"], {0}, [])


def test_a_change_whose_workers_all_serve_can_no_longer_be_given_up():
    history = History(1)
    history.change(1, stale=(0,), overlap=True)
    history.tick()
    assert (history.serve(1), history.feed(CTRL_C)) == ([Send(0, SIGTERM)], [])
    history.exit(0, 143)
    assert history.answers == [None]
