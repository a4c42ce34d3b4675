"""The forward and backward kernels with their buffers, for the layers above to build on."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native
from lightkiln.tensors import BYTE, FLOAT, INT, Stream, Tensor, allocator, require_tensor

CAMERA_FLOATS = 16
MAX_TRACK = 128
# What `find_problems` reports, a bit each.
PROBLEMS = (("centers", "finite"), ("radii", "finite and over 1e-6"), ("opacity", "in [0, 1]"))


class Spheres(NamedTuple):
    """float32 with any strides. Each may have a first axis of views."""

    centers: Tensor  # [N, 3]
    radii: Tensor  # [N]
    features: Tensor  # [N, K]
    opacity: Tensor = None  # [N]
    background: Tensor = None  # [K] or [H, W, K]


class Settings(NamedTuple):
    """Fields of lk_sphere_scene (kernels/spheres/spheres.h), in the order the bindings read."""

    views: int
    width: int
    height: int
    orthographic: bool
    gamma: float
    near: float
    far: float
    background_depth: float = 1e-6
    allowed_difference: float = 0.0
    max_hits: int = 0
    track: int = 0
    pulsar_rays: bool = False
    pulsar_gradient: bool = False


class Images(NamedTuple):
    """Each is [(views,) H, W, ...]. Those after alpha are optional."""

    color: Tensor
    depth: Tensor
    alpha: Tensor
    ids: Tensor = None
    depths: Tensor = None
    weights: Tensor = None
    hits: Tensor = None
    state: Tensor = None


class Gradients(NamedTuple):
    centers: Tensor
    radii: Tensor
    features: Tensor
    opacity: Tensor
    cameras: Tensor  # [views, CAMERA_FLOATS]
    poses: Tensor  # [4, 4] for one view, or [views, 4, 4]


def workspace_bytes(spheres: Spheres, settings: Settings) -> tuple[int, int, int]:
    """Of the trace, and of the scratch memory for the forward and the backward pass."""
    for name, tensor, axes in (
        ("centers", spheres.centers, "3"),
        ("features", spheres.features, "K"),
    ):
        require_tensor(tensor, f"render: {name}")
        if len(tensor.shape) < 2:
            raise ValueError(f"render: {name} must be [N, {axes}], got {list(tensor.shape)}")
    return _native.spheres_workspaces(
        settings, int(spheres.centers.shape[-2]), int(spheres.features.shape[-1])
    )[:3]


def image_layouts(
    settings: Settings, channels: int, batched: bool
) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
    """The shape and dtype of each field of `Images`."""
    plane = (settings.views, settings.height, settings.width)[0 if batched else 1 :]
    tracked = (*plane, settings.track)
    return {
        "color": ((*plane, channels), FLOAT),
        "depth": (plane, FLOAT),
        "alpha": (plane, FLOAT),
        "ids": (tracked, INT),
        "depths": (tracked, FLOAT),
        "weights": (tracked, FLOAT),
        "hits": (plane, INT),
        "state": ((*plane, 3), FLOAT),
    }


def forward(
    spheres: Spheres,
    cameras: NDArray[np.float32] | Tensor,
    settings: Settings,
    *,
    batched: bool,
    poses: Tensor = None,
    extras: tuple[str, ...] = (),
    given: dict[str, Tensor] | None = None,
    stream: Stream = None,
) -> tuple[Images, Tensor]:
    """Render, and return the images with the trace that `backward` needs.

    `cameras` is [views, CAMERA_FLOATS], in NumPy or on the spheres' device. `poses` on that
    device, [(views,) 4, 4], replaces those of NumPy cameras. `extras` names the optional images to
    make. `given` holds, by name, any image or workspace that is not to be allocated.
    """
    trace_bytes, scratch_bytes, _ = workspace_bytes(spheres, settings)
    layouts = image_layouts(settings, int(spheres.features.shape[-1]), batched)
    layouts |= {"trace": ((trace_bytes,), BYTE), "scratch": ((scratch_bytes,), BYTE)}
    buffers, new = dict(given or {}), allocator(spheres.centers, stream)
    for name in ("color", "depth", "alpha", *extras, "trace", "scratch"):
        if name not in buffers:
            buffers[name] = new(*layouts[name])
    trace, scratch = buffers.pop("trace"), buffers.pop("scratch")
    images = Images(**buffers)
    on_host = isinstance(cameras, np.ndarray)
    tensors = (*spheres, None if on_host else cameras, poses, *images, trace, scratch)
    _native.spheres_render(tensors, stream, settings, cameras if on_host else None)
    return images, trace


def backward(
    spheres: Spheres,
    settings: Settings,
    images: Images,
    trace: Tensor,
    incoming: tuple[Tensor, Tensor, Tensor],
    *,
    cameras: bool = False,
    poses: bool = False,
    deterministic: bool = False,
    stream: Stream = None,
) -> Gradients:
    """From the gradients of colour, depth and alpha, any of which may be None, to the spheres'.

    Ask for that of the packed `cameras`, or of their `poses` alone.
    """

    new = allocator(spheres.centers, stream)
    gradients = Gradients(
        new(spheres.centers.shape, FLOAT),
        new(spheres.radii.shape, FLOAT),
        new(spheres.features.shape, FLOAT),
        None if spheres.opacity is None else new(spheres.opacity.shape, FLOAT),
        new((settings.views, CAMERA_FLOATS), FLOAT) if cameras else None,
        new((settings.views, 4, 4) if settings.views > 1 else (4, 4), FLOAT) if poses else None,
    )
    scratch = new(workspace_bytes(spheres, settings)[2:], BYTE)
    tensors = (*spheres, *images[:3], trace, *incoming, *gradients, scratch)
    _native.spheres_backward(tensors, stream, settings, deterministic)
    return gradients


def find_problems(spheres: Spheres, settings: Settings, stream: Stream = None) -> Tensor:
    """int32 on the spheres' device. Its first entry has a bit for each of `PROBLEMS` found."""
    require_tensor(spheres.centers, "render: centers")
    problems = allocator(spheres.centers, stream)((2,), INT)
    _native.spheres_check((*spheres, problems), stream, settings)
    return problems
