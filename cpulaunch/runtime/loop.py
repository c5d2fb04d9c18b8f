"""The supervisor's one place to sleep."""

import select
from collections.abc import Callable
from math import ceil


class Loop:
    """Calls a function when its descriptor is ready."""

    def __init__(self) -> None:
        self._poller = select.poll()
        self._callbacks: dict[int, Callable[[], None]] = {}

    def watch(self, descriptor: int, callback: Callable[[], None], events: int = select.POLLIN) -> None:
        self._poller.register(descriptor, events)
        self._callbacks[descriptor] = callback

    def forget(self, descriptor: int) -> None:
        if self._callbacks.pop(descriptor, None):
            self._poller.unregister(descriptor)

    def wait(self, seconds: float) -> None:
        ready = [(fd, self._callbacks[fd]) for fd, _ in self._poller.poll(ceil(max(0.0, seconds) * 1000))]
        for descriptor, callback in ready:
            if self._callbacks.get(descriptor) is callback:  # An earlier callback may have closed it.
                callback()


def is_ready(descriptor: int, events: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, events)
    return bool(poller.poll(0))
