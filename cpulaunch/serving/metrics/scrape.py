"""Ask every worker for its metrics at once, and answer with one page."""

import http.client
import io
import socket
import time
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import cast

from cpulaunch.linux.loop import Loop
from cpulaunch.serving.exchange import Exchange, http_get
from cpulaunch.serving.metrics import exposition

_TIMEOUT = 4.0  # Prometheus allows 10 s by default.
_PAGE_LIMIT = 16 << 20
_SCRAPED = b"# HELP cpulaunch_worker_scraped Whether the worker's series are on this page.\n"
_SCRAPED += b"# TYPE cpulaunch_worker_scraped gauge\ncpulaunch_worker_scraped %d\n"

Connectors = Mapping[int, Callable[[], socket.socket] | None]  # by rank; None for one that cannot be asked yet


class Scrape:
    """One round of requests. A silent worker is left out, since its earlier page could make a counter fall."""

    def __init__(
        self, loop: Loop, workers: Connectors, path: str, done: Callable[[bytes], None], complain: Callable[[str], None]
    ) -> None:
        self._loop = loop
        self._ranks = sorted(workers)
        self._done = done
        self._complain = complain
        self._pages: dict[int, exposition.Families] = {}
        self._open: dict[int, Exchange] = {}
        for rank, connect in workers.items():
            try:
                if connect:
                    self._open[rank] = Exchange(
                        loop, connect(), http_get(path), partial(self._heard, rank), _PAGE_LIMIT
                    )
            except OSError:
                continue  # It is ending, or its queue is full.
        loop.call_at(time.monotonic() + (_TIMEOUT if self._open else 0), self._finish)

    def _heard(self, rank: int, exchange: Exchange) -> None:
        if not exchange.is_over:
            return
        del self._open[rank]
        try:
            if exchange.answer:
                self._pages[rank] = exposition.labelled(_body(exchange.answer), rank)
        except (ValueError, http.client.HTTPException) as error:
            self._complain(f"worker {rank} gives no metrics: {error}")
        if not self._open:
            self._finish()

    def _finish(self) -> None:
        self._loop.cancel(self._finish)
        for exchange in self._open.values():
            exchange.close()
        scraped = [exposition.labelled(_SCRAPED % (rank in self._pages), rank) for rank in self._ranks]
        self._done(exposition.merged([*scraped, *(self._pages[rank] for rank in sorted(self._pages))]))


def _body(answer: bytearray) -> bytes:
    if len(answer) > _PAGE_LIMIT:
        raise ValueError(f"its page is over {_PAGE_LIMIT >> 20} MiB")
    response = http.client.HTTPResponse(cast(socket.socket, SimpleNamespace(makefile=lambda _: io.BytesIO(answer))))
    response.begin()
    if response.status != http.client.OK:
        moved = f", for {response.getheader('Location')}" if response.getheader("Location") else ""
        raise ValueError(f"it answers with status {response.status}{moved}")
    return response.read()
