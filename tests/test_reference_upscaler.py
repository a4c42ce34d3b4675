"""The input stage's reference, against the golden vectors, worked examples and differences."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lightkiln.bench.upscaler_cases import (
    CASES,
    GOLDEN,
    as_reference,
    load_golden,
    make_case,
    make_frame,
)
from lightkiln.reference import upscaler as reference
from lightkiln.reference.upscaler import CHANGE_SLOT, COLOR_SLOTS, HISTORY_SLOTS, STATE_SLOTS


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_vectors(shared_data, name):
    frame, golden = load_golden(shared_data, name)
    inputs, tables = as_reference(frame), (frame["weights"], frame["bias"], frame["noise"])
    # The golden features are stored as float32.
    assert_allclose(reference.features(inputs), golden["features"], rtol=1e-7, atol=1e-12)
    found = reference.embed(inputs, *tables, exact=True)
    assert_array_equal(found.candidates, golden["candidates"], strict=True)
    assert_array_equal(found.features, golden["features_fp8"], strict=True)
    assert_array_equal(found.tokens, golden["tokens"], strict=True)
    fast = reference.embed(inputs, *tables, exact=False)
    assert 0 < np.mean(fast.tokens != found.tokens) < 0.02


def test_twenty_slots_are_used():
    used = [*COLOR_SLOTS, *STATE_SLOTS, *np.ravel(HISTORY_SLOTS), CHANGE_SLOT]
    features = reference.features(as_reference(make_case("noisy")))
    assert len(used) == 20
    assert_array_equal(np.flatnonzero(features.any(axis=(0, 1))), sorted(used))


def test_expand_undoes_compress():
    linear = np.geomspace(1e-4, 1e6)
    assert_allclose(reference.expand(reference.compress(linear)), linear, rtol=1e-12)


def test_bilinear_has_centres_at_halves_and_clamps():
    image = np.array([[0.0, 1], [2, 3]])[..., None]
    positions = np.array([(0.5, 0.5), (1.5, 0.5), (1, 1), (0.75, 1.5), (-9, 1), (np.inf, 9)])
    assert_array_equal(reference.bilinear(image, positions)[:, 0], [0, 1, 1.5, 2.25, 1, 3])


def test_padding_mirrors_the_frame_and_then_clamps():
    frame = make_frame((3, 1), reset=True, ldr=True)
    red = reference.features(as_reference(frame))[..., 0]
    assert_array_equal(red, np.tile(frame["color"][0, [0, 1, 2, 1] + [0] * 28, 0], (32, 1)))


@pytest.mark.parametrize("size", [(0, 0), (0, 5), (40, 0)], ids=str)
def test_an_empty_frame_has_no_features(size):
    inputs = as_reference(make_frame(size, output_size=(8, 8), history_size=(8, 8)))
    assert reference.features(inputs).size == reference.candidates(inputs).size == 0


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name):
    inputs, random = as_reference(make_case(name)), np.random.default_rng(0)
    incoming = random.standard_normal(reference.features(inputs).shape)
    gradients = reference.features_backward(inputs, incoming)
    for plane, gradient in zip(("history", "state"), gradients, strict=True):
        # The nudge is too small to carry a sample across a clamp.
        nudge = 1e-8 * random.standard_normal(gradient.shape)
        above, below = (
            reference.features(replace(inputs, **{plane: getattr(inputs, plane) + by}))
            for by in (nudge, -nudge)
        )
        difference = np.vdot(above - below, incoming) / 2
        assert abs(np.vdot(gradient, nudge) - difference) <= 1e-13 * np.linalg.norm(gradient)


@pytest.mark.parametrize("ldr", [False, True])
def test_what_is_not_finite_passes_no_gradient(ldr):
    frame = make_frame((20, 20), ldr=ldr)
    frame["history"][5, 5] = frame["state"][9, 9] = frame["motion"][14, 14] = np.nan
    to_history, to_state = reference.features_backward(as_reference(frame), np.ones((32, 32, 32)))
    assert np.isfinite([to_history, to_state]).all()
    assert not to_history[5, 5].any()
    assert not to_state[9, 9].any()


def test_auto_exposure_skips_what_is_not_finite_and_raises_what_is_negative():
    color = [[(1, 1, 1, np.nan), (-5, 0, 0, 0), (np.inf, 0, 0, 0), (0, -np.inf, 0, 0)]]
    assert reference.auto_exposure(color) == pytest.approx(0.36)
    assert reference.auto_exposure(np.full((2, 2, 4), np.nan), key=1) == pytest.approx(1e4)


def test_a_smooth_frame_has_short_motion_and_some_depth_edges():
    inputs = as_reference(make_frame((320, 180), smooth=True))
    nearest, farthest, own = reference.candidates(inputs) / inputs.scale
    assert 1 < np.linalg.norm(own, axis=-1).mean() < 5
    assert 0.01 < np.mean(np.linalg.norm(nearest - farthest, axis=-1) > 1) < 0.2
