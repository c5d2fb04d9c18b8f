"""The launcher's ends of one worker's standard input and output."""

import fcntl
import os
import struct
import termios
from collections.abc import Callable, Iterator
from select import PIPE_BUF

from cpulaunch.linux.loop import EVENT_WRITE, Loop

_READ_SIZE = 1 << 16
_MOST_CONTINUATIONS = 3  # the bytes of a character after its first


class Pipes:
    """The input pipe holds one page, so the kernel calls it writable only when the worker has read all of it."""

    def __init__(self, loop: Loop, descriptors: dict[int, int], on_output: Callable[[], None]) -> None:
        """Add the worker's ends to `descriptors`."""
        self._loop = loop
        descriptors[0], self._input = os.pipe()
        self._output, descriptors[1] = os.pipe()
        fcntl.fcntl(self._input, fcntl.F_SETPIPE_SZ, 1)
        os.set_blocking(self._input, False)
        os.set_blocking(self._output, False)
        try:
            # O_NONBLOCK on a duplicate would reach the worker too, so the pipe is opened anew.
            self._reader = os.open(f"/proc/self/fd/{descriptors[0]}", os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            self._reader = os.dup(descriptors[0])
        self.can_take_back = not os.get_blocking(self._reader)
        self.is_input_open = True
        self.unsent = memoryview(b"")
        loop.watch(self._output, on_output, wakes=False)

    def send(self, only_first_character: bool = False) -> None:
        """Write the next part of `unsent`. It ends with a whole UTF-8 character, as some programs decode each read."""
        least = end = 1 if only_first_character else PIPE_BUF - _MOST_CONTINUATIONS
        while end < min(len(self.unsent), least + _MOST_CONTINUATIONS) and self.unsent[end] >> 6 == 0b10:
            end += 1
        self.unsent = self.unsent[os.write(self._input, self.unsent[:end]) :]

    def watch_input(self, on_empty: Callable[[], None] | None) -> None:
        if on_empty:
            self._loop.watch(self._input, on_empty, EVENT_WRITE, wakes=False)
        elif self.is_input_open:
            self._loop.forget(self._input)

    def unread(self) -> int:
        """Return how many bytes the worker has yet to read, whether they are in the pipe or unsent."""
        in_pipe: int = struct.unpack("i", fcntl.ioctl(self._reader, termios.FIONREAD, bytes(4)))[0]
        return in_pipe + len(self.unsent)

    def take_back(self) -> bool:
        """Move what is in the pipe back to `unsent`, and return whether there was anything."""
        try:
            self.unsent = memoryview(os.read(self._reader, _READ_SIZE) + self.unsent)
        except BlockingIOError:
            return False
        return True

    def receive(self) -> Iterator[bytes]:
        """Yield what the worker has printed so far."""
        for _ in range(16):  # No pipe holds more, and a worker that prints without end must not keep the loop here.
            try:
                data = os.read(self._output, _READ_SIZE)
            except BlockingIOError:
                return
            if not data:
                self._loop.forget(self._output)
                return
            yield data
            if len(data) < _READ_SIZE:
                return

    def close_input(self) -> None:
        if self.is_input_open:
            self.watch_input(None)
            self.is_input_open = False
            os.close(self._input)

    def close(self) -> None:
        self.close_input()
        self._loop.forget(self._output)
        os.close(self._output)
        os.close(self._reader)
