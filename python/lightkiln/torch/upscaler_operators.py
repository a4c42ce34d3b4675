"""The upscaler's input stage as `torch.library` operators.

Their `frame` is color, depth, motion and then the `Scalars`, which are tensors even on the host so
that compiled code takes new values. `numbers` is motion_offset, change_scale and change_gain, and
`flags` is reversed_depth, ldr and exact.
"""

from collections.abc import Sequence
from math import tau
from typing import Any

import torch
from torch import Tensor

from lightkiln import upscaler
from lightkiln.pixels import from_fp8, to_fp8
from lightkiln.upscaler.frame import CHANNELS, SLOTS, Scalars, padded

CODES = (torch.uint8, torch.float8_e4m3fn)


def quantized(weights: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """As the kernel takes them: e4m3 codes and float16."""
    weights = weights.detach().contiguous()
    codes = weights.view(torch.uint8) if weights.dtype in CODES else to_fp8(weights.float())
    return codes, bias.detach().half().contiguous()


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


def _keywords(
    history: Tensor | None,
    state: Tensor | None,
    previous_motion: Tensor | None,
    frame: Sequence[Tensor],
    output_size: Sequence[int],
    motion_scale: Sequence[float] | None,
    numbers: Sequence[float],
    flags: Sequence[bool],
) -> dict[str, Any]:
    """Those that `embed` and `features_backward` share."""
    names = ("history", "state", "previous_motion", "color", "depth", "motion", *Scalars._fields)
    tensors = (history, state, previous_motion, *frame[:3], *(s.contiguous() for s in frame[3:]))
    return dict(
        zip(names, map(_detached, tensors), strict=True),
        output_size=output_size,
        motion_scale=motion_scale,
        motion_offset=numbers[:2],
        change_scale=numbers[2],
        change_gain=numbers[3],
        reversed_depth=flags[0],
        ldr=flags[1],
    )


@torch.library.custom_op("lightkiln::upscaler_embed", mutates_args=())
def embed(
    weights: Tensor,
    bias: Tensor,
    history: Tensor | None,
    state: Tensor | None,
    previous_motion: Tensor | None,
    noise: Tensor | None,
    frame: Sequence[Tensor],
    output_size: Sequence[int],
    motion_scale: Sequence[float] | None,
    numbers: Sequence[float],
    flags: Sequence[bool],
    planar: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The tokens' values, and the motion candidates."""
    codes, bias = quantized(weights, bias)
    shared = _keywords(
        history, state, previous_motion, frame, output_size, motion_scale, numbers, flags
    )
    result = upscaler.embed(
        **shared, weights=codes, bias=bias, noise=noise, exact=flags[2], planar=planar
    )
    return from_fp8(result.tokens, dtype), result.candidates


@embed.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    color, (planar, dtype) = arguments[6][0], arguments[11:]
    height, width = color.shape[:2]
    grid = padded(height) // 2, padded(width) // 2
    tokens = color.new_empty(
        (2, *grid, CHANNELS // 2) if planar else (*grid, CHANNELS), dtype=dtype
    )
    return tokens, color.new_empty((3, height, width, 2), dtype=torch.float16)


@torch.library.custom_op("lightkiln::upscaler_embed_backward", mutates_args=())
def _embed_backward(
    weights: Tensor,
    bias: Tensor,
    history: Tensor | None,
    state: Tensor | None,
    previous_motion: Tensor | None,
    noise: Tensor | None,
    frame: Sequence[Tensor],
    output_size: Sequence[int],
    motion_scale: Sequence[float] | None,
    numbers: Sequence[float],
    flags: Sequence[bool],
    gradient: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Those `wanted` of the first four arguments' gradients, from the interleaved tokens'."""
    codes, rounded_bias = quantized(weights, bias)
    shared = _keywords(
        history, state, previous_motion, frame, output_size, motion_scale, numbers, flags
    )
    features = upscaler.embed(
        **shared, weights=codes, bias=rounded_bias, noise=noise, features=True
    ).features
    rows, columns = gradient.shape[:2]
    slots = features.view(rows, 2, columns, 2, SLOTS).transpose(1, 2).contiguous()
    x, matrix = from_fp8(slots, torch.float32).view(-1, 4 * SLOTS), from_fp8(codes, torch.float32)
    matrix.nan_to_num_()  # the rows of empty slots may hold anything

    found: list[Any] = [None] * 4
    with torch.autocast(gradient.device.type, enabled=False):
        # A token cannot tell whether it was clamped: every sum above 6.25 rounds to 6.5.
        free = torch.addmm(rounded_bias.float(), x, matrix).abs_() <= tau
        to_sums = gradient.detach().float().reshape(free.shape).where(free, 0)
        if wanted[0]:
            found[0] = x.T @ to_sums
        if wanted[1]:
            found[1] = to_sums.sum(0)
        if any(wanted[2:]) and not (shared["reset"].is_cpu and shared["reset"]):
            to_slots = (to_sums @ matrix.T).view(rows, columns, 2, 2, SLOTS)
            found[2:] = upscaler.features_backward(
                to_slots.transpose(1, 2).contiguous().view(features.shape),
                **shared,
                deterministic=torch.are_deterministic_algorithms_enabled(),
            )
    return [
        like.new_zeros(like.shape) if result is None else result.to(like.dtype)
        for like, result, flag in zip((weights, bias, history, state), found, wanted, strict=True)
        if flag and like is not None
    ]


@_embed_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    pairs = zip(arguments[:4], arguments[12], strict=True)
    return [like.new_empty(like.shape) for like, flag in pairs if flag]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.settings, ctx.planar = inputs[7:11], inputs[11]
    ctx.save_for_backward(*inputs[:6], *inputs[6])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradient: Tensor | None, _: Tensor | None) -> tuple[Any, ...]:
    saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[:4]
    found = [None] * 4
    if gradient is not None and any(wanted):
        gradient = torch.cat(gradient.unbind(), -1) if ctx.planar else gradient
        results = iter(_embed_backward(*saved[:6], saved[6:], *ctx.settings, gradient, wanted))
        found = [next(results) if flag else None for flag in wanted]
    return *found, None, None, [None] * len(saved[6:]), *[None] * 6


embed.register_autograd(_backward, setup_context=_remember)
