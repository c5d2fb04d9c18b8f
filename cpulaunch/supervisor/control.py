"""The control socket of a running launch, and its client: one line of JSON each way.

The socket is in the abstract namespace, so it needs no writable file system and leaves nothing behind.
"""

import contextlib
import json
import os
import re
import socket
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.host import processes
from cpulaunch.linux.loop import Loop

Message = dict[str, Any]
Reply = Callable[[Message], None]

_MAX_CLIENTS = 8
_REQUEST_LIMIT = 4096
_REPLY_TIMEOUT = 1.0


def _name_prefix() -> str:
    """Containers that share a network namespace each have their own PID 1, so the name tells them apart."""
    try:
        return f"cpulaunch/{os.stat('/proc/self/ns/pid').st_ino}/"
    except OSError:
        return "cpulaunch/0/"


def _peer(connection: socket.socket) -> tuple[int, int]:
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


class Server:
    """Takes requests from the same user and from root. `handle` may reply later."""

    def __init__(self, loop: Loop, handle: Callable[[Message, Reply], None]) -> None:
        self._loop = loop
        self._handle = handle
        self._unheard: list[socket.socket] = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        # The random part keeps anyone from taking the name first.
        self._socket.bind(f"\0{_name_prefix()}{os.getpid()}/{os.urandom(6).hex()}")
        self._socket.listen()
        loop.watch(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError:
            return
        if _peer(connection)[1] not in (0, os.geteuid()):
            _reply(connection, {"error": "that launch belongs to another user", "hint": "run as that user or as root"})
            return
        if len(self._unheard) >= _MAX_CLIENTS:
            self._loop.forget(self._unheard[0].fileno())
            self._unheard.pop(0).close()
        self._unheard.append(connection)
        self._loop.watch(connection.fileno(), partial(self._receive, connection))

    def _receive(self, connection: socket.socket) -> None:
        self._loop.forget(connection.fileno())
        self._unheard.remove(connection)
        try:
            request = json.loads(connection.recv(_REQUEST_LIMIT))
        except (OSError, ValueError, RecursionError):
            request = None
        self._handle(request if isinstance(request, dict) else {}, partial(_reply, connection))


def _reply(connection: socket.socket, message: Message) -> None:
    with connection, contextlib.suppress(OSError):
        connection.settimeout(_REPLY_TIMEOUT)
        connection.sendall(json.dumps(message).encode() + b"\n")


def launches() -> dict[int, str]:
    """Return the socket name of each launch in this PID and network namespace, by the launcher's pid."""
    table = processes.read(os.getpid(), "net/unix").decode(errors="replace")
    found = re.findall(rf" @({_name_prefix()}([0-9]+)/[0-9a-f]+)$", table, re.MULTILINE)
    return {int(pid): name for name, pid in found}


def ask(pid: int, request: Message, timeout: float | None = None) -> Message:
    """Send a request to a launch and wait for its answer."""
    name = launches().get(pid)
    if name is None:
        raise UsageError(f"process {pid} is not a supervised launch", "`cpulaunch ps` lists those that are")
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answers:
            connection.settimeout(timeout)
            connection.connect(f"\0{name}")
            if _peer(connection)[0] != pid:
                raise CpulaunchError(f"another process answers in the name of launch {pid}", "check who started it")
            with contextlib.suppress(BrokenPipeError):  # A refusal may come before the request is sent.
                connection.sendall(json.dumps(request).encode())
            answer: Message = json.loads(answers.readline())
    except (OSError, ValueError):
        raise CpulaunchError(f"launch {pid} did not answer", "it has ended or is suspended; see its output") from None
    if "error" in answer:
        kind = CpulaunchError if answer.get("failed") else UsageError
        raise kind(answer["error"], answer.get("hint", ""))
    return answer
