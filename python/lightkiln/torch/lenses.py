"""Undoing a lens's distortion, with gradients to the points."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightkiln.lens import NEWTON_STEPS, Distortion


def unpacked(lens: Sequence[float]) -> Distortion | None:
    """From `Distortion.packed`, where zeros stand for None."""
    k1, k2, p1, p2, k3, k4, fisheye = lens
    return Distortion(k1, k2, p1, p2, k3, k4, bool(fisheye)) if any(lens) else None


# An operator, because the compiler takes over a minute to unroll the steps.
@torch.library.custom_op("lightkiln::undistort", mutates_args=())
def undistort(seen: Tensor, lens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For points `seen` [2, ...], the ideal points that land on them [2, ...], whether there are
    any [...], and their slopes by `seen`: xx, xy and yy [3, ...]. Where there are none, all are 0.

    `lens` is `Distortion.packed`, on the CPU.
    """
    distortion = unpacked(lens.tolist()) or Distortion()
    x, y = seen_x, seen_y = seen.contiguous().unbind()
    for _ in range(NEWTON_STEPS):
        x, y = distortion.newton_step(x, y, seen_x, seen_y)
    admitted = distortion.explains(x, y, seen_x, seen_y)
    xx, xy, yy = distortion.slopes(x, y)
    inverse = torch.stack([yy, -xy, xx]) / (xx * yy - xy * xy)
    return torch.stack([x, y]).where(admitted, 0), admitted, inverse.where(admitted, 0)


@undistort.register_fake
def _(seen: Tensor, lens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape = seen.shape[1:]
    admitted = seen.new_empty(shape, dtype=torch.bool)
    return seen.new_empty(seen.shape), admitted, seen.new_empty((3, *shape))


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(output[2])


def _backward(ctx: Any, incoming: Tensor, *_: Tensor) -> tuple[Tensor, None]:
    (xx, xy, yy), (x, y) = ctx.saved_tensors[0], incoming
    return torch.stack([xx * x + xy * y, xy * x + yy * y]), None


undistort.register_autograd(_backward, setup_context=_remember)
