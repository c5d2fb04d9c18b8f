"""The addresses that sockets bind."""

import errno
import os
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from cpulaunch.core.model import Address, Note
from cpulaunch.errors import UsageError
from cpulaunch.hook.protocol import LISTEN_FD

FREE_PORT_HINT = "choose a free port on an address of this machine"


class Endpoint(NamedTuple):
    """A socket's family, address and IPv6 mode. Listening sockets can form one group only if these are equal."""

    family: int
    address: tuple[Any, ...]  # as `bind` takes it; for a Unix socket, its path and 0
    v6_only: bool

    def __str__(self) -> str:
        host = self.address[0]
        return str(Address("", 0, path=host) if self.family == socket.AF_UNIX else Address(host, self.port))

    @property
    def port(self) -> int:
        return int(self.address[1])

    @property
    def nearby(self) -> tuple[int, tuple[Any, ...]]:
        """The family and address by which this machine reaches the endpoint."""
        host = self.address[0]
        if host == "::" and self.v6_only:
            return socket.AF_INET6, ("::1", self.port)
        if host in ("0.0.0.0", "::"):  # Many containers have no ::1.
            return socket.AF_INET, ("127.0.0.1", self.port)
        if host.startswith("::ffff:"):
            return socket.AF_INET, (host.removeprefix("::ffff:"), self.port)
        return self.family, self.address


def endpoint_at(host: str, port: int) -> Endpoint:
    return Endpoint(socket.AF_INET6 if ":" in host else socket.AF_INET, (host, port), v6_only=False)


def endpoint_of(unbound: socket.socket, address: tuple[Any, ...]) -> Endpoint:
    v6_only = unbound.family == socket.AF_INET6 and unbound.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
    return Endpoint(unbound.family, address, bool(v6_only))


def passed_in(environ: Mapping[str, str]) -> tuple[Address | None, list[Note]]:
    """Return the address of the listening socket that a service manager has opened for this process, if any."""
    if environ.get("LISTEN_PID") != str(os.getpid()) or environ.get("LISTEN_FDS", "0") == "0":
        return None, []
    if environ["LISTEN_FDS"] != "1":
        message = "several sockets were passed in, so the launcher serves none of them"
        return None, [Note("passed-in", message, "give the socket unit a single ListenStream", warning=True)]
    try:
        with socket.socket(fileno=os.dup(LISTEN_FD)) as copy:
            name, listens = copy.getsockname(), copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    except OSError:
        return None, []
    address = Address(*name[:2]) if isinstance(name, tuple) else Address("", 0, path=os.fsdecode(name))
    return address._replace(is_passed_in=True) if listens else None, []


def free_endpoints(wanted: Address, flag: str, hint: str = FREE_PORT_HINT) -> list[Endpoint]:
    """Resolve an option's value to its name's usable addresses, on one port. Refuse a port that is taken."""
    endpoints: list[Endpoint] = []
    reason: str | None = "not a host name"
    try:
        candidates = socket.getaddrinfo(wanted.host, wanted.port, type=socket.SOCK_STREAM)
    except OSError as error:
        candidates, reason = [], error.strerror
    except UnicodeError:
        candidates = []
    for family, _, _, _, (host, port, *scope) in dict.fromkeys(candidates):
        try:
            # A second SO_REUSEPORT bind would succeed silently and steal connections. A plain one fails.
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((host, endpoints[0].port if endpoints else port, *scope))
                endpoints.append(endpoint_of(probe, probe.getsockname()))
        except OSError as error:
            reason = error.strerror
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):  # localhost may name a ::1 that is off
                endpoints = []
                break
    if not endpoints:
        raise UsageError(f"{flag}: cannot use {wanted}: {reason}", hint)
    return endpoints
