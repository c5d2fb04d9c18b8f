"""Decide when a worker is counted, and when its answers can be trusted. Pure.

Nothing but their order ties answers to lines. To *count* a worker, the launcher sends only the first character of a
line and waits until that is read. The worker cannot answer that line yet, so any answer beyond the earlier lines is one
too many. It is *level* if it has answered exactly those.
"""

from math import inf

FIRST_LINES = 256  # Each of these is counted, which shows how the worker reads.
_COUNT_INTERVAL = 0.1


class Pace:
    """What the counts have shown of one worker.

    It is *regular* if it was level twice in its first lines, as one that answers each line or each batch is. One that
    reads ahead or buffers its output never is, and can be checked only at its end.
    """

    def __init__(self) -> None:
        self._times_level = self._level_at = self._batch = 0
        self._next_count = 0.0
        self.behind_since = inf  # A regular worker that is not level when it should be may have skipped a line.

    @property
    def is_regular(self) -> bool:
        return self._times_level >= 2

    @property
    def keeps_up_line_by_line(self) -> bool:
        return self.is_regular and self._batch == 1 and self.behind_since == inf

    def is_counted_at_each_line(self, read: int) -> bool:
        return read <= FIRST_LINES or self.behind_since < inf

    def lines_before_count(self, read: int, now: float) -> float:
        """Return how many more lines the worker may get before it is counted, which is at the end of a batch."""
        if self.is_counted_at_each_line(read):
            return 0
        if now < self._next_count:
            return inf
        return (self._level_at - read) % self._batch if self.is_regular else 0

    def counted(self, read: int, printed: int, began: float) -> bool:
        """Note a count, and return whether the worker's answers so far may be passed on."""
        self._next_count = began + _COUNT_INTERVAL
        if printed == read:
            if 0 < read <= FIRST_LINES:
                self._times_level, self._batch = self._times_level + 1, max(self._batch, read - self._level_at)
            self._level_at, self.behind_since = read, inf
        elif self.is_regular and read >= self._level_at + self._batch:
            self.behind_since = min(self.behind_since, began)
        return printed == read or not self.is_regular

    def may_release_uncounted(self, unanswered: int, last_portion: int) -> bool:
        """Return whether answers may be passed on without a count, which a slow line or an idle input can hold up."""
        is_plausible = self.behind_since == inf and unanswered < self._batch + last_portion
        return not (self.is_regular and unanswered) or is_plausible
