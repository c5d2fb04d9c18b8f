"""The launcher's end of one template of `--preload`. hook/preload/ is the other."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable

from cpulaunch.core.model import Note
from cpulaunch.hook import protocol
from cpulaunch.jobs import preload
from cpulaunch.jobs.job import Job
from cpulaunch.jobs.settings import Settings
from cpulaunch.jobs.spawn import Start, spawn, variables_of
from cpulaunch.linux import fence, libc, signals
from cpulaunch.linux.loop import Loop
from cpulaunch.linux.signals import CallerSignals

# It stays in the launcher's process group, which a lone worker on a terminal must inherit. So it hears the keys too.
_BLOCKED = signals.SUSPENDING | {signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_FORK_TIMEOUT = 10.0
_READ_SIZE = 1 << 16


class Template:
    """A run of the user's command that the hook stops before the program, to import libraries and fork workers."""

    def __init__(self, loop: Loop, caller: CallerSignals, say: Callable[[Note], None]) -> None:
        self._loop = loop
        self._caller = caller
        self._say = say
        self._channel: socket.socket | None = None
        self.pid: int | None = None
        self.began = time.monotonic()
        self.is_ready = False
        self.warning: Note | None = None  # why it was given up

    @property
    def is_importing(self) -> bool:
        return not (self.is_ready or self.warning)

    def start(self, job: Job, start: Start, settings: Settings) -> None:
        brief = preload.brief(job, settings)
        self._channel, theirs = socket.socketpair()
        with theirs, theirs.dup() as placeholder:
            # Under --listen the channel keeps any library from taking the number of the workers' socket.
            number = protocol.LISTEN_FD if settings.serving.lent_address else placeholder.fileno()
            hook = protocol.settings_in(job.environ).replace(template_channel=number)
            start = start._replace(
                descriptors={**start.descriptors, number: theirs.fileno()},
                variables={protocol.VARIABLE: hook.encode()},
                withheld=(*start.withheld, *brief.personal),
            )
            self._variables = variables_of(job, start, pid=0)
            blocking = self._caller._replace(blocked=self._caller.blocked | _BLOCKED)
            self.pid = spawn(job._replace(fenced=False), blocking, start)
        self._channel.settimeout(_FORK_TIMEOUT)
        with contextlib.suppress(OSError):  # It has ended, which the reaper will see.
            self._channel.sendall(brief.line())
        self._loop.watch(self._channel.fileno(), self._listen)

    def _listen(self) -> None:
        assert self._channel
        self._loop.forget(self._channel.fileno())
        try:
            verdict = protocol.Record.read(self._channel.recv(_READ_SIZE))
        except (OSError, ValueError):
            return  # It has ended, which the reaper will see.
        if isinstance(verdict, protocol.Unfit):
            self.give_up(verdict.cause, verdict.remedy)
        elif isinstance(verdict, protocol.Ready):
            self.is_ready = True
            message = f"--preload has imported {', '.join(verdict.imported) or 'no library'}"
            if verdict.left:
                message += f", and not {', '.join(verdict.left)}, which the program imports only inside functions"
            is_all = verdict.imported and not verdict.left
            self._say(Note("preloaded", message, "" if is_all else "--preload-module NAME adds one"))

    def give_up(self, cause: str, remedy: str) -> None:
        self.close()
        self.warning = preload.cannot_fork(cause, remedy)
        self._say(self.warning)

    def fork(self, job: Job, start: Start) -> int:
        """Return the pid of a new worker, which is the launcher's child. Raise OSError or ValueError if none comes."""
        assert self._channel
        line, theirs = socket.socketpair()
        with line:
            with theirs:
                socket.send_fds(self._channel, [b"."], [theirs.fileno()])
            line.settimeout(_FORK_TIMEOUT)
            pid = protocol.Forked.read(line.recv(_READ_SIZE)).pid
            socket.send_fds(line, [b"."], list(start.descriptors.values()))
            line.sendall(self._order(job, start, pid).line())
        return pid

    def _order(self, job: Job, start: Start, pid: int) -> protocol.Order:
        wanted = variables_of(job, start, pid)
        return protocol.Order(
            variables={name: value for name, value in wanted.items() if value != self._variables.get(name)},
            unset=list(self._variables.keys() - wanted.keys()),
            arguments=list(job.python.arguments) if job.python else [],
            descriptors=list(start.descriptors),
            own_session=start.own_session,
            cpus=list(job.worker.cpus) if job.pinned else [],
            fence=libc.encode(fence.program(os.uname().machine)).hex() if job.fenced else "",
            blocked=sorted(self._caller.blocked),
        )

    def close(self) -> None:
        """Kill the template. It holds nothing that could be lost, and its workers do not need it."""
        if self.pid:
            signals.send(self.pid, signal.SIGKILL)
        if self._channel:
            self._loop.forget(self._channel.fileno())
            self._channel.close()
        self.pid = self._channel = None
