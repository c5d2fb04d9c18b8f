"""The control socket of a running launch, and its client: one line of JSON each way.

The socket is in the abstract namespace, so it needs no writable file system and leaves nothing behind. While a change
is under way the launch sends a line of progress each second, so that the client can tell a slow model from a suspended
launch.
"""

import contextlib
import json
import os
import re
import socket
import struct
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cpulaunch.errors import CpulaunchError, ProgramError, UsageError
from cpulaunch.host import processes
from cpulaunch.linux.loop import EVENT_READ, Loop, is_ready

Message = dict[str, Any]

_MAX_CLIENTS = 8
_REQUEST_LIMIT = 32_000  # The kernel delivers this much in one piece.
_REPLY_TIMEOUT = 1.0
_SILENCE_LIMIT = 5.0
_PROBE_PATIENCE, _PROBE_INTERVAL = 1.0, 0.05


def _name_prefix() -> str:
    """Return the start of a socket's name. It has the PID namespace, since containers may share their network."""
    return f"cpulaunch/{processes.pid_namespace()}/"


def _peer(connection: socket.socket) -> tuple[int, int]:
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


class Client:
    """The connection of a command, such as `reload`, that waits for its answer."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def has_left(self) -> bool:
        """Return whether the client has hung up. It sends only one request, so anything more to read means that."""
        left = is_ready(self._connection.fileno(), EVENT_READ)
        if left:
            self._connection.close()
        return left

    def send_progress(self, progress: str = "") -> None:
        with contextlib.suppress(OSError):  # It has left, and the change goes on without it.
            self._connection.send(json.dumps({"progress": progress}).encode() + b"\n", socket.MSG_DONTWAIT)

    def answer(self, message: Message) -> None:
        with self._connection, contextlib.suppress(OSError):
            self._connection.settimeout(_REPLY_TIMEOUT)
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def refuse(self, error: CpulaunchError, output: Sequence[str] = ()) -> None:
        failed = not isinstance(error, UsageError)
        self.answer({"error": error.message, "hint": error.hint, "failed": failed, "output": "\n".join(output)})


class Server:
    """Takes requests from the same user and from root. `handle` may answer later."""

    def __init__(self, loop: Loop, handle: Callable[[Message, Client], None]) -> None:
        self._loop = loop
        self._handle = handle
        self._unread: list[socket.socket] = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        # The random part keeps anyone from taking the name first.
        self._socket.bind(f"\0{_name_prefix()}{os.getpid()}/{os.urandom(6).hex()}")
        self._socket.listen(socket.SOMAXCONN)
        loop.watch(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError:
            return
        if _peer(connection)[1] not in (0, os.geteuid()):
            Client(connection).refuse(UsageError("that launch belongs to another user", "run as that user or as root"))
            return
        if len(self._unread) >= _MAX_CLIENTS:
            self._loop.forget(self._unread[0].fileno())
            self._unread.pop(0).close()
        self._unread.append(connection)
        self._loop.watch(connection.fileno(), partial(self._receive, connection))

    def _receive(self, connection: socket.socket) -> None:
        self._loop.forget(connection.fileno())
        self._unread.remove(connection)
        try:
            request = json.loads(connection.recv(_REQUEST_LIMIT))
        except (OSError, ValueError, RecursionError):
            request = None
        self._handle(request if isinstance(request, dict) else {}, Client(connection))


def variables_in(request: Message) -> tuple[tuple[str, str], ...] | None:
    """Return the variables that a request sets, or None if they are malformed."""
    env = request.get("env", {})
    if not isinstance(env, dict) or not all(isinstance(value, str) for value in env.values()):
        return None
    is_valid = all(name and "=" not in name and "\0" not in name + value for name, value in env.items())
    return tuple(env.items()) if is_valid else None


def launches() -> dict[int, str]:
    """Return the socket name of each launch in this PID and network namespace, by the launcher's pid."""
    table = processes.read(os.getpid(), "net/unix").decode(errors="replace")
    found = set(re.findall(rf" @({_name_prefix()}([0-9]+)/[0-9a-f]+)$", table, re.MULTILINE))
    return {int(pid): name for name, pid in found if _listener_of(name) == int(pid)}


def _listener_of(name: str) -> int | None:
    """Return the pid that listens on a name, from the kernel, since anyone can take any name."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as one:
        one.connect(f"\0{name}")
        return _peer(one)[0]
    return None


def ask(
    pid: int, request: Message, timeout: float = _SILENCE_LIMIT, progress: Callable[[str], None] | None = None
) -> Message:
    """Send a request to a launch and wait for its answer, for as long as it is never silent for `timeout`."""
    name = launches().get(pid)
    if name is None:
        raise UsageError(f"process {pid} is not a supervised launch", "`cpulaunch ps` lists those that are")
    if len(json.dumps(request)) > _REQUEST_LIMIT:
        raise UsageError(f"the variables take over {_REQUEST_LIMIT:,} bytes", "pass the name of a file instead")
    has_begun = False
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
            connection.settimeout(timeout)
            connection.connect(f"\0{name}")
            if _peer(connection)[0] != pid:
                raise ConnectionError
            with contextlib.suppress(BrokenPipeError):  # A refusal may come before the request is sent.
                connection.sendall(json.dumps(request).encode())
            answer: Message = json.loads(lines.readline())
            while "progress" in answer:
                has_begun = True
                if progress and answer["progress"]:
                    progress(answer["progress"])
                answer = json.loads(lines.readline())
    except (OSError, ValueError):
        outcome = (
            "the change that it has begun will continue if it is resumed" if has_begun else "the request is withdrawn"
        )
        message = f"launch {pid} does not answer, so it is suspended or has ended"
        raise CpulaunchError(message, f"{outcome}; continue it with fg or kill -CONT, or see its output") from None
    if answer.get("failed"):
        raise ProgramError(answer["error"], answer["hint"], answer.get("output", ""))
    if "error" in answer:
        raise UsageError(answer["error"], answer.get("hint", ""))
    return answer


def who_serves(pid: int) -> Message:
    """Ask for a launch's status, and give it a moment if it has to probe its workers' ports first."""
    deadline = time.monotonic() + _PROBE_PATIENCE
    while not (status := ask(pid, {"ask": "status", "probe": True})).get("settled") and time.monotonic() < deadline:
        time.sleep(_PROBE_INTERVAL)
    return status
