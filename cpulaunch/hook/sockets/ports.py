"""When a server binds its port, put a socket of the launcher's in the place of its own."""

from __future__ import annotations

import _socket
import errno
import os
import sys

from .. import protocol, worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Iterator

# The HTTP servers whose port is shared with no flag. Flask and wsgiref bind through http.server.
SERVERS = "uvicorn", "http.server", "aiohttp", "hypercorn", "gunicorn", "waitress", "tornado", "gevent"
# Their port is shared too, but it opens before the model has loaded, and so does not show that a worker serves.
METRICS_SERVERS = ("prometheus_client",)
_NOT_FOR_CLIENTS = ("gunicorn.ctl",)  # its control socket
_SKIPPED_CALLERS = "asyncio", "socket", __name__.partition(".")[0]  # The hook wraps some calls itself.
_HTTP_SERVER_CLASSES = "HTTPServer", "BaseHTTPRequestHandler"
_ANSWER_TIMEOUT = 30.0
_DESCRIPTOR_SIZE = 4

_lent_ports: set[int] = set()
_lent_descriptors: set[int] = set()


def _callers(frame: FrameType | None) -> Iterator[str]:
    """Yield the package of each frame, from the innermost."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        package = module if module.startswith(_NOT_FOR_CLIENTS) else module.partition(".")[0]
        if package == "socketserver" and _speaks_http(frame.f_locals.get("self")):
            yield "http.server"
        elif package not in _SKIPPED_CALLERS:
            yield package
        frame = frame.f_back


def _speaks_http(server: Any) -> bool:
    """Tell whether a socketserver speaks HTTP, by its own class or by that of its handler."""
    handler = getattr(server, "RequestHandlerClass", None)
    classes = *type(server).__mro__, *getattr(getattr(handler, "func", handler), "__mro__", ())
    return any(one.__name__ in _HTTP_SERVER_CLASSES for one in classes)


def _is_to_be_shared(sock: Any, port: int, callers: list[str], is_for_metrics: bool) -> bool:
    if worker.settings.has_named_address and not is_for_metrics:
        return port == worker.settings.listen_port != 0
    is_wanted = _is_listed(callers) or is_for_metrics
    return port != 0 and not sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEPORT) and is_wanted


def _is_listed(callers: list[str]) -> bool:
    return _is_first_python() and any(one in SERVERS for one in callers[:1])


def _is_first_python() -> bool:
    return os.getpid() == worker.settings.first_python


def _shared_path(name: Any, frame: FrameType) -> str | None:
    """Return the absolute path, if a Unix socket of that name is shared."""
    settings = worker.settings
    if not settings.launcher or (settings.has_named_address and not settings.listen_path):
        return None
    if not isinstance(name, (str, bytes, os.PathLike)) or os.fsdecode(name)[:1] in ("", "\0"):
        return None
    if not (settings.listen_path or _is_listed([next(_callers(frame), "")])):
        return None
    path = os.path.abspath(os.fsdecode(name))
    return path if settings.listen_path in ("", path) else None


def _is_mergeable(frame: FrameType | None) -> bool:
    """Tell whether the launcher can merge this metrics port: not with TLS, and not if multiprocess mode does it."""
    while frame:
        if frame.f_globals.get("__name__") == "prometheus_client.exposition" and frame.f_locals.get("certfile"):
            return False
        frame = frame.f_back
    return not (os.environ.get("PROMETHEUS_MULTIPROC_DIR") or os.environ.get("prometheus_multiproc_dir"))  # noqa: SIM112


def _ask(message: protocol.Record, offered: int | None = None) -> int | None:
    """Send the launcher a message, and return the descriptor that it answers with, if any."""
    rights = []
    if offered is not None:
        rights.append((_socket.SOL_SOCKET, _socket.SCM_RIGHTS, offered.to_bytes(_DESCRIPTOR_SIZE, sys.byteorder)))
    channel = _socket.socket(_socket.AF_UNIX)
    try:
        channel.settimeout(_ANSWER_TIMEOUT)
        channel.connect(f"\0{worker.settings.launcher}")
        channel.sendmsg([message.encode().encode()], rights)
        answer = channel.recvmsg(1, _socket.CMSG_SPACE(_DESCRIPTOR_SIZE), _socket.MSG_CMSG_CLOEXEC)[1]
    except OSError as error:
        if offered is not None:
            worker.warn(f"cannot reach the launcher for a socket ({error}); the worker binds its port by itself")
        return None
    finally:
        channel.close()
    return int.from_bytes(answer[0][2][:_DESCRIPTOR_SIZE], sys.byteorder) if answer else None


def _borrow(sock: Any, address: tuple[Any, ...], is_for_metrics: bool) -> bool:
    """Make `sock` the launcher's socket for `address`, and return whether the launcher had one."""
    try:
        found = _socket.getaddrinfo(address[0] or None, address[1], sock.family, sock.type, 0, _socket.AI_PASSIVE)
    except (OSError, TypeError, UnicodeError):
        return False  # The real `bind` has the error that the program expects.
    descriptor = sock.fileno()
    resolved = [*found[0][4][:2], *(address[2:] if len(address) == 4 else found[0][4][2:])]
    request = protocol.Bind(secret=worker.settings.secret, address=resolved, is_for_metrics=is_for_metrics)
    request = request.replace(is_mergeable=is_for_metrics and _is_mergeable(sys._getframe()))
    lent = _ask(request, descriptor)
    if lent is None:
        return False
    worker.replace_descriptor(descriptor, lent)
    family = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_DOMAIN)
    if family != sock.family:  # Under --listen it may be IPv6, whose addresses an IPv4 object would cut short.
        timeout, blocking = sock.gettimeout(), os.get_blocking(descriptor)
        _socket.socket.__init__(sock, family, sock.type, sock.proto, descriptor)
        sock.settimeout(timeout)
        os.set_blocking(descriptor, blocking)
    _lent_descriptors.add(descriptor)
    _lent_ports.add(address[1])
    return True


def _connect_to_this_worker(sock: Any, address: tuple[Any, ...]) -> bool:
    """Connect `sock` to this worker and no other, and return whether that worked. Gradio, for one, calls itself."""
    host = "127.0.0.1" if (address[0], sock.family) == ("localhost", _socket.AF_INET) else str(address[0])
    connected = _ask(protocol.Connect(secret=worker.settings.secret, host=host, port=address[1]))
    if connected is not None:
        worker.replace_descriptor(sock.fileno(), connected)
    return connected is not None


def _tcp_port(sock: Any, address: Any) -> int | None:
    is_tcp = sock.family in (_socket.AF_INET, _socket.AF_INET6) and sock.type == _socket.SOCK_STREAM
    if is_tcp and isinstance(address, tuple) and len(address) >= 2 and isinstance(address[1], int):
        return address[1] if 0 <= address[1] <= 0xFFFF else None
    return None


def _patch(socket_class: Any) -> None:
    real_bind, real_close, real_connect = socket_class.bind, socket_class.close, socket_class.connect

    def connect(self: Any, address: Any, /) -> None:
        is_own = _tcp_port(self, address) in _lent_ports and _is_first_python()
        if not (is_own and _connect_to_this_worker(self, address)):
            real_connect(self, address)

    def close(self: Any) -> None:
        descriptor = self.fileno()
        real_close(self)
        if descriptor in _lent_descriptors:
            _lent_descriptors.discard(descriptor)
            _ask(protocol.Closed(secret=worker.settings.secret))

    def bind(self: Any, address: Any, /) -> None:
        is_unix = self.family == _socket.AF_UNIX and self.type == _socket.SOCK_STREAM
        path = _shared_path(address, sys._getframe(1)) if is_unix else None
        if path:
            from . import unix_sockets

            unix_sockets.bind(self, path, lambda: real_bind(self, address), _ask)
            return
        port = _tcp_port(self, address)
        if port is None or not worker.settings.launcher:
            real_bind(self, address)
            return
        callers = list(_callers(sys._getframe(1)))
        is_for_metrics = any(one in METRICS_SERVERS for one in callers)
        if _is_to_be_shared(self, port, callers, is_for_metrics) and _borrow(self, address, is_for_metrics):
            socket_class.close, socket_class.connect = close, connect
            return
        try:
            real_bind(self, address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or port not in _lent_ports:
                raise
            _ask(protocol.Closed(secret=worker.settings.secret))  # Native code may have closed it unseen.
            real_bind(self, address)

    socket_class.bind = bind


class _Remove:
    """An `os.remove` or `os.unlink` that spares shared sockets. Unlike a function, it never binds as a method."""

    def __init__(self, name: str) -> None:
        self.__wrapped__ = getattr(os, name)
        self.__name__ = self.__qualname__ = name
        self.__module__, self.__doc__ = "os", self.__wrapped__.__doc__

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, path: Any, *, dir_fd: int | None = None) -> None:
        shared = _shared_path(path, sys._getframe(1)) if dir_fd is None else None
        if shared:
            from . import unix_sockets

            unix_sockets.remove_unless_live(shared, lambda: self.__wrapped__(path))
        else:
            self.__wrapped__(path, dir_fd=dir_fd)


def _patch_socket(module: Any) -> None:
    _patch(module.socket)
    for name in "remove", "unlink":
        setattr(os, name, _Remove(name))
        os.supports_dir_fd.add(getattr(os, name))


PATCHES = {"socket": _patch_socket, "gevent._socket3": lambda module: _patch(module._wrefsocket)}
