"""Comparisons that several test files share."""

from numpy.testing import assert_array_equal

from lightkiln.tensors import to_numpy


def failures(deviations):
    return [row for row in deviations if not row.passed]


def assert_same(found, expected):
    for first, second in zip(found, expected, strict=True):
        assert_array_equal(to_numpy(first), to_numpy(second), strict=True)
