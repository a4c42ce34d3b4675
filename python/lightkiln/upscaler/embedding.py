"""The input stage and its backward pass."""

from functools import cache
from typing import NamedTuple

from lightkiln import _native, previews
from lightkiln.devices import CPU
from lightkiln.tensors import (
    BYTE,
    FLOAT,
    HALF,
    Stream,
    Tensor,
    allocator,
    device_of,
    require_tensor,
    upload,
)
from lightkiln.upscaler.frame import (
    CHANNELS,
    SLOTS,
    Pair,
    Scalars,
    checked_settings,
    padded,
    render_size,
    split_scalars,
)
from lightkiln.upscaler.noise import dither_table
from lightkiln.upscaler.preview import embedding_thumbnails


class Embedding(NamedTuple):
    """A token stands for 2x2 positions of the frame, padded to multiples of 32."""

    tokens: Tensor  # e4m3 as uint8: [rows, columns, 64], or if planar [2, rows, columns, 32]
    candidates: Tensor  # float16 [3, H, W, 2]: motion at the nearest, farthest and own pixel
    features: Tensor = None  # e4m3 as uint8: [padded H, padded W, 32]

    def __repr__(self) -> str:
        return previews.summary(self, self._asdict())

    def _repr_html_(self) -> str:
        return previews.card(self, embedding_thumbnails(self.tokens, self.candidates))


def embed(
    *,
    color: Tensor,
    depth: Tensor,
    motion: Tensor,
    weights: Tensor,
    bias: Tensor,
    output_size: tuple[int, int],
    history: Tensor = None,
    state: Tensor = None,
    previous_motion: Tensor = None,
    noise: Tensor = None,
    motion_scale: Pair | float | None = None,
    motion_offset: Pair = (0.0, 0.0),
    reversed_depth: bool = False,
    exposure: float | Tensor = 1.0,
    previous_exposure: float | Tensor = None,
    jitter: Pair | Tensor = (0.0, 0.0),
    previous_jitter: Pair | Tensor = (0.0, 0.0),
    reset: bool | Tensor = False,
    change_scale: float = 9.0,
    change_gain: float = 0.25,
    frame: int | Tensor = 0,
    exact: bool = False,
    ldr: bool = False,
    planar: bool = False,
    features: bool = False,
    out: Embedding | None = None,
    stream: Stream = None,
) -> Embedding:
    """Turn a jittered frame and its history into FP8 tokens.

    color [H, W, 4], depth [H, W], motion [H, W, 2]: this frame. Planes are float16 or float32.
    history [h, w, 4], state [H, W, 4], previous_motion [H, W, 2]: the last frame's result, its
        recurrent feature and its `candidates[0]`. With `reset=True` they may be left out.
    weights, bias: e4m3 [128, 64] and float16 [64].
    noise: uint16 [8, 16, 16]; by default `dither_table()`.
    motion_scale, motion_offset: scale · (motion + offset) leads to the last frame, in output
        pixels. By default motion is in render pixels.
    jitter: pixel p saw the scene at p + 0.5 − jitter.
    exposure: 0 means 1. `previous_exposure` is by default the same.
    exact: round to float16 after each position's products, not just at the end.
    features: also return the dithered features.

    Both jitters, both exposures, `reset` and `frame` may be tensors on the GPU. The kernel reads
    them when it runs, so that a captured graph replays with new values.
    """
    width, height = size = render_size(color, "embed")
    settings = checked_settings(
        size,
        output_size,
        motion_scale,
        motion_offset,
        change_scale,
        change_gain,
        reversed_depth,
        ldr,
    )
    on_gpu, values = split_scalars(
        Scalars(jitter, previous_jitter, exposure, previous_exposure, reset, frame)
    )
    if noise is None:
        noise = _table_on(device_of(color, "embed: color"))
    if out is None:
        allocate, grid = allocator(color, stream), (padded(height) // 2, padded(width) // 2)
        tokens = allocate((2, *grid, CHANNELS // 2) if planar else (*grid, CHANNELS), BYTE)
        out = Embedding(tokens, allocate((3, height, width, 2), HALF))
    elif not isinstance(out, Embedding):
        raise TypeError(f"embed: out must be an Embedding, got {type(out)}")
    if features and out.features is None:
        shape = padded(height), padded(width), SLOTS
        out = out._replace(features=allocator(color, stream)(shape, BYTE))
    planes = color, depth, motion, history, state, previous_motion
    tensors = (*planes, *on_gpu, noise, weights, bias, *out)
    _native.upscaler_embed(tensors, stream, settings, values, exact, planar)
    return out


def features_backward(
    feature_gradient: Tensor,
    *,
    color: Tensor,
    depth: Tensor,
    motion: Tensor,
    history: Tensor,
    state: Tensor,
    previous_motion: Tensor,
    output_size: tuple[int, int],
    motion_scale: Pair | float | None = None,
    motion_offset: Pair = (0.0, 0.0),
    reversed_depth: bool = False,
    exposure: float | Tensor = 1.0,
    previous_exposure: float | Tensor = None,
    jitter: Pair | Tensor = (0.0, 0.0),
    previous_jitter: Pair | Tensor = (0.0, 0.0),
    reset: bool | Tensor = False,
    change_scale: float = 9.0,
    change_gain: float = 0.25,
    frame: int | Tensor = 0,
    ldr: bool = False,
    deterministic: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
    stream: Stream = None,
) -> tuple[Tensor, Tensor]:
    """The float32 gradients of history and state, from the features' [padded H, padded W, 32].

    Keywords are those of `embed`, and gradients pass straight through its rounding.
    `deterministic` adds them in one order, on one thread.
    """
    width, height = size = render_size(color, "features_backward")
    settings = checked_settings(
        size,
        output_size,
        motion_scale,
        motion_offset,
        change_scale,
        change_gain,
        reversed_depth,
        ldr,
    )
    on_gpu, values = split_scalars(
        Scalars(jitter, previous_jitter, exposure, previous_exposure, reset, frame)
    )
    if out is None:
        require_tensor(history, "features_backward: history")
        allocate = allocator(color, stream)
        out = allocate(tuple(history.shape), FLOAT), allocate((height, width, 4), FLOAT)
    elif not isinstance(out, tuple | list) or len(out) != 2:
        raise TypeError("features_backward: out must be a pair of tensors, for history and state")
    planes = color, depth, motion, history, state, previous_motion
    tensors = (*planes, *on_gpu, feature_gradient, *out)
    _native.upscaler_backward(tensors, stream, settings, values, deterministic)
    return out


@cache  # never freed, as a captured graph may hold its address
def _table_on(device: int) -> Tensor:
    return dither_table() if device == CPU else upload(dither_table(), device)
