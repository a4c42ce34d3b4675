"""The upscaler's input stage, in float64.

Positions are (x, y) in pixels, with y down and pixel centres at +0.5. The stage covers the frame
padded to multiples of 32, whose sides are written H' and W'.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightkiln.reference.fp8 import dither_to_e4m3, from_e4m3, to_e4m3

Floats = NDArray[np.float64]
Codes = NDArray[np.uint8]
Pair = tuple[float, float]

# Where the 20 features lie among a position's 32 slots.
COLOR_SLOTS = [0, 1, 4]
STATE_SLOTS = [2, 3, 6, 7]
HISTORY_SLOTS = [[5, 8, 9], [12, 13, 16], [17, 20, 21], [24, 25, 28]]
CHANGE_SLOT = 29

HISTORY_SCALE = 2.45
EXPAND_RANGE = (1e-4, 3.0)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What the features depend on. The last frame's planes are not read on a reset."""

    color: NDArray[Any]  # [H, W, 4]
    depth: NDArray[Any]  # [H, W]
    motion: NDArray[Any]  # [H, W, 2], from a pixel to where it was one frame ago
    output_size: tuple[int, int]
    history: NDArray[Any] | None = None  # [h, w, 4]
    state: NDArray[Any] | None = None  # [H, W, 4]
    previous_motion: NDArray[Any] | None = None  # [H, W, 2], in output pixels
    motion_scale: Pair | None = None  # None: `scale`
    motion_offset: Pair = (0, 0)
    reversed_depth: bool = False
    exposure: float = 1
    previous_exposure: float | None = None  # None: `exposure`
    jitter: Pair = (0, 0)
    previous_jitter: Pair = (0, 0)
    reset: bool = False
    change_scale: float = 9
    change_gain: float = 0.25
    frame: int = 0
    ldr: bool = False

    @property
    def size(self) -> NDArray[np.int64]:
        return np.array(self.depth.shape[::-1], np.int64)

    @property
    def scale(self) -> Floats:
        """Output pixels to a render pixel, along x and y."""
        return np.asarray(self.output_size / np.maximum(self.size, 1))

    @property
    def exposures(self) -> Pair:
        """This frame's, and the last one's."""
        previous = self.exposure if self.previous_exposure is None else self.previous_exposure
        return (1, 1) if self.ldr else (self.exposure or 1, previous or 1)


class Embedding(NamedTuple):
    tokens: Codes  # [H' / 2, W' / 2, 64]
    candidates: NDArray[np.float16]  # [3, H, W, 2]
    features: Codes  # [H', W', 32]


def compress(linear: ArrayLike) -> Floats:
    return np.asarray(0.36 * np.log10(np.maximum(100 * np.asarray(linear, np.float64) + 1, 1e-4)))


def expand(compressed: ArrayLike) -> Floats:
    clamped = np.asarray(compressed, np.float64).clip(*EXPAND_RANGE)
    return np.asarray((10 ** (clamped / 0.36) - 1) / 100)


def _clamped(image: NDArray[Any], pixels: NDArray[np.int64]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The index into `image` of `pixels` [..., 2]."""
    return pixels[..., 1].clip(0, image.shape[0] - 1), pixels[..., 0].clip(0, image.shape[1] - 1)


def _read(image: NDArray[Any], pixels: NDArray[np.int64]) -> Floats:
    return np.asarray(image[_clamped(image, pixels)], np.float64)


def _taps(image: NDArray[Any], positions: Floats) -> list[tuple[NDArray[np.int64], Floats]]:
    """The four texels [..., 2] around each position, with their weights [..., 1]."""
    texels = np.clip(np.nan_to_num(positions) - 0.5, 0, np.array(image.shape[1::-1]) - 1)
    first = np.floor(texels).astype(np.int64)
    return [
        (first + corner, np.where(corner, texels - first, 1 - texels + first).prod(-1)[..., None])
        for corner in np.array([(0, 0), (1, 0), (0, 1), (1, 1)])
    ]


def bilinear(image: NDArray[Any], positions: Floats) -> Floats:
    """`image` [h, w, C] at `positions` [..., 2] in its own pixels, clamped to the edge."""
    return np.asarray(sum(weight * _read(image, at) for at, weight in _taps(image, positions)))


def _bilinear_backward(image: NDArray[Any], positions: Floats, gradient: Floats) -> Floats:
    result = np.zeros(image.shape)
    for at, weight in _taps(image, positions):
        np.add.at(result, _clamped(image, at), weight * gradient)
    return result


def _grid(size: ArrayLike) -> NDArray[np.int64]:
    """[height, width, 2]: each pixel's (x, y)."""
    return np.stack(np.meshgrid(*map(np.arange, np.asarray(size))), axis=-1)


def _padded_size(inputs: Inputs) -> NDArray[np.int64]:
    return -(-inputs.size // 32) * 32


def _mirror_pixels(inputs: Inputs) -> NDArray[np.int64]:
    """[H', W', 2]: the pixel that each position stands for. In tiny frames it can be negative."""
    positions = _grid(_padded_size(inputs))
    return np.where(positions < inputs.size, positions, 2 * inputs.size - positions - 2)


@np.errstate(invalid="ignore")
def _candidates_at(inputs: Inputs, pixels: NDArray[np.int64]) -> Floats:
    distance = -inputs.depth if inputs.reversed_depth else inputs.depth
    nearest = farthest = pixels
    for y, x in np.ndindex(3, 3):
        neighbour = pixels + np.array([x - 1, y - 1])
        there = _read(distance, neighbour)
        nearest = np.where((there < _read(distance, nearest))[..., None], neighbour, nearest)
        farthest = np.where((there > _read(distance, farthest))[..., None], neighbour, farthest)
    motions = _read(inputs.motion, np.stack([nearest, farthest, pixels]))
    scale = inputs.scale if inputs.motion_scale is None else np.array(inputs.motion_scale)
    return np.asarray(scale * (motions + np.array(inputs.motion_offset)))


def candidates(inputs: Inputs) -> Floats:
    """[3, H, W, 2], in output pixels and unrounded: the motion at the nearest of each pixel's 3×3
    neighbours, at the farthest, and at the pixel."""
    return _candidates_at(inputs, _grid(inputs.size))


def history_positions(inputs: Inputs) -> Floats:
    """[4, H', W', 2]: where each position seeks its four history colors, in output pixels."""
    pixels = _mirror_pixels(inputs)
    nearest, farthest, own = _candidates_at(inputs, pixels)
    centre, seen = (pixels + 0.5) * inputs.scale, (pixels + 0.5 - inputs.jitter) * inputs.scale
    return np.stack([nearest + seen, own + seen, farthest + seen, own + centre])


def _on_screen(inputs: Inputs, positions: Floats) -> NDArray[np.bool_]:
    """[..., 1]. It is false for NaN."""
    return np.asarray(((positions >= 0) & (positions <= inputs.output_size)).all(-1, keepdims=True))


def in_history(inputs: Inputs, positions: Floats) -> Floats:
    """Output pixels as the history's own."""
    return np.asarray(positions * _given(inputs.history).shape[1::-1] / inputs.output_size)


def _in_state(inputs: Inputs, positions: Floats) -> Floats:
    """Output pixels as the last frame's jittered render pixels."""
    return np.asarray(positions / inputs.scale + inputs.previous_jitter)


def _given(plane: NDArray[Any] | None) -> NDArray[Any]:
    if plane is None:
        raise ValueError("history, state and previous_motion are needed without a reset")
    return plane


@np.errstate(invalid="ignore", over="ignore")
def _raw_features(inputs: Inputs) -> Floats:
    pixels, (exposure, previous_exposure) = _mirror_pixels(inputs), inputs.exposures
    result = np.zeros((*pixels.shape[:2], 32))
    exposed = exposure * _read(inputs.color, pixels)[..., :3]
    result[..., COLOR_SLOTS] = np.where(np.isfinite(exposed), np.minimum(exposed, 32752), 0)
    for slots in HISTORY_SLOTS:
        result[..., slots] = exposed

    if not inputs.reset:
        positions = history_positions(inputs)
        for slots, position in zip(HISTORY_SLOTS, positions, strict=True):
            stored = bilinear(_given(inputs.history), in_history(inputs, position))[..., :3]
            color = stored if inputs.ldr else expand(HISTORY_SCALE * stored) / previous_exposure
            result[..., slots] = np.where(_on_screen(inputs, position), exposure * color, exposed)

        before = _in_state(inputs, positions[0])
        state = bilinear(_given(inputs.state), before)
        result[..., STATE_SLOTS] = np.where(_on_screen(inputs, positions[0]), state, 0)

        previous_motion = bilinear(_given(inputs.previous_motion), before)
        change = _candidates_at(inputs, pixels)[0] - previous_motion
        change *= inputs.change_scale * 540 / max(inputs.size[1], 1) / inputs.scale
        result[..., CHANGE_SLOT] = inputs.change_gain * np.log1p(np.linalg.norm(change, axis=-1))

    if not inputs.ldr:
        for slots in (COLOR_SLOTS, *HISTORY_SLOTS):
            result[..., slots] = compress(result[..., slots])
    return result


def features(inputs: Inputs) -> Floats:
    """[H', W', 32], unrounded. What is not finite becomes 0."""
    return np.nan_to_num(_raw_features(inputs), posinf=0, neginf=0)


@np.errstate(invalid="ignore")
def features_backward(inputs: Inputs, gradient: ArrayLike) -> tuple[Floats, Floats]:
    """From the gradient [H', W', 32] of `features`, those of the history and of the state."""
    history, state = _given(inputs.history), _given(inputs.state)
    to_history = np.zeros(history.shape)
    if inputs.reset:
        return to_history, np.zeros(state.shape)

    incoming = np.where(np.isfinite(_raw_features(inputs)), np.asarray(gradient, np.float64), 0)
    positions, ratio = history_positions(inputs), np.divide(*inputs.exposures)
    for slots, position in zip(HISTORY_SLOTS, positions, strict=True):
        at = in_history(inputs, position)
        to_stored = np.where(_on_screen(inputs, position), incoming[..., slots], 0)
        if not inputs.ldr:
            compressed = HISTORY_SCALE * bilinear(history, at)[..., :3]
            free = (compressed > EXPAND_RANGE[0]) & (compressed < EXPAND_RANGE[1])
            # The derivative of compress(ratio · expand(v)). The clamp of compress is out of reach.
            color = expand(compressed)
            slope = ratio * (100 * color + 1) / (100 * ratio * color + 1)
            to_stored *= np.where(free, HISTORY_SCALE * slope, 0)
        to_history[..., :3] += _bilinear_backward(history[..., :3], at, to_stored)

    to_sample = np.where(_on_screen(inputs, positions[0]), incoming[..., STATE_SLOTS], 0)
    return to_history, _bilinear_backward(state, _in_state(inputs, positions[0]), to_sample)


def tiled_noise(inputs: Inputs, noise: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """[H', W', 1]: each position's entry of `noise` [8, 16, 16], which all its slots share."""
    return np.tile(noise[inputs.frame % 8], tuple(_padded_size(inputs)[::-1] // 16))[..., None]


def token_inputs(codes: Codes) -> Floats:
    """[H' / 2, W' / 2, 128]: the values of each token's 2×2 positions, row by row."""
    return from_e4m3(np.concatenate([codes[y::2, x::2] for y, x in np.ndindex(2, 2)], axis=-1))


@np.errstate(over="ignore")
def sums(codes: Codes, weights: Codes, bias: ArrayLike, *, exact: bool) -> Floats:
    """[H' / 2, W' / 2, 64]: the tokens before their clamp. They are rounded to float16 at the end,
    and if `exact` after every 32 products."""
    x, matrix, total = token_inputs(codes), from_e4m3(weights), np.asarray(bias, np.float64)
    for group in np.split(np.arange(128), 4 if exact else 1):
        total = (total + x[..., group] @ matrix[group]).astype(np.float16).astype(np.float64)
    return total


def to_tokens(totals: Floats) -> Codes:
    return to_e4m3(totals.clip(-2 * np.pi, 2 * np.pi))


def as_planes(tokens: Codes) -> Codes:
    """[rows, columns, 64] as [2, rows, columns, 32]."""
    return np.stack([tokens[..., :32], tokens[..., 32:]])


@np.errstate(over="ignore")
def embed(
    inputs: Inputs, weights: Codes, bias: ArrayLike, noise: NDArray[np.uint16], *, exact: bool
) -> Embedding:
    """`weights` is [128, 64], `bias` is [64] and `noise` is [8, 16, 16]."""
    codes = dither_to_e4m3(features(inputs), tiled_noise(inputs, noise))
    tokens = to_tokens(sums(codes, weights, bias, exact=exact))
    return Embedding(tokens, candidates(inputs).astype(np.float16), codes)


@np.errstate(invalid="ignore")
def auto_exposure(color: ArrayLike, key: float = 0.18) -> float:
    """`key` over the mean luminance of `color` [H, W, 3 or 4]. A negative luminance counts as 0,
    and one that is not finite does not count."""
    luminance = (np.asarray(color, np.float64)[..., :3] * (0.2126, 0.7152, 0.0722)).sum(-1)
    counted = np.maximum(luminance[np.isfinite(luminance)], 0)
    return key / max(float(counted.sum()) / max(counted.size, 1), 1e-4)
