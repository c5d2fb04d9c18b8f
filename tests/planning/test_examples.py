"""The worked examples in the allocator's docstrings."""

import doctest

from cpulaunch.planning import packing


def test_the_examples_of_the_arithmetic_are_true():
    failed, attempted = doctest.testmod(packing)
    assert (failed, attempted > 5) == (0, True)
