"""`--notify`: one worker's NOTIFY_SOCKET, as systemd defines it."""

import os
import socket
import struct
from collections.abc import Callable

from cpulaunch.linux.loop import Loop

VARIABLE = "NOTIFY_SOCKET"

_CREDENTIALS = struct.Struct("iII")
_MESSAGE_LIMIT = 4096


class NotifySocket:
    """Waits for READY=1. Anyone can write to it, so another user's process counts only if it `is_in_worker`."""

    def __init__(self, loop: Loop, is_in_worker: Callable[[int], bool]) -> None:
        self._loop = loop
        self._is_in_worker = is_in_worker
        self.is_ready = False
        self.address = f"@cpulaunch-notify/{os.urandom(8).hex()}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.bind(self.address.replace("@", "\0"))
        loop.watch(self._socket.fileno(), self._receive)

    def _receive(self) -> None:
        # With no room for them, the kernel closes any descriptors that come along, as systemd-notify waits for.
        text, extras, _, _ = self._socket.recvmsg(_MESSAGE_LIMIT, socket.CMSG_SPACE(_CREDENTIALS.size))
        if b"READY=1" in text.split(b"\n"):
            pid, user, _ = _CREDENTIALS.unpack(extras[0][2])
            self.is_ready |= user in (0, os.geteuid()) or self._is_in_worker(pid)

    def close(self) -> None:
        self._loop.forget(self._socket.fileno())
        self._socket.close()
