"""Carry workers' output to the console and to log files, in whole lines and bounded memory."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable
from functools import partial
from math import inf

from cpulaunch.console import Console
from cpulaunch.core.supervision import SlotId
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.jobs.settings import Logging
from cpulaunch.linux.loop import Loop
from cpulaunch.supervisor.output.lines import Lines
from cpulaunch.supervisor.output.sink import Sink

_READ_SIZE = 1 << 16
_MAX_PIPE_SIZE = 1 << 20
_ALL_LINES_LIMIT = 16 << 20  # When all unfinished lines together are this long, the longest is passed on.
_PREFIXED_LINE_LIMIT = 1 << 20
_TAIL_SIZE, _LAST_LINES = 2048, 10


class _Stream:
    """The reading end of a worker's stdout, its stderr, or both."""

    def __init__(self, descriptor: int, slot: SlotId, rank: int, sink: Sink, interactive: bool, lines: Lines) -> None:
        self.descriptor = descriptor
        self.slot = slot
        self.rank = rank
        self.sink = sink
        self.interactive = interactive  # a prompt ends in no newline, and must still be seen
        self.lines = lines


class Output:
    """The launcher's stdout and stderr, and the workers' too where those go to a file, a pipe or a socket.

    With --prefix or --log-dir the workers' output is *captured*: it passes through here wherever it goes.
    """

    def __init__(self, loop: Loop, settings: Logging, workers: int) -> None:
        self._loop = loop
        self._settings = settings
        self._stderr = Sink(loop, 2, self._on_flush)
        # One queue for one destination, or `2>&1` would cut lines in two.
        self._stdout = self._stderr if os.path.sameopenfile(1, 2) else Sink(loop, 1, self._on_flush)
        self._streams: set[_Stream] = set()
        self._paused: set[_Stream] = set()
        self._began_alone = workers == 1
        self._used: set[Sink] = set()  # those that have been given a worker's output
        self._held_bytes = 0
        self._next_due = inf
        self._has_dropped = False
        self.most_pipes: float = inf  # that the limit on open files leaves room for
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
            self._complain(
                "rotation", f"cannot reopen {error.filename!r} ({error.strerror}); logging continues in the old file"
            )
            return
        os.close(self._logs[rank])
        self._logs[rank] = replacement

    def connect(self, slot: SlotId, rank: int, interactive: bool, descriptors: dict[int, int]) -> None:
        """Add a new worker's stdout and stderr to `descriptors`. The caller closes them after the spawn."""
        captures = self._settings.captures_output
        if captures:
            self._tails[slot] = b""
        for target, sink in (1, self._stdout), (2, self._stderr):
            if not captures and target == 2 and sink is self._stdout:
                if 1 in descriptors:
                    descriptors[2] = os.dup(descriptors[1])  # One pipe keeps the order of the worker's own writes.
            elif captures or self._relays_to(sink):
                descriptors[target] = self._new_pipe(slot, rank, sink, interactive)

    def connect_stderr(self, slot: SlotId, rank: int, descriptors: dict[int, int]) -> None:
        """Add only a new worker's stderr to `descriptors`, and keep its last lines."""
        self._tails[slot] = b""
        descriptors[2] = self._new_pipe(slot, rank, self._stderr, interactive=False)

    def _new_pipe(self, slot: SlotId, rank: int, sink: Sink, interactive: bool) -> int:
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        stream = _Stream(reader, slot, rank, sink, interactive, Lines(is_text=self._settings.captures_output))
        self._streams.add(stream)
        self._paused.add(stream)
        self.resume()
        return writer

    def show_status(self, text: str) -> None:
        """Show a line at the foot of the terminal on stderr, until the next one or any other output replaces it."""
        with contextlib.suppress(OSError):  # The terminal has been closed.
            self._stderr.show_status(text[: (os.get_terminal_size(2).columns or len(text) + 1) - 1].encode())

    def _relays_to(self, sink: Sink) -> bool:
        """Return whether a new worker gets a pipe in place of this destination, though its output is not captured."""
        if self._settings.direct_output or sink.is_device or sink.reader_left:
            return False
        if len(self._streams) < self.most_pipes:
            return True
        self._complain("pipes", "too few open files are allowed to keep every worker's lines whole; raise `ulimit -n`")
        return False

    def resume(self) -> None:
        """Read again from the streams whose destination has room."""
        for stream in [stream for stream in self._paused if not stream.sink.full]:
            self._paused.remove(stream)
            self._watch(stream)
            self._schedule(stream)

    def _watch(self, stream: _Stream) -> None:
        """Read from a stream when it has data. That wakes the supervisor only if it must stop the launch."""
        self._loop.watch(stream.descriptor, partial(self._on_readable, stream), wakes=stream.sink.reader_left)

    def _on_flush(self) -> None:
        self.resume()
        for name, sink in ("stdout", self._stdout), ("stderr", self._stderr):
            if sink.error and not sink.reader_left and sink in self._used and name not in self._complaints:
                self._complaints.add(name)
                lost = f"cannot write to {name} ({sink.error.strerror}), so some of the workers' output is lost"
                self.console.error(f"{lost}; they keep running, so make room or stop the launch")

    def _on_readable(self, stream: _Stream) -> None:
        """Read once, even if the destination is full, so that every worker has its turn before a slow reader."""
        if not self._read(stream):
            return
        if stream.sink.reader_left and self._settings.captures_output:
            self._watch(stream)
        elif stream.sink.reader_left:
            self._close(stream)  # The worker's next write fails, as it would with no launcher.
        elif stream.sink.full:
            self._loop.forget(stream.descriptor)
            self._paused.add(stream)

    def _read(self, stream: _Stream) -> bool:
        try:
            data = os.read(stream.descriptor, _READ_SIZE)
        except BlockingIOError:
            return False
        if not data:
            self._close(stream)
            return False
        self._held_bytes += len(data)
        whole = stream.lines.add(data, time.monotonic())
        is_too_long = self._settings.prefix and len(stream.lines.held) - whole >= _PREFIXED_LINE_LIMIT
        self._pass_on(stream, None if is_too_long or self._needs_no_whole_lines(stream) else whole)
        if self._held_bytes >= _ALL_LINES_LIMIT:
            self._pass_on(max(self._streams, key=lambda one: len(one.lines.held)))
        self._schedule(stream)
        return True

    def _needs_no_whole_lines(self, stream: _Stream) -> bool:
        """Return whether a stream is that of a lone worker, whose bytes can be passed on as they come."""
        if self._settings.captures_output:
            return stream.interactive
        # A template of --preload has a negative slot.
        return self._began_alone and all(one.slot == stream.slot or one.slot < 0 for one in self._streams)

    def _schedule(self, stream: _Stream) -> None:
        """Arrange for an unfinished line to be shown when it is due. A captured one waits for its end."""
        if not self._settings.captures_output and stream.lines.due < self._next_due:
            self._next_due = stream.lines.due
            self._loop.call_at(self._next_due, self._show_due_lines)

    def _show_due_lines(self) -> None:
        self._next_due, now = inf, time.monotonic()
        for stream in self._streams - self._paused:
            if stream.lines.due <= now:
                self._on_readable(stream)  # The rest of the line may be in the pipe.
            if stream not in self._paused:
                if stream.lines.due <= now:
                    self._pass_on(stream)
                self._schedule(stream)

    def _close(self, stream: _Stream) -> None:
        self._pass_on(stream)
        self._loop.forget(stream.descriptor)
        os.close(stream.descriptor)
        self._streams.remove(stream)
        self._paused.discard(stream)

    def _pass_on(self, stream: _Stream, size: int | None = None) -> None:
        """Write the first `size` of a stream's held bytes, or all of them."""
        if not (data := stream.lines.take(len(stream.lines.held) if size is None else size)):
            return
        self._held_bytes -= len(data)
        self._used.add(stream.sink)
        self._log(stream.rank, data)
        if stream.slot in self._tails:
            self._tails[stream.slot] = (self._tails[stream.slot] + data[-_TAIL_SIZE:])[-_TAIL_SIZE:]
        prefix = b"[%d] " % stream.rank if self._settings.prefix else b""
        stream.sink.write(data, stream, prefix)

    def _log(self, rank: int, data: bytes) -> None:
        if rank not in self._logs:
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
            if self._read(stream):
                self._read(stream)  # This finds the end, and so passes on a last line with no newline.

    def last_lines(self, slot: SlotId, most: int = _LAST_LINES) -> list[str]:
        """Return the end of a worker's output, if that passes through the launcher."""
        return self._tails.get(slot, b"").decode(errors="replace").splitlines()[-most:]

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

    def give_up(self) -> None:
        """Report the queued output as lost."""
        self._has_dropped = any(sink.pending for sink in self._used)
        self.console.error(f"dropped {self.backlog:,} bytes of output that nobody read")

    @property
    def status(self) -> int:
        """The exit status of a launch whose workers all succeeded. It is 0 only if none of their output was lost."""
        failed = [sink for sink in self._used if sink.error]
        if self._has_dropped or not all(sink.reader_left for sink in failed):
            return CpulaunchError.exit_code
        return 128 + signal.SIGPIPE if failed else 0

    @property
    def reader_left(self) -> bool:
        """Whether captured output goes to a pipe that its reader has closed."""
        return self._settings.captures_output and (self._stdout.reader_left or self._stderr.reader_left)

    @property
    def backlog(self) -> int:
        return sum(len(sink.pending) for sink in {self._stdout, self._stderr})

    @property
    def last_progress(self) -> float:
        return max(self._stdout.last_progress, self._stderr.last_progress)
