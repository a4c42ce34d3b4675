"""Voxel rendering and sampling as `torch.library` operators.

Each starts with a `Field`: its four tensors, then its settings as `flatten` lists them, and then,
for those that render, its background's links and data or two Nones.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightkiln import voxels
from lightkiln.camera import Camera
from lightkiln.torch.lenses import unpacked
from lightkiln.torch.voxel_settings import unflatten
from lightkiln.voxels import Background, Gradients, Rendering
from lightkiln.voxels.field import Field, anchor_of, moved


def _plain(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.detach().contiguous() for tensor in tensors]


def _field(
    links: Tensor,
    density: Tensor,
    sh: Tensor,
    occupancy: Tensor,
    settings: Sequence[float],
    background_links: Tensor | None = None,
    background: Tensor | None = None,
    anchored: bool = False,
) -> Field:
    links, density, sh, occupancy = _plain(links, density, sh, occupancy)
    center, radius, options, frame = unflatten(*settings)
    beyond = None
    if background is not None:
        background_links, background = _plain(background_links, background)
        beyond = Background(background_links, background, frame)
    field = Field(links, density, sh, occupancy, center, radius, options, beyond)
    # Here rather than in the module, because the compiler cannot trace the checks of a Frame.
    return moved(field, anchor_of(center, options)) if anchored else field


def _camera(row: list[float], lens: list[float], flat: bool, width: int, height: int) -> Camera:
    fx, fy, cx, cy = row[12:]
    pose = np.reshape(row[:12], (3, 4))
    return Camera(pose, fx, fy, cx, cy, width, height, flat, unpacked(lens))


def _empty(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _zeros_if(wanted: bool, like: Tensor) -> Tensor | None:
    return like.new_zeros(like.shape) if wanted else None


def _empty_if(wanted: bool, like: Tensor) -> Tensor | None:
    return like.new_empty(like.shape) if wanted else None


def _present(*tensors: Tensor | None) -> list[Tensor]:
    """An operator cannot return None, so a backward one lists only the gradients wanted."""
    return [tensor for tensor in tensors if tensor is not None]


def _spread(gradients: list[Tensor], *wanted: bool) -> list[Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if flag else None for flag in wanted]


@torch.library.custom_op("lightkiln::voxels_render", mutates_args=())
def render(
    links: Tensor,
    density: Tensor,
    sh: Tensor,
    occupancy: Tensor,
    settings: Sequence[float],
    background_links: Tensor | None,
    background: Tensor | None,
    cameras: Tensor,
    lenses: Tensor,
    orthographic: Sequence[bool],
    width: int,
    height: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Colour, depth and alpha, without gradients, from `rays.host_cameras` and `host_lenses`."""
    views = [
        _camera(row, lens, flat, width, height)
        for row, lens, flat in zip(cameras.tolist(), lenses.tolist(), orthographic, strict=True)
    ]
    field = _field(links, density, sh, occupancy, settings, background_links, background)
    return voxels.render(field, views)[:3]


@render.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    density, (orthographic, width, height) = arguments[1], arguments[9:]
    shape = (len(orthographic), height, width)
    return _empty(density, *shape, 3), _empty(density, *shape), _empty(density, *shape)


@torch.library.custom_op("lightkiln::voxels_render_rays", mutates_args=())
def render_rays(
    links: Tensor,
    density: Tensor,
    sh: Tensor,
    occupancy: Tensor,
    settings: Sequence[float],
    background_links: Tensor | None,
    background: Tensor | None,
    anchored: bool,
    origins: Tensor,
    directions: Tensor,
    sparsity: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Colour, depth, alpha and sparsity of rays [Q, 3]. The last is empty unless asked for.

    anchored: the rays are in a world whose origin has moved to the field's `anchor_of`.
    """
    field = _field(links, density, sh, occupancy, settings, background_links, background, anchored)
    seen = voxels.render_rays(field, *_plain(origins, directions), sparsity=sparsity)
    return seen.color, seen.depth, seen.alpha, seen.sparsity if sparsity else _empty(origins, 0)


@render_rays.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    origins, _, sparsity = arguments[8:]
    count = origins.shape[0]
    shapes = ((count, 3), (count,), (count,), (count if sparsity else 0,))
    return tuple(_empty(origins, *shape) for shape in shapes)


@torch.library.custom_op("lightkiln::voxels_render_rays_backward", mutates_args=())
def _render_rays_backward(
    links: Tensor,
    density: Tensor,
    sh: Tensor,
    occupancy: Tensor,
    settings: Sequence[float],
    background_links: Tensor | None,
    background: Tensor | None,
    anchored: bool,
    origins: Tensor,
    directions: Tensor,
    rendered: Sequence[Tensor],
    from_color: Tensor | None,
    from_depth: Tensor | None,
    from_alpha: Tensor | None,
    from_sparsity: Tensor | None,
    to_density: bool,
    to_sh: bool,
    to_rays: bool,
    to_background: bool,
) -> list[Tensor]:
    out = Gradients(
        density=_zeros_if(to_density, density),
        sh=_zeros_if(to_sh, sh),
        origins=_empty_if(to_rays, origins),
        directions=_empty_if(to_rays, directions),
        background=None if background is None else _zeros_if(to_background, background),
    )
    origins, directions = _plain(origins, directions)
    voxels.render_rays_backward(
        _field(links, density, sh, occupancy, settings, background_links, background, anchored),
        origins,
        directions,
        Rendering(*_plain(*rendered)),
        Rendering(*_plain(from_color, from_depth, from_alpha, from_sparsity)),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        out=out,
    )
    return _present(*out)


@_render_rays_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    to_density, to_sh, to_rays, to_background = arguments[15:]
    inputs = (*arguments[1:3], *arguments[8:10], arguments[6])
    return _present(*map(_empty_if, (to_density, to_sh, to_rays, to_rays, to_background), inputs))


def _remember_rays(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings, links, background, ctx.anchored, origins, directions, ctx.sparsity = inputs[4:]
    ctx.save_for_backward(*inputs[:4], links, background, origins, directions, *output[:3])
    ctx.set_materialize_grads(False)


def _rays_backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad
    from_color, from_sparsity = incoming[0], incoming[3] if ctx.sparsity else None
    # Only colour depends on the harmonics, whose gradient is by far the largest.
    to_sh, to_rays = needs[2] and from_color is not None, needs[8] or needs[9]
    to_background = needs[6] and (from_color is not None or from_sparsity is not None)
    wanted = (needs[1], to_sh, to_rays, to_background)
    gradients = []
    if any(wanted):
        field = (*saved[:4], ctx.settings, *saved[4:6], ctx.anchored)
        gradients = _render_rays_backward(
            *field, *saved[6:8], saved[8:], *incoming[:3], from_sparsity, *wanted
        )
    density, sh, origins, directions, background = _spread(
        gradients, needs[1], to_sh, to_rays, to_rays, to_background
    )
    return None, density, sh, None, None, None, background, None, origins, directions, None


render_rays.register_autograd(_rays_backward, setup_context=_remember_rays)


@torch.library.custom_op("lightkiln::voxels_sample", mutates_args=())
def sample(
    links: Tensor,
    density: Tensor,
    sh: Tensor,
    occupancy: Tensor,
    settings: Sequence[float],
    points: Tensor,
) -> tuple[Tensor, Tensor]:
    """The density [P, 1] and harmonics [P, 3B] at points [P, 3]."""
    found = voxels.sample(_field(links, density, sh, occupancy, settings), *_plain(points))
    return found.density, found.sh


@sample.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    sh, points = arguments[2], arguments[5]
    return _empty(points, points.shape[0], 1), _empty(points, points.shape[0], sh.shape[1])


@torch.library.custom_op("lightkiln::voxels_sample_backward", mutates_args=())
def _sample_backward(
    links: Tensor,
    density: Tensor,
    sh: Tensor,
    occupancy: Tensor,
    settings: Sequence[float],
    points: Tensor,
    from_density: Tensor | None,
    from_sh: Tensor | None,
    to_density: bool,
    to_sh: bool,
    to_points: bool,
) -> list[Tensor]:
    out = Gradients(
        density=_zeros_if(to_density, density),
        sh=_zeros_if(to_sh, sh),
        points=_empty_if(to_points, points),
    )
    points, from_density, from_sh = _plain(points, from_density, from_sh)
    voxels.sample_backward(
        _field(links, density, sh, occupancy, settings),
        points,
        density=from_density,
        sh=from_sh,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        out=out,
    )
    return _present(*out)


@_sample_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    return _present(*map(_empty_if, arguments[8:], (*arguments[1:3], arguments[5])))


def _remember_points(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings = inputs[4]
    ctx.save_for_backward(*inputs[:4], inputs[5])
    ctx.set_materialize_grads(False)


def _points_backward(
    ctx: Any, from_density: Tensor | None, from_sh: Tensor | None
) -> tuple[Tensor | None, ...]:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad
    wanted = (needs[1] and from_density is not None, needs[2] and from_sh is not None, needs[5])
    gradients = []
    if any(wanted):
        gradients = _sample_backward(
            *saved[:4], ctx.settings, saved[4], from_density, from_sh, *wanted
        )
    density, sh, points = _spread(gradients, *wanted)
    return None, density, sh, None, None, points


sample.register_autograd(_points_backward, setup_context=_remember_points)
