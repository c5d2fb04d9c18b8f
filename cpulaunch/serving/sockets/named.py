"""Open the address of `--listen`."""

from collections.abc import Callable

from cpulaunch.errors import UsageError
from cpulaunch.jobs.job import Prepared
from cpulaunch.linux.endpoints import FREE_PORT_HINT, free_endpoints
from cpulaunch.serving.sockets.shared_queue import SharedQueue, open_shared_queue
from cpulaunch.serving.sockets.steered_port import SteeredPort


def open_named(prepared: Prepared, warn: Callable[[str], None]) -> list[SteeredPort | SharedQueue]:
    """Return a port for each address of `--listen`. The first is open, with a socket for slot 0."""
    listen, hint = prepared.settings.serving.listen, FREE_PORT_HINT
    assert listen
    if prepared.has_outer_launcher:
        hint = "only one rank of an outer launcher can hold a port, so give each worker its own with --base-port"
    if listen.path or listen.is_passed_in:
        ports: list[SteeredPort | SharedQueue] = [open_shared_queue(listen)]
    else:
        ports = [SteeredPort(endpoint, warn) for endpoint in free_endpoints(listen, "--listen", hint)]
    try:
        ports[0].socket_for(0)
    except OSError as error:
        raise UsageError(f"--listen: cannot use {listen}: {error.strerror}", hint) from None
    return ports
