"""Open a job's input and output, and with `--resume` move both past the lines that are done."""

import errno
import fcntl
import os
import stat
import tempfile
from typing import NamedTuple

from cpulaunch.core.model import counted
from cpulaunch.errors import UsageError
from cpulaunch.jobs.settings import MapFiles
from cpulaunch.linux import files
from cpulaunch.linux.loop import EVENT_READ, is_ready
from cpulaunch.mapping.lines import EMPTY_LINES
from cpulaunch.mapping.resume_file import ResumeFile
from cpulaunch.mapping.source import Source

_READ_SIZE = 1 << 20
_FAILURES_NAMED = 10


class Failures:
    """How many lines have failed, with the first few of their numbers."""

    def __init__(self) -> None:
        self.count = 0
        self._numbers: list[int] = []

    def add(self, number: int) -> None:
        self.count += 1
        self._numbers = sorted([*self._numbers, number])[:_FAILURES_NAMED]

    def __str__(self) -> str:
        more = " and more" if self.count > len(self._numbers) else ""
        return f"{counted(self.count, 'line')} failed: {', '.join(map(str, self._numbers))}{more}"


class Done(NamedTuple):
    """What earlier runs of the job have finished."""

    failures: Failures
    lines: int = 0
    input_bytes: int = 0
    good_line: bytes | None = None  # one that the program has answered


class OpenFiles(NamedTuple):
    """All that a job reads and writes."""

    source: Source
    output: int
    output_name: str
    spool_folder: str
    resume_file: ResumeFile | None  # None if the output is a stream
    done: Done


def open_files(wanted: MapFiles) -> OpenFiles:
    source, path = Source(wanted.input), wanted.output
    name = "the standard output" if path is None else repr(path)
    is_stream = path is None or (files.is_stream(path) and not os.path.isdir(path))
    if is_stream and wanted.resume:
        raise UsageError("--resume needs an output file to continue", "add --output FILE")
    try:
        access = os.O_WRONLY if is_stream else os.O_RDWR | os.O_CREAT
        output = 1 if path in (None, "/dev/stdout") else os.open(str(path), access | os.O_APPEND, 0o666)
    except OSError as error:
        raise UsageError(f"cannot write {name}: {error.strerror}", "name a file in a writable folder") from None
    if stat.S_ISREG(os.fstat(output).st_mode) and os.path.sameopenfile(output, source.descriptor):
        raise UsageError("the input and the output are the same file", "name another output")
    if path is None or is_stream:
        return OpenFiles(source, output, name, tempfile.gettempdir(), None, Done(Failures()))
    _lock(output, name)
    if os.fstat(output).st_size and not wanted.resume:
        hint = "add --resume before the command to go on from it, or remove it to start again"
        raise UsageError(f"{name} has content already", hint)
    resume_file = ResumeFile(path)
    done = _resume(source, output, name, resume_file)
    return OpenFiles(source, output, name, os.path.dirname(os.path.realpath(path)), resume_file, done)


def _lock(output: int, name: str) -> None:
    try:
        fcntl.lockf(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):  # Some network file systems have no locks.
            raise UsageError(f"another job is writing {name}", "wait for it, or name another output") from None


def _resume(source: Source, output: int, name: str, resume_file: ResumeFile) -> Done:
    """Go on after the output's last whole line. Change nothing unless all checks pass."""
    start_again = f"remove {name} to start again"
    if os.fstat(output).st_size and not os.path.exists(resume_file.path):
        message = f"{resume_file.path!r} is missing, so nothing shows which input {name} answers"
        raise UsageError(message, f"put that file back, or {start_again}")
    recorded, (count, size) = resume_file.open(), _whole_lines(output)
    if count and resume_file.is_miscounted:
        message = f"{name} may have answers on the wrong lines, since the program printed too many or too few"
        raise UsageError(message, f"correct the program, and {start_again}")
    if count > recorded:
        message = f"{name} has {count:,} lines, and {resume_file.path!r} knows of only {recorded:,}"
        raise UsageError(message, f"cut the output down to that many lines, or {start_again}")
    done = _skip(source, count, resume_file, f"give the earlier input, or {start_again}")
    os.ftruncate(output, size)
    resume_file.keep_only(count)
    resume_file.record(source.next_number, list(source.waiting))
    return done


def _whole_lines(output: int) -> tuple[int, int]:
    """Return the number of whole lines in a file, and their size."""
    count = size = offset = 0
    while data := os.pread(output, _READ_SIZE, offset):
        if newlines := data.count(b"\n"):
            count, size = count + newlines, offset + data.rfind(b"\n") + 1
        offset += len(data)
    return count, size


def _skip(source: Source, count: int, resume_file: ResumeFile, remedy: str) -> Done:
    """Read past the first `count` lines of the input, and refuse if one has changed."""
    failures, size, good_line = Failures(), 0, None
    while (first := source.next_number) <= count:
        if source.is_used_up:
            raise UsageError(f"{source.name} has {first - 1:,} lines, and {count:,} are done already", remedy)
        if not is_ready(source.descriptor, EVENT_READ, 1.0):
            continue
        lines, failed = source.pop(min(len(source.read()), count + 1 - first)), set()
        for number, has_failed in resume_file.compare(first, lines):
            if not has_failed:
                raise UsageError(
                    f"line {number} of {source.name} has changed since an earlier run dealt with it", remedy
                )
            failures.add(number)
            failed.add(number)
        size += sum(map(len, lines)) + len(lines)
        good = (line for number, line in enumerate(lines, first) if number not in failed and line not in EMPTY_LINES)
        good_line = next(good, good_line)
    return Done(failures, count, size, good_line)
