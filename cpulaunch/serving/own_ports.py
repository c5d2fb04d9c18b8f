"""Follow the ports that workers listen on by themselves, until each accepts connections."""

import socket
from collections import defaultdict
from collections.abc import Set as AbstractSet

from cpulaunch.core.supervision import SlotId
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.serving.addresses import Addresses

_INTERVAL = 0.1
_CONNECT_TIMEOUT = 0.05


class OwnPorts:
    """Listening is not serving: gunicorn listens first, and loads the model afterwards."""

    def __init__(self, addresses: Addresses) -> None:
        self._addresses = addresses
        self._next_search = 0.0
        self._accepting: dict[SlotId, set[Endpoint]] = defaultdict(set)
        self._knocks: dict[SlotId, dict[Endpoint, tuple[socket.socket, int]]] = defaultdict(dict)

    def accepting(self, key: SlotId) -> set[Endpoint]:
        return self._accepting.get(key, set())

    def is_awaited(self, key: SlotId) -> bool:
        return bool(self._knocks.get(key))

    def forget(self, key: SlotId) -> None:
        self._accepting.pop(key, None)
        for visitor, _ in self._knocks.pop(key, {}).values():
            visitor.close()

    def search(self, keys: AbstractSet[SlotId], knock_on: AbstractSet[SlotId], now: float) -> None:
        """A port of those in `knock_on` counts once it has accepted an empty connection, and any other at once."""
        if not keys or now < self._next_search:
            return
        self._next_search = now + _INTERVAL
        for key, queues in self._addresses.own_endpoints(keys).items():
            for endpoint in queues.keys() - self._accepting[key]:
                if key not in knock_on or self._has_accepted(key, endpoint, queues[endpoint]):
                    self._accepting[key].add(endpoint)

    def _has_accepted(self, key: SlotId, endpoint: Endpoint, waiting: int) -> bool:
        knocks = self._knocks[key]
        if endpoint not in knocks:
            try:
                visitor = socket.create_connection(endpoint.nearby[1][:2], _CONNECT_TIMEOUT)
                visitor.shutdown(socket.SHUT_WR)
            except OSError:
                return False  # The next search tries again, and --ready-timeout reports the end of it.
            knocks[endpoint] = visitor, 1
            return False
        visitor, longest = knocks[endpoint]
        if waiting < longest:
            visitor.close()
            del knocks[endpoint]
            return True
        knocks[endpoint] = visitor, waiting
        return False
