"""Decide which products oneDNN gets, and keep the number of their shapes bounded."""

from __future__ import annotations

# Below this many multiplications, the call into oneDNN costs more than it saves.
_LEAST_WORK = 1 << 22
_LEAST_SIDE = 64
LEAST_ROWS = 4
_LEAST_WEIGHTS_FOR_FEW_ROWS = 1 << 21
_EXACT_SHAPES = 32
_MOST_SHAPES = 128


def is_large(rows: int, inputs: int, outputs: int) -> bool:
    """Tell whether a product is large enough to gain from oneDNN."""
    weights = inputs * outputs
    if rows < LEAST_ROWS:
        is_enough = rows > 0 and weights >= _LEAST_WEIGHTS_FOR_FEW_ROWS
    else:
        is_enough = rows * weights >= _LEAST_WORK
    return is_enough and inputs >= _LEAST_SIDE and outputs >= _LEAST_SIDE


def rounded_up(rows: int) -> int:
    """Return the next of four row counts in each doubling.

    >>> [rounded_up(rows) for rows in (1, 7, 64, 65, 81, 1000)]
    [1, 7, 64, 80, 96, 1024]
    """
    step = 1 << max(0, rows.bit_length() - 3)
    return -(-rows // step) * step


class Shapes:
    """The shapes that oneDNN has been given.

    oneDNN generates and keeps code for each shape. Its caches are left at their size, because convolutions share them.
    """

    def __init__(self) -> None:
        self._known: set[tuple[int, object]] = set()

    def rows_for(self, rows: int, weight: object) -> int:
        """Return how many rows to multiply with this kind of weight, or 0 if oneDNN may have no further shape.

        The first shapes are taken as they are. Later ones are padded, so that many share their code.
        """
        if (rows, weight) in self._known:
            return rows
        if len(self._known) >= _EXACT_SHAPES:
            rows = rounded_up(rows)
        if len(self._known) < _MOST_SHAPES:
            self._known.add((rows, weight))
        return rows if (rows, weight) in self._known else 0
