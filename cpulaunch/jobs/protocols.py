"""All that differs by `--protocol`."""

from typing import NamedTuple


class Protocol(NamedTuple):
    """What the workers speak. The lines of HAProxy's configuration that begin with its name are for it alone."""

    is_parsed: bool = True  # HAProxy sees each request, and not only bytes
    health_check: str = "http"  # serving/readiness/health.py has the kinds
    needs_haproxy: bool = True  # even with no other flag than --listen
    hook_restores_client: bool = False  # the worker hook reads the client's address from a header
    client_timeout: str = "24d"
    haproxy_options: str = ""  # of each `bind` and `server`
    parking_options: str = ""


PROTOCOLS = {
    "http": Protocol(needs_haproxy=False, hook_restores_client=True, client_timeout="5m"),
    "grpc": Protocol(health_check="grpc", haproxy_options=" proto h2", parking_options=" max-reuse 0"),
    "tcp": Protocol(is_parsed=False),
}
