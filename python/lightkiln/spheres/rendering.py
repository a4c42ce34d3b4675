"""`render`, and the checks of its options."""

import sys
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from lightkiln import previews
from lightkiln.camera import Camera
from lightkiln.devices import CPU
from lightkiln.spheres import pipeline
from lightkiln.spheres.pipeline import Settings, Spheres
from lightkiln.tensors import Stream, Tensor, device_of, to_numpy, upload

_LARGEST_DEPTH = 1e18  # its square is a float32
_INTEGERS = (int, Integral)  # the abstract class alone is slow to ask


class Rendering(NamedTuple):
    """float32 images. With a sequence of cameras, each has a first axis of views."""

    color: Tensor  # [H, W, K]
    depth: Tensor  # [H, W]: along the ray, times alpha
    alpha: Tensor  # [H, W]
    ids: Tensor = None  # int32 [H, W, track]: the nearest spheres hit, then -1
    weights: Tensor = None  # [H, W, track]: their shares of the pixel
    hits: Tensor = None  # int32 [H, W]

    def __repr__(self) -> str:
        return previews.summary(self, self._asdict())

    def _repr_html_(self) -> str:
        return previews.rendering_card(self)


def render(
    centers: Tensor,
    radii: Tensor,
    features: Tensor,
    camera: Camera | Sequence[Camera],
    gamma: float = 1e-4,
    near: float = 0.01,
    far: float = 100.0,
    opacity: Tensor = None,
    background: Tensor = None,
    *,
    background_depth: float = 1e-6,
    track: int = 0,
    count_hits: bool = False,
    max_hits: int | None = None,
    allowed_difference: float = 0.0,
    check: bool = False,
    out: Tensor | Rendering = None,
    stream: Stream = None,
) -> Rendering:
    """Blend spheres into an image, or into one for each camera of a sequence.

    centers [N, 3], radii [N], features [N, K], opacity [N]: float32, with any strides. Each may
        have a first axis of views. Opacity is 1 by default, and clamped to [0, 1]. A sphere that
        is not finite, or whose radius is 1e-6 or less, is left out; `check=True` raises instead,
        and is the only thing that waits for the GPU.
    gamma: softness, 1e-5 to 1. A hit's weight falls by e for each gamma * (far - near) of depth.
    near, far: a sphere is drawn only if its nearest point lies between them.
    background: [K] or [H, W, K]; zeros by default. A tuple is uploaded, which is slower. It is
        blended as if at `background_depth`, a fraction of the way from far to near.
    track: list this many of each pixel's nearest hits, up to 128, in `ids` and `weights`.
    max_hits: blend only this many hits a pixel, taking spheres by their nearest points.
    allowed_difference: a hit that would make up less than this share of its pixel may be skipped.
    out: a tensor for the colour, or an earlier `Rendering` to overwrite.
    """
    views = as_views(camera)
    settings = settings_for(
        views, gamma, near, far, background_depth, track, max_hits, allowed_difference
    )
    if isinstance(background, tuple):
        background = upload(np.array(background, np.float32), device_of(centers, "render: centers"))
    spheres = Spheres(centers, radii, features, opacity, background)
    if check:
        raise_problems(spheres, settings, stream)
    if all(view.packed for view in views):
        cameras = np.array([view.packed for view in views], np.float32)
    else:
        cameras = stack_with_torch(views).detach()
        cameras = cameras.numpy() if device_of(cameras, "render: camera") == CPU else cameras
    given = out._asdict() if isinstance(out, Rendering) else {"color": out}
    extras = extras_for(track, count_hits)
    images, _ = pipeline.forward(
        spheres,
        cameras,
        settings,
        batched=not isinstance(camera, Camera),
        extras=extras,
        given={
            name: given[name]
            for name in ("color", "depth", "alpha", *extras)
            if given.get(name) is not None
        },
        traced=False,
        stream=stream,
    )
    return Rendering(*images[:3], images.ids, images.weights, images.hits)


def as_views(camera: Camera | Sequence[Camera]) -> Sequence[Camera]:
    views = (camera,) if isinstance(camera, Camera) else camera
    if not isinstance(views, (tuple, list, Sequence)) or not views:
        raise _not_cameras(camera)
    first = views[0]
    for view in views:
        if not isinstance(view, Camera):
            raise _not_cameras(camera)
        if view is not first and (view.size, view.orthographic) != (first.size, first.orthographic):
            raise ValueError(
                "render: every camera of a batch must have the same size and projection"
            )
        if view.distortion is not None:
            raise ValueError(
                "render: spheres cannot be drawn through a lens with distortion; resample the "
                "scene with lightkiln.undistortion.undistorted, or use lightkiln.spheres.draw"
            )
    return views


def _not_cameras(camera: object) -> TypeError:
    return TypeError(f"render: camera must be a Camera or a sequence of some, got {camera!r}")


def settings_for(
    views: Sequence[Camera],
    gamma: float,
    near: float,
    far: float,
    background_depth: float,
    track: int,
    max_hits: int | None,
    allowed_difference: float,
) -> Settings:
    reals = (gamma, near, far, background_depth, allowed_difference)
    for name, value in zip(Settings._fields[4:9], reals, strict=True):
        if not hasattr(value, "__float__"):
            raise TypeError(f"render: {name} must be a number, got {value!r}")
    if not 0.99999e-5 <= gamma <= 1:  # float32(1e-5) is below 1e-5
        raise _unfit("gamma", "from 1e-5 to 1", gamma)
    if not 0 <= near < _LARGEST_DEPTH:
        raise _unfit("near", "finite and not negative", near)
    if not near + 1e-6 < far < _LARGEST_DEPTH:
        raise _unfit("far", "finite and beyond near", far)
    if not 0 <= background_depth < 1:
        raise _unfit("background_depth", "in [0, 1)", background_depth)
    if not 0 <= allowed_difference < 1:
        raise _unfit("allowed_difference", "in [0, 1)", allowed_difference)
    if not (isinstance(track, _INTEGERS) and 0 <= track <= pipeline.MAX_TRACK):
        raise _unfit("track", "an integer from 0 to 128", track)
    if not (max_hits is None or (isinstance(max_hits, _INTEGERS) and max_hits > 0)):
        raise _unfit("max_hits", "None or a positive integer", max_hits)
    limit = 0 if max_hits is None or max_hits >= 2**30 else int(max_hits)
    view = views[0]
    return Settings(
        len(views),
        view.width,
        view.height,
        view.orthographic,
        float(gamma),
        float(near),
        float(far),
        float(background_depth),
        float(allowed_difference),
        limit,
        int(track),
    )


def _unfit(name: str, wanted: str, value: object) -> ValueError:
    return ValueError(f"render: {name} must be {wanted}, got {value}")


def extras_for(track: int, count_hits: bool) -> tuple[str, ...]:
    return (("ids", "weights") if track else ()) + (("hits",) if count_hits else ())


def raise_problems(spheres: Spheres, settings: Settings, stream: Stream = None) -> None:
    problems = int(to_numpy(pipeline.find_problems(spheres, settings, stream))[0])
    for bit, (name, wanted) in enumerate(pipeline.PROBLEMS):
        if problems >> bit & 1:
            raise ValueError(f"render: {name} must be {wanted}")


def stack_with_torch(views: Sequence[Camera]) -> Tensor:
    """float32 [views, 16], differentiably, on a GPU if any of the cameras' tensors is."""
    torch = sys.modules["torch"]
    fields = [(view.camera_to_world, view.fx, view.fy, view.cx, view.cy) for view in views]
    devices = [part.device for parts in fields for part in parts if isinstance(part, torch.Tensor)]
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def flat(part: Any) -> Tensor:
        if isinstance(part, torch.Tensor):
            return part.to(device, torch.float32).reshape(-1)[:12]
        if isinstance(part, np.ndarray):
            return torch.tensor(part[:3].ravel(), dtype=torch.float32, device=device)
        return torch.full((1,), part, dtype=torch.float32, device=device)  # no copy, so capturable

    return torch.cat([flat(part) for parts in fields for part in parts]).view(len(views), -1)
