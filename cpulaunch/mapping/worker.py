"""One worker's account: which lines it has read, and which answer belongs to which line.

Nothing but their order ties answers to lines, so the launcher *counts* a worker several times a second. It sends only
the first byte of a line and waits until that is read. The worker cannot answer that line yet, so any answer beyond the
earlier lines is one too many.

Answers are held until the next count, or for a second at most, since the last thing that a failing worker prints may be
no answer. A worker that is level at each of its first counts answers line by line. If it then falls behind, it may have
skipped a line, so its answers are held until it is level again.
"""

import time
from collections.abc import Callable
from functools import partial
from math import inf
from typing import NamedTuple

from cpulaunch.errors import CpulaunchError, LimitError
from cpulaunch.linux.loop import Loop
from cpulaunch.mapping import rules
from cpulaunch.mapping.lines import MAX_LINE_BYTES, Lines
from cpulaunch.mapping.pipes import Pipes
from cpulaunch.mapping.spool import Queue

_FIRST_COUNTS = 4
_COUNT_INTERVAL = 0.1
_HOLD = 0.5  # Answers are held for between one and two of these.


class MiscountError(CpulaunchError):
    """The program has printed more or fewer lines than it has read."""


class Links(NamedTuple):
    """What a worker's account needs of the job."""

    loop: Loop
    spool_folder: str
    react: Callable[[Callable[[], None]], None]  # runs a handler, and then whatever that has made possible
    on_hungry: Callable[["Worker"], None]  # It has read all that it was given.
    on_answers: Callable[["Worker", Lines, Lines], None]  # with the lines, and their answers


class Worker:
    """Gives lines to one worker, and pairs them with what it prints."""

    def __init__(self, rank: int, descriptors: dict[int, int], links: Links) -> None:
        self.rank = rank
        self._links = links
        self._pipes = Pipes(links.loop, descriptors, partial(links.react, self._receive))
        self._on_empty = partial(links.react, self._send_more)
        self._offered = Lines()  # given, and not known to be read
        self._unanswered = Queue(links.spool_folder)
        self._held_lines, self._held_answers = Queue(links.spool_folder), Queue(links.spool_folder)
        self._unfinished_answer = bytearray()
        self._counts = 0
        self._next_count = 0.0
        self._is_counting = False
        self._is_line_by_line = True
        self._has_unchecked = False
        self._old_answers, self._next_release = 0, 0.0
        self.behind_since = inf
        self.last_answered = Lines()
        self.read = self.answered = self.last_size = 0
        self.offered_at, self.seconds_to_read = 0.0, inf
        self.has_been_busy = self.is_dismissed = False

    @property
    def given(self) -> int:
        return self.read + self._offered.length

    @property
    def intake(self) -> rules.Intake:
        return rules.Intake(self.given, not (self.answered or self.has_been_busy))

    @property
    def is_level(self) -> bool:
        """Whether it has answered every line that it is known to have read."""
        return self.answered == self.read

    @property
    def has_movable_lines(self) -> bool:
        return self._offered.length > 0 and self._pipes.can_take_back

    @property
    def is_input_open(self) -> bool:
        return self._pipes.is_input_open

    def close_input(self) -> None:
        self._pipes.close_input()

    def give(self, lines: Lines) -> None:
        """Send lines to a worker that has read all its earlier ones."""
        self._offered, self.last_size, self.offered_at = lines, lines.length, time.monotonic()
        self._is_counting = self.offered_at >= self._next_count
        self._pipes.unsent = memoryview(lines.data)
        self._pipes.send(1 if self._is_counting else None)
        self._pipes.watch_input(self._on_empty)

    def _send_more(self) -> None:
        if self._is_counting:
            self._count()
        if self._pipes.unsent:
            self._pipes.send()
            return
        self.seconds_to_read = time.monotonic() - self.offered_at
        self._note_reading(unread=0)
        self._pipes.watch_input(None)
        self._links.on_hungry(self)

    def _count(self) -> None:
        self._receive()
        self._is_counting, self._counts = False, self._counts + 1
        if self._counts <= _FIRST_COUNTS and not self.is_level:
            self._is_line_by_line = False
        if self._counts >= _FIRST_COUNTS:
            self._next_count = self.offered_at + _COUNT_INTERVAL
        if self._is_line_by_line and not self.is_level:
            self.behind_since = min(self.behind_since, time.monotonic())
        else:
            self._release(self._held_answers.length)
            self.behind_since, self._has_unchecked = inf, self._has_unchecked and not self.is_level

    def _note_reading(self, unread: int) -> None:
        """Take every offered line to be read, except those that lie wholly in the last `unread` bytes."""
        read, self._offered = self._offered.split(self._offered.begun_within(len(self._offered.data) - unread))
        self._unanswered.append(read)
        self.read += read.length

    def take_back(self) -> Lines:
        """Return the lines that the worker has not begun to read, which are then no longer its own."""
        if not (self.has_movable_lines and self._pipes.take_back()):
            return Lines()
        unread, self._is_counting = self._pipes.unsent, False
        self._note_reading(len(unread))
        lines, self._offered = self._offered, Lines()
        self._pipes.unsent = unread[: len(unread) - len(lines.data)]  # the rest of a line that it has begun
        self._send_more()
        return lines

    def _receive(self) -> None:
        for data in self._pipes.receive():
            if self.is_dismissed:
                continue
            end = data.rfind(b"\n") + 1
            if len(self._unfinished_answer) + (data.find(b"\n") if end else len(data)) > MAX_LINE_BYTES:
                message = f"worker {self.rank} has printed a line of over {MAX_LINE_BYTES >> 20} MiB"
                raise LimitError(message, "have the program write large results to files, and print their names")
            if end:
                self._pair(bytes(self._unfinished_answer) + data[:end])
                self._unfinished_answer.clear()
            self._unfinished_answer += data[end:]

    def _pair(self, data: bytes) -> None:
        answers = Lines(0, data.count(b"\n"), data)
        if answers.length > self._unanswered.length and not self._is_counting:
            self._note_reading(self._pipes.unread())
        if answers.length > self._unanswered.length:
            raise self._too_many(answers)
        self.answered += answers.length
        while answers.length:
            lines = self._unanswered.take(answers.length)
            answer, answers = answers.split(lines.length)
            self._held_lines.append(lines)
            self._held_answers.append(answer._replace(first=lines.first))

    def _too_many(self, answers: Lines) -> MiscountError:
        message = f"the program prints more lines than it reads: worker {self.rank} has read {self.read:,}"
        message += f" and printed {self.answered + answers.length:,}"
        if not self.read:
            message += f", beginning with {answers.split(1)[0].data[:-1][:80].decode(errors='replace')!r}"
        return MiscountError(message, "have it print one line for each, and anything else to stderr")

    def release_old_answers(self, now: float) -> None:
        """Pass on the answers that have waited too long for a count, as they do behind a slow line."""
        if now >= self._next_release and (self.behind_since == inf or self.is_level) and not self.is_dismissed:
            self._release(self._old_answers)
            self._old_answers, self._next_release = self._held_answers.length, now + _HOLD

    def _release(self, count: int) -> None:
        self._old_answers = 0
        self._has_unchecked |= count > 0
        for answers in self._held_answers.take_first(count):
            self.last_answered = self._held_lines.take(answers.length)
            self._links.on_answers(self, self.last_answered, answers)

    def dismiss(self) -> None:
        """Ignore what the worker prints from now on, since its reaction to a signal is no answer."""
        self.is_dismissed = True
        self.close_input()

    def end(self, status: int) -> tuple[rules.Run, Lines]:
        """Close the pipes of a worker that has ended. Return what it has done, and the lines that it never read."""
        saw_end, self._is_counting = not self.is_input_open, False
        try:
            self._note_reading(self._pipes.unread())
            self._receive()
            if self._unfinished_answer and not (status or self.is_dismissed):
                self._pair(bytes(self._unfinished_answer) + b"\n")
        finally:
            self._pipes.close()
        keeps_pace, held = self._is_line_by_line and self.behind_since == inf, self._held_answers.length
        run = rules.Run(status, self.read, self.answered, held, saw_end, keeps_pace, self._has_unchecked)
        return run, self._offered

    def lines_left(self, keeps_held_answers: bool) -> Queue:
        """Return the lines that a worker which has ended has read, and for which no answer stands."""
        if keeps_held_answers:
            self._release(self._held_answers.length)
        self._unanswered.move_to(self._held_lines)
        return self._held_lines
