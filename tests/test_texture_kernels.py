"""The kernels against their references, on the cases of `lightkiln compare` and on drawn ones."""

from dataclasses import replace

import numpy as np
import pytest

from lightkiln.bench import texture_accuracy
from lightkiln.bench.texture_cases import CASES, Case
from lightkiln.reference import textures as reference
from lightkiln.reference.fp8 import e4m3_values, from_e4m3
from lightkiln.testing.textures import as_reference
from lightkiln.textures import Texture, layout, quantization


def assert_accurate(check, case, device):
    deviations = list(check(case, device))
    assert deviations
    assert [row for row in deviations if not row.passed] == []


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("check", texture_accuracy.CHECKS)
def test_kernel_matches_reference(check, case, device):
    assert_accurate(check, case, device)


@pytest.mark.parametrize("seed", range(12))
def test_drawn_shapes_match_reference(seed, device):
    random = np.random.default_rng(seed)
    case = Case(
        size=(int(random.integers(1, 140)), int(random.integers(16, 40))),
        channels=int(random.integers(1, 17)),
        features=layout.FEATURE_COUNTS[random.integers(len(layout.FEATURE_COUNTS))]
        + (2,) * (seed % 5 < 2),
        weights=str(random.choice(list(quantization.WEIGHT_DTYPES))),
        dtype=layout.TEXEL_DTYPES[random.integers(4)].name,
        cell=layout.CELLS[seed % 2],
        mips=("", "shared", "own")[seed % 3],
        curves=seed % 4 == 3,
    )
    for check in texture_accuracy.CHECKS:
        assert_accurate(check, case, device)


@pytest.mark.parametrize("size", [(16384, 1), (1, 16384)])
def test_longest_sides_match_reference(size, device):
    for check in texture_accuracy.CHECKS:
        assert_accurate(check, Case(size, 2, mips="shared"), device)


@pytest.mark.parametrize(
    "check", [texture_accuracy.decoding, texture_accuracy.loss, texture_accuracy.backward]
)
def test_more_tiles_than_one_launch_holds(check, device):
    assert_accurate(check, Case((65, 3800), 2, (8, 8)), device)


@pytest.mark.usefixtures("every_instruction_set")
def test_every_instruction_set_matches_reference():
    assert [row for row in texture_accuracy.deviations("cpu") if not row.passed] == []


def test_a_wrong_kernel_fails_the_comparison(monkeypatch):
    monkeypatch.setattr(reference, "CORNERS", ((0, 0), (0, 1), (1, 0), (1, 1)))
    assert not any(row.passed for row in texture_accuracy.decoding(CASES[-2], "cpu"))


def constant_channels(values):
    """A 1x1 texture whose channels decode to exactly `values`."""
    ranges = np.zeros((len(values), 4), np.float32)
    ranges[:, 1:] = np.array(values)[:, None]
    return replace(Case((1, 1), len(values)).model(), ranges=ranges)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_output_that_is_not_finite_decodes_to_the_bias(poison, device):
    model = Case((9, 5), 6, dtype="float32").model()
    biases = model.biases.copy()
    biases[layout.LAYER_ROWS[-1].start + 4] = poison
    clean = Texture(model, device).decode().numpy()
    decoded = Texture(replace(model, biases=biases), device).decode().numpy()
    assert (decoded[..., 4] == model.ranges[4, 1]).all()
    np.testing.assert_array_equal(np.delete(decoded, 4, axis=2), np.delete(clean, 4, axis=2))


def test_results_round_to_nearest_even_and_saturate(device):
    values = [-1e9, -0.25, 2**-25, 3 * 2**-25, 2**-14, 0.5, 1 + 2**-11, 1 + 3 * 2**-11, 65519, 1e9]
    model = constant_channels(values)
    for dtype in layout.TEXEL_DTYPES:
        expected = reference.decode(as_reference(model), dtype)
        np.testing.assert_array_equal(Texture(model, device).decode(dtype=dtype).numpy(), expected)


def test_every_float16_is_read_exactly(device):
    codes = np.arange(2**15, dtype=np.uint16)[:0x7C00].view(np.float16)  # finite, not negative
    texture = Texture(constant_channels([0] * 16), device)
    for source in np.concatenate([codes, -codes[::31]]).reshape(-1, 1, 1, 16):
        expected = np.square(source.ravel().astype(np.float32))
        np.testing.assert_array_equal(texture.compare(source).mse, expected)


def test_every_fp8_code_is_read_exactly(device):
    # Hidden neuron 64 saturates at 4, and output c weighs it alone by one code.
    model = replace(
        constant_channels([0] * 16), ranges=np.tile(np.float32([1, 0, -4e3, 4e3]), (16, 1))
    )
    biases = np.zeros(layout.NEURONS, np.float32)
    biases[64] = 4
    for codes in np.arange(256, dtype=np.uint8).reshape(16, 16):
        weights = np.zeros(model.weights.shape, np.uint8)
        weights[128:, 0] = codes
        probe = replace(model, weights=weights, weight_scales=np.ones_like(biases), biases=biases)
        decoded = Texture(probe, device).decode(dtype=np.float32).numpy().ravel()
        # NaN codes give 0. The GPU rounds the hidden value to float16; codes are 6% or more apart.
        np.testing.assert_allclose(decoded, np.nan_to_num(4 * from_e4m3(codes)), rtol=1e-3)


def test_fp8_weights_are_stored_as_the_nearest_code():
    values = np.random.default_rng(0).normal(size=(1, 2000)) * np.logspace(-4, 3, 2000)
    one = np.ones(1, np.float32)
    stored = quantization.store_weights(values, one, "fp8")
    table = e4m3_values()
    np.testing.assert_array_equal(
        abs(table[stored] - values)[0], np.nanmin(abs(table[:, None] - values), axis=0)
    )
    np.testing.assert_array_equal(quantization.real_weights(stored, one), table[stored])
