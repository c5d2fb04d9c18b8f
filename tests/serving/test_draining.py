"""When a worker that is to stop gets its signal, as tables."""

import pytest

from cpulaunch.core.supervision import Connection, Held
from cpulaunch.serving.draining import Drain, is_done

FIRST_REQUEST = Connection(60, 60, has_sent=False)


@pytest.mark.parametrize(
    ("connection", "if_it_dies_of_term", "if_it_handles_term"),
    [
        pytest.param(Connection(19, 19, has_sent=False, has_received=False), False, False, id="never used"),
        pytest.param(Connection(19, 19, has_sent=False), True, True, id="its first request"),
        pytest.param(Connection(19, 0, has_sent=False), True, True, id="a long upload"),
        pytest.param(Connection(last_sent=19, last_received=18), True, False, id="a later request, or a WebSocket"),
        pytest.param(Connection(last_sent=18, last_received=19), False, False, id="answered"),
        pytest.param(Connection(last_sent=19, last_received=19), False, False, id="answered within a tick"),
        pytest.param(Connection(last_sent=0.5, last_received=19), True, False, id="streaming"),
        pytest.param(Connection(last_sent=4, last_received=19), True, False, id="a stream that pauses"),
        pytest.param(Connection(last_sent=0.5, last_received=7), True, False, id="asked early in the drain"),
        pytest.param(Connection(last_sent=1, last_received=0.5), False, False, id="asked again since the cut-off"),
        pytest.param(Connection(last_sent=0.1, last_received=0.2), False, False, id="and was answered again"),
        pytest.param(Connection(1, 1, has_sent=False), False, False, id="opened since the cut-off"),
    ],
)
def test_which_connections_a_reload_waits_for(connection, if_it_dies_of_term, if_it_handles_term):
    waits = [not is_done(Drain(10, 10, 300), Held([connection], handles_term)) for handles_term in (False, True)]
    assert waits == [if_it_dies_of_term, if_it_handles_term]


@pytest.mark.parametrize(("silence", "limit", "waits"), [(3, 300, True), (3, 6, False), (1, 6, True)])
@pytest.mark.parametrize("is_used", [False, True])
def test_silence_is_waited_for_in_proportion_to_the_limit(silence, limit, waits, is_used):
    held = Held([Connection(silence, silence, has_sent=is_used, has_received=is_used)])
    assert is_done(Drain(0.3, 0.3, limit), held) is not waits


@pytest.mark.parametrize(
    ("lasted", "queue_empty_for", "held", "waits"),
    [
        pytest.param(0.1, 0.1, Held(), True, id="a connection may be on its way"),
        pytest.param(0.3, 0.3, Held(), False, id="nothing is under way"),
        pytest.param(5, 0, Held(), True, id="some are queued"),
        pytest.param(6, 0, Held(), False, id="and are never accepted"),
        pytest.param(50, 50, Held([FIRST_REQUEST]), True, id="a long request that TERM would end"),
        pytest.param(1, 1, Held([FIRST_REQUEST], handles_term=True), True, id="a handler may exit at once"),
        pytest.param(2, 2, Held([FIRST_REQUEST], handles_term=True), False, id="but needs its own time"),
        pytest.param(5, 0, Held([FIRST_REQUEST], handles_term=True), True, id="it would drop its queue"),
        pytest.param(6, 0, Held([FIRST_REQUEST], handles_term=True), False, id="which may never end"),
        pytest.param(5, 5, Held([Connection(0.1, 60)]), True, id="a stream"),
        pytest.param(6, 6, Held([Connection(0.1, 60)]), False, id="that may be endless"),
        pytest.param(7, 7, Held([Connection(60, 7)]), False, id="an idle WebSocket"),
    ],
)
def test_what_a_stop_waits_for(lasted, queue_empty_for, held, waits):
    assert is_done(Drain(lasted, queue_empty_for, 6, is_stop=True), held) is not waits
