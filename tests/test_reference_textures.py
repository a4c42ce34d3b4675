"""The float64 texture reference against hand-worked cases and finite differences."""

from dataclasses import replace
from math import ceil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lightkiln.reference import textures

UNCLAMPED = [1.0, 0.0, -np.inf, np.inf]
PARAMETERS = ["latents", "taps", "offsets", "weights", "biases"]


def random_model(
    width, height, fine=6, coarse=4, channels=3, *, cell=4, mips=False, own_taps=False, **fields
):
    """Its hidden sums fall on all three pieces of hardGELU. Later pairs have other features."""
    rng = np.random.default_rng(0)
    levels = max(width, height).bit_length() if mips else 1
    pairs = [(0, cell, fine, coarse)]
    pairs += [(level, 2, 2 * level, 2) for level in range(cell.bit_length(), levels, 2)]
    count = 0
    for level, side, f, g in pairs:
        w, h = max(1, width >> level), max(1, height >> level)
        count += f * ceil(w / side) * ceil(h / side) + g * ceil(w / side / 2) * ceil(h / side / 2)
    tap_rows = {4: 21, 2: 5}[cell] + 5 * own_taps if mips else cell**2
    model = textures.Model(
        size=(width, height),
        cell=cell,
        features=tuple(pair[2:] for pair in pairs),
        latents=rng.uniform(-1, 1, count),
        taps=rng.normal(0, 0.7, (tap_rows, 4, 48)),
        offsets=rng.normal(0, 0.3, (levels - 1, 64)),
        weights=rng.normal(0, 0.2, (144, 64)),
        weight_scales=rng.uniform(0.5, 1.5, 144),
        biases=rng.normal(0, 0.5, 144),
        ranges=np.tile(UNCLAMPED, (channels, 1)),
    )
    return replace(model, **fields)


def flat(*grids):
    return np.concatenate([np.ravel(grid) for grid in grids])


def check_gradient(model, name, gradient, loss):
    """Compares the gradient for a parameter with central differences of loss(model)."""
    assert gradient.shape == getattr(model, name).shape

    def moved(change):
        if name == "weights":  # The gradient is for the real weights.
            change = change / model.weight_scales[:, None]
        return loss(replace(model, **{name: getattr(model, name) + change}))

    # A dense direction tests every element at once. The step is short enough to cross no kink of
    # hardGELU, which leaves the loss's rounding, about 1e-14, divided by the step.
    step = 1e-7
    for direction in np.random.default_rng(3).normal(size=(2, *gradient.shape)):
        slope = (moved(step * direction) - moved(-step * direction)) / (2 * step)
        assert_allclose(np.sum(gradient * direction), slope, rtol=1e-7, atol=2e-6)


def constant_model(outputs, ranges=UNCLAMPED, **fields):
    """One texel whose network outputs `outputs`."""
    biases = np.zeros(144)
    biases[128 : 128 + len(outputs)] = outputs
    return replace(
        random_model(1, 1),
        weights=np.zeros((144, 64)),
        biases=biases,
        ranges=np.broadcast_to(ranges, (len(outputs), 4)),
        **fields,
    )


def network_input(model, n, level=0):
    """Input n of every texel, carried through the network on hardGELU's identity piece."""
    weights, biases = np.zeros((144, 64)), np.zeros(144)
    weights[0, n] = weights[64, 0] = weights[128, 0] = 1
    biases[0], biases[128] = 16, -16
    probe = replace(model, weights=weights, weight_scales=np.ones(144), biases=biases)
    return textures.network_output(probe, level)[..., 0]


def test_the_even_feature_is_the_low_nibble():
    values = textures.unpack_latents(np.array([[[0xF0, 0x78]]], np.uint8))
    assert values.tolist() == [[[-0.9375, 0.9375, 0.0625, -0.0625]]]


def test_packed_grids_decode_like_their_values():
    codes = np.random.default_rng(1).integers(0, 256, 3 * 4 * 5 + 2 * 2 * 3, np.uint8)
    packed = random_model(13, 9, 10, 6, latents=codes)
    plain = replace(packed, latents=textures.unpack_latents(codes).astype(np.float16))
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
    model = random_model(9, 5, 2, 2, latents=flat(fine, np.zeros(4)), taps=taps)
    assert_array_equal(network_input(model, 0), np.kron(cells, np.ones((4, 4)))[:5, :9])


def test_taps_are_indexed_by_row_then_column():
    taps = np.zeros((16, 4, 48))
    taps[:, 0, 7] = np.arange(16)
    model = random_model(6, 2, 2, 2, latents=np.ones(6), taps=taps)
    assert network_input(model, 7).tolist() == [[0, 1, 2, 3, 0, 1], [4, 5, 6, 7, 4, 5]]


def test_features_repeat_along_the_inputs():
    latents = flat(np.arange(10.0), np.arange(20.0, 26.0))
    model = random_model(1, 1, 10, 6, latents=latents, taps=np.full((16, 4, 48), 0.25))
    expected = {0: 0, 9: 9, 10: 0, 47: 7, 48: 20, 53: 25, 54: 20, 63: 23}
    assert {n: network_input(model, n).item() for n in expected} == expected


def test_the_coarse_grid_is_bilinear_and_wraps():
    coarse = np.zeros((2, 2, 2))
    coarse[0, 1, 0] = 256
    across = [1, 3, 5, 7, 9, 11, 13, 15, 15, 13, 11]  # sixteenths of column 1
    down = [15, 13, 11, 9, 7, 5, 3, 1, 1, 3]  # sixteenths of row 0
    model = random_model(11, 10, 2, 2, latents=flat(np.zeros(18), coarse))
    assert_array_equal(network_input(model, 48), np.outer(down, across))


def test_level_sizes_round_down_and_stop_at_one():
    sizes = [textures.level_size((13, 5), level) for level in range(4)]
    assert sizes == [(13, 5), (6, 2), (3, 1), (1, 1)]


@pytest.mark.parametrize(
    ("cell", "own_taps", "first_rows", "cells"),
    [
        (4, False, [0, 16, 20, 16, 20, 16], [4, 2, 1, 2, 1, 2]),
        (4, True, [0, 16, 20, 21, 25, 21], [4, 2, 1, 2, 1, 2]),
        (2, False, [0, 4, 0, 4, 0, 4], [2, 1, 2, 1, 2, 1]),
        (2, True, [0, 4, 5, 9, 5, 9], [2, 1, 2, 1, 2, 1]),
    ],
)
def test_each_level_takes_its_rows_of_taps(cell, own_taps, first_rows, cells):
    model = random_model(35, 17, cell=cell, mips=True, own_taps=own_taps)
    model.latents[:], model.offsets[:], model.taps[:] = 1, 0, 0
    model.taps[:, 0, 0] = np.arange(len(model.taps))
    for level, (row, s) in enumerate(zip(first_rows, cells, strict=True)):
        y, x = np.indices(textures.level_size(model.size, level)[::-1])
        assert_array_equal(network_input(model, 0, level), row + s * (y % s) + x % s)


def test_each_level_reads_its_pair_and_adds_its_offsets():
    fine, coarse, later_fine, later_coarse = [0.0, 1, 2, 3, 4], [0, 8, 16], [5], [24]
    latents = np.repeat(flat(fine, coarse, later_fine, later_coarse), 2)
    model = random_model(10, 1, cell=2, mips=True, features=((2, 2), (2, 2)), latents=latents)
    model.taps[:] = [[0], [1], [0], [0]]
    model.offsets[:] = [[100], [200], [300]]
    assert [network_input(model, 0, level)[0].tolist() for level in range(4)] == [
        [1, 1, 2, 2, 3, 3, 4, 4, 0, 0],
        [101, 102, 103, 104, 100],
        [205, 205],
        [305],
    ]
    assert [network_input(model, 63, level)[0].tolist() for level in range(4)] == [
        [1, 3, 5, 7, 9, 11, 13, 15, 14, 10],
        [102, 106, 110, 114, 112],
        [224, 224],
        [324],
    ]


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


def test_hdr_values_round_trip_up_to_their_limit():
    values, fitted = [-0.75, 0, 0.25, 255.75], [-2, 0, 1, 10]
    assert textures.hdr_encode(values).tolist() == fitted
    assert textures.hdr_decode(fitted).tolist() == values
    assert textures.hdr_decode([18, -1e6]).tolist() == [65504, -65504]


def test_hdr_follows_the_clamp_and_srgb_is_linear_on_request():
    model = constant_model([5, 0.5, 0.02, -1, 0.5], [1, 0, -3, 3], hdr=(0,), srgb=(1, 2, 3))
    assert textures.decode(model, np.float64)[0, 0].tolist() == [1.75, 0.5, 0.02, -1, 0.5]
    linear = textures.decode(model, np.float64, linear=True)[0, 0]
    assert_allclose(linear, [1.75, 0.21404114, 0.02 / 12.92, -1 / 12.92, 0.5])
    assert textures.decode(model, np.uint8, linear=True)[0, 0].tolist() == [255, 55, 0, 0, 128]


def test_the_slope_passes_the_clamp_and_the_hdr_limit_but_not_a_nan():
    ranges = [[2, 0, 0, 1], [2, 0, 0, 3], [2, 0, 0, 30], [2, 0, 0, 1]]
    model = constant_model([9, 9, 10, np.nan], ranges, hdr=(1, 2))
    expected = [2, 2 * np.log(2) * 8 / 4, 2 * np.log(2) * 65504.25, 0]
    assert_allclose(textures.decode_slope(model)[0, 0], expected)


@pytest.mark.parametrize(
    ("dtype", "texels", "expected"),
    [
        (np.uint8, [[0, 1, 1, 2, 99], [0, 1, 1, 2, 99], [99] * 5], [[0, 2]]),
        (np.uint8, [[255], [255], [2], [3]], [[255], [2]]),
        (np.uint16, [[65535, 65534, 7]], [[65534]]),
        (np.float16, [[65504, 65504], [65504, 65504]], [[65504]]),
        (np.float32, [[-1, 0.5]], [[-0.25]]),
        (np.float64, [[3]], [[3]]),
    ],
)
def test_a_mip_is_the_rounded_mean_of_two_by_two(dtype, texels, expected):
    mip = textures.next_mip(np.array(texels, dtype)[..., None])
    assert mip.dtype == dtype
    assert mip[..., 0].tolist() == expected


def test_srgb_mips_are_averaged_as_linear_values():
    texels = np.array([[[0, 0, 2, 3], [255, 255, 3, 4]]], np.uint8)
    assert textures.next_mip(texels, srgb=(0, 2, 3)).tolist() == [[[188, 128, 2, 4]]]
    assert_allclose(textures.next_mip(texels / 255, srgb=(0,))[0, 0, :2], [0.73535698, 0.5])
    every_code = np.tile(np.arange(256, dtype=np.uint8), (2, 2, 1))
    assert_array_equal(textures.next_mip(every_code, srgb=range(256)), every_code[:1, :1])


def test_hdr_errors_are_compressed():
    image, source = np.array([[[3, 3, np.inf]]]), np.array([[[-1.0, -1, 65504]]])
    assert textures.mean_squared_error(image, source, hdr=(0, 2)).tolist() == [1.25**2, 16, 0]
    assert image[0, 0, 0] == 3


def test_training_error_is_in_the_fitted_domain_of_its_level():
    model = random_model(7, 5, mips=True, hdr=(0,))
    source = textures.network_output(model, 1) - 0.5
    assert_allclose(textures.training_error(model, source, 1), 0.5)


def test_kink_distance_is_that_of_the_nearest_hidden_sum():
    model = random_model(7, 5, mips=True, weights=np.zeros((144, 64)), biases=np.zeros(144))
    model.biases[70] = -1.25
    assert textures.kink_distance(model, 1).tolist() == [[0.25] * 3] * 2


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


@pytest.mark.parametrize("name", PARAMETERS)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 1, 2, 2, 1), {}),
        ((3, 17, 46, 14, 3), {"cell": 2}),
        ((16, 8, 48, 16, 16), {}),
        ((13, 9, 10, 6, 5), {"mips": True}),
        ((35, 3), {"mips": True, "own_taps": True}),
        ((5, 19), {"cell": 2, "mips": True}),
        ((18, 7), {"cell": 2, "mips": True, "own_taps": True}),
    ],
)
def test_backward_matches_central_differences(shape, options, name):
    model = random_model(*shape, **options)
    rng = np.random.default_rng(2)
    levels = range(model.levels)
    d_outputs = [rng.normal(size=textures.network_output(model, n).shape) for n in levels]
    first, *rest = (textures.backward(model, d_outputs[n], n) for n in levels)

    def loss(moved):
        return sum(np.sum(d_outputs[n] * textures.network_output(moved, n)) for n in levels)

    check_gradient(model, name, getattr(sum(rest, first), name), loss)


def test_unused_rows_and_positions_get_no_gradient():
    gradients = textures.backward(random_model(2, 1, channels=3), np.ones((1, 2, 3)))
    assert gradients.taps[:2].all()
    assert not gradients.taps[2:].any()
    assert not gradients.weights[131:].any()
    assert gradients.biases[128:].tolist() == [2] * 3 + [0] * 13


def test_bad_arguments_are_named():
    model = random_model(13, 9)
    one_texel = np.zeros((1, 1, 3))
    for level in (-1, 1):
        with pytest.raises(ValueError, match=f"level must be from 0 to 0, got {level}"):
            textures.network_output(model, level)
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


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"size": (0, 9)}, "size must be positive"),
        ({"cell": 8}, "cell must be 2 or 4, got 8"),
        ({"features": ((6, 4),)}, r"features must be 2 of \(F, G\)"),
        ({"features": ((6, 4), (5, 2))}, "features must be"),
        ({"features": ((6, 18), (6, 2))}, "features must be"),
        ({"latents": np.zeros(48)}, r"latents must be \[96\], got \[48\]"),
        ({"latents": np.zeros(96, np.uint8)}, r"latents must be \[48\], got \[96\]"),
        ({"taps": np.zeros((16, 4, 48))}, r"taps must be \[21, 4, 48\] or \[26, 4, 48\]"),
        ({"offsets": np.zeros((2, 64))}, r"offsets must be \[0, 64\] or \[3, 64\]"),
        ({"weights": np.zeros((64, 144))}, "weights must be"),
        ({"weight_scales": np.zeros(1)}, "weight_scales must be"),
        ({"biases": np.zeros(131)}, "biases must be"),
        ({"ranges": np.zeros((17, 4))}, "ranges must be"),
        ({"hdr": (3,)}, "hdr and srgb must be"),
        ({"hdr": (1,), "srgb": (1,)}, "hdr and srgb must be"),
    ],
)
def test_bad_models_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        replace(random_model(13, 9, mips=True), **fields)
