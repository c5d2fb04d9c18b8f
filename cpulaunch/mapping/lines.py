"""The unit in which `map` moves text: some consecutive lines of the input, or their answers. Pure."""

from typing import NamedTuple

MAX_LINE_BYTES = 64 << 20
# The second is an empty line of a file with CRLF.
EMPTY_LINES = b"", b"\r"


class Lines(NamedTuple):
    """`length` whole lines, each with its newline. The first has the number `first`, counting from 1."""

    first: int = 0
    length: int = 0
    data: bytes = b""

    def split(self, length: int) -> tuple["Lines", "Lines"]:
        r"""Return the first `length` lines, or all if there are fewer, and the rest.

        >>> Lines(7, 3, b"a\nb\nc\n").split(2)
        (Lines(first=7, length=2, data=b'a\nb\n'), Lines(first=9, length=1, data=b'c\n'))
        """
        if length >= self.length:
            return self, Lines()
        rest = self.data.split(b"\n", length)[-1]
        head = self.data[: len(self.data) - len(rest)]
        return Lines(self.first, length, head), Lines(self.first + length, self.length - length, rest)

    def begun_within(self, size: int) -> int:
        r"""Return how many of the lines begin within the first `size` bytes.

        >>> [Lines(1, 2, b"a\nb\n").begun_within(size) for size in range(5)]
        [0, 1, 1, 2, 2]
        """
        return self.data.count(b"\n", 0, size - 1) + 1 if size > 0 else 0


def joined(first: int, lines: list[bytes]) -> Lines:
    """Put a newline after each of these lines, and join them."""
    return Lines(first, len(lines), b"\n".join([*lines, b""]))
