"""Show how far a job is: as a bar on a terminal, and elsewhere as a line now and then."""

import os
from datetime import timedelta

from cpulaunch.mapping.lines import Lines
from cpulaunch.mapping.opening import OpenFiles
from cpulaunch.supervisor.output.output import Output

_BAR_WIDTH = 20
_FIRST_LINE_AFTER, _LINE_INTERVAL = 10.0, 30.0


class Progress:
    """Counts the lines that are answered. The part that is done goes by their bytes, since a file's size is known."""

    def __init__(self, files: OpenFiles, output: Output, may_draw: bool, now: float) -> None:
        self._output = output
        self._total_bytes = files.source.size
        self._draws_bar = may_draw and os.isatty(2) and not os.isatty(files.output)
        self._lines, self._bytes = files.done.lines, files.done.input_bytes
        self._at_first_answer: tuple[float, int, int] | None = None  # The time to load is left out of the rate.
        self._next_line = now + _FIRST_LINE_AFTER

    def add(self, lines: Lines) -> None:
        self._lines += lines.length
        self._bytes += len(lines.data)

    def start_timing(self, now: float) -> None:
        self._at_first_answer = self._at_first_answer or (now, self._lines, self._bytes)

    def show(self, now: float) -> None:
        if self._draws_bar:
            part = self._part_done()
            bar = "" if part is None else f"[{'#' * int(part * _BAR_WIDTH):-<{_BAR_WIDTH}}] "
            self._output.show_status(bar + self._figures(now))
        elif now >= self._next_line:
            self._next_line = now + _LINE_INTERVAL
            self._output.console.say(self._figures(now), "progress")

    def _part_done(self) -> float | None:
        return min(1.0, self._bytes / self._total_bytes) if self._total_bytes else None

    def _figures(self, now: float) -> str:
        part = self._part_done()
        figures = [f"answered: {self._lines:,}" + ("" if part is None else f" ({int(100 * part)}%)")]
        if self._at_first_answer:
            began, lines, size = self._at_first_answer
            if self._lines > lines and now > began:
                rate = (self._lines - lines) / (now - began)
                figures.append(f"{rate:,.0f} lines/s" if rate >= 10 else f"{rate:.2g} lines/s")
                if self._total_bytes:
                    seconds = max(0, self._total_bytes - self._bytes) * (now - began) / (self._bytes - size)
                    figures.append(f"{timedelta(seconds=round(seconds))} left")
        return ", ".join(figures)
