"""One scrape for all workers: on the port that each gives prometheus_client, and under `--worker-metrics`."""

import socket
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from cpulaunch.console import Console
from cpulaunch.core.supervision import UP, Phase, SlotId, State
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.linux.loop import Loop
from cpulaunch.serving.metrics.server import PageServer, Reply
from cpulaunch.serving.sockets import probe
from cpulaunch.serving.sockets.worker_socket import BACKLOG, copy_of, inode_of

_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


def share_one_page(environments: Iterable[Mapping[str, str]]) -> bool:
    """Return whether all workers give prometheus_client the same folder, so that each reports the totals of all."""
    folders = {one.get(_FOLDER_VARIABLE, one.get(_FOLDER_VARIABLE.lower())) for one in environments}
    return len(folders) == 1 and all(folders)


class WorkerMetrics:
    """Answers on the workers' metrics port itself, and lends each worker a loopback socket in its place."""

    def __init__(self, loop: Loop, console: Console, state: Callable[[], State]) -> None:
        self._loop = loop
        self._console = console
        self._state = state
        self._ports: dict[Endpoint, dict[SlotId, socket.socket]] = {}
        self._waiting: dict[Endpoint | None, list[tuple[bytes, Reply]]] = {}  # for each scrape that is under way
        self._has_complained = False

    def lent_inodes(self) -> set[int]:
        return {inode_of(one) for lent in self._ports.values() for one in lent.values()}

    def lend(
        self, key: SlotId, offered: socket.socket, endpoint: Endpoint, holds: Callable[[SlotId, int], bool]
    ) -> socket.socket | None:
        """Return a worker's socket. With none, as when the port is another program's, the worker's own bind fails."""
        if endpoint not in self._ports:
            try:
                offered.bind(endpoint.address)
            except OSError:
                return None
            offered.listen(BACKLOG)
            self._ports[endpoint] = {}
            PageServer(copy_of(offered), self._loop, partial(self._route, endpoint))
        elif earlier := self._ports[endpoint].get(key):
            if holds(key, inode_of(earlier)):
                return None
            earlier.close()
        self._ports[endpoint][key] = socket.create_server(("127.0.0.1", 0))
        return self._ports[endpoint][key]

    def forget(self, key: SlotId) -> None:
        for lent in self._ports.values():
            if key in lent:
                lent.pop(key).close()

    def _route(self, endpoint: Endpoint, _: bytes, reply: Reply) -> None:
        addresses = {key: one.getsockname() for key, one in self._ports[endpoint].items()}
        connect = partial(socket.create_connection, timeout=probe.CONNECT_TIMEOUT)
        connectors = {key: partial(connect, address) for key, address in addresses.items()}
        self.scrape(connectors, "/metrics", b"", reply, port=endpoint)

    def scrape(
        self,
        connectors: Mapping[SlotId, Callable[[], socket.socket]],
        path: str,
        before: bytes,
        reply: Reply,
        *,
        port: Endpoint | None = None,
        is_shared: bool = False,
    ) -> None:
        """Reply with every rank's series. Of two workers of a rank the older is asked, so counters restart once.

        A request that comes while the same port is being scraped gets that scrape's page, so work cannot pile up.
        """
        from cpulaunch.serving.metrics.scrape import Scrape  # It brings http.client and ssl, which are large.

        self._waiting.setdefault(port, []).append((before, reply))
        if len(self._waiting[port]) > 1:
            return
        state = self._state()
        oldest = {
            state.slots[key].rank: key for key in sorted(connectors.keys() & state.ids(*UP, Phase.DRAINING))[::-1]
        }
        workers = dict.fromkeys(state.wanted) | {rank: connectors[key] for rank, key in oldest.items()}
        Scrape(self._loop, workers, path, is_shared, partial(self._answer, port), self.complain)

    def _answer(self, port: Endpoint | None, page: bytes) -> None:
        for before, reply in self._waiting.pop(port):
            reply("200 OK", before + page)

    def complain(self, cause: str) -> None:
        if not self._has_complained:
            self._console.warn(f"{cause}; its series are left out of the scrape", "worker-metrics")
        self._has_complained = True
