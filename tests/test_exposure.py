"""Automatic exposure."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from deviations import failures
from lightkiln import upscaler
from lightkiln.bench import upscaler_accuracy as accuracy
from lightkiln.bench.upscaler_cases import make_frame
from lightkiln.tensors import to_numpy


@pytest.mark.parametrize(
    "size", [(0, 0), (1, 1), (31, 33), (4099, 1), (1, 4099), (643, 361)], ids=str
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_auto_exposure_matches_reference(put, size, dtype):
    color = np.random.default_rng(0).normal(1, 2, (*size[::-1], 4)).astype(dtype)
    assert failures(accuracy.exposure("", color, put)) == []
    color.reshape(-1)[::7] = np.resize([np.nan, np.inf, -np.inf, 65504, 0], -(-color.size // 7))
    assert failures(accuracy.exposure("extreme", color, put, key=0.5)) == []


@pytest.mark.parametrize("value", [0, -1, 1e-5, np.nan])
def test_auto_exposure_of_a_dark_frame_is_bounded(put, value):
    found = upscaler.auto_exposure(put(np.full((5, 7, 4), value, np.float16)))
    assert_allclose(to_numpy(found), np.array([1800], np.float32), rtol=1e-6, strict=True)


def test_auto_exposure_repeats_into_its_output(put):
    color, out = put(make_frame((640, 360), smooth=True)["color"]), put(np.ones(1, np.float32))
    first = to_numpy(upscaler.auto_exposure(color))
    for _ in range(5):
        assert upscaler.auto_exposure(color, out=out) is out
        assert_array_equal(to_numpy(out), first)
