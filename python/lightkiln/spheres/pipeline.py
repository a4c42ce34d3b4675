"""The forward and backward kernels with their buffers, for the layers above to build on."""

from functools import lru_cache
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


class Workspaces(NamedTuple):
    """In bytes."""

    trace: int
    forward: int
    backward: int
    backward_with_depth: int
    fit: int


def workspace_bytes(spheres: Spheres, settings: Settings) -> Workspaces:
    return workspaces_for(settings, *_counts(spheres))


@lru_cache(maxsize=64)
def workspaces_for(settings: Settings, count: int, channels: int) -> Workspaces:
    return Workspaces(*_native.spheres_workspaces(settings, count, channels))


def _counts(spheres: Spheres) -> tuple[int, int]:
    """Of spheres and of channels."""
    require_tensor(spheres.centers, "render: centers")
    require_tensor(spheres.features, "render: features")
    centers, features = spheres.centers.shape, spheres.features.shape
    if len(centers) < 2:
        raise ValueError(f"render: centers must be [N, 3], got {list(centers)}")
    if len(features) < 2:
        raise ValueError(f"render: features must be [N, K], got {list(features)}")
    return int(centers[-2]), int(features[-1])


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


@lru_cache(maxsize=64)
def _forward_layouts(
    settings: Settings,
    count: int,
    channels: int,
    batched: bool,
    extras: tuple[str, ...],
    traced: bool,
) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]] | None]:
    """The binding's outputs in its order. Those that are not wanted have None."""
    sizes, wanted = workspaces_for(settings, count, channels), (*Images._fields[:3], *extras)
    images = image_layouts(settings, channels, batched)
    return {name: images[name] if name in wanted else None for name in Images._fields} | {
        "trace": ((sizes.trace,), BYTE) if traced else None,
        "scratch": ((sizes.forward + (0 if traced else sizes.trace),), BYTE),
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
    traced: bool = True,
    stream: Stream = None,
) -> tuple[Images, Tensor]:
    """Render, and return the images with the trace that `backward` needs, if `traced`.

    `cameras` is [views, CAMERA_FLOATS], in NumPy or on the spheres' device. `poses` on that
    device, [(views,) 4, 4], replaces those of NumPy cameras. `extras` names the optional images to
    make. `given` holds, by name, any image or workspace that is not to be allocated.
    """
    layouts = _forward_layouts(settings, *_counts(spheres), batched, extras, traced)
    new = allocator(spheres.centers, stream)
    outputs = [
        given[name] if given and name in given else layout and new(*layout)
        for name, layout in layouts.items()
    ]
    on_host = isinstance(cameras, np.ndarray)
    tensors = (*spheres, None if on_host else cameras, poses, *outputs)
    _native.spheres_render(tensors, stream, settings, cameras if on_host else None)
    return Images._make(outputs[:-2]), outputs[-2]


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
    sizes = workspace_bytes(spheres, settings)
    scratch = new((sizes.backward if incoming[1] is None else sizes.backward_with_depth,), BYTE)
    tensors = (*spheres, *images[:3], trace, *incoming, *gradients, scratch)
    _native.spheres_backward(tensors, stream, settings, deterministic)
    return gradients


def find_problems(spheres: Spheres, settings: Settings, stream: Stream = None) -> Tensor:
    """int32 on the spheres' device. Its first entry has a bit for each of `PROBLEMS` found."""
    require_tensor(spheres.centers, "render: centers")
    problems = allocator(spheres.centers, stream)((2,), INT)
    _native.spheres_check((*spheres, problems), stream, settings)
    return problems
