"""Sphere rendering with gradients to the spheres, the background and the camera."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightkiln.camera import Camera
from lightkiln.spheres import pipeline, rendering
from lightkiln.spheres.pipeline import Images, Spheres
from lightkiln.spheres.rendering import Rendering
from lightkiln.torch import sphere_operators
from lightkiln.torch.rays import host_cameras
from lightkiln.torch.sphere_operators import background_gradient, detached


def render(
    centers: Tensor,
    radii: Tensor,
    features: Tensor,
    camera: Camera | Sequence[Camera],
    gamma: float = 1e-4,
    near: float = 0.01,
    far: float = 100.0,
    opacity: Tensor | None = None,
    background: Tensor | tuple[float, ...] | None = None,
    *,
    background_depth: float = 1e-6,
    track: int = 0,
    count_hits: bool = False,
    max_hits: int | None = None,
    allowed_difference: float = 0.0,
    check: bool = False,
    deterministic: bool = False,
) -> Rendering:
    """`lightkiln.spheres.render`, with true gradients of colour, depth and alpha.

    They reach every tensor given, those inside a `Camera` included, with the set of hits held
    fixed. Images always repeat bit for bit. Gradients do with `deterministic=True`, or under
    `torch.use_deterministic_algorithms`.
    """
    views = rendering.as_views(camera)
    settings = rendering.settings_for(
        views, gamma, near, far, background_depth, track, max_hits, allowed_difference
    )
    if isinstance(background, tuple) and isinstance(centers, Tensor):
        background = centers.new_tensor(background)
    spheres = Spheres(centers, radii, features, opacity, background)
    for name, tensor in zip(Spheres._fields, spheres, strict=True):
        if not (
            isinstance(tensor, Tensor) or (tensor is None and name in ("opacity", "background"))
        ):
            raise TypeError(f"render: {name} must be a torch.Tensor, got {type(tensor)}")
    if check:
        rendering.raise_problems(detached(spheres), settings)
    options = (settings, not isinstance(camera, Camera), count_hits, deterministic)
    if torch.compiler.is_compiling() or type(centers) not in (Tensor, torch.nn.Parameter):
        return sphere_operators.render(spheres, _packed(views), *options)
    intrinsics = [(view.fx, view.fy, view.cx, view.cy) for view in views]
    poses = [view.camera_to_world for view in views]
    if all(view.packed for view in views):
        cameras, poses = np.array([view.packed for view in views], np.float32), []
    elif all(_is_ready(pose, centers) for pose in poses) and all(
        type(value) is float for four in intrinsics for value in four
    ):
        cameras = np.array([(0,) * 12 + four for four in intrinsics], np.float32)
    else:
        return sphere_operators.render(spheres, _packed(views), *options)
    return Rendering(*_Render.apply(*spheres, cameras, *options, *poses))  # type: ignore[no-untyped-call]


def _packed(views: Sequence[Camera]) -> Tensor:
    if all(view.packed is not None for view in views):
        return host_cameras(views).float()
    packed: Tensor = rendering.stack_with_torch(views)
    return packed


def _is_ready(pose: object, centers: Tensor) -> bool:
    """Whether the kernels can read the pose where it is."""
    wanted = ((4, 4), torch.float32, centers.device)
    return isinstance(pose, Tensor) and (pose.shape, pose.dtype, pose.device) == wanted


class _Render(torch.autograd.Function):
    """The operators' work for the usual cameras, at a third of their time on the host."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        spheres, poses = arguments[:5], arguments[10:]
        cameras, settings, batched, count_hits, ctx.deterministic = arguments[5:10]
        stacked = torch.stack(poses) if len(poses) > 1 else poses[0].contiguous() if poses else None
        extras = rendering.extras_for(settings.track, count_hits)
        images, trace = pipeline.forward(
            Spheres(*spheres), cameras, settings, batched=batched, poses=stacked, extras=extras
        )
        ctx.settings = settings
        ctx.background_shape = None if spheres[4] is None else spheres[4].shape
        ctx.save_for_backward(*spheres[:4], *images[:3], trace)
        ctx.set_materialize_grads(False)
        if settings.track:
            ctx.mark_non_differentiable(images.weights)
        return (*images[:3], images.ids, images.weights, images.hits)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        *spheres, color, depth, alpha, trace = ctx.saved_tensors
        from_color, from_depth, from_alpha = incoming[:3]
        wanted_poses = ctx.needs_input_grad[10:]
        gradients = pipeline.backward(
            Spheres(*spheres),
            ctx.settings,
            Images(color, depth, alpha),
            trace,
            (from_color, from_depth, from_alpha),
            poses=any(wanted_poses),
            deterministic=ctx.deterministic or torch.are_deterministic_algorithms_enabled(),
        )
        to_background, to_poses = None, [None] * len(wanted_poses)
        if ctx.needs_input_grad[4] and from_color is not None:
            to_background = background_gradient(from_color, alpha, ctx.background_shape)
        if any(wanted_poses):
            to_poses = gradients.poses.unbind() if len(wanted_poses) > 1 else [gradients.poses]
        return (*gradients[:4], to_background, *[None] * 5, *to_poses)
