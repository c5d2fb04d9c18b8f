from math import inf

import pytest

from cpulaunch.mapping.pace import FIRST_LINES, Pace


def after_first_lines(printed):
    """Return the pace of a worker that has printed `printed(read)` lines whenever it has read `read`."""
    pace = Pace()
    for read in range(FIRST_LINES + 1):
        assert pace.lines_before_count(read, now=0.0) == 0
        pace.counted(read, printed(read), began=0.0)
    return pace


@pytest.mark.parametrize(
    ("printed", "is_regular", "before_count"),
    [
        (lambda read: read, True, 0),
        (lambda read: read // 32 * 32, True, 20),
        (lambda read: max(0, read - 1), False, 0),
        (lambda read: 0, False, 0),
    ],
    ids=["line by line", "in batches", "one line ahead", "all at once"],
)
def test_the_first_lines_show_where_a_worker_can_be_counted(printed, is_regular, before_count):
    pace = after_first_lines(printed)
    assert (pace.is_regular, pace.behind_since) == (is_regular, inf)
    assert (pace.lines_before_count(300, now=0.01), pace.lines_before_count(300, now=1.0)) == (inf, before_count)


def test_a_regular_worker_that_falls_behind_is_not_trusted_until_it_is_level():
    pace = after_first_lines(lambda read: read // 32 * 32)
    assert (pace.may_release_uncounted(32, last_portion=1), pace.may_release_uncounted(33, 1)) == (True, False)
    assert (pace.counted(320, 319, began=5.0), pace.behind_since, pace.lines_before_count(321, 5.0)) == (False, 5.0, 0)
    assert not pace.may_release_uncounted(1, last_portion=1)
    assert (pace.counted(330, 330, began=6.0), pace.behind_since) == (True, inf)


def test_a_worker_that_is_never_level_is_trusted():
    pace = after_first_lines(lambda read: 0)
    assert (pace.counted(9000, 100, began=5.0), pace.may_release_uncounted(8900, last_portion=1)) == (True, True)
