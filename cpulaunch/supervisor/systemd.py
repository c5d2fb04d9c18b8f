"""Tell a service manager how the launch is, through NOTIFY_SOCKET."""

import os
import socket
import time
from collections.abc import Mapping

from cpulaunch.console import Console
from cpulaunch.core.supervision import State
from cpulaunch.linux.loop import Loop
from cpulaunch.serving.readiness.notify import VARIABLE

# Workers must not inherit these, or one's READY or ping would count for all.
WITHHELD_FROM_WORKERS = VARIABLE, "WATCHDOG_USEC", "WATCHDOG_PID"
_PINGS_PER_TIMEOUT = 4


def _watchdog_timeout(environ: Mapping[str, str]) -> float:
    """Return the seconds within which the service manager expects each ping of this process, or 0 for no watchdog."""
    microseconds, pid = environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    return float(microseconds) / 1e6 if microseconds.isdecimal() and environ.get("WATCHDOG_PID", pid) == pid else 0.0


class Notifier:
    """Sends READY once every worker serves, RELOADING for each change after that, STOPPING, and watchdog pings."""

    def __init__(self, environ: Mapping[str, str], loop: Loop, console: Console) -> None:
        address = environ.get(VARIABLE, "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._console = console
        self._told = ""
        self._warned = False
        self._loop = loop
        self._is_well = True
        self._ping_interval = _watchdog_timeout(environ) / _PINGS_PER_TIMEOUT
        if self._address and self._ping_interval:
            self._ping()

    def _ping(self) -> None:
        if self._is_well:
            self._send("WATCHDOG=1")
        self._loop.call_at(time.monotonic() + self._ping_interval, self._ping)

    def follow(self, state: State) -> None:
        # A start, a change and a stop have time limits of their own, and may pass with no worker serving.
        self._is_well = bool(state.serving or not state.has_served or state.change or state.stopping or state.finished)
        if state.stopping or state.finished:
            self._tell("STOPPING=1")
        elif state.change and self._told:
            self._tell("RELOADING=1")
        elif state.all_serve or self._told:
            self._tell("READY=1")

    def _tell(self, news: str) -> None:
        if not self._address or news == self._told:
            return
        self._told = news
        if news == "RELOADING=1":
            news += f"\nMONOTONIC_USEC={time.monotonic_ns() // 1000}"
        self._send(news)

    def _send(self, news: str) -> None:
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as channel:
                channel.sendto(news.encode(), self._address)
        except OSError as error:
            if not self._warned:
                self._console.warn(f"cannot notify the service manager ({error.strerror or error}); check {VARIABLE}")
            self._warned = True
