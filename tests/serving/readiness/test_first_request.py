"""How the answers to `--request` are read and judged, as tables."""

import pytest

from cpulaunch.core.supervision import Phase, Slot
from cpulaunch.jobs.settings import Source
from cpulaunch.serving.readiness import http_message, judge
from cpulaunch.serving.readiness.judge import CUT_SHORT, NOT_HTTP, Answer, Rules
from cpulaunch.serving.readiness.judge import Observation as Seen

FRESH = Slot(0, Phase.STARTING)


@pytest.mark.parametrize(
    ("source", "seen", "state", "is_asked"),
    [
        (Source.REQUEST, Seen(ports=1, accepting=1), "starting", True),
        (Source.REQUEST, Seen(answered_at=99), "serving", False),
        (Source.HEALTH, Seen(), "starting", False),
        (Source.HEALTH, Seen(healthy=True, healthy_at=0), "starting", True),
        (Source.HEALTH, Seen(healthy=True, healthy_at=0, answered_at=99), "serving", False),
        (Source.HEALTH, Seen(healthy_at=99, answered_at=50), "starting", False),
        (Source.NOTIFY, Seen(), "starting", False),
        (Source.NOTIFY, Seen(notified=True), "starting", True),
        (Source.TIME, Seen(), "starting", True),
    ],
)
def test_the_request_follows_any_other_sign_and_is_needed_for_traffic(source, seen, state, is_asked):
    verdict = judge.judge(Rules(source, health_timeout=30, needs_answer=True), FRESH, seen, 100)
    assert (verdict.state, verdict.awaits_answer, verdict.is_hung) == (state, is_asked, False)
    assert (verdict.preference is not None) == (state == "serving")


@pytest.mark.parametrize(
    ("statuses", "seconds", "is_refusing"),
    [
        *(([status], 10, True) for status in (500, 401, 422, 307, CUT_SHORT)),
        *(([status], 500, False) for status in (400, 404, 503, NOT_HTTP, None)),
        ([500], 9.9, False),
        ([], 10, False),
        ([500, 404], 10, True),
        ([503, 405], 10, False),
        ([None, 501], 10, False),
    ],
)
def test_who_keeps_refusing(statuses, seconds, is_refusing):
    seen = Seen(answers=tuple(None if status is None else Answer(status, 0, seconds) for status in statuses))
    assert judge.judge(Rules(Source.REQUEST, needs_answer=True), FRESH, seen, 600).is_refusing == is_refusing


@pytest.mark.parametrize(
    ("answer", "response"),
    [
        (b"HTTP/1.1 200 OK\r\n", None),
        (b"HTTP/1.1 100 Continue\r\n\r\n", None),
        (b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 204 None\r\n\r\n", (204, "", True)),
        (b"HTTP/1.0 200 OK\r\n\r\nab", (200, "ab", None)),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\nab", (200, "ab", False)),
        (b"HTTP/1.1 500 No\r\nContent-Length: 2\r\n\r\n\xffb", (500, "\ufffdb", True)),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab", (200, "ab", False)),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n", (200, "ab\r\n", True)),
    ],
)
def test_an_answer_is_read(answer, response):
    assert http_message.decode(answer, "POST") == response
