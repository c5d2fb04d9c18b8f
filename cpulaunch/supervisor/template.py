"""The launcher's end of one template of `--preload`. hook/preload/ is the other."""

import contextlib
import json
import os
import signal
import socket
from collections.abc import Callable, Mapping
from typing import Any

from cpulaunch.hook import protocol
from cpulaunch.jobs.job import Job
from cpulaunch.jobs.spawn import Start, spawn, variables_of
from cpulaunch.linux import fence, libc, signals
from cpulaunch.linux.loop import Loop
from cpulaunch.linux.signals import CallerSignals

# It stays in the launcher's process group, which a lone worker on a terminal must inherit. So it hears the keys too.
_UNHEARD = signals.SUSPENDING | {signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_FORK_TIMEOUT = 10.0
_READ_SIZE = 1 << 16


class Template:
    """The user's own command, which the hook stops short of the program. It sends one verdict, as a line of JSON."""

    def __init__(self, loop: Loop, caller: CallerSignals, on_verdict: Callable[[dict[str, Any]], None]) -> None:
        self._loop = loop
        self._caller = caller
        self._on_verdict = on_verdict
        self._heard = b""

    def start(self, job: Job, start: Start, brief: Mapping[str, Any], listens: bool) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs, theirs.dup() as placeholder:
            # Under --listen the channel keeps any library from taking the number of the workers' socket.
            number = protocol.LISTEN_FD if listens else placeholder.fileno()
            hook = protocol.settings_in(job.environ).replace(template_channel=number)
            start = start._replace(
                descriptors={**start.descriptors, number: theirs.fileno()},
                variables={protocol.VARIABLE: hook.encode()},
                withheld=(*start.withheld, *brief["personal"]),
            )
            self._variables = variables_of(job, start, pid=0)
            deaf = self._caller._replace(blocked=self._caller.blocked | _UNHEARD)
            self.pid = spawn(job._replace(fenced=False), deaf, start)
        self._channel.settimeout(_FORK_TIMEOUT)
        with contextlib.suppress(OSError):  # It has ended, which the reaper will see.
            self._channel.sendall(json.dumps(brief).encode() + b"\n")
        self._loop.watch(self._channel.fileno(), self._listen)

    def _listen(self) -> None:
        try:
            data = self._channel.recv(_READ_SIZE)
        except OSError:
            data = b""
        self._heard += data
        if not data or data.endswith(b"\n"):
            self._loop.forget(self._channel.fileno())
        if data.endswith(b"\n"):
            self._on_verdict(json.loads(self._heard))

    def fork(self, job: Job, start: Start) -> int:
        """Return the pid of a new worker, which is the launcher's child. Raise OSError if none comes."""
        line, theirs = socket.socketpair()
        with line:
            with theirs:
                socket.send_fds(self._channel, [b"."], [theirs.fileno()])
            line.settimeout(_FORK_TIMEOUT)
            greeting = line.recv(_READ_SIZE)
            if not greeting:
                raise ConnectionError
            pid = int(greeting)
            socket.send_fds(line, [b"."], list(start.descriptors.values()))
            line.sendall(json.dumps(self._order(job, start, pid)).encode())
        return pid

    def _order(self, job: Job, start: Start, pid: int) -> dict[str, Any]:
        """Variables go as differences, so that what a shim or a library has set in the template stays."""
        wanted = variables_of(job, start, pid)
        names = wanted.keys() | self._variables.keys()
        return {
            "variables": {name: wanted.get(name) for name in names if wanted.get(name) != self._variables.get(name)},
            "arguments": job.python.arguments if job.python else (),
            "descriptors": list(start.descriptors),
            "own_session": start.own_session,
            "cpus": list(job.worker.cpus) if job.pinned else None,
            "fence": libc.encode(fence.program(os.uname().machine)).hex() if job.fenced else None,
            "blocked": sorted(self._caller.blocked),
        }

    def close(self, *, is_reaped: bool = False) -> None:
        """It holds nothing that could be lost, and its workers do not need it."""
        if not is_reaped:
            signals.send(self.pid, signal.SIGKILL)
        self._loop.forget(self._channel.fileno())
        self._channel.close()
