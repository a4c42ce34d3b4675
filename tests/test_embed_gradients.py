"""The gradients of the upscaler's features."""

import numpy as np
import pytest

from deviations import assert_same, failures
from lightkiln import upscaler
from lightkiln.bench import upscaler_accuracy as accuracy
from lightkiln.bench.upscaler_cases import (
    CASES,
    feature_keywords,
    make_case,
    make_frame,
    placed,
)


@pytest.mark.parametrize("deterministic", [False, True], ids=["any-order", "deterministic"])
@pytest.mark.parametrize("name", CASES)
def test_gradients_match_reference(put, name, deterministic):
    assert failures(accuracy.gradients(name, make_case(name), put, deterministic)) == []


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (33, 1), (32, 32)], ids=str)
def test_gradients_of_tiny_frames(put, size):
    frame = make_frame(size, history_size=(5, 4))
    assert failures(accuracy.gradients("", frame, put)) == []


@pytest.mark.parametrize("ldr", [False, True], ids=["hdr", "ldr"])
@pytest.mark.parametrize("plane", ["motion", "history", "state"])
def test_what_is_not_finite_passes_no_gradient(put, plane, ldr):
    """The NaNs fill a channel, where they would otherwise meet weights of exactly 0."""
    frame = make_frame((30, 20), ldr=ldr)
    frame[plane][:: 3 if plane == "motion" else 1, :, 1] = np.nan
    assert failures(accuracy.gradients(plane, frame, put)) == []


def test_gradients_pass_straight_through_the_cap(put):
    frame = make_frame((30, 20), ldr=True)
    frame["history"] *= np.float16(5000)
    assert failures(accuracy.gradients("", frame, put)) == []


def test_deterministic_gradients_repeat(put):
    frame = placed(feature_keywords(make_frame((100, 70), history_size=(7, 5))), put)
    incoming = put(np.random.default_rng(0).standard_normal((96, 128, 32), np.float32))
    first, *others = (
        upscaler.features_backward(incoming, **frame, deterministic=True) for _ in range(3)
    )
    for other in others:
        assert_same(other, first)


def test_a_gradient_of_the_unpadded_size_is_refused(put):
    frame = placed(feature_keywords(make_frame((12, 10))), put)
    with pytest.raises(ValueError, match="feature_gradient"):
        upscaler.features_backward(put(np.zeros((10, 12, 32), np.float32)), **frame)
