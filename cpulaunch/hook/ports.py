"""When a server binds its port, put a socket of the launcher's in the place of its own."""

from __future__ import annotations

import _socket
import errno
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

# Both are from start.py.
helper: Callable[[str], dict[str, Any]] = globals()["helper"]
warn: Callable[[str], None] = globals()["warn"]

# The packages whose `bind` means "serve here, or fail". The value names what binds through each.
SERVERS = {
    "uvicorn": "uvicorn.run, fastapi run",
    "socketserver": "Flask, http.server, wsgiref",
    "aiohttp": "aiohttp.web",
    "hypercorn": "hypercorn",
    "gunicorn": "gunicorn",
    "waitress": "waitress",
    "tornado": "tornado",
    "gevent": "gevent.pywsgi",
}
_GO_BETWEENS = "asyncio", "socket"
_ANSWER_TIMEOUT = 30.0
_DESCRIPTOR_SIZE = 4

_LIKELY_TO_BIND = "uvicorn", "flask", "aiohttp.web", "http.server"
_VARIABLE = "CPULAUNCH_WORKER_SOCKETS"
_AT_IMPORT = os.environ[_VARIABLE]  # empty in a template of --preload
# A program that has bound a port by hand, and then gives it to a server, was trying whether it is free.
_tried_ports: set[int] = set()
_lent_ports: set[int] = set()
_lent_descriptors: set[int] = set()


def _link() -> list[str]:
    """Return the launcher's address, this worker's secret and the port of --listen. A template has none."""
    return (_AT_IMPORT or os.environ.get(_VARIABLE, "")).split()


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _would_die_of_a_taken_port(sock: Any, port: int, frame: FrameType) -> bool:
    while frame.f_back and _package(frame) in _GO_BETWEENS:
        frame = frame.f_back
    if _package(frame) not in SERVERS or port in _tried_ports:
        return False
    if sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEPORT):
        return False
    return not helper("retries.py")["survives_a_taken_port"](frame, SERVERS)


def _ask(words: list[object], offered: int | None = None) -> int | None:
    """Send the launcher a request, and return the descriptor that it answers with, if any."""
    if not _link():
        return None
    launcher, secret, _ = _link()
    rights = []
    if offered is not None:
        rights.append((_socket.SOL_SOCKET, _socket.SCM_RIGHTS, offered.to_bytes(_DESCRIPTOR_SIZE, sys.byteorder)))
    channel = _socket.socket(_socket.AF_UNIX)
    try:
        channel.settimeout(_ANSWER_TIMEOUT)
        channel.connect(f"\0{launcher}")
        channel.sendmsg([" ".join(map(str, [secret, *words])).encode()], rights)
        answer = channel.recvmsg(1, _socket.CMSG_SPACE(_DESCRIPTOR_SIZE), _socket.MSG_CMSG_CLOEXEC)[1]
    except OSError as error:
        if offered is not None:
            warn(f"cannot reach the launcher for a socket ({error}); the worker binds its port by itself")
        return None
    finally:
        channel.close()
    return int.from_bytes(answer[0][2][:_DESCRIPTOR_SIZE], sys.byteorder) if answer else None


def _borrow(sock: Any, address: tuple[Any, ...]) -> bool:
    """Make `sock` the launcher's socket for `address`, and return whether the launcher had one."""
    try:
        found = _socket.getaddrinfo(address[0] or None, address[1], sock.family, sock.type, 0, _socket.AI_PASSIVE)
    except (OSError, TypeError, UnicodeError):
        return False  # The real `bind` has the error that the program expects.
    descriptor = sock.fileno()
    blocking = os.get_blocking(descriptor)
    lent = _ask([*found[0][4][:2], *(address[2:] if len(address) == 4 else found[0][4][2:])], descriptor)
    if lent is None:
        return False
    os.dup2(lent, descriptor, os.get_inheritable(descriptor))
    os.close(lent)
    family = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_DOMAIN)
    if family != sock.family:  # Under --listen it may be IPv6, whose addresses an IPv4 object would cut short.
        timeout = sock.gettimeout()
        _socket.socket.__init__(sock, family, sock.type, sock.proto, descriptor)
        sock.settimeout(timeout)
    os.set_blocking(descriptor, blocking)
    _lent_descriptors.add(descriptor)
    _lent_ports.add(address[1])
    return True


def _tcp_port(sock: Any, address: Any) -> int | None:
    is_tcp = sock.family in (_socket.AF_INET, _socket.AF_INET6) and sock.type == _socket.SOCK_STREAM
    if is_tcp and isinstance(address, tuple) and len(address) >= 2 and isinstance(address[1], int):
        return address[1] if 0 <= address[1] <= 0xFFFF else None
    return None


def _patch(socket_class: Any) -> None:
    real_bind, real_close = socket_class.bind, socket_class.close

    def close(self: Any) -> None:
        descriptor = self.fileno()
        real_close(self)
        if descriptor in _lent_descriptors:
            _lent_descriptors.discard(descriptor)
            _ask(["closed"])  # The launcher's copy would keep the port open.

    def bind(self: Any, address: Any, /) -> None:
        port = _tcp_port(self, address)
        if port is None or not _link():
            real_bind(self, address)
            return
        listen_port = int(_link()[2])
        if listen_port:
            wanted = port == listen_port
        else:
            wanted = port != 0 and _would_die_of_a_taken_port(self, port, sys._getframe(1))
        if wanted and _borrow(self, address):
            socket_class.close = close
            return
        try:
            real_bind(self, address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or port not in _lent_ports:
                raise
            _ask(["closed"])  # Native code may have closed the socket, of which the launcher still has a copy.
            real_bind(self, address)
        _tried_ports.add(self.getsockname()[1])

    socket_class.bind = bind


def greet_after_fork() -> None:
    """Say what the template has imported."""
    if any(name in sys.modules for name in _LIKELY_TO_BIND):
        _ask(["imported"])


PATCHES = {
    "socket": lambda module: _patch(module.socket),
    "gevent._socket3": lambda module: _patch(module._wrefsocket),
    # A program that imports one of these is likely to bind a port, and is still loading until it has.
    **{name: lambda _: _ask(["imported"]) for name in _LIKELY_TO_BIND},
}
