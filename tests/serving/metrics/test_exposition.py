"""Merging the workers' pages. The peers tier has real ones, which promtool checks."""

import pytest

from cpulaunch.serving.metrics import exposition


def parsed(page, rank):
    families = {}
    list(exposition.parse(page, rank, families))
    return families


def test_pages_merge_by_family():
    first = b'# HELP a_seconds A.\r\n# TYPE a_seconds summary\na_seconds_sum 1.5e3\na_seconds{q="}",} NaN 17\nb 1\n'
    second = b"# made by hand\nb +Inf\n# TYPE a_seconds summary\n\na_seconds_count{} 2"
    assert b"".join(exposition.merged([parsed(first, 0), parsed(second, 1)])).decode().split("\n") == [
        "# HELP a_seconds A.",
        "# TYPE a_seconds summary",
        'a_seconds_sum{worker="0"} 1.5e3',
        'a_seconds{worker="0",q="}"} NaN 17',
        'a_seconds_count{worker="1"} 2',
        "# TYPE b untyped",
        'b{worker="0"} 1',
        'b{worker="1"} +Inf',
        "",
    ]


@pytest.mark.parametrize("page", [b"<html>", b'{"requests": 3}', b"ok", b"a 1\nb{", b"not found"])
def test_what_is_no_page_of_metrics_is_refused(page):
    with pytest.raises(ValueError, match="not a line"):
        parsed(page, 0)
