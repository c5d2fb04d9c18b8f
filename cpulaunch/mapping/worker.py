"""One worker's account: which lines it has read, and which answer belongs to which line.

Answers are held until pace.py trusts them, since the last thing that a failing worker prints may be no answer, and a
line that it skips would shift all the rest.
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
from cpulaunch.mapping.pace import Pace
from cpulaunch.mapping.pipes import Pipes
from cpulaunch.mapping.source import Source
from cpulaunch.mapping.spool import Queue

_HOLD = 0.5  # With no count, answers are held for between one and two times as many seconds.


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
        self.pace = Pace()
        self._is_counting = self._has_unchecked = False
        self._old_answers, self._next_release = 0, 0.0
        self.last_answered = 0  # the number of that line
        self.read = self.answered = self.last_size = self._last_portion = 0
        self.offered_at, self.seconds_to_read, self.first_read_at = 0.0, inf, inf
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

    def give(self, queue: Queue | Source, most: int) -> None:
        """Send up to `most` of a queue's lines to a worker that has read all its earlier ones."""
        self.offered_at = time.monotonic()
        before_count = self.pace.lines_before_count(self.read, self.offered_at)
        most = 1 if self.pace.is_counted_at_each_line(self.read) else int(min(most, before_count or most))
        self._offered, self._is_counting = queue.take(most), not before_count
        self.last_size, self._pipes.unsent = self._offered.length, memoryview(self._offered.data)
        self._pipes.send(only_first_character=self._is_counting)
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
        self._is_counting = False
        if self.pace.counted(self.read, self.answered, self.offered_at):
            self._release(self._held_answers.length)
        self._has_unchecked &= not self.is_level

    def _note_reading(self, unread: int) -> None:
        """Take every offered line to be read, except those that lie wholly in the last `unread` bytes."""
        read, self._offered = self._offered.split(self._offered.begun_within(len(self._offered.data) - unread))
        if read.length:
            self._unanswered.append(read)
            self.read, self._last_portion = self.read + read.length, read.length
            self.first_read_at = min(self.first_read_at, time.monotonic())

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
        is_trusted = self.pace.may_release_uncounted(self.read - self.answered, self._last_portion)
        if now >= self._next_release and is_trusted and not self.is_dismissed:
            self._release(self._old_answers)
            self._old_answers, self._next_release = self._held_answers.length, now + _HOLD

    def _release(self, count: int) -> None:
        self._old_answers = 0
        self._has_unchecked |= count > 0
        for answers in self._held_answers.take_first(count):
            self.last_answered = answers.first + answers.length - 1
            self._links.on_answers(self, self._held_lines.take(answers.length), answers)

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
        keeps_pace, held = self.pace.keeps_up_line_by_line, self._held_answers.length
        has_unchecked = self._has_unchecked and not self.pace.is_regular
        run = rules.Run(status, self.read, self.answered, held, saw_end, keeps_pace, has_unchecked)
        return run, self._offered

    def lines_left(self, keeps_held_answers: bool) -> Queue:
        """Return the lines that a worker which has ended has read, and for which no answer stands."""
        if keeps_held_answers:
            self._release(self._held_answers.length)
        self._unanswered.move_to(self._held_lines)
        return self._held_lines
