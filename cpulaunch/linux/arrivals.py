"""Have the kernel tell of each connection to a listening socket that another process accepts from.

epoll would drop the event whenever that process is the quicker, so this uses SIGIO. Several may arrive as one.
"""

import fcntl
import os
import signal
import socket
import struct
import termios

from cpulaunch.linux import libc

_RECORD = struct.Struct("20xi104x")  # of a signalfd: the descriptor that is ready


class Arrivals:
    """A descriptor that becomes readable when a connection arrives on an announced socket."""

    def __init__(self) -> None:
        self.descriptor = libc.signalfd({signal.SIGIO})

    def take(self) -> int | None:
        """Return the descriptor of the first socket that got a connection, or None if none has."""
        try:
            descriptor: int = _RECORD.unpack(os.read(self.descriptor, _RECORD.size))[0]
        except BlockingIOError:
            return None
        return descriptor


def announce(listening: socket.socket, wanted: bool) -> None:
    """Turn a socket's SIGIO on or off. Unlike F_SETFL, the ioctl cannot undo a flag that the worker is setting."""
    if wanted:
        fcntl.fcntl(listening, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(listening, fcntl.F_SETSIG, signal.SIGIO)  # Only a chosen signal names its descriptor.
    fcntl.ioctl(listening, termios.FIOASYNC, struct.pack("i", wanted))
