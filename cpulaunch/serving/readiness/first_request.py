"""`--request`: send one new worker a real request until it answers with a 2xx, and keep its answers."""

import contextlib
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from functools import partial
from math import inf

from cpulaunch.core.http_request import HttpRequest
from cpulaunch.core.secrets import without_secrets
from cpulaunch.host import network
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.linux.loop import Loop
from cpulaunch.serving.exchange import Exchange
from cpulaunch.serving.readiness import http_message
from cpulaunch.serving.readiness.judge import CUT_SHORT, NOT_HTTP, Answer

_INTERVAL = 0.2
_INTERVAL_UNTIL_ACCEPTED = 0.02
_ANSWER_LIMIT = 16 << 20
_SHOWN = 200  # characters of an answer
_WITHOUT_STATUS = {CUT_SHORT: "no whole answer before the connection closed", NOT_HTTP: "an answer that is not HTTP"}


class FirstRequest:
    """Asks one worker on each of its ports, one request at a time, and waits for as long as an answer takes."""

    def __init__(
        self,
        loop: Loop,
        request: HttpRequest,
        secrets: Sequence[str],
        is_in_worker: Callable[[int], bool],
        own_sockets: Callable[[], AbstractSet[int]],
    ) -> None:
        self._loop = loop
        self._request = request
        self._secrets = *request.secrets, *secrets
        self._is_in_worker = is_in_worker
        self._own_sockets = own_sockets
        self._open: dict[Endpoint, Exchange] = {}
        self._unsent: dict[Endpoint, socket.socket] = {}  # connections that any worker may accept
        self._texts: dict[Endpoint, str] = {}
        self._is_closed = False
        self.answers: dict[Endpoint, Answer] = {}
        self.answered_at: float | None = None  # with a 2xx
        self.next_check = inf

    def __str__(self) -> str:
        """Describe the answer that says the most: a server's error, or else anything but a 404."""
        if not self.answers:
            return f"{self._request} gave no answer"
        statuses = {endpoint: answer.status for endpoint, answer in self.answers.items()}
        endpoint = max(statuses, key=lambda one: (statuses[one] == 500, statuses[one] not in (404, NOT_HTTP)))
        status, text = statuses[endpoint], self._texts[endpoint]
        return f"{self._request} gave {_WITHOUT_STATUS.get(status, f'status {status}')}{text and f': {text}'}"

    @property
    def unanswered(self) -> int:
        return len(self._open) + len(self._unsent)

    def begin(self) -> None:
        if self.next_check == inf and not self._is_closed:
            self.next_check = 0.0

    def ask(
        self, ports: Mapping[Endpoint, Callable[[], socket.socket]], shared: AbstractSet[Endpoint], now: float
    ) -> None:
        """Send the request to each port that has none open. On a `shared` one, another worker may take it."""
        for endpoint in ports.keys() - self._open.keys() - self._unsent.keys():
            with contextlib.suppress(OSError):  # Its queue is full or its port closed, and its time runs on.
                connection = ports[endpoint]()
                if endpoint in shared and connection.family != socket.AF_UNIX:
                    self._unsent[endpoint] = connection
                else:
                    self._send(endpoint, connection)
        for endpoint, connection in list(self._unsent.items()):
            self._send_if_ours(endpoint, connection)
        self.next_check = now + (_INTERVAL_UNTIL_ACCEPTED if self._unsent else _INTERVAL)

    def _send_if_ours(self, endpoint: Endpoint, connection: socket.socket) -> None:
        """Send the request once this worker has accepted the connection, since a TCP answer names no sender."""
        inode = network.other_end(connection)
        if inode == 0:
            return
        del self._unsent[endpoint]
        if inode in self._own_sockets():
            self._send(endpoint, connection)
        else:
            connection.close()

    def _send(self, endpoint: Endpoint, connection: socket.socket) -> None:
        heard = partial(self._heard, endpoint, connection.family == socket.AF_UNIX)
        self._open[endpoint] = Exchange(
            self._loop, connection, http_message.encode(self._request), heard, _ANSWER_LIMIT
        )

    def _heard(self, endpoint: Endpoint, names_its_sender: bool, exchange: Exchange) -> None:
        """Record an answer, once all of it has come."""
        response = http_message.decode(exchange.answer, self._request.method)
        if not (exchange.is_over or (response and response.is_whole)):
            return
        self._open.pop(endpoint).close()
        if names_its_sender and not (exchange.answer and (not exchange.sender or self._is_in_worker(exchange.sender))):
            return  # Another worker may have taken it from the queue that they share.
        if response is None:
            status = NOT_HTTP if exchange.answer else CUT_SHORT
        else:
            is_cut_short = response.is_whole is False and len(exchange.answer) <= _ANSWER_LIMIT
            status = CUT_SHORT if is_cut_short and response.status < 300 else response.status
        now, earlier = time.monotonic(), self.answers.get(endpoint)
        self.answers[endpoint] = Answer(status, earlier.first if earlier and earlier.status == status else now, now)
        text = without_secrets(response.text, self._secrets) if response else ""
        self._texts[endpoint] = " ".join(text.split())[:_SHOWN]
        if 200 <= status < 300:
            self.answered_at = now
            self.close()

    def close(self) -> None:
        """Ask no more."""
        for exchange in self._open.values():
            exchange.close()
        for connection in self._unsent.values():
            connection.close()
        self._open, self._unsent, self._is_closed, self.next_check = {}, {}, True, inf
