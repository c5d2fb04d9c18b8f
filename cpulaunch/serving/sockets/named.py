"""Open the address of `--listen`."""

from collections.abc import Callable

from cpulaunch.errors import UsageError
from cpulaunch.jobs.job import Prepared
from cpulaunch.linux.endpoints import FREE_PORT_HINT, free_endpoints
from cpulaunch.serving.sockets.listener import Listener
from cpulaunch.serving.sockets.shared_queue import open_one_queue


def open_named(prepared: Prepared, warn: Callable[[str], None]) -> list[Listener]:
    """Return a listener for each address of `--listen`. The first is open, with a seat for slot 0."""
    listen, hint = prepared.settings.serving.listen, FREE_PORT_HINT
    assert listen
    if prepared.has_outer_launcher:
        hint = "only one rank of an outer launcher can hold a port, so give each worker its own with --base-port"
    if listen.has_one_queue:
        listeners: list[Listener] = [open_one_queue(listen, warn)]
    else:
        listeners = [Listener(endpoint, warn) for endpoint in free_endpoints(listen, "--listen", hint)]
    try:
        listeners[0].seat_for(0)
    except OSError as error:
        raise UsageError(f"--listen: cannot use {listen}: {error.strerror}", hint) from None
    return listeners
