"""`--mirror`: renew the copies before a launch or a change begins, and keep other launches from removing them."""

import contextlib
import fcntl
import gc
import json
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterable
from typing import BinaryIO, NoReturn

from cpulaunch.console import Console
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.errors import CpulaunchError
from cpulaunch.hook.cache import private_folder
from cpulaunch.jobs import mirroring
from cpulaunch.jobs.job import Job, Prepared
from cpulaunch.jobs.python_hook import cache_folder
from cpulaunch.linux import libc
from cpulaunch.linux.loop import Loop
from cpulaunch.supervisor.mirror import copying
from cpulaunch.supervisor.mirror.copying import Copy

_LONGEST_MESSAGE = 1 << 16
_LOOK_INTERVAL = 3.0

Say = Callable[[str], None]
Work = Callable[[str, Say], None]  # given the folder of the copies


class Mirror:
    """Keeps the copies up to date. A child does the copying, so that the loop goes on."""

    def __init__(self, prepared: Prepared, loop: Loop, console: Console) -> None:
        self._paths = prepared.settings.environment.mirror
        self._environ = prepared.jobs[0].environ
        logging = prepared.settings.logging
        self._shows_bar = not logging.quiet and logging.log_format == "text" and os.isatty(2)
        self._loop = loop
        self._console = console
        self._in_use: dict[str, tuple[Copy, BinaryIO]] = {}
        self._written: set[mirroring.Source] = set()
        self._next_look = 0.0
        self._purpose: object = None
        self._is_copying = False
        self._failure: CpulaunchError | None = None

    def is_renewed_for(self, purpose: object, plan: Callable[[], Prepared], folder: str, say: Say) -> bool:
        """Begin copying for a new `purpose`, with paths from `folder`. Return whether that is done, or raise."""
        if not self._is_copying and purpose is not self._purpose:
            self._purpose, self._failure = purpose, None
            if copies := self._copies(plan().started.values(), folder):
                self._begin(lambda cache, tell: copying.renew(cache, copies, tell, self._shows_bar), copies, say)
        if self._failure and not self._is_copying:
            raise self._failure
        return not self._is_copying

    def keep_only(self, plan: Prepared) -> None:
        """Once a change is over, remove the copies of the release that has lost, be that the old one or the new."""
        with contextlib.suppress(CpulaunchError):  # The weights are gone, or the cache is.
            wanted = {copy.path for copy in self._copies(plan.started.values(), "")}
            if self._in_use.keys() - wanted and not self._is_copying:
                self._mark(copy for copy, _ in self._in_use.values() if copy.path in wanted)
                self._begin(lambda cache, _: copying.remove_unused(cache, wanted), [], self._console.say)

    def warn_if_lacking(self, job: Job) -> None:
        """Warn if a restarted worker has no copy of some file, since a restart does not wait for one."""
        with contextlib.suppress(CpulaunchError):  # The worker will find that its weights are gone.
            self._warn_of_lacking(self._copies([job], ""))

    def _warn_of_lacking(self, copies: Iterable[Copy]) -> None:
        for path in dict.fromkeys(copy.source.path for copy in copies if not os.path.exists(copy.path)):
            message = f"--mirror has no copy of {path!r} as it is now, so new workers map that file itself"
            self._console.warn(f"{message}; run `cpulaunch reload` once it has stopped changing", "not-mirrored")

    def warn_of_writes(self, now: float) -> None:
        """Warn of a source that has been written to, since workers that map its copy do not see that."""
        if now < self._next_look:
            return
        self._next_look = now + _LOOK_INTERVAL
        for source in {copy.source for copy, _ in self._in_use.values()} - self._written:
            with contextlib.suppress(OSError):
                if mirroring.was_written(source):
                    self._written.add(source)
                    message = f"{source.path!r} was written to, and workers that map a copy of it do not see that"
                    self._console.warn(
                        f"{message}; run `cpulaunch reload`, or leave it out of --mirror", "not-mirrored"
                    )

    def _copies(self, jobs: Iterable[Job], folder: str) -> list[Copy]:
        cpus: dict[int, CpuSet] = {}
        for job in jobs:
            if job.node is not None:
                cpus[job.node] = cpus.get(job.node, CpuSet()) | job.worker.cpus
        sources = mirroring.sources((os.path.join(folder, path) for path in self._paths if cpus), self._environ)
        return [
            Copy(source, node, cpus[node], os.path.join(mirroring.node_folder(self._environ, node), source.name))
            for node in sorted(cpus)
            for source in sources
        ]

    def _unusable(self, error: OSError) -> CpulaunchError:
        message = f"--mirror cannot keep copies in {cache_folder(self._environ)}: {error.strerror}"
        return CpulaunchError(message, copying.ELSEWHERE)

    def _begin(self, work: Work, copies: list[Copy], say: Say) -> None:
        """Fork a child for the `work`. The folder stays locked until the new copies are marked as in use."""
        try:
            folder = private_folder(cache_folder(self._environ), mirroring.FOLDER)
            lock = os.open(os.path.join(folder, "lock"), os.O_RDWR | os.O_CREAT, 0o600)
            channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                if not os.fork():
                    self._work_and_exit(work, folder, lock, theirs)
        except OSError as error:
            raise self._unusable(error) from None
        self._is_copying = True
        self._failure = CpulaunchError("the process that copies for --mirror was killed", "check the memory limit")

        def hear() -> None:
            kind, *texts = json.loads(channel.recv(_LONGEST_MESSAGE) or '["ended"]')
            if kind == "say":
                say(texts[0])
            elif kind == "outcome":
                self._failure = CpulaunchError(*texts) if texts else None
            else:
                self._loop.forget(channel.fileno())
                channel.close()
                self._mark([*(copy for copy, _ in self._in_use.values()), *copies])
                fcntl.flock(lock, fcntl.LOCK_UN)
                os.close(lock)
                self._is_copying = False
                self._warn_of_lacking([] if self._failure else copies)

        self._loop.watch(channel.fileno(), hear)

    def _mark(self, copies: Iterable[Copy]) -> None:
        marked: dict[str, tuple[Copy, BinaryIO]] = {}
        for path, copy in {copy.path: copy for copy in copies}.items():
            with contextlib.suppress(OSError):  # It could not be made, which is reported.
                marked[path] = copy, open(path, "rb")  # noqa: SIM115
                fcntl.flock(marked[path][1], fcntl.LOCK_SH | fcntl.LOCK_NB)
        for _, file in self._in_use.values():
            file.close()
        self._in_use = marked

    def _work_and_exit(self, work: Work, folder: str, lock: int, channel: socket.socket) -> NoReturn:
        def send(*message: str) -> None:
            channel.send(json.dumps(message).encode())

        try:
            _leave_the_launcher(kept=(lock, channel.fileno()))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                send("say", f"waiting for another launch that copies into {folder}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            work(folder, lambda line: send("say", line))
            send("outcome")
        except (OSError, CpulaunchError) as error:
            failure = self._unusable(error) if isinstance(error, OSError) else error
            send("outcome", failure.message, failure.hint)
        finally:
            os._exit(0)


def _leave_the_launcher(kept: tuple[int, int]) -> None:
    """In the child, close the launcher's ports and pipes, and arrange to clean up at a TERM."""
    gc.disable()  # An object of the launcher's could close a number that has been used again.
    low, high = sorted(kept)
    for first, end in (3, low), (low + 1, high), (high + 1, os.sysconf("SC_OPEN_MAX")):
        os.closerange(first, end)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    libc.die_with_parent(signal.SIGTERM)
