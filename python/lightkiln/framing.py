"""What a scene's cameras look at."""

import numpy as np
from numpy.typing import NDArray

from lightkiln.scene import Scene


def training_views(scene: Scene) -> Scene:
    """Those of a `fit`'s argument, which must be a scene that has some."""
    if not isinstance(scene, Scene):
        raise TypeError(f"fit: scene must be a Scene, as load_scene gives, got {type(scene)}")
    if len(views := scene.train) == 0:
        raise ValueError("fit: scene has no training views")
    return views


def packed_cameras(scene: Scene) -> NDArray[np.float64]:
    """[views, 16], as in `Camera.packed`."""
    return np.array([camera.packed for camera in scene.cameras])


def pixel_size(scene: Scene, point: NDArray[np.floating]) -> float:
    """The median size of a pixel at `point`."""
    return float(np.median(_pixel_sizes(scene, point)))


def viewed_cube(scene: Scene, remedy: str) -> tuple[NDArray[np.float64], float]:
    """The point nearest to all optical axes, and half the side of a cube around it that is a
    little wider than the median view. `remedy` ends the message if there is no such point."""
    poses = packed_cameras(scene)[:, :12].reshape(-1, 3, 4)
    eyes, axes = poses[..., 3], poses[..., 2]
    across = np.eye(3) - axes[:, :, None] * axes[:, None]
    if np.linalg.eigvalsh(across.mean(axis=0))[0] > 1e-3:
        focus = np.linalg.solve(across.sum(axis=0), np.einsum("vij,vj->i", across, eyes))
        if np.median(np.einsum("vi,vi->v", focus - eyes, axes)) > 0:
            sides = np.array([max(camera.size) for camera in scene.cameras])
            width = np.median(sides * _pixel_sizes(scene, focus))
            return np.asarray(focus, np.float64), 0.55 * float(width)
    raise ValueError(f"fit: the cameras do not look at a common point; {remedy}")


def _pixel_sizes(scene: Scene, point: NDArray[np.floating]) -> NDArray[np.float64]:
    cameras = packed_cameras(scene)
    distances = np.linalg.norm(cameras[:, 3:12:4] - point, axis=1)
    flat = [camera.orthographic for camera in scene.cameras]
    return np.asarray(np.where(flat, 1, distances) / cameras[:, 12])
