"""Write the answers in the order of the input."""

import os
from collections.abc import Callable

from cpulaunch.errors import CpulaunchError
from cpulaunch.linux.loop import Loop
from cpulaunch.mapping.lines import Lines
from cpulaunch.mapping.opening import OpenFiles
from cpulaunch.mapping.spool import Spool
from cpulaunch.supervisor.output.sink import HIGH_WATER, Sink


class Answers:
    """Keeps each answer until all before it are written. `on_written` is called when a slow reader has taken some."""

    def __init__(self, loop: Loop, files: OpenFiles, on_written: Callable[[], None]) -> None:
        self._files = files
        self._early = Spool(files.spool_folder)
        self._sink = Sink(loop, files.output, lambda: loop.call_at(0.0, on_written) if self._was_behind else None)
        self._was_behind = False
        self.next_number = files.done.lines + 1

    def add(self, answers: Lines) -> None:
        self._early.put(answers.first, answers)

    def write(self) -> None:
        """Write the answers whose turn has come. After an error nothing more is written, so the output has no gap."""
        self._was_behind = False
        while not (self._sink.full or self._sink.error):
            block = bytearray()
            while len(block) < HIGH_WATER and (answers := self._early.pop(self.next_number)):
                block += answers.data
                self.next_number += answers.length
            if not block:
                break
            self._sink.write(bytes(block), self)
        self._was_behind = bool(self._sink.pending)
        if self._sink.reader_left:
            raise BrokenPipeError
        if self._sink.error:
            raise self._unwritable(self._sink.error)

    def _unwritable(self, error: OSError) -> CpulaunchError:
        return CpulaunchError(f"cannot write {self._files.output_name}: {error.strerror}", "make room there")

    @property
    def is_full(self) -> bool:
        return self._sink.full

    def has_written(self, count: int) -> bool:
        return self.next_number > count and not self._sink.pending

    def sync(self) -> None:
        """Have an output file put on the disk, since some file systems report a lack of room only then."""
        try:
            if self._files.resume_file:
                os.fsync(self._files.output)
        except OSError as error:
            raise self._unwritable(error) from None
