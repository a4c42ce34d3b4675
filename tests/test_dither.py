"""The project's dither table, and the rounding that it drives."""

import hashlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lightkiln.reference.fp8 import dither_to_e4m3, e4m3_values, from_e4m3
from lightkiln.upscaler.noise import dither_table

LEVELS = dither_table() >> 9
HALVES = np.arange(0x5F01, dtype=np.uint16).view(np.float16).astype(np.float64)  # 0 to 448
SMALLEST_NORMAL = 2.0**-6


def bias(values, noise):
    """The mean error of each value over `noise`, in steps of e4m3 away from zero."""
    entries, counts = np.unique(noise, return_counts=True)
    mean = from_e4m3(dither_to_e4m3(values[:, None], entries)) @ counts / noise.size
    step = 2 ** np.floor(np.log2(np.maximum(abs(values), SMALLEST_NORMAL))) / 8
    return (abs(mean) - abs(values)) / step


def power(values, axes):
    """The spectrum along `axes`, in which white noise has 1 at every frequency."""
    standard = (values - values.mean()) / values.std()
    return abs(np.fft.fftn(standard, axes=axes, norm="ortho")) ** 2


def low_in_space(values):
    """For each frame, the mean power up to 3 cycles a tile."""
    cycles = np.fft.fftfreq(16, 1 / 16)
    return power(values, (1, 2))[:, np.hypot(cycles[:, None], cycles) <= 3].mean(axis=1)


def low_in_time(values):
    """The mean power at 0 and at 1 cycle in 8 frames."""
    return power(values, (0,))[:2].mean(axis=(1, 2))


def test_the_table_is_the_same_everywhere():
    table = dither_table()
    assert (table.shape, table.dtype) == ((8, 16, 16), np.uint16)
    assert hashlib.sha256(table.astype("<u2").tobytes()).hexdigest()[:16] == "7b50f34ff3573b41"


def test_the_table_is_shared_and_read_only():
    assert dither_table() is dither_table()
    with pytest.raises(ValueError, match="read-only"):
        dither_table()[0, 0, 0] = 0


def test_every_frame_holds_every_level_equally():
    expected = np.maximum(np.arange(256) // 2 - 1, 0) << 9
    for frame in dither_table():
        assert_array_equal(np.sort(frame, axis=None), expected)


def test_representable_values_are_kept():
    codes = np.flatnonzero(abs(e4m3_values()) > 0)
    found = dither_to_e4m3(from_e4m3(codes)[:, None], np.unique(dither_table()))
    assert (found == codes[:, None]).all()
    assert not dither_to_e4m3(0.0, dither_table()).any()


@pytest.mark.parametrize("sign", [1, -1])
def test_every_normal_value_is_unbiased_but_the_last_of_a_step(sign):
    values = sign * HALVES[HALVES >= SMALLEST_NORMAL]
    last = values.astype(np.float16).view(np.uint16) % 128 == 127
    assert_array_equal(bias(values, dither_table()), last / 128)


def test_uniform_noise_would_be_biased_everywhere():
    values = HALVES[(HALVES >= SMALLEST_NORMAL) & (HALVES < 448)]
    assert_array_equal(bias(values, np.arange(128, dtype=np.uint16) << 9), 1 / 128)


def test_subnormals_are_biased_by_up_to_half_a_step():
    """The dither keeps four significant bits, and a subnormal's fewer come by plain rounding."""
    values = HALVES[HALVES < SMALLEST_NORMAL]
    errors, weights = bias(values, dither_table()), np.gradient(values)
    assert abs(errors).max() == pytest.approx(0.5, abs=1 / 128)
    # For values that are spread evenly, the errors cancel.
    assert abs(np.average(errors, weights=weights)) < 0.01
    assert np.average(abs(errors), weights=weights) < 0.25


def test_the_table_has_little_power_at_low_frequencies():
    assert low_in_space(LEVELS).max() < 0.02
    assert (low_in_time(LEVELS) < (0.02, 0.15)).all()


@pytest.mark.parametrize("threshold", range(15, 127, 16))
def test_so_has_the_pattern_that_rounds_a_flat_image(threshold):
    rounded_down = np.less(LEVELS, threshold)
    assert low_in_space(rounded_down).max() < 0.25
    assert low_in_time(rounded_down)[0] < 0.2  # one event in 8 frames is flat above this


def test_white_noise_fails_those_measures():
    white = np.random.default_rng(0).permutation(LEVELS.ravel()).reshape(LEVELS.shape)
    assert low_in_space(white).mean() == pytest.approx(1, abs=0.25)
    assert low_in_time(white) == pytest.approx(1, abs=0.25)


def test_every_position_is_near_the_mean_after_eight_frames():
    """With white noise the deviation would be 13 levels, and the worst about 38."""
    assert abs(LEVELS.mean(axis=0) - LEVELS.mean()).max() < 5
