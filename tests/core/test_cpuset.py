import pytest

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.errors import LimitError, ParseError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0-3,8", "0-3,8"),
        ("0-6:2", "0,2,4,6"),
        ("0, 1", "0-1"),
        ("3 1\n", "1,3"),
        ("2,2,1-2", "1-2"),
        ("8191", "8191"),
        ("\n", ""),
    ],
)
def test_lists_are_read_and_printed(text, expected):
    assert str(CpuSet.parse(text)) == expected


@pytest.mark.parametrize("text", ["3-1", "0-", "-1", "a", "0,,1", "0-3:0", "1.5", "\u0663", "0,"])
def test_malformed_lists_are_refused(text):
    with pytest.raises(ParseError):
        CpuSet.parse(text)


@pytest.mark.parametrize("text", ["8192", "0-99999999999999", "9" * 5000])
def test_ids_past_the_limit_are_refused_without_expanding_them(text):
    with pytest.raises(LimitError, match="8,192"):
        CpuSet.parse(text)


@pytest.mark.parametrize(("text", "expected"), [("f", "0-3"), ("01,00000003", "0-1,32"), ("0000,00000000", "")])
def test_masks(text, expected):
    assert str(CpuSet.parse_mask(text)) == expected
