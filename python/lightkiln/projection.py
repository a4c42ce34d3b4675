"""Between a camera's pixels and the world, in NumPy and float64."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightkiln.camera import Camera

_Floats = NDArray[np.float64]


def rays_through(camera: Camera, positions: ArrayLike) -> tuple[_Floats, _Floats]:
    """Origins and unit directions [..., 3] through `positions` [..., 2] of the image, where the
    first pixel's centre is (0.5, 0.5). A direction is NaN where the lens admits no ray."""
    camera, at = camera.on_host(), np.asarray(positions, np.float64)
    axes, eye = camera.camera_to_world[:3, :3], camera.camera_to_world[:3, 3]
    x, y = (at[..., 0] - camera.cx) / camera.fx, (at[..., 1] - camera.cy) / camera.fy
    z = np.ones_like(x)
    if camera.orthographic:
        origins = eye + x[..., None] * axes[:, 0] + y[..., None] * axes[:, 1]
        return origins, np.broadcast_to(axes[:, 2] / np.linalg.norm(axes[:, 2]), origins.shape)
    if lens := camera.distortion:
        x, y = lens.remove(x, y)
        if lens.fisheye:
            angle = np.hypot(x, y)
            x, y, z = x * np.sinc(angle / np.pi), y * np.sinc(angle / np.pi), np.cos(angle)
    directions = np.stack([x, y, z], axis=-1) @ axes.T
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    return np.broadcast_to(eye, directions.shape), directions


def project(camera: Camera, points: ArrayLike) -> tuple[_Floats, NDArray[np.bool_]]:
    """The positions [..., 2] of world `points` [..., 3] in the image, and which of them it has."""
    camera = camera.on_host()
    pose, lens = camera.camera_to_world, camera.distortion
    x, y, z = np.moveaxis((np.asarray(points, np.float64) - pose[:3, 3]) @ pose[:3, :3], -1, 0)
    seen = z > 0
    with np.errstate(all="ignore"):
        if lens and lens.fisheye:
            across = np.maximum(np.hypot(x, y), 1e-300)
            scale, seen = np.arctan2(across, z) / across, seen | (across > 1e-300)
            x, y = x * scale, y * scale
        elif not camera.orthographic:
            x, y = x / z, y / z
        if lens:
            # Far from the axis the polynomial folds back into the image.
            seen &= np.hypot(x, y) < _reach(camera)
            x, y = lens.apply(x, y)
        x, y = x * camera.fx + camera.cx, y * camera.fy + camera.cy
    seen &= (x >= 0) & (x < camera.width) & (y >= 0) & (y < camera.height)
    return np.stack([x, y], axis=-1), seen


def _reach(camera: Camera) -> float:
    """The ideal radius at which a camera's radial distortion turns back, if it does."""
    assert camera.distortion
    lens = camera.distortion
    roots = np.roots([9 * lens.k4, 7 * lens.k3, 5 * lens.k2, 3 * lens.k1, 1])
    turns = roots.real[(abs(roots.imag) < 1e-12) & (roots.real > 0)]
    return float(np.sqrt(turns.min(initial=np.inf)))
