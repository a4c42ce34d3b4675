"""Sphere rendering with gradients to the spheres, the background and the camera."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable

from lightkiln.camera import Camera
from lightkiln.spheres import pipeline, rendering
from lightkiln.spheres.pipeline import Images, Settings, Spheres
from lightkiln.spheres.rendering import Rendering
from lightkiln.torch import sphere_operators
from lightkiln.torch.rays import host_cameras
from lightkiln.torch.sphere_operators import background_gradient, detached

_NO_POSE = (0.0,) * 12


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
    fixed. Images repeat bit for bit, and so do the gradients of one view. Those of several do with
    `deterministic=True`, or under `torch.use_deterministic_algorithms`.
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
    if (
        torch.compiler.is_compiling()
        or type(centers) not in (Tensor, torch.nn.Parameter)
        or torch._C._len_torch_dispatch_stack()  # a mode such as make_fx's sees only operators
        or (ready := _ready_cameras(views, centers)) is None
    ):
        return sphere_operators.render(spheres, _packed(views), *options)
    cameras, poses = ready
    # A tracer records an autograd function, but not the bare kernels.
    if _records_gradients((*spheres, *poses)) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return Rendering(*_Render.apply((cameras, *options), *spheres, *poses))  # type: ignore[no-untyped-call]
    images, _ = _forward(spheres, poses, cameras, *options[:3], traced=False)
    return Rendering(*images[:3], images.ids, images.weights, images.hits)


def _records_gradients(tensors: Iterable[Tensor | None]) -> bool:
    """Whether autograd, in either mode, must see a call on these."""
    return forward_ad._current_level >= 0 or (
        torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    )


def _packed(views: Sequence[Camera]) -> Tensor:
    if all(view.packed is not None for view in views):
        return host_cameras(views).float()
    packed: Tensor = rendering.stack_with_torch(views)
    return packed


def _ready_cameras(
    views: Sequence[Camera], centers: Tensor
) -> tuple[NDArray[np.float32], list[Tensor]] | None:
    """The cameras on the host and any poses to replace theirs, if the kernels can read them where
    they are."""
    if views[0].packed and all(view.packed for view in views):
        return np.array([view.packed for view in views], np.float32), []
    rows, poses, wanted = [], [], ((4, 4), torch.float32, centers.device)
    for view in views:
        pose = view.camera_to_world
        if not (
            isinstance(pose, Tensor)
            and (pose.shape, pose.dtype, pose.device) == wanted
            and type(view.fx) is type(view.fy) is type(view.cx) is type(view.cy) is float
        ):
            return None
        rows.append((*_NO_POSE, view.fx, view.fy, view.cx, view.cy))
        poses.append(pose)
    return np.array(rows, np.float32), poses


def _forward(
    spheres: Spheres,
    poses: Sequence[Tensor],
    cameras: NDArray[np.float32],
    settings: Settings,
    batched: bool,
    count_hits: bool,
    *,
    traced: bool,
) -> tuple[Images, Tensor]:
    stacked = (
        torch.stack(tuple(poses)) if len(poses) > 1 else poses[0].contiguous() if poses else None
    )
    extras = rendering.extras_for(settings.track, count_hits)
    return pipeline.forward(
        spheres, cameras, settings, batched=batched, poses=stacked, extras=extras, traced=traced
    )


class _Render(torch.autograd.Function):
    """The operators' work for the usual cameras, at a third of their time on the host."""

    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor | None, ...]:
        spheres, poses = Spheres._make(tensors[:5]), tensors[5:]
        cameras, settings, batched, count_hits, ctx.deterministic = options
        images, trace = _forward(
            spheres, poses, cameras, settings, batched, count_hits, traced=True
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
        wanted_poses = ctx.needs_input_grad[6:]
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
        if ctx.needs_input_grad[5] and from_color is not None:
            to_background = background_gradient(from_color, alpha, ctx.background_shape)
        if any(wanted_poses):
            to_poses = gradients.poses.unbind() if len(wanted_poses) > 1 else [gradients.poses]
        return (None, *gradients[:4], to_background, *to_poses)
