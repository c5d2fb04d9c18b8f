"""The address from which HAProxy connects to workers. A server that the worker hook cannot reach sees no other."""

import functools
import socket

from cpulaunch.serving.sockets.probe import CONNECT_TIMEOUT

_LAST_RESORT = "127.0.0.2"  # loopback, but not the address that uvicorn and gunicorn trust


def choose(listener: socket.socket) -> str:
    """Return a loopback address only if all clients are local, or if the machine has no other that works."""
    if (
        listener.family == socket.AF_UNIX
        or listener.getsockname()[0].startswith("127.")
        or listener.getsockname()[0] == "::1"
    ):
        return "127.0.0.1"
    import psutil  # It is large, and no other part of a launch needs it.

    try:
        own = [one.address for group in psutil.net_if_addrs().values() for one in group if one.family == socket.AF_INET]
    except OSError:  # A sandbox may forbid netlink.
        own = []
    return next((host for host in own if not host.startswith("127.") and _reaches_loopback(host)), _LAST_RESORT)


@functools.cache
def _reaches_loopback(host: str) -> bool:
    """Return whether `host` may connect to loopback. A firewall may forbid it, as kube-proxy's does on a node."""
    try:
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname(), CONNECT_TIMEOUT, (host, 0)).close()
    except OSError:
        return False
    return True
