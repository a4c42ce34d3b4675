"""The operators that decode and sample a texture, with their gradients.

Tensors are float32 and shaped as in docs/texture-model.md; latents are values, not codes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightkiln import _native
from lightkiln.textures import layout
from lightkiln.textures.sampling import sampler

_TINY = torch.finfo(torch.float32).tiny
_HDR_KNEE = 0.25


def _plain(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if tensor is None else tensor.detach().contiguous() for tensor in tensors)


def _require_floats(operation: str, latents: Tensor, weights: Tensor) -> None:
    if not (latents.is_floating_point() and weights.is_floating_point()):
        raise ValueError(
            f"{operation}: latents and weights must be float32, "
            f"got {latents.dtype} and {weights.dtype}"
        )


def _workspace(like: Tensor) -> Tensor:
    return like.new_empty(_native.texture_backward_workspace(), dtype=torch.uint8)


def _split(vector: Tensor, tap_rows: int, mips: int = 0) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The taps, offsets, weights and biases in a parameter vector."""
    return (
        vector[layout.TAPS_AT : layout.OFFSETS_AT].view(-1, *layout.TAP_ROW)[:tap_rows],
        vector[layout.OFFSETS_AT : layout.BIASES_AT].view(-1, layout.WIDTH)[:mips],
        vector[: layout.TAPS_AT].view(layout.NEURONS, layout.WIDTH),
        vector[layout.BIASES_AT :],
    )


def _one_level(
    fine: Tensor, coarse: Tensor, width: int, height: int, channels: int
) -> tuple[Tensor, tuple[Any, ...]]:
    """The latents and the layout of two grids."""
    features: Any = (*fine.shape[-1:], *coarse.shape[-1:])
    shape = layout.Layout((width, height), channels, 4, (features,), 1, 16)
    for name, grid, wanted in zip(("fine", "coarse"), (fine, coarse), shape.grids, strict=True):
        if grid.shape != wanted or grid.dtype != torch.float32:
            raise ValueError(
                f"decode: the {name} grid must be float32 {list(wanted)}, "
                f"got {grid.dtype} {list(grid.shape)}"
            )
    return torch.cat([fine.detach().flatten(), coarse.detach().flatten()]), shape.native


@torch.library.custom_op("lightkiln::texture_decode", mutates_args=())
def decode(
    fine: Tensor,
    coarse: Tensor,
    taps: Tensor,
    weights: Tensor,
    biases: Tensor,
    width: int,
    height: int,
    channels: int,
) -> Tensor:
    """The network's output over a level 0 whose cell is 4: float32 [H, W, C], with non-finite
    values zeroed."""
    _require_floats("decode", fine, weights)
    latents, shape = _one_level(fine, coarse, width, height, channels)
    out = fine.new_empty((height, width, channels))
    tensors = (*_plain(latents, taps, None, weights, None, biases, None), None, out, None)
    _native.texture_decode(tensors, None, shape, (0, 0, 0, width, height), (0, 0), "decode")
    return out


@decode.register_fake
def _(
    fine: Tensor,
    coarse: Tensor,
    taps: Tensor,
    weights: Tensor,
    biases: Tensor,
    width: int,
    height: int,
    channels: int,
) -> Tensor:
    return fine.new_empty((height, width, channels), dtype=torch.float32)


@torch.library.custom_op("lightkiln::texture_decode_backward", mutates_args=())
def _decode_backward(
    gradient: Tensor, fine: Tensor, coarse: Tensor, taps: Tensor, weights: Tensor, biases: Tensor
) -> tuple[Tensor, Tensor]:
    height, width, channels = gradient.shape
    latents, shape = _one_level(fine, coarse, width, height, channels)
    results = torch.empty_like(latents), latents.new_empty(layout.PARAMETERS)
    gradient = gradient.detach()
    # The GPU works in float16, where the gradient of a mean over millions of texels would vanish.
    peak = torch.linalg.vector_norm(gradient, torch.inf).clamp_min(_TINY)
    texture = _plain(latents, taps, None, weights, None, biases, None)
    _native.texture_backward((*texture, *results, _workspace(fine), gradient / peak), None, shape)
    return results[0].mul_(peak), results[1].mul_(peak)


@_decode_backward.register_fake
def _(
    gradient: Tensor, fine: Tensor, coarse: Tensor, taps: Tensor, weights: Tensor, biases: Tensor
) -> tuple[Tensor, Tensor]:
    return fine.new_empty(fine.numel() + coarse.numel()), fine.new_empty(layout.PARAMETERS)


def _remember_decode(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])


def _differentiate_decode(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    fine, coarse, taps, *network = ctx.saved_tensors
    latents, rest = _decode_backward(gradient, fine, coarse, taps, *network)
    to_taps, _, to_weights, to_biases = _split(rest, len(taps))
    to_grids = latents[: fine.numel()].view(fine.shape), latents[fine.numel() :].view(coarse.shape)
    return *to_grids, to_taps, to_weights, to_biases, None, None, None


decode.register_autograd(_differentiate_decode, setup_context=_remember_decode)


def _native_layout(shape: Sequence[int]) -> tuple[Any, ...]:
    return *shape[:6], bytes(shape[6:])


@torch.library.custom_op("lightkiln::texture_sample", mutates_args=())
def sample(
    latents: Tensor,
    taps: Tensor,
    offsets: Tensor,
    weights: Tensor,
    biases: Tensor,
    ranges: Tensor,
    uv: Tensor,
    lod: Tensor,
    shape: Sequence[int],
    filter: str,
    address: str,
    seed: int,
    hdr: int,
    srgb: int,
) -> Tensor:
    """Float32 [..., C] at `uv` [..., 2] and `lod` [...].

    `shape` is the width, height, channels, cell, levels and rows of taps, then each grid's
    features. `hdr` and `srgb` have a bit for each channel that passes through that curve.
    """
    _require_floats("sample", latents, weights)
    out = latents.new_empty((*uv.shape[:-1], shape[2]), dtype=torch.float32)
    tensors = (*_plain(latents, taps, offsets, weights, None, biases, ranges, uv, lod), out)
    options = sampler(0, filter, address, seed)
    _native.texture_sample(tensors, None, _native_layout(shape), options, (hdr, srgb))
    return out


@sample.register_fake
def _(
    latents: Tensor,
    taps: Tensor,
    offsets: Tensor,
    weights: Tensor,
    biases: Tensor,
    ranges: Tensor,
    uv: Tensor,
    lod: Tensor,
    shape: Sequence[int],
    *options: Any,
) -> Tensor:
    return latents.new_empty((*uv.shape[:-1], shape[2]), dtype=torch.float32)


@torch.library.custom_op("lightkiln::texture_sample_backward", mutates_args=())
def _sample_backward(
    gradient: Tensor,
    values: Tensor | None,
    latents: Tensor,
    taps: Tensor,
    offsets: Tensor,
    weights: Tensor,
    biases: Tensor,
    ranges: Tensor,
    uv: Tensor,
    lod: Tensor,
    shape: Sequence[int],
    filter: str,
    address: str,
    seed: int,
    hdr: int,
    srgb: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """`values` are the samples, needed with HDR channels."""
    results = _empty_gradients(latents, uv)
    gradient, scales = gradient.detach().contiguous(), ranges.detach()[:, 0]
    # The GPU works in float16, so the gradient at the network's output is brought to about 1.
    steepest = gradient.view(-1, shape[2])
    if values is not None:
        curved = (hdr >> torch.arange(shape[2], device=gradient.device)) % 2 == 1
        slopes = math.log(2) * (values.detach().reshape(-1, shape[2]).abs() + _HDR_KNEE)
        steepest = steepest * torch.where(curved, slopes, 1)
    if len(steepest):
        peak = (torch.linalg.vector_norm(steepest, torch.inf) * scales.abs().max()).clamp_min(1e-30)
    else:
        peak = scales.new_ones(())
    texture = _plain(latents, taps, offsets, weights, None, biases, ranges)
    tensors = (
        *texture,
        *results[:2],
        _workspace(uv),
        *_plain(uv, lod),
        gradient,
        scales / peak,
        results[2],
    )
    options = sampler(0, filter, address, seed)
    _native.texture_sample_backward(tensors, None, _native_layout(shape), options, (hdr, srgb))
    return results[0].mul_(peak), results[1].mul_(peak), results[2]


@_sample_backward.register_fake
def _(
    gradient: Tensor,
    values: Tensor | None,
    latents: Tensor,
    taps: Tensor,
    offsets: Tensor,
    weights: Tensor,
    biases: Tensor,
    ranges: Tensor,
    uv: Tensor,
    *rest: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_gradients(latents, uv)


def _empty_gradients(latents: Tensor, uv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (
        latents.new_empty(latents.shape),
        latents.new_empty(layout.PARAMETERS),
        latents.new_empty((*uv.shape[:-1], 3)),
    )


def _remember_sample(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[8:]
    ctx.save_for_backward(output if inputs[-2] else None, *inputs[:8])


def _differentiate_sample(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    latents, rest, places = _sample_backward(gradient, *saved, *ctx.options)
    network = _split(rest, tap_rows=len(saved[2]), mips=len(saved[3]))
    return latents, *network, None, places[..., :2], places[..., 2], *(None for _ in ctx.options)


sample.register_autograd(_differentiate_sample, setup_context=_remember_sample)
