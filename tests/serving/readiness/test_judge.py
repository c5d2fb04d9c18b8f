"""The one place that decides who serves, as tables. The worker was spawned at 0, and it is now 100."""

from math import inf

import pytest

from cpulaunch.core.supervision import Phase, Policy, Slot
from cpulaunch.jobs.settings import Serving, Settings, Source
from cpulaunch.serving.readiness import judge
from cpulaunch.serving.readiness.judge import Observation as Seen
from cpulaunch.serving.readiness.judge import Rules

NOW = 100.0
PORT, NOTIFY, HEALTH = Rules(Source.PORT), Rules(Source.NOTIFY), Rules(Source.HEALTH, health_timeout=30)
FRESH, SETTLED = Slot(0, Phase.STARTING), Slot(0, Phase.RUNNING)
SUCCESSOR = FRESH._replace(on_trial=True, replaces=7)
ACCEPTS = Seen(ports=1, accepting=1)


@pytest.mark.parametrize(
    ("serving", "policy", "source"),
    [
        (Serving(), Policy(), Source.PORT),
        (Serving(), Policy(ready_timeout=0), Source.TIME),
        (Serving(), Policy(ready_after=0), Source.TIME),
        (Serving(), Policy(ready_after=5, ready_timeout=0), Source.TIME),
        (Serving(notify=True), Policy(ready_after=5), Source.NOTIFY),
        (Serving(health="/", notify=True), Policy(ready_after=5, ready_timeout=0), Source.HEALTH),
    ],
)
def test_one_source_is_chosen(serving, policy, source):
    settings = Settings(serving=serving, policy=policy)
    assert judge.rules(settings) == Rules(source, policy.ready_after or 0, serving.health_timeout)


@pytest.mark.parametrize(
    ("rules", "slot", "seen", "state"),
    [
        (PORT, FRESH, Seen(), "running"),
        (PORT, FRESH, Seen(notified=True, healthy=True), "running"),
        (PORT, FRESH, Seen(ports=1), "starting"),
        (PORT, FRESH, ACCEPTS, "serving"),
        (PORT, FRESH, Seen(ports=2, accepting=1), "starting"),
        (PORT, SUCCESSOR, ACCEPTS._replace(earlier_ports=2), "starting"),
        (PORT, SUCCESSOR, Seen(ports=2, accepting=2, earlier_ports=2), "serving"),
        (PORT, FRESH, ACCEPTS._replace(earlier_ports=2), "serving"),
        (PORT, SETTLED, ACCEPTS._replace(stuck_since=0), "serving"),
        (PORT, SETTLED, Seen(ports=1), "unresponsive"),
        (NOTIFY, FRESH, ACCEPTS, "starting"),
        (NOTIFY, FRESH, Seen(notified=True), "serving"),
        (NOTIFY, FRESH, Seen(notified=True, ports=1), "starting"),
        (NOTIFY, FRESH, ACCEPTS._replace(notified=True), "serving"),
        (Rules(Source.TIME, 101), FRESH, ACCEPTS, "starting"),
        (Rules(Source.TIME, 100), FRESH, Seen(), "serving"),
        (Rules(Source.TIME, 101), SETTLED, Seen(), "serving"),
        (HEALTH, FRESH, ACCEPTS._replace(notified=True), "starting"),
        (HEALTH, FRESH, Seen(healthy=True), "serving"),
        (HEALTH, SETTLED, ACCEPTS, "unresponsive"),
        (PORT, Slot(0, Phase.WAITING), Seen(), "waiting"),
        (PORT, Slot(0, Phase.DRAINING), ACCEPTS, "draining"),
        (HEALTH, Slot(0, Phase.STOPPING), Seen(healthy=True), "stopping"),
        (NOTIFY, Slot(0, Phase.DONE), Seen(notified=True), "ended"),
    ],
)
def test_a_workers_state(rules, slot, seen, state):
    assert judge.judge(rules, slot, seen, NOW).state == state
    assert state in judge.STATES


@pytest.mark.parametrize(
    ("slot", "seen", "is_hung"),
    [
        pytest.param(FRESH, Seen(), False, id="never healthy"),
        pytest.param(SETTLED, Seen(healthy=True, healthy_at=71), False, id="within the timeout"),
        pytest.param(SETTLED, Seen(healthy=True, healthy_at=70), True, id="silent"),
        pytest.param(SETTLED, Seen(healthy_at=70), True, id="failing"),
        pytest.param(SETTLED, Seen(healthy=True, healthy_at=10, advanced_at=99), False, id="works off a queue"),
        pytest.param(SETTLED, Seen(healthy=True, healthy_at=10, advanced_at=70), True, id="did so long ago"),
        pytest.param(SETTLED, Seen(healthy_at=10, advanced_at=99), True, id="fails while it does"),
        pytest.param(SETTLED, Seen(healthy=True, stuck_since=0), False, id="only accepts nothing"),
        pytest.param(Slot(0, Phase.DRAINING), Seen(healthy_at=10), False, id="leaving"),
    ],
)
def test_who_is_hung(slot, seen, is_hung):
    assert judge.judge(HEALTH, slot, seen, NOW).is_hung is is_hung


@pytest.mark.parametrize(
    ("rules", "slot", "seen", "can_be_replaced"),
    [
        (PORT, FRESH, Seen(), False),
        (PORT, Slot(0, Phase.WAITING), Seen(), False),
        (PORT, Slot(0, Phase.WAITING), Seen(ports=1), True),
        (PORT, FRESH, Seen(ports=1), True),
        (PORT, Slot(0, Phase.DONE), Seen(), True),
        (NOTIFY, FRESH, Seen(), True),
        (HEALTH, FRESH, Seen(), True),
        (Rules(Source.TIME), FRESH, Seen(), True),
    ],
)
def test_who_stands_in_the_way_of_a_change(rules, slot, seen, can_be_replaced):
    assert judge.judge(rules, slot, seen, NOW).can_be_replaced is can_be_replaced


@pytest.mark.parametrize(("stuck_since", "is_reported"), [(inf, False), (96, False), (95, True)])
def test_who_is_reported_as_not_accepting(stuck_since, is_reported):
    assert judge.judge(PORT, SETTLED, ACCEPTS._replace(stuck_since=stuck_since), NOW).is_not_accepting is is_reported


WELL = SETTLED, ACCEPTS._replace(healthy=True)
SLOW = SETTLED, WELL[1]._replace(stuck_since=99)
STUCK = SETTLED, WELL[1]._replace(stuck_since=98)
SICK = SETTLED, ACCEPTS
NEW = SUCCESSOR, WELL[1]
LEAVING = Slot(0, Phase.DRAINING), WELL[1]


@pytest.mark.parametrize(
    ("rules", "workers", "chosen"),
    [
        (PORT, [WELL, SLOW, STUCK, NEW, LEAVING], {0, 1}),
        (PORT, [STUCK, STUCK], {0, 1}),
        (PORT, [STUCK, NEW], {0}),
        (PORT, [LEAVING, NEW], {1}),
        (PORT, [(FRESH, Seen(ports=2, accepting=1))], {0}),
        (HEALTH, [WELL, SICK], {0}),
        (HEALTH, [SICK, STUCK], {1}),
        (HEALTH, [SICK, SICK], set()),
        (NOTIFY, [WELL, (SETTLED, ACCEPTS._replace(notified=True))], {1}),
        (PORT, [], set()),
    ],
)
def test_who_gets_new_connections(rules, workers, chosen):
    assert judge.receivers({key: judge.judge(rules, *worker, NOW) for key, worker in enumerate(workers)}) == chosen
