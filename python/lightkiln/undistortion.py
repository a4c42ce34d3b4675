"""Between views through a lens and the pinhole views that stand in for them."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.images import MAX_SIDE
from lightkiln.lens import Distortion
from lightkiln.projection import project, rays_through
from lightkiln.scene import Scene

_WIDEST = math.tan(math.radians(65))  # from the axis; a pinhole's image grows without bound
_MOST_GROWTH = 2  # of a side
_PROBES = 65  # along each side of an image, to find how far it reaches
# A camera but for its pose.
_Lens = tuple[float, float, float, float, int, int, bool, Distortion | None]
_Mask = NDArray[np.bool_]


def pinhole(camera: Camera) -> Camera:
    """A camera with no distortion, the same pose and the same focal lengths, that sees what this
    one does up to 65° from its axis along x and y, in an image at most twice as wide and high."""
    if camera.distortion is None:
        return camera
    camera = camera.on_host()
    lattice = np.meshgrid(*(np.linspace(0, side, _PROBES) for side in camera.size))
    _, rays = rays_through(Camera(np.eye(4), *_lens(camera)), np.stack(lattice, axis=-1))
    rays = rays[rays[..., 2] > 0]
    if len(rays) == 0:
        raise ValueError(f"no pixel of a camera with {camera.distortion} looks forward")
    reach = np.minimum(_WIDEST * np.array([camera.fx, camera.fy]), MAX_SIDE // 2 - 2)
    reach = np.minimum(reach, _MOST_GROWTH / 2 * np.array(camera.size))
    offsets = (rays[:, :2] / rays[:, 2:] * (camera.fx, camera.fy)).clip(-reach, reach)
    # Whole pixels are added, so that near the axis the two images' pixels coincide.
    principal = np.array([camera.cx, camera.cy])
    low, high = np.floor(offsets.min(axis=0) + principal), np.ceil(offsets.max(axis=0) + principal)
    (cx, cy), (width, height) = principal - low, np.maximum(high - low, 1).astype(int)
    return replace(camera, cx=cx, cy=cy, width=width, height=height, distortion=None)


def undistorted(scene: Scene) -> Scene:
    """The scene through each camera's `pinhole`. Masks leave out what the lens did not see."""
    views = list(map(_undistorted, scene.cameras, scene.images, scene.masks))
    cameras, images, masks = zip(*views, strict=True) if views else ((), (), ())
    return Scene(
        cameras,
        images,
        scene.names,
        scene.is_test,
        masks=masks,
        points=scene.points,
        near=scene.near,
        box=scene.box,
    )


def through_lens(picture: NDArray[np.float32], camera: Camera) -> NDArray[np.float32]:
    """What `camera` sees, [H, W, C], from a `picture` taken by its `pinhole`. It means nothing
    outside `covered`."""
    if camera.distortion is None:
        return picture
    return _interpolate(picture, _lookup(_lens(camera), _lens(pinhole(camera)))[0])


def covered(camera: Camera) -> _Mask:
    """[H, W]: the pixels of a camera that its `pinhole` sees too."""
    if camera.distortion is None:
        return np.ones((camera.height, camera.width), bool)
    return _lookup(_lens(camera), _lens(pinhole(camera)))[1].copy()


def _undistorted(
    camera: Camera, image: NDArray[np.uint8], mask: _Mask | None
) -> tuple[Camera, NDArray[np.uint8], _Mask | None]:
    if camera.distortion is None:
        return camera, image, mask
    ideal = pinhole(camera)
    positions, seen = _lookup(_lens(ideal), _lens(camera))
    # Colours are blended by alpha, as those of transparent pixels mean nothing.
    values = image.astype(np.float32)
    values[..., :3] *= values[..., 3:]
    values = _interpolate(values, positions)
    values[..., :3] /= np.maximum(values[..., 3:], 1e-6)
    if mask is not None:
        seen = seen & (_interpolate((~mask[..., None]).astype(np.float32), positions)[..., 0] == 0)
    return ideal, np.rint(values.clip(0, 255)).astype(np.uint8), seen.copy()


def _lens(camera: Camera) -> _Lens:
    held = camera.on_host()
    return held.fx, held.fy, held.cx, held.cy, *held.size, held.orthographic, held.distortion


@lru_cache(maxsize=2)  # views that follow one another mostly share a lens
def _lookup(target: _Lens, source: _Lens) -> tuple[NDArray[np.float32], _Mask]:
    """Where each pixel of `target` lies in the image of `source`, [H, W, 2], and if it does."""
    own, other = Camera(np.eye(4), *target), Camera(np.eye(4), *source)
    centers = np.stack(np.meshgrid(np.arange(own.width), np.arange(own.height)), axis=-1) + 0.5
    positions, seen = project(other, rays_through(own, centers)[1])
    return np.where(seen[..., None], positions, 0).astype(np.float32), seen


def _interpolate(image: NDArray[np.float32], positions: NDArray[np.float32]) -> NDArray[Any]:
    """Bilinear, with the border repeated."""
    last = np.array(image.shape[1::-1]) - 1
    at = (positions - 0.5).clip(0, last.astype(np.float32))
    low = at.astype(np.intp)
    (x0, y0), (x1, y1) = np.moveaxis(low, -1, 0), np.moveaxis(np.minimum(low + 1, last), -1, 0)
    across, down = np.split(at % 1, 2, axis=-1)
    upper, lower = (image[y, x0] * (1 - across) + image[y, x1] * across for y in (y0, y1))
    return np.asarray(upper * (1 - down) + lower * down)
