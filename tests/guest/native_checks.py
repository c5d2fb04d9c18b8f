"""What the C and the Node program on ONNX Runtime must show, with and without Docker."""

import pytest

from cpulaunch.core.cpuset import CpuSet
from tests.support.running import parse_reports

AFFINITY_ERROR = "pthread_setaffinity_np failed"


def options(hidden):
    """The watcher would mend the masks that are checked. The fault is slow to emulate, so one worker shows it."""
    return "-n", "2", "--confine", "off", "--hide-other-cpus" if hidden else "--rank=0"


def _pools(output):
    """Return each program's masks, a thread each: C and Node in worker 0, then in worker 1."""
    reports = parse_reports(output)
    assert [report["program"] for report in reports[:2]] == ["c", "node"], output
    return [report["masks"] for report in reports]


def check_cpuset(output, hidden):
    """Two workers in the cpuset 4-7."""
    if hidden:
        for masks, share in zip(_pools(output), ["4-5", "4-5", "6-7", "6-7"], strict=True):
            assert CpuSet.parse(",".join(masks)) == CpuSet.parse(share)
        assert [len(masks) for masks in _pools(output)] == [2] * 4
    else:
        assert [len(masks) for masks in _pools(output)] == [8, 8]
    assert (AFFINITY_ERROR in output) != hidden, output


def check_quota(output, hidden):
    """Two workers under a quota of 4. Each may run anywhere on its node, and no thread may be tied down."""
    if hidden:
        assert _pools(output) == [["0-3,8-11"] * 2] * 2 + [["4-7,12-15"] * 2] * 2
    else:
        assert [(len(masks), "1,9" in masks) for masks in _pools(output)] == [(8, True)] * 2
    assert AFFINITY_ERROR not in output


CHECKS = {"cpuset": check_cpuset, "quota": check_quota}


def cases(in_ci):
    """Each limit with and without the flag. A case takes half a minute, so CI runs one in each boot."""
    found = []
    for limit in CHECKS:
        found.append(pytest.param(limit, False, marks=pytest.mark.thorough))
        found.append(pytest.param(limit, True, marks=() if limit == in_ci else pytest.mark.thorough))
    return found
