"""Voxel rendering and sampling as `torch.library` operators.

Each starts with a `Field`: its four tensors, then its box and options as `flatten` lists them.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightkiln import voxels
from lightkiln.camera import Camera
from lightkiln.voxels import Gradients, Options, Rendering
from lightkiln.voxels.field import Field
from lightkiln.voxels.options import Triple, box


def flatten(center: Triple, radius: Triple, options: Options) -> list[float]:
    """An operator takes no dataclass. Saved states hold this list too, so its order is fixed."""
    return [
        *center,
        *radius,
        options.step_size,
        options.sigma_threshold,
        options.stop_threshold,
        options.near_clip,
        *options.background,
        1.0 if options.last_sample_opaque else 0.0,
        *(options.ndc or (0.0, 0.0)),
    ]


@lru_cache(maxsize=64)  # checking the values takes longer than a launch
def unflatten(*settings: float) -> tuple[Triple, Triple, Options]:
    step, sigma, stop, near, red, green, blue, opaque, a, b = settings[6:]
    ndc = (a, b) if a else None
    options = Options(step, sigma, stop, near, (red, green, blue), bool(opaque), ndc)
    return *box(settings[:3], settings[3:6]), options


def _plain(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.detach().contiguous() for tensor in tensors]


def _field(
    links: Tensor, density: Tensor, sh: Tensor, occupancy: Tensor, settings: Sequence[float]
) -> Field:
    links, density, sh, occupancy = _plain(links, density, sh, occupancy)
    return Field(links, density, sh, occupancy, *unflatten(*settings))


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
    cameras: Tensor,
    orthographic: Sequence[bool],
    width: int,
    height: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Colour, depth and alpha, without gradients. `cameras` is float64 [views, 16] on the CPU."""
    views = [
        Camera(
            np.reshape(row[:12], (3, 4)), row[12], row[13], row[14], row[15], width, height, flat
        )
        for row, flat in zip(cameras.tolist(), orthographic, strict=True)
    ]
    return voxels.render(_field(links, density, sh, occupancy, settings), views)[:3]


@render.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    density, (orthographic, width, height) = arguments[1], arguments[6:]
    shape = (len(orthographic), height, width)
    return _empty(density, *shape, 3), _empty(density, *shape), _empty(density, *shape)


@torch.library.custom_op("lightkiln::voxels_render_rays", mutates_args=())
def render_rays(
    links: Tensor,
    density: Tensor,
    sh: Tensor,
    occupancy: Tensor,
    settings: Sequence[float],
    origins: Tensor,
    directions: Tensor,
    sparsity: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Colour, depth, alpha and sparsity of rays [Q, 3]. The last is empty unless asked for."""
    field = _field(links, density, sh, occupancy, settings)
    seen = voxels.render_rays(field, *_plain(origins, directions), sparsity=sparsity)
    return seen.color, seen.depth, seen.alpha, seen.sparsity if sparsity else _empty(origins, 0)


@render_rays.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    origins, _, sparsity = arguments[5:]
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
) -> list[Tensor]:
    out = Gradients(
        density=_zeros_if(to_density, density),
        sh=_zeros_if(to_sh, sh),
        origins=_empty_if(to_rays, origins),
        directions=_empty_if(to_rays, directions),
    )
    origins, directions = _plain(origins, directions)
    voxels.render_rays_backward(
        _field(links, density, sh, occupancy, settings),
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
    to_density, to_sh, to_rays = arguments[12:]
    inputs = (*arguments[1:3], *arguments[5:7])
    return _present(*map(_empty_if, (to_density, to_sh, to_rays, to_rays), inputs))


def _remember_rays(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings, origins, directions, ctx.sparsity = inputs[4:]
    ctx.save_for_backward(*inputs[:4], origins, directions, *output[:3])
    ctx.set_materialize_grads(False)


def _rays_backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad
    # Only colour depends on the harmonics, whose gradient is by far the largest.
    wanted = (needs[1], needs[2] and incoming[0] is not None, needs[5] or needs[6])
    gradients = []
    if any(wanted):
        from_sparsity = incoming[3] if ctx.sparsity else None
        gradients = _render_rays_backward(
            *saved[:4], ctx.settings, *saved[4:6], saved[6:], *incoming[:3], from_sparsity, *wanted
        )
    density, sh, origins, directions = _spread(gradients, *wanted, wanted[2])
    return None, density, sh, None, None, origins, directions, None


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
