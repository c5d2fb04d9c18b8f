"""The supervisor's one place to sleep."""

import selectors
from collections.abc import Callable
from selectors import EVENT_READ, EVENT_WRITE

__all__ = ["EVENT_READ", "EVENT_WRITE", "Loop", "is_ready"]


class Loop:
    """Calls a function when its descriptor is ready."""

    def __init__(self) -> None:
        self._selector = selectors.PollSelector()  # epoll refuses a regular file, which stdout may be

    def watch(self, descriptor: int, callback: Callable[[], None], events: int = EVENT_READ) -> None:
        self.forget(descriptor)
        self._selector.register(descriptor, events, callback)

    def forget(self, descriptor: int) -> None:
        if descriptor in self._selector.get_map():
            self._selector.unregister(descriptor)

    def wait(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            if self._selector.get_map().get(key.fd) is key:  # An earlier callback may have closed it.
                key.data()


def is_ready(descriptor: int, events: int, seconds: float = 0.0) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(descriptor, events)
        return bool(selector.select(seconds))
