"""Tell a service manager how the launch is, through NOTIFY_SOCKET."""

import socket
import time
from collections.abc import Mapping

from cpulaunch.console import Console
from cpulaunch.core.supervision import State
from cpulaunch.serving.readiness.notify import VARIABLE


def withheld_from_workers(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Name the variables that workers must not inherit, or one's READY would count for all. A watchdog needs it."""
    return () if "WATCHDOG_USEC" in environ else (VARIABLE,)


class Notifier:
    """Sends READY once every worker serves, RELOADING for each change after that, and STOPPING."""

    def __init__(self, environ: Mapping[str, str], console: Console) -> None:
        address = environ.get(VARIABLE, "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._console = console
        self._told = ""
        self._warned = False

    def follow(self, state: State) -> None:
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
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as channel:
                channel.sendto(news.encode(), self._address)
        except OSError as error:
            if not self._warned:
                self._console.warn(f"cannot notify the service manager ({error.strerror or error}); check {VARIABLE}")
            self._warned = True
