"""Sphere rendering as `torch.library` operators, for compilers and tracers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightkiln.spheres import pipeline, rendering
from lightkiln.spheres.pipeline import Images, Settings, Spheres
from lightkiln.spheres.rendering import Rendering
from lightkiln.tensors import torch_dtype


def render(
    spheres: Spheres,
    cameras: Tensor,
    settings: Settings,
    batched: bool,
    count_hits: bool,
    deterministic: bool,
) -> Rendering:
    """`cameras` is [views, 16], on the CPU or with the spheres."""
    integers = [
        settings.width,
        settings.height,
        int(settings.orthographic),
        settings.max_hits,
        settings.track,
    ]
    reals = [
        settings.gamma,
        settings.near,
        settings.far,
        settings.background_depth,
        settings.allowed_difference,
    ]
    color, depth, alpha, ids, weights, hits, _ = _render(
        *spheres, cameras, integers, reals, batched, count_hits, deterministic
    )
    ids, weights = (ids, weights) if settings.track else (None, None)
    return Rendering(color, depth, alpha, ids, weights, hits if count_hits else None)


def detached(spheres: Sequence[Tensor | None]) -> Spheres:
    return Spheres._make(None if tensor is None else tensor.detach() for tensor in spheres)


def background_gradient(from_color: Tensor, alpha: Tensor, shape: Sequence[int]) -> Tensor:
    return (from_color * (1 - alpha)[..., None]).sum_to_size(shape)


def _settings(views: int, integers: Sequence[int], reals: Sequence[float]) -> Settings:
    """An operator's arguments cannot be a named tuple, so its fields travel in two lists."""
    width, height, orthographic, max_hits, track = map(int, integers)
    gamma, near, far, background_depth, allowed = map(float, reals)
    return Settings(
        int(views),
        width,
        height,
        bool(orthographic),
        gamma,
        near,
        far,
        background_depth,
        allowed,
        max_hits,
        track,
    )


def _results(
    spheres: Spheres, settings: Settings, batched: bool, count_hits: bool
) -> dict[str, Tensor]:
    """The operator's outputs. Those not asked for are empty."""
    trace_bytes = pipeline.workspace_bytes(spheres, settings).trace
    layouts = pipeline.image_layouts(settings, spheres.features.shape[-1], batched)
    wanted = ("color", "depth", "alpha", *rendering.extras_for(settings.track, count_hits))
    results = {
        name: spheres.centers.new_empty(
            layouts[name][0] if name in wanted else 0, dtype=torch_dtype(layouts[name][1])
        )
        for name in Rendering._fields
    }
    # Zeros, as an operator's outputs must depend on its inputs alone, padding included.
    return results | {"trace": spheres.centers.new_zeros(trace_bytes, dtype=torch.uint8)}


@torch.library.custom_op("lightkiln::spheres_render", mutates_args=())
def _render(
    centers: Tensor,
    radii: Tensor,
    features: Tensor,
    opacity: Tensor | None,
    background: Tensor | None,
    cameras: Tensor,
    integers: Sequence[int],
    reals: Sequence[float],
    batched: bool,
    count_hits: bool,
    deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    spheres = detached((centers, radii, features, opacity, background))
    settings = _settings(len(cameras), integers, reals)
    results = _results(spheres, settings, batched, count_hits)
    cameras = cameras.detach().contiguous()
    given = {name: tensor for name, tensor in results.items() if tensor.numel()}
    pipeline.forward(
        spheres,
        cameras.numpy() if cameras.is_cpu else cameras,
        settings,
        batched=batched,
        given=given,
    )
    color, depth, alpha, ids, weights, hits, trace = results.values()
    return color, depth, alpha, ids, weights, hits, trace


@_render.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    cameras, integers, reals, batched, count_hits, _ = arguments[5:]
    settings = _settings(cameras.shape[0], integers, reals)
    return tuple(_results(Spheres(*arguments[:5]), settings, batched, count_hits).values())


@torch.library.custom_op("lightkiln::spheres_render_backward", mutates_args=())
def _render_backward(
    centers: Tensor,
    radii: Tensor,
    features: Tensor,
    opacity: Tensor | None,
    rendered: Sequence[Tensor],
    from_color: Tensor | None,
    from_depth: Tensor | None,
    from_alpha: Tensor | None,
    views: int,
    integers: Sequence[int],
    reals: Sequence[float],
    to_cameras: bool,
    deterministic: bool,
) -> list[Tensor]:
    color, depth, alpha, trace = (tensor.detach() for tensor in rendered)
    incoming = [
        None if tensor is None else tensor.detach()
        for tensor in (from_color, from_depth, from_alpha)
    ]
    gradients = pipeline.backward(
        detached((centers, radii, features, opacity, None)),
        _settings(views, integers, reals),
        Images(color, depth, alpha),
        trace,
        (incoming[0], incoming[1], incoming[2]),
        cameras=to_cameras,
        deterministic=deterministic or torch.are_deterministic_algorithms_enabled(),
    )
    return [gradient for gradient in gradients if gradient is not None]


@_render_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    views, to_cameras = arguments[8], arguments[11]
    shapes = [tensor.shape for tensor in arguments[:4] if tensor is not None]
    shapes += [(views, pipeline.CAMERA_FLOATS)] if to_cameras else []
    return [arguments[0].new_empty(shape) for shape in shapes]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    background, cameras, ctx.integers, ctx.reals, _, _, ctx.deterministic = inputs[4:]
    ctx.background_shape = None if background is None else background.shape
    ctx.views, ctx.camera_device = cameras.shape[0], cameras.device
    ctx.save_for_backward(*inputs[:4], *output[:3], output[6])
    ctx.mark_non_differentiable(output[4])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    centers, radii, features, opacity, *rendered = ctx.saved_tensors
    wants_background, wants_cameras = ctx.needs_input_grad[4:6]
    gradients = _render_backward(
        *(centers, radii, features, opacity, rendered, *incoming[:3]),
        *(ctx.views, ctx.integers, ctx.reals, wants_cameras, ctx.deterministic),
    )
    to_background = None
    if wants_background and incoming[0] is not None:
        to_background = background_gradient(incoming[0], rendered[2], ctx.background_shape)
    to_opacity = None if opacity is None else gradients[3]
    to_cameras = gradients[-1].to(ctx.camera_device) if wants_cameras else None
    return (*gradients[:3], to_opacity, to_background, to_cameras, *[None] * 5)


_render.register_autograd(_backward, setup_context=_remember)
