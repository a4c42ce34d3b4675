"""The distance of the upscaler's input stage from its reference.

Rounding to FP8 lets a small error change a code, so each result is judged twice. Few codes may
differ from the reference's, and every code must be the rounding of a value close to the exact one.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import upscaler
from lightkiln.bench import upscaler_frame_accuracy
from lightkiln.bench.placement import Put, uploader
from lightkiln.bench.results import Deviation, relative_error
from lightkiln.bench.upscaler_cases import (
    CASES,
    Frame,
    as_reference,
    feature_keywords,
    make_case,
    placed,
)
from lightkiln.reference import upscaler as reference
from lightkiln.reference.fp8 import dither_to_e4m3, from_e4m3
from lightkiln.reference.upscaler import Floats
from lightkiln.tensors import to_numpy

# The specification's shares of codes that may differ. Its float32 twin stays 15 times below them,
# and the two modes differ from each other in 1% of their tokens.
FEATURE_SHARE = 1e-3
TOKEN_SHARE = 5e-3

# A position is good to about 1e-5 texels, and features change by their whole range across a texel.
_FEATURE_SLACK = 1e-4
_GRADIENT_TOLERANCE = 1e-4
# Four roundings to float16, of sums that cannot exceed the sum of their terms' magnitudes.
_SUM_SLACK = 4 * 2.0**-11
# An addition and a product in float32.
_MOTION_SLACK = 1e-6
# Float32 sums of a few thousand terms, all positive.
_EXPOSURE_TOLERANCE = 1e-5
# Output pixels from the screen's edge, within which float32 may decide the position test otherwise.
_EDGE_MARGIN = 1e-3


def differing_share(found: NDArray[Any], expected: NDArray[Any]) -> float:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return np.inf
    return int(np.count_nonzero(found != expected)) / max(expected.size, 1)


@np.errstate(over="ignore")
def _strays(
    found: NDArray[Any], exact: Floats, slack: Floats, rounding: Callable[[Floats], NDArray[Any]]
) -> NDArray[np.bool_]:
    """Where `found` is not the `rounding` of any value within `slack` of `exact`."""
    slack = np.nan_to_num(slack, posinf=0)
    between = (rounding(exact - slack) <= found) & (found <= rounding(exact + slack))
    return np.asarray(~between & ~(np.isnan(found) & np.isnan(exact)))


def _clear_of_edges(inputs: reference.Inputs) -> NDArray[np.bool_]:
    """[H', W', 1]: where rounding cannot change the outcome of a position test."""
    positions = reference.history_positions(inputs)
    close = (abs(positions) < _EDGE_MARGIN) | (abs(positions - inputs.output_size) < _EDGE_MARGIN)
    return np.asarray(~close.any(axis=(0, 3))[..., None])


def _clear_of_clamps(inputs: reference.Inputs) -> NDArray[np.bool_]:
    """[H', W', 1]: where rounding cannot switch a clamp of the history on or off."""
    assert inputs.history is not None
    positions = reference.in_history(inputs, reference.history_positions(inputs))
    compressed = reference.HISTORY_SCALE * reference.bilinear(inputs.history, positions)
    close = abs(compressed[..., None] - reference.EXPAND_RANGE) < _FEATURE_SLACK
    return np.asarray(~close.any(axis=(0, 3, 4))[..., None])


def judge(case: str, frame: Frame, result: upscaler.Embedding) -> Iterator[Deviation]:
    """`result` is that of `embed(**frame, features=True)`."""
    tokens, candidates, codes = map(to_numpy, result)
    inputs, exact = as_reference(frame), frame.get("exact", False)
    weights, bias = frame["weights"], frame["bias"]
    if frame.get("planar"):
        tokens = np.concatenate(tokens, axis=-1)

    def row(part: str, error: float, tolerance: float, measure: str) -> Deviation:
        return Deviation(f"upscaler.{part}", case, error, tolerance, measure)

    def none_of(part: str, strays: NDArray[np.bool_]) -> Deviation:
        return row(part, int(np.count_nonzero(strays)), 0, "values beyond rounding")

    motions = reference.candidates(inputs)
    slack = _MOTION_SLACK * (1 + abs(motions))
    yield none_of("candidates", _strays(candidates, motions, slack, lambda v: v.astype(np.float16)))

    features = reference.features(inputs)
    noise = reference.tiled_noise(inputs, frame.get("noise", upscaler.dither_table()))
    expected = np.where(_clear_of_edges(inputs), dither_to_e4m3(features, noise), codes)
    yield row("features", differing_share(codes, expected), FEATURE_SHARE, "share that differs")
    suspects = codes != expected
    features, noise = features[suspects], np.broadcast_to(noise, codes.shape)[suspects]
    slack = _FEATURE_SLACK * np.maximum(abs(features), 1)
    found = from_e4m3(codes[suspects])
    strays = _strays(found, features, slack, lambda v: from_e4m3(dither_to_e4m3(v, noise)))
    yield none_of("feature_values", strays)

    expected = reference.to_tokens(reference.sums(expected, weights, bias, exact=exact))
    yield row("tokens", differing_share(tokens, expected), TOKEN_SHARE, "share that differs")
    # These start from the kernel's own features, so that only the embedding is judged.
    sums = reference.sums(codes, weights, bias, exact=exact)
    slack = _SUM_SLACK * (abs(bias) + abs(reference.token_inputs(codes)) @ abs(from_e4m3(weights)))
    suspects = tokens != reference.to_tokens(sums)
    found, sums, slack = from_e4m3(tokens[suspects]), sums[suspects], slack[suspects]
    strays = _strays(found, sums, slack, lambda v: from_e4m3(reference.to_tokens(v)))
    yield none_of("token_values", strays)


def embedding(case: str, frame: Frame, put: Put) -> Iterator[Deviation]:
    return judge(case, frame, upscaler.embed(**placed(frame, put), features=True))


def gradients(
    case: str, frame: Frame, put: Put, deterministic: bool = False
) -> Iterator[Deviation]:
    inputs = as_reference(frame)
    with np.errstate(invalid="ignore"):
        clear = _clear_of_edges(inputs) & _clear_of_clamps(inputs)
    incoming = np.random.default_rng(0).standard_normal((*clear.shape[:2], 32), np.float32) * clear
    found = upscaler.features_backward(
        put(incoming), **placed(feature_keywords(frame), put), deterministic=deterministic
    )
    expected = reference.features_backward(inputs, incoming)
    for name, result, exact in zip(("history", "state"), found, expected, strict=True):
        error = relative_error(to_numpy(result), exact)
        yield Deviation(
            f"upscaler.{name}_gradient", case, error, _GRADIENT_TOLERANCE, "relative L2"
        )


def exposure(case: str, color: NDArray[Any], put: Put, key: float = 0.18) -> Iterator[Deviation]:
    found = to_numpy(upscaler.auto_exposure(put(color), key))
    error = relative_error(found, np.array([reference.auto_exposure(color, key)]))
    yield Deviation("upscaler.auto_exposure", case, error, _EXPOSURE_TOLERANCE, "relative")


def deviations(device: str) -> Iterator[Deviation]:
    """The input stage's first few cases, of which the tests take all; then whole frames."""
    put = uploader(device)
    for name in list(CASES)[:6]:
        frame = make_case(name)
        yield from embedding(f"{name}-exact", frame | {"exact": True}, put)
        yield from embedding(f"{name}-planar", frame | {"planar": True}, put)
        yield from gradients(name, frame, put)
        yield from exposure(name, frame["color"], put)
    yield from upscaler_frame_accuracy.deviations(device)
