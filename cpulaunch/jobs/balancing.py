"""HAProxy's configuration and CPUs.

The configuration names descriptors and no address, and the workers are added at run time. So no user's text is in it.
"""

import resource
from collections.abc import Mapping
from typing import NamedTuple

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Plan
from cpulaunch.hook.protocol import CLIENT_HEADER
from cpulaunch.host import haproxy
from cpulaunch.jobs.protocols import PROTOCOLS
from cpulaunch.jobs.settings import Serving, Settings

CLIENTS_FD, COMMANDS_FD, PARKING_FD, RETURNS_FD, CONFIGURATION_FD = range(3, 8)
WAITING_PER_PLACE = 64
RANKS_MAP = "/dev/null"  # It starts empty, and is filled at run time.
_MOST_CONNECTIONS = 20000
_SPARE_DESCRIPTORS = 64
_SMALL_BODY = 64 << 10  # fits in a buffer

# A line that begins with `name?` is only for launches of that kind.
_CONFIGURATION = """\
global
    nbthread 1
    maxconn {connections}
    tune.bufsize 81920  # room for 64 KiB of headers
queued-grpc?    # Before 3.1, a waiting call that overflows its buffers stops the other calls of its channel.
queued-grpc?    .if version_before(3.1)
queued-grpc?    tune.bufsize 8388608
queued-grpc?    .endif
    stats socket sockpair@{commands} level admin
    stats timeout 24d
    set-var proc.room int({room})

defaults
parsed?    mode http
parsed?    option http-no-delay
    {abort_on_close}option abortonclose  # drops a request whose client has left
http?    # A new connection for each request, so that no worker closes one just as it is reused.
http?    option http-server-close
grpc?    http-reuse always
    balance leastconn
    option allbackups  # keeps what waits in the one queue
    timeout connect 10s
    timeout client {client_timeout}
parsed?    timeout http-request 1m
http?    timeout http-keep-alive 620s
    timeout queue 10m
    timeout server 24d
    timeout tunnel 24d

frontend clients
    bind fd@{listener}{proto}
    maxconn {clients}  # The rest is for what the launcher hands back.
    option clitcpka
tcp?    tcp-request content reject if {{ queue(requests),sub(proc.room) ge 0 }}
parsed?    # The worker hook makes this the connection's peer, so the server itself decides whose headers it believes.
parsed?    http-request set-header {client_header} "%[src] %[src_port]"
queued-http?    # HAProxy 2.6 sees that a waiting client has left only if it has read the body before the request waits.
queued-http?    http-request wait-for-body time {client_timeout} if {{ req.hdr_val(content-length) le {small_body} }}
parsed?    http-request deny deny_status 503 if {{ queue(requests),sub(proc.room) ge 0 }}
http?    http-after-response set-header Connection close if {{ var(proc.stopping) -m found }} !{{ status 101 }}
http?    use_backend websockets if {{ method GET }} {{ req.hdr(upgrade) -i websocket }}
    default_backend requests

# The launcher hands back the connections that no worker has accepted.
frontend returns
    bind sockpair@{returns}{proto}
tcp?    tcp-request content reject if {{ var(proc.closed) -m found }}
parsed?    http-request deny deny_status 503 if {{ var(proc.closed) -m found }}
http?    use_backend websockets if {{ method GET }} {{ req.hdr(upgrade) -i websocket }}
    default_backend requests

backend requests
clients?    use-server %[{client},crc32(1),mod(proc.ranks),map_int({ranks})] if TRUE
    retries 1
    option redispatch 1
http?    retry-on conn-failure empty-response
http?    http-request disable-l7-retry if !{{ method GET HEAD OPTIONS PUT DELETE }} || {{ fe_name returns }}
    # With no server at all, HAProxy would refuse requests instead of queueing them.
    server parking sockpair@{parking} backup maxconn 1{proto}{single_use}

# An open WebSocket is mostly idle, so it takes no place.
backend websockets
clients?    use-server %[{client},crc32(1),mod(proc.ranks),map_int({ranks})] if TRUE
    server parking sockpair@{parking} backup maxconn 1
"""


class Balancer(NamedTuple):
    """All that it takes to start HAProxy."""

    program: str
    configuration: str

    @property
    def argv(self) -> tuple[str, ...]:
        return self.program, "-db", "-f", f"/proc/self/fd/{CONFIGURATION_FD}"


def balancer(settings: Settings, workers: int, inherited: Mapping[str, str]) -> Balancer:
    program = "haproxy" if settings.sysroot else haproxy.find(inherited, settings.serving.haproxy_is_for or "")
    return Balancer(program, configuration(workers, settings.serving))


def room(workers: int, serving: Serving) -> int:
    """Return how many requests may wait. Without --balance requests they do so only while no worker serves."""
    return WAITING_PER_PLACE * workers * serving.concurrency if serving.balances_requests else _MOST_CONNECTIONS


def places(serving: Serving) -> int:
    """Return how many requests a worker gets at once. A server with no limit would take none from the queue."""
    return serving.concurrency if serving.balances_requests else _MOST_CONNECTIONS


def configuration(workers: int, serving: Serving) -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    connections = _MOST_CONNECTIONS
    if limit != resource.RLIM_INFINITY:
        connections = max(4, min(connections, (limit - _SPARE_DESCRIPTORS) // 2))  # It needs two for each.
    protocol = PROTOCOLS[serving.protocol]
    kinds = {"", serving.protocol, serving.balance, "parsed" if protocol.is_parsed else ""}
    kinds.add(f"queued-{serving.protocol}" if serving.balances_requests else "")
    lines = (line.rpartition("?") for line in _CONFIGURATION.splitlines(keepends=True))
    return "".join(line for kind, _, line in lines if kind in kinds).format(
        connections=connections,
        clients=connections * 3 // 4,
        room=room(workers, serving),
        abort_on_close="" if "queued-http" in kinds else "no ",
        small_body=_SMALL_BODY,
        client_header=CLIENT_HEADER,
        client=f"req.fhdr({CLIENT_HEADER}),regsub(.[0-9]+$,)" if protocol.is_parsed else "src",  # without the port
        client_timeout=protocol.client_timeout,
        proto=protocol.haproxy_options,
        single_use=protocol.parking_options,
        ranks=RANKS_MAP,
        listener=CLIENTS_FD,
        commands=COMMANDS_FD,
        parking=PARKING_FD,
        returns=RETURNS_FD,
    )


def cpus(plan: Plan) -> CpuSet:
    """Return the reserved CPUs, or else the idle ones that are this launch's to use, or else the workers'."""
    idle = plan.idle - plan.idle_reasons.get("not-selected", CpuSet()) - plan.idle_reasons.get("held", CpuSet())
    return plan.idle_reasons.get("reserved") or idle or CpuSet(cpu for worker in plan.workers for cpu in worker.cpus)
