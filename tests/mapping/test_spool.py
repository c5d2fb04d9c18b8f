import os
import random

import pytest

from cpulaunch.errors import CpulaunchError
from cpulaunch.mapping.lines import joined
from cpulaunch.mapping.spool import Queue, Spool

PIECES = [joined(3 * key + 1, [b"%d" % key * 100] * 3) for key in range(3000)]  # more than memory is to hold


def test_a_spool_gives_back_each_piece_once_and_leaves_no_file_open(tmp_path):
    spool, open_before = Spool(str(tmp_path)), len(os.listdir("/proc/self/fd"))
    for piece in random.Random(1).sample(PIECES, len(PIECES)):
        spool.put(piece.first, piece)
    assert len(os.listdir("/proc/self/fd")) == open_before + 2
    assert (spool.pop(2), spool.pop(10**6)) == (None, None)
    assert [spool.pop(piece.first) for piece in PIECES] == PIECES
    assert (len(os.listdir("/proc/self/fd")), os.listdir(tmp_path)) == (open_before, [])


def test_a_queue_can_be_cut_at_any_line(tmp_path):
    queue, front = Queue(str(tmp_path)), Queue(str(tmp_path))
    for piece in PIECES:
        queue.append(piece)
    queue.move_to(front, 4001)
    assert (front.length, queue.length) == (4001, 4999)
    taken = [*front.take_first(4001), *queue.take_first(4999)]
    assert b"".join(piece.data for piece in taken) == b"".join(piece.data for piece in PIECES)
    assert [piece.first + piece.length for piece in taken[:-1]] == [piece.first for piece in taken[1:]]


def test_a_folder_that_cannot_take_the_excess_is_named(tmp_path):
    spool = Spool(str(tmp_path / "gone"))
    spool.put(0, joined(1, [bytes(1 << 20)]))
    with pytest.raises(CpulaunchError, match=r"cannot keep waiting lines in .*gone"):
        spool.put(1, PIECES[0])
