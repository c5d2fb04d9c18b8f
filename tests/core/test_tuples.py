"""Our NamedTuple does what typing's does."""

import copy
import pickle
import typing

import pytest

from cpulaunch.core import tuples


class Ours(tuples.NamedTuple):
    rank: int
    name: str = "a"


class Theirs(typing.NamedTuple):
    rank: int
    name: str = "a"


@pytest.mark.parametrize("kind", [Ours, Theirs])
def test_values(kind):
    value = kind(1)
    assert value == kind(name="a", rank=1) == kind(1, "a") == (value.rank, value.name) == (1, "a")
    assert value._replace(name="b")._asdict() == {"rank": 1, "name": "b"}
    assert (kind._fields, repr(value)) == (("rank", "name"), f"{kind.__name__}(rank=1, name='a')")
    assert repr(pickle.loads(pickle.dumps(value))) == repr(copy.deepcopy(value)) == repr(value)


@pytest.mark.parametrize("kind", [Ours, Theirs])
@pytest.mark.parametrize(
    "mistake",
    [
        lambda kind: kind(),
        lambda kind: kind(1, "a", 2),
        lambda kind: kind(1, rank=1),
        lambda kind: kind(1, other=1),
        lambda kind: kind(1)._replace(other=1),
        lambda kind: setattr(kind(1), "rank", 2),
        lambda kind: setattr(kind(1), "other", 2),
    ],
)
def test_mistakes(kind, mistake):
    with pytest.raises((TypeError, ValueError, AttributeError)):
        mistake(kind)
