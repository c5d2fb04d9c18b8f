"""Carry workers' output to the console and to log files, in whole lines and bounded memory."""

import contextlib
import os
from collections.abc import Iterable
from functools import partial

from cpulaunch.console import Console
from cpulaunch.core.supervision import SlotId
from cpulaunch.errors import UsageError
from cpulaunch.jobs.settings import Logging
from cpulaunch.linux.loop import Loop
from cpulaunch.supervisor.output.sink import Sink

_READ_SIZE = 1 << 16
_MAX_PIPE_SIZE = 1 << 20
# An unfinished line is held until it is this long, or until all of them together reach the second limit.
_LINE_LIMIT = 1 << 20
_ALL_LINES_LIMIT = 8 << 20
_TAIL_SIZE, _LAST_LINES = 2048, 10


class _Stream:
    """The reading end of a worker's stdout or stderr."""

    def __init__(self, descriptor: int, slot: SlotId, rank: int, sink: Sink, interactive: bool) -> None:
        self.descriptor = descriptor
        self.slot = slot
        self.rank = rank
        self.sink = sink
        self.interactive = interactive  # a prompt ends in no newline, and must still be seen
        self.held = bytearray()


class Output:
    """The launcher's stdout and stderr, and with --prefix or --log-dir, the workers' too."""

    def __init__(self, loop: Loop, settings: Logging) -> None:
        self._loop = loop
        self._settings = settings
        self._stderr = Sink(loop, 2)
        # One queue for one destination, or `2>&1` would cut lines in two.
        self._stdout = self._stderr if os.path.sameopenfile(1, 2) else Sink(loop, 1)
        self._streams: set[_Stream] = set()
        self._paused: set[_Stream] = set()
        self._log_folder = os.path.abspath(settings.log_dir) if settings.log_dir else ""  # A reload may move away.
        self._logs: dict[int, int] = {}
        self._tails: dict[SlotId, bytes] = {}
        self._complaints: set[str] = set()
        self.console = Console(settings.quiet, settings.log_format, self._stderr.write_message)

    def open_logs(self, ranks: Iterable[int]) -> None:
        """Open the log files before any worker starts, so that a bad folder is a refusal."""
        folder = self._settings.log_dir
        if folder is None:
            return
        try:
            os.makedirs(self._log_folder, exist_ok=True)
            for rank in set(ranks) - self._logs.keys():
                self._logs[rank] = self._open_log(rank)
        except OSError as error:
            message = f"--log-dir: cannot write {error.filename!r}: {error.strerror}"
            raise UsageError(message, "name a folder that is writable") from None

    def _log_path(self, rank: int) -> str:
        return os.path.join(self._log_folder, f"{self._settings.log_file_prefix}-{rank}.log")

    def _open_log(self, rank: int) -> int:
        return os.open(self._log_path(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)

    def _follow_rotation(self, rank: int) -> None:
        """If the file has been renamed or deleted, go on in a new one of its name."""
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self._log_path(rank)), os.fstat(self._logs[rank])):
                return
        try:
            replacement = self._open_log(rank)
        except OSError as error:
            self._complain("rotation", f"cannot open {error.filename!r} anew ({error.strerror}); the old file goes on")
            return
        os.close(self._logs[rank])
        self._logs[rank] = replacement

    def connect(self, slot: SlotId, rank: int, interactive: bool, descriptors: dict[int, int]) -> None:
        """Add a new worker's stdout and stderr to `descriptors`. The caller closes them after the spawn."""
        if not self._settings.captures_output:
            return
        self._tails[slot] = b""
        for target, sink in (1, self._stdout), (2, self._stderr):
            reader, descriptors[target] = os.pipe()
            os.set_blocking(reader, False)
            stream = _Stream(reader, slot, rank, sink, interactive)
            self._streams.add(stream)
            self._paused.add(stream)
        self.resume()

    def resume(self) -> None:
        """Read again from the streams whose destination has room."""
        for stream in [stream for stream in self._paused if not stream.sink.full]:
            self._paused.remove(stream)
            self._loop.watch(stream.descriptor, partial(self._on_readable, stream))

    def _on_readable(self, stream: _Stream) -> None:
        if stream.sink.full:
            self._loop.forget(stream.descriptor)
            self._paused.add(stream)
        else:
            self._read(stream)

    def _read(self, stream: _Stream) -> bool:
        try:
            data = os.read(stream.descriptor, _READ_SIZE)
        except BlockingIOError:
            return False
        if not data:
            self._close(stream)
            return False
        stream.held += data
        newline = data.rfind(b"\n")
        if newline >= 0:
            self._pass_on(stream, len(stream.held) - len(data) + newline + 1)
        if stream.interactive or len(stream.held) >= min(_LINE_LIMIT, _ALL_LINES_LIMIT // len(self._streams)):
            self._pass_on(stream, len(stream.held))
        return True

    def _close(self, stream: _Stream) -> None:
        self._pass_on(stream, len(stream.held))
        self._loop.forget(stream.descriptor)
        os.close(stream.descriptor)
        self._streams.remove(stream)
        self._paused.discard(stream)

    def _pass_on(self, stream: _Stream, size: int) -> None:
        data = bytes(stream.held[:size])
        del stream.held[:size]
        self._log(stream.rank, data)
        if stream.slot in self._tails:
            self._tails[stream.slot] = (self._tails[stream.slot] + data[-_TAIL_SIZE:])[-_TAIL_SIZE:]
        prefix = b"[%d] " % stream.rank if self._settings.prefix else b""
        stream.sink.write(data, stream, prefix)
        error = stream.sink.error
        if error and not isinstance(error, BrokenPipeError):
            self._complain("console", f"cannot show the workers' output ({error.strerror}); they keep running")

    def _log(self, rank: int, data: bytes) -> None:
        if not data or rank not in self._logs:
            return
        try:
            self._follow_rotation(rank)
            while data:
                data = data[os.write(self._logs[rank], data) :]
        except OSError as error:
            lost = f"cannot write the logs in {self._settings.log_dir} ({error.strerror})"
            self._complain("log", f"{lost}; the workers keep running, and logging resumes when there is room")

    def _complain(self, subject: str, message: str) -> None:
        if subject not in self._complaints:
            self._complaints.add(subject)
            self.console.warn(message)

    def collect(self, slot: SlotId) -> None:
        """Read what a worker wrote last, so that it comes before the report of its end."""
        for stream in [stream for stream in self._streams if stream.slot == slot and not stream.sink.full]:
            self._read(stream)

    def last_lines(self, slot: SlotId) -> list[str]:
        """Return the end of a worker's output, if that passes through the launcher."""
        return self._tails.get(slot, b"").decode(errors="replace").splitlines()[-_LAST_LINES:]

    def forget_last_lines(self, slot: SlotId) -> None:
        self._tails.pop(slot, None)

    def finish(self) -> None:
        """Empty and close every pipe, whoever still holds its other end."""
        for stream in list(self._streams):
            reads_left = _MAX_PIPE_SIZE // _READ_SIZE
            while reads_left and self._read(stream):
                reads_left -= 1
            if stream in self._streams:
                self._close(stream)

    @property
    def reader_left(self) -> bool:
        """Whether the workers' output goes to a pipe that its reader has closed."""
        sinks = self._stdout, self._stderr
        return self._settings.captures_output and any(isinstance(sink.error, BrokenPipeError) for sink in sinks)

    @property
    def backlog(self) -> int:
        return sum(len(sink.pending) for sink in {self._stdout, self._stderr})

    @property
    def last_progress(self) -> float:
        return max(self._stdout.last_progress, self._stderr.last_progress)
