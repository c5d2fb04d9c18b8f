"""Immutable sets of CPU and NUMA node ids, in the kernel's list and mask formats."""

from __future__ import annotations

import re
from collections.abc import Iterator
from collections.abc import Set as AbstractSet
from typing import TypeVar

from cpulaunch.errors import LimitError, ParseError

ID_LIMIT = 8192

_Self = TypeVar("_Self", bound="IdSet")
_RANGE = re.compile(r"([0-9]+)(?:-([0-9]+)(?::([0-9]+))?)?")
_LIST_HINT = "write it like 0-3,8 or 0-15:2"


class IdSet(frozenset[int]):
    """Iterates in ascending order and prints as `0-3,8`."""

    __slots__ = ()
    noun = "id"

    @classmethod
    def parse(cls: type[_Self], text: str) -> _Self:
        """Read `0-3,8`, `0-15:2`, `0, 1` or `0 1`. Blank text is the empty set."""
        if not text.strip():
            return cls()
        single_spaced = " ".join(text.split())
        ids: set[int] = set()
        for item in dict.fromkeys(re.split(" ?, ?| ", single_spaced)):  # A long list of repeated ranges stays cheap.
            match = _RANGE.fullmatch(item)
            if not match:
                raise ParseError(f"{text[:40]!r} is not a list of {cls.noun}s", _LIST_HINT)
            first = cls._id(match[1])
            last = cls._id(match[2]) if match[2] else first
            stride = cls._id(match[3]) if match[3] else 1
            if first > last or stride == 0:
                raise ParseError(f"the range {item[:40]!r} is empty", _LIST_HINT)
            ids.update(range(first, last + 1, stride))
        return cls(ids)

    @classmethod
    def parse_mask(cls: type[_Self], text: str) -> _Self:
        """Read comma-separated hexadecimal words, most significant first."""
        words = text.strip().split(",")
        if not all(re.fullmatch(r"[0-9a-fA-F]+", word) for word in words):
            raise ParseError(f"{text[:40]!r} is not a hexadecimal mask", "write it like 00ff,00000003")
        bits = int("".join(word.zfill(8) for word in words), 16)
        if bits.bit_length() > ID_LIMIT:
            raise cls._past_limit(str(bits.bit_length() - 1))
        ids = []
        while bits:
            highest = bits.bit_length() - 1
            ids.append(highest)
            bits -= 1 << highest
        return cls(ids)

    @classmethod
    def _id(cls, digits: str) -> int:
        digits = digits.lstrip("0") or "0"
        if len(digits) > len(str(ID_LIMIT)) or int(digits) >= ID_LIMIT:
            raise cls._past_limit(digits[:20])
        return int(digits)

    @classmethod
    def _past_limit(cls, digits: str) -> LimitError:
        return LimitError(f"{cls.noun} {digits} is past the limit", f"{cls.noun}s must be below {ID_LIMIT:,}")

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(super().__iter__()))

    def __and__(self: _Self, other: AbstractSet[object]) -> _Self:
        return type(self)(self.intersection(other))

    def __sub__(self: _Self, other: AbstractSet[object]) -> _Self:
        return type(self)(self.difference(other))

    def __or__(self: _Self, other: AbstractSet[int]) -> _Self:  # type: ignore[override]
        return type(self)(self.union(other))

    def __str__(self) -> str:
        runs: list[list[int]] = []
        for member in self:
            if runs and runs[-1][1] == member - 1:
                runs[-1][1] = member
            else:
                runs.append([member, member])
        return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self)})"


class CpuSet(IdSet):
    """Logical CPU ids."""

    __slots__ = ()
    noun = "CPU id"


class NodeSet(IdSet):
    """NUMA node ids."""

    __slots__ = ()
    noun = "node id"


class RankSet(IdSet):
    """Worker ranks."""

    __slots__ = ()
    noun = "rank"
