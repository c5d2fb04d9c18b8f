"""`{port}` under `--listen`: choose a loopback port for a worker to bind."""

import errno
import random
import socket
from collections.abc import Container

from cpulaunch.core.model import MAX_PORT
from cpulaunch.host.sysroot import Sysroot

_LOWEST = 10000  # above most ports that a person would choose
_FEWEST = 4096
_TRIES = 200


def choose(taken: Container[int]) -> int:
    """Return a free port. The worker may bind it minutes later, so it lies below those of outgoing connections."""
    words = (Sysroot().text("/proc/sys/net/ipv4/ip_local_port_range") or "32768").split()
    end = int(words[0]) if int(words[0]) >= _LOWEST + _FEWEST else MAX_PORT
    for port in random.sample(range(_LOWEST, end), _TRIES):
        with socket.socket() as trial:
            try:
                trial.bind(("0.0.0.0", port))
            except OSError:
                continue
        if port not in taken:
            return port
    raise OSError(errno.EADDRINUSE, "no free port")
