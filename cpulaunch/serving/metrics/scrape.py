"""Ask every worker for its metrics at once, and answer with one page."""

import contextlib
import http.client
import io
import socket
import string
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import cast
from urllib.parse import quote, urljoin, urlsplit

from cpulaunch.linux.loop import Loop
from cpulaunch.serving.exchange import HOST, Exchange, http_get, without_interim_answers
from cpulaunch.serving.metrics import exposition

_TIMEOUT = 4.0  # Prometheus allows 10 s by default.
_PAGE_LIMIT = 16 << 20
_MOST_REDIRECTS = 5
_REDIRECTS = 301, 302, 303, 307, 308
_SLICE = 0.01  # seconds of merging, after which the loop does its other work
_READ_SIZE = 1 << 14
_SCRAPED = b"# HELP cpulaunch_worker_scraped Whether the worker's series are on this page.\n"
_SCRAPED += b"# TYPE cpulaunch_worker_scraped gauge\ncpulaunch_worker_scraped %d\n"

Connectors = Mapping[int, Callable[[], socket.socket] | None]  # by rank; None for one that cannot be asked yet


class Scrape:
    """One round of requests. A silent worker is left out, since its earlier page could make a counter fall.

    With `is_shared`, each worker's page has the totals of all, so only one page is used and it gets no label.
    """

    def __init__(
        self,
        loop: Loop,
        workers: Connectors,
        path: str,
        is_shared: bool,
        done: Callable[[bytes], None],
        complain: Callable[[str], None],
    ) -> None:
        self._loop = loop
        self._workers = workers
        self._is_shared = is_shared
        self._done = done
        self._complain = complain
        self._responses: dict[int, http.client.HTTPResponse] = {}
        self._open: dict[int, Exchange] = {}
        self._steps = self._merge()
        for rank in workers:
            self._ask(rank, path, 0)
        loop.call_at(time.monotonic() + (_TIMEOUT if self._open else 0), self._merge_a_slice)

    def _ask(self, rank: int, path: str, redirects: int) -> None:
        if connect := self._workers[rank]:
            heard = partial(self._heard, rank, path, redirects)
            with contextlib.suppress(OSError):  # It is ending, or its queue is full.
                self._open[rank] = Exchange(self._loop, connect(), http_get(path), heard, _PAGE_LIMIT)

    def _heard(self, rank: int, path: str, redirects: int, exchange: Exchange) -> None:
        if not exchange.is_over:
            return
        del self._open[rank]
        if exchange.answer:
            with self._complaining_on_error(rank):
                response = _response(exchange.answer)
                if response.status == http.client.OK:
                    self._responses[rank] = response
                else:
                    self._ask(rank, _redirected_path(response, path, redirects), redirects + 1)
        if not self._open:
            self._loop.call_at(time.monotonic(), self._merge_a_slice)

    @contextlib.contextmanager
    def _complaining_on_error(self, rank: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, http.client.HTTPException) as error:
            self._complain(f"worker {rank} gives no metrics: {error}")

    def _merge_a_slice(self) -> None:
        """Go on merging for a moment, and leave the rest to the next turn of the loop."""
        end = time.monotonic() + _SLICE
        for _ in self._steps:
            if time.monotonic() >= end:
                self._loop.call_at(end, self._merge_a_slice)
                return

    def _merge(self) -> Iterator[None]:
        """Give up on the workers that are still silent, and merge the others' pages in short steps."""
        for exchange in self._open.values():
            exchange.close()
        pages: dict[int, exposition.Families] = {}
        for rank in sorted(self._responses):
            families: exposition.Families = {}
            with self._complaining_on_error(rank):
                if not (self._is_shared and pages):
                    yield from _parse(self._responses.pop(rank), None if self._is_shared else rank, families)
                pages[rank] = families
        scraped: exposition.Families = {}
        for rank in sorted(self._workers):
            yield from exposition.parse(_SCRAPED % (rank in pages), rank, scraped)
        whole = io.BytesIO()
        for part in exposition.merged([scraped, *pages.values()]):
            whole.write(part)
            yield
        self._done(whole.getvalue())


def _response(answer: bytearray) -> http.client.HTTPResponse:
    """Return the final response in an answer, with its head parsed and its body unread."""
    if len(answer) > _PAGE_LIMIT:
        raise ValueError(f"its page is over {_PAGE_LIMIT >> 20} MiB")
    file = io.BytesIO(without_interim_answers(bytes(answer)))
    response = http.client.HTTPResponse(cast(socket.socket, SimpleNamespace(makefile=lambda _: file)))
    response.begin()
    return response


def _redirected_path(response: http.client.HTTPResponse, path: str, redirects: int) -> str:
    """Return the path on the same worker to which a response redirects, or raise ValueError."""
    location = response.getheader("Location")
    if response.status not in _REDIRECTS or not location:
        raise ValueError(f"it answers with status {response.status}")
    target = urlsplit(urljoin(f"http://{HOST}{path}", location))
    if (target.scheme, target.hostname, target.port or 80) != ("http", HOST, 80):
        raise ValueError(f"it redirects to {location[:200]!r}, which is not one of its own paths")
    if redirects >= _MOST_REDIRECTS:
        raise ValueError(f"it redirects more than {_MOST_REDIRECTS} times")
    query = f"?{target.query}" if target.query else ""
    return quote((target.path or "/") + query, safe=string.punctuation, encoding="latin-1")


def _parse(response: http.client.HTTPResponse, rank: int | None, families: exposition.Families) -> Iterator[None]:
    """Read and parse a response's body in short steps. One that comes in many small chunks is slow to read."""
    body = io.BytesIO()
    while body.write(response.read(_READ_SIZE)):
        yield
    if response.length:
        raise ValueError("its page is cut short")
    yield from exposition.parse(body.getvalue(), rank, families)
