"""The float64 texture reference against hand-worked cases and finite differences."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lightkiln.reference import textures

UNCLAMPED = [1.0, 0.0, -np.inf, np.inf]


def random_model(width, height, fine=6, coarse=4, channels=3):
    """Its hidden sums fall on all three pieces of hardGELU."""
    rng = np.random.default_rng(0)
    return textures.Model(
        size=(width, height),
        fine=rng.uniform(-1, 1, (-(-height // 4), -(-width // 4), fine)),
        coarse=rng.uniform(-1, 1, (-(-height // 8), -(-width // 8), coarse)),
        taps=rng.normal(0, 0.7, (16, 4, 48)),
        weights=rng.normal(0, 0.2, (144, 64)),
        weight_scales=rng.uniform(0.5, 1.5, 144),
        biases=rng.normal(0, 0.5, 144),
        ranges=np.tile(UNCLAMPED, (channels, 1)),
    )


def constant_model(outputs, ranges=UNCLAMPED):
    """One texel whose network outputs `outputs`."""
    biases = np.zeros(144)
    biases[128 : 128 + len(outputs)] = outputs
    return replace(
        random_model(1, 1),
        weights=np.zeros((144, 64)),
        biases=biases,
        ranges=np.broadcast_to(ranges, (len(outputs), 4)),
    )


def network_input(model, n):
    """Input n of every texel, carried through the network on hardGELU's identity piece."""
    weights, biases = np.zeros((144, 64)), np.zeros(144)
    weights[0, n] = weights[64, 0] = weights[128, 0] = 1
    biases[0], biases[128] = 16, -16
    probe = replace(model, weights=weights, weight_scales=np.ones(144), biases=biases)
    return textures.network_output(probe)[..., 0]


def test_the_even_feature_is_the_low_nibble():
    values = textures.unpack_latents(np.array([[[0xF0, 0x78]]], np.uint8))
    assert values.tolist() == [[[-0.9375, 0.9375, 0.0625, -0.0625]]]


def test_packed_grids_decode_like_their_values():
    rng = np.random.default_rng(1)
    fine = rng.integers(0, 256, (3, 4, 5), np.uint8)
    coarse = rng.integers(0, 256, (2, 2, 3), np.uint8)
    packed = replace(random_model(13, 9), fine=fine, coarse=coarse)
    plain = replace(
        packed,
        fine=textures.unpack_latents(fine).astype(np.float16),
        coarse=textures.unpack_latents(coarse),
    )
    assert_array_equal(textures.network_output(packed), textures.network_output(plain))


@pytest.mark.parametrize(
    ("corner", "cells"),
    [
        (0, [[0, 1, 2], [3, 4, 5]]),
        (1, [[1, 2, 0], [4, 5, 3]]),
        (2, [[3, 4, 5], [0, 1, 2]]),
        (3, [[4, 5, 3], [1, 2, 0]]),
    ],
)
def test_fine_corners_wrap_around_the_grid(corner, cells):
    fine, taps = np.zeros((2, 3, 2)), np.zeros((16, 4, 48))
    fine[..., 0] = [[0, 1, 2], [3, 4, 5]]
    taps[:, corner] = 1
    model = replace(random_model(9, 5), fine=fine, taps=taps)
    assert_array_equal(network_input(model, 0), np.kron(cells, np.ones((4, 4)))[:5, :9])


def test_taps_are_indexed_by_row_then_column():
    taps = np.zeros((16, 4, 48))
    taps[:, 0, 7] = np.arange(16)
    model = replace(random_model(6, 2), fine=np.ones((1, 2, 2)), taps=taps)
    assert network_input(model, 7).tolist() == [[0, 1, 2, 3, 0, 1], [4, 5, 6, 7, 4, 5]]


def test_features_repeat_along_the_inputs():
    model = replace(
        random_model(1, 1),
        fine=np.arange(10.0).reshape(1, 1, 10),
        coarse=np.arange(20.0, 26.0).reshape(1, 1, 6),
        taps=np.full((16, 4, 48), 0.25),
    )
    expected = {0: 0, 9: 9, 10: 0, 47: 7, 48: 20, 53: 25, 54: 20, 63: 23}
    assert {n: network_input(model, n).item() for n in expected} == expected


def test_the_coarse_grid_is_bilinear_and_wraps():
    coarse = np.zeros((2, 2, 2))
    coarse[0, 1, 0] = 256
    across = [1, 3, 5, 7, 9, 11, 13, 15, 15, 13, 11]  # sixteenths of column 1
    down = [15, 13, 11, 9, 7, 5, 3, 1, 1, 3]  # sixteenths of row 0
    model = replace(random_model(11, 10), coarse=coarse)
    assert_array_equal(network_input(model, 48), np.outer(down, across))


@pytest.mark.parametrize(
    ("v", "expected"), [(-2, 0), (-1.5, 0), (-0.75, -0.1875), (0.75, 0.5625), (1.5, 1.5), (4, 4)]
)
def test_hard_gelu(v, expected):
    model = replace(constant_model([0]), weight_scales=np.ones(144))
    model.biases[64] = v
    model.weights[128, 0] = 1
    assert textures.network_output(model).item() == expected


@pytest.mark.parametrize(
    ("stored", "value"), [(np.int8(-128), -128), (np.uint8(0xC4), -3), (np.float16(0.5), 0.5)]
)
def test_real_weights_are_stored_ones_times_the_row_scale(stored, value):
    model = replace(constant_model([1]), weights=np.zeros((144, 64), stored.dtype))
    model.biases[64 + 5] = 2
    model.weights[128, 5] = stored
    model.weight_scales[128] = 0.25
    assert textures.network_output(model).item() == 2 * value * 0.25 + 1


def test_non_finite_outputs_become_zero_before_the_range_applies():
    ranges = [[2, 0.25, 0, 1], [2, 0.25, 0, 1], [2, 0.25, 0.5, 1], [2, 0.25, 0, 1]]
    outputs = [np.nan, np.inf, -np.inf, 1e30]
    model = constant_model(outputs, ranges)
    assert_array_equal(textures.network_output(model)[0, 0], outputs)
    assert textures.decode(model, np.float64)[0, 0].tolist() == [0.25, 0.25, 0.5, 1]


@pytest.mark.parametrize(("row", "expected"), [(3, [0, 0]), (129, [1, 0]), (130, [1, 2])])
def test_a_nan_weight_zeroes_the_channels_it_feeds(row, expected):
    model = replace(constant_model([1, 2]), weights=np.zeros((144, 64), np.uint8))
    model.weights[row, 0] = 0x7F
    assert textures.decode(model, np.float32)[0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        (np.uint8, [-1, 0.5 / 255, 2.5 / 255, 0.5, 2], [0, 0, 2, 128, 255]),
        (np.uint16, [-1, 0.5 / 65535, 0.5, 2], [0, 0, 32768, 65535]),
        (np.float16, [-1e6, 2049, 2051, 65520], [-65504, 2048, 2052, 65504]),
        (np.float32, [-1e6, 1 + 2**-30], [-1e6, 1]),
    ],
)
def test_results_saturate_and_round_to_even(dtype, values, expected):
    texels = textures.decode(constant_model(values), dtype)
    assert texels.dtype == dtype
    assert texels[0, 0].tolist() == expected


def test_integers_count_as_fractions():
    assert textures.to_unit(np.array([0, 51, 255], np.uint8)).tolist() == [0, 0.2, 1]
    assert textures.to_unit(np.array([0, 13107, 65535], np.uint16)).tolist() == [0, 0.2, 1]
    assert textures.to_unit(np.array([-2, 300], np.float16)).tolist() == [-2, 300]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.625, 0.15625, 0.5]),
        ({"valid": [False, True, True]}, [0, 0.15625, 0.5]),
        ({"mask_channel": 1}, [0.125, 0.15625, 0]),
        ({"mask_channel": 0}, [0.625, 0.125, 0.5]),
        ({"mask_channel": 1, "valid": [True, False, True]}, [0.125, 0, 0]),
    ],
)
def test_mean_squared_error(options, expected):
    source = np.array([[[255, 0, 255], [0, 255, 0]]], np.uint8)
    image = np.array([[[0, 0.5, 0], [0.5, 0.75, 0]]], np.float16)
    assert textures.mean_squared_error(image, source, **options).tolist() == expected


@pytest.mark.parametrize(
    ("value", "source", "expected"),
    [
        (-1, 0, 0),
        (-1, -0.5, 0),
        (-1, 0.5, -1.5),
        (0.5, 0, 0.5),
        (-0.25, -0.5, 0.25),
        (2, 1, 0),
        (2, 1.5, 0),
        (2, 0.5, 1.5),
        (0.5, 1, -0.5),
    ],
)
def test_training_error_drops_what_the_clamp_removes(value, source, expected):
    model = constant_model([(value - 0.25) / 2], [2, 0.25, 0, 1])
    assert textures.training_error(model, np.full((1, 1, 1), source, float)).item() == expected


def test_training_error_keeps_only_the_alpha_of_a_masked_texel():
    model = replace(constant_model([0.25, 0.5]), size=(2, 1))
    source = np.array([[[0, 255], [255, 255]]], np.uint8)
    assert textures.training_error(model, source).tolist() == [[[0.25, -0.5], [-0.75, -0.5]]]
    masked = textures.training_error(model, source, mask_channel=0)
    assert masked.tolist() == [[[0.25, 0], [-0.75, -0.5]]]


@pytest.mark.parametrize("name", ["fine", "coarse", "taps", "weights", "biases"])
@pytest.mark.parametrize(
    "shape", [(1, 1, 2, 2, 1), (13, 9, 10, 6, 5), (3, 17, 46, 14, 3), (16, 8, 48, 16, 16)]
)
def test_backward_matches_central_differences(shape, name):
    model = random_model(*shape)
    rng = np.random.default_rng(2)
    output_gradient = rng.normal(size=textures.network_output(model).shape)
    gradient = getattr(textures.backward(model, output_gradient), name)
    assert gradient.shape == getattr(model, name).shape

    def loss(change):
        if name == "weights":  # The gradient is for the real weights.
            change = change / model.weight_scales[:, None]
        moved = replace(model, **{name: getattr(model, name) + change})
        return np.sum(output_gradient * textures.network_output(moved))

    # A dense direction tests every element at once. The step is short enough to cross no kink of
    # hardGELU, which leaves the loss's rounding, about 1e-14, divided by the step.
    step = 1e-7
    for direction in rng.normal(size=(4, *gradient.shape)):
        slope = (loss(step * direction) - loss(-step * direction)) / (2 * step)
        assert_allclose(np.sum(gradient * direction), slope, rtol=1e-7, atol=2e-6)


def test_unused_rows_and_positions_get_no_gradient():
    gradients = textures.backward(random_model(2, 1, channels=3), np.ones((1, 2, 3)))
    assert gradients.taps[:2].all()
    assert not gradients.taps[2:].any()
    assert not gradients.weights[131:].any()
    assert gradients.biases[128:].tolist() == [2] * 3 + [0] * 13


def test_bad_arguments_are_named():
    model = random_model(13, 9)
    one_texel = np.zeros((1, 1, 3))
    with pytest.raises(ValueError, match=r"fine must be \[4, 3, 6\], got \[3, 4, 6\]"):
        textures.network_output(replace(model, size=(9, 13)))
    with pytest.raises(ValueError, match=r"output_gradient must be \[9, 13, 3\]"):
        textures.backward(model, one_texel)
    with pytest.raises(ValueError, match=r"source must be \[9, 13, 3\]"):
        textures.training_error(model, one_texel)
    with pytest.raises(ValueError, match=r"source must be \[2, 2, 3\]"):
        textures.mean_squared_error(np.zeros((2, 2, 3)), one_texel)
    with pytest.raises(ValueError, match=r"dtype must be .* got int8"):
        textures.decode(model, np.int8)
    with pytest.raises(ValueError, match=r"texels must be .* got int32"):
        textures.to_unit(np.zeros(1, np.int32))
    with pytest.raises(ValueError, match=r"grid must be .* got int8"):
        textures.unpack_latents(np.zeros((1, 1, 1), np.int8))
