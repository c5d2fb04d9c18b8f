"""The event loop, in which the supervisor does all its waiting."""

import selectors
import time
from collections.abc import Callable
from selectors import EVENT_READ, EVENT_WRITE

__all__ = ["EVENT_READ", "EVENT_WRITE", "Loop", "is_ready"]


class Loop:
    """Calls a function when its descriptor is ready, or its time has come."""

    def __init__(self) -> None:
        self._selector = selectors.PollSelector()  # epoll refuses a regular file, which stdout may be
        self._timers: dict[Callable[[], None], float] = {}
        self._is_woken = False

    def watch(
        self, descriptor: int, callback: Callable[[], None], events: int = EVENT_READ, *, wakes: bool = True
    ) -> None:
        """Call `callback` whenever the descriptor is ready. With `wakes`, that also makes `wait` return."""
        self.forget(descriptor)
        self._selector.register(descriptor, events, (callback, wakes))

    def forget(self, descriptor: int) -> None:
        if descriptor in self._selector.get_map():
            self._selector.unregister(descriptor)

    def call_at(self, moment: float, callback: Callable[[], None]) -> None:
        """Call `callback` once at `moment`, in place of any call that is pending. That does not end `wait`."""
        self._timers[callback] = moment

    def cancel(self, callback: Callable[[], None]) -> None:
        self._timers.pop(callback, None)

    def wake(self) -> None:
        """Make `wait` return soon. If it is not waiting, the next call does not wait."""
        self._is_woken = True

    def wait(self, seconds: float) -> None:
        deadline, is_over = time.monotonic() + (0.0 if self._is_woken else seconds), False
        while not is_over:
            for key, _ in self._selector.select(min([deadline, *self._timers.values()]) - time.monotonic()):
                if self._selector.get_map().get(key.fd) is key:  # An earlier callback may have closed it.
                    callback, wakes = key.data
                    callback()
                    is_over |= wakes
            now = time.monotonic()
            for callback in [callback for callback, moment in self._timers.items() if moment <= now]:
                if self._timers.pop(callback, None) is not None:
                    callback()
            is_over |= now >= deadline or self._is_woken
        self._is_woken = False


def is_ready(descriptor: int, events: int, seconds: float = 0.0) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(descriptor, events)
        return bool(selector.select(seconds))
