"""The float64 sampling reference against hand-worked cases and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lightkiln.reference import textures
from lightkiln.reference.texture_sampling import footprint, sample, sample_backward
from test_reference_textures import PARAMETERS, check_gradient, constant_model, random_model

FILTERS = ["nearest", "bilinear", "trilinear"]
ADDRESSES = ["wrap", "clamp"]


def colour_model(width, height, **options):
    """An HDR channel of both signs, an sRGB one on both pieces of its curve, and a plain one."""
    ranges = np.array([[0.5, 0, -99, 99], [0.2, 0.1, -99, 99], [2, 1, -99, 99]])
    return random_model(width, height, ranges=ranges, hdr=(0,), srgb=(1,), **options)


def random_samples(model):
    """uv, lod and gradient. Some positions lie outside the texture, and some outside its levels."""
    rng = np.random.default_rng(4)
    uv = rng.uniform(-0.3, 1.3, (6, 10, 2))
    return uv, rng.uniform(-0.5, model.levels - 0.5, (6, 10)), rng.normal(size=(6, 10, 3))


@pytest.mark.parametrize(
    ("uv", "lod", "filter", "address", "expected"),
    [
        ((0.3, 0.8), 0.49, "nearest", "wrap", {(0, 1, 1): 1}),
        ((0.5, 0.8), 0.5, "nearest", "wrap", {(1, 1, 0): 1}),
        ((1, -0.25), -3, "nearest", "wrap", {(0, 0, 1): 1}),
        ((1, -0.25), 0, "nearest", "clamp", {(0, 3, 0): 1}),
        ((np.inf, np.nan), np.nan, "nearest", "clamp", {(0, 0, 0): 1}),
        ((1e300, 0), np.inf, "nearest", "wrap", {(2, 0, 0): 1}),
        ((0.4375, 0.25), 0, "bilinear", "wrap", {(0, 1, 0): 0.75, (0, 2, 0): 0.25}),
        ((0.125, 0.625), 0, "bilinear", "wrap", {(0, 0, 0): 0.25, (0, 0, 1): 0.75}),
        ((0, 0), 0, "bilinear", "wrap", {(0, x, y): 0.25 for x in (3, 0) for y in (1, 0)}),
        ((0, 0), 0, "bilinear", "clamp", {(0, 0, 0): 1}),
        (
            (0.375, 0.25),
            0.25,
            "trilinear",
            "clamp",
            {(0, 1, 0): 0.75, (1, 0, 0): 0.1875, (1, 1, 0): 0.0625},
        ),
        ((0.375, 0.25), 2.5, "trilinear", "wrap", {(2, 0, 0): 1}),
    ],
)
def test_footprints_on_four_by_two_texels(uv, lod, filter, address, expected):
    texels, weights = footprint(random_model(4, 2, mips=True), uv, lod, filter, address)
    assert weights.shape == ({"nearest": 1, "bilinear": 4, "trilinear": 8}[filter],)
    totals = {}
    for texel, weight in zip(texels[weights > 0], weights[weights > 0], strict=True):
        totals[tuple(texel)] = totals.get(tuple(texel), 0) + weight
    assert totals == expected


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("address", ADDRESSES)
def test_samples_at_texel_centres_are_the_texels(filter, address):
    model = colour_model(13, 6, mips=True)
    for level in range(model.levels):
        width, height = textures.level_size(model.size, level)
        y, x = np.indices((height, width))
        uv = np.stack([(x + 0.5) / width, (y + 0.5) / height], axis=-1)
        texels = textures.decode(model, np.float64, level, linear=True)
        # The centres are rounded to float64.
        assert_allclose(sample(model, uv, level, filter, address, True), texels, atol=1e-13)


def test_texels_are_filtered_after_step_six():
    model = colour_model(2, 1)
    texels = textures.decode(model, np.float64, linear=True)
    assert_allclose(sample(model, (0.5, 0.5), 0, "bilinear", "wrap", True), texels[0].mean(axis=0))


@pytest.mark.parametrize("name", PARAMETERS)
@pytest.mark.parametrize(
    ("size", "options", "filter", "address", "linear"),
    [
        ((13, 9), {"mips": True}, "trilinear", "wrap", True),
        ((17, 3), {"mips": True, "own_taps": True}, "bilinear", "clamp", False),
        ((5, 11), {"cell": 2, "mips": True}, "nearest", "wrap", True),
        ((18, 7), {"cell": 2, "mips": True, "own_taps": True}, "trilinear", "clamp", True),
        ((3, 5), {}, "trilinear", "wrap", False),
    ],
)
def test_model_gradients_match_central_differences(size, options, filter, address, linear, name):
    model = colour_model(*size, **options)
    uv, lod, gradient = random_samples(model)
    gradients, _, _ = sample_backward(model, uv, lod, gradient, filter, address, linear)

    def loss(moved):
        return np.sum(gradient * sample(moved, uv, lod, filter, address, linear))

    check_gradient(model, name, getattr(gradients, name), loss)


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("address", ADDRESSES)
@pytest.mark.parametrize("cell", [2, 4])
def test_position_gradients_match_central_differences(filter, address, cell):
    model = colour_model(13, 6, cell=cell, mips=True)
    uv, lod, gradient = random_samples(model)
    _, d_uv, d_lod = sample_backward(model, uv, lod, gradient, filter, address, True)

    def losses(change):
        samples = sample(model, uv + change[:2], lod + change[2], filter, address, True)
        return np.sum(gradient * samples, axis=-1)

    # Samples are linear along each axis between texel centres, so only rounding is left.
    step = 1e-6
    slopes = [(losses(change) - losses(-change)) / (2 * step) for change in step * np.eye(3)]
    assert_allclose(d_uv, np.stack(slopes[:2], axis=-1), atol=1e-7)
    assert_allclose(d_lod, slopes[2], atol=1e-7)


def test_replaced_and_clamped_inputs_get_no_gradient():
    model = colour_model(8, 8, mips=True)
    uv = [[np.nan, 0.3], [0.3, np.inf], [0.3, 0.3], [0.3, 0.3], [0.3, 0.3], [0.3, 0.3]]
    lod = [0.5, 0.5, np.nan, -1, 0, 3]
    _, d_uv, d_lod = sample_backward(model, uv, lod, np.ones((6, 3)), "trilinear", "wrap")
    assert_array_equal(d_uv[:3] != 0, [[0, 1], [1, 0], [1, 1]])
    assert_array_equal(d_lod != 0, [1, 1, 0, 0, 1, 0])


def test_gradients_pass_straight_through_the_range_clamp():
    model = constant_model([9], [2, 0, 0, 1])
    assert sample(model, (0.5, 0.5), 0, "nearest", "wrap").tolist() == [1]
    gradients, _, _ = sample_backward(model, (0.5, 0.5), 0, [3], "nearest", "wrap")
    assert gradients.biases[128] == 6


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_results_take_the_leading_axes_of_uv(shape):
    model, uv = colour_model(5, 3, mips=True), np.full((*shape, 2), 0.4)
    samples = sample(model, uv, 0.5, "trilinear", "wrap")
    _, d_uv, d_lod = sample_backward(model, uv, 0.5, samples, "trilinear", "wrap")
    assert (samples.shape, d_uv.shape, d_lod.shape) == ((*shape, 3), uv.shape, shape)


def test_bad_arguments_are_named():
    model = random_model(2, 2)
    with pytest.raises(ValueError, match=r"filter must be .* got 'stochastic'"):
        sample(model, (0, 0), 0, "stochastic", "wrap")
    with pytest.raises(ValueError, match=r"address must be .* got 'mirror'"):
        sample(model, (0, 0), 0, "nearest", "mirror")
    with pytest.raises(ValueError, match=r"uv must be \[..., 2\], got \[3\]"):
        sample(model, (0, 0, 0), 0, "nearest", "wrap")
    with pytest.raises(ValueError, match=r"gradient must be \[3\], got \[1\]"):
        sample_backward(model, (0, 0), 0, [1], "nearest", "wrap")
