"""What a scene's cameras look at."""

import math

import numpy as np
from numpy.typing import NDArray

from lightkiln.scene import Scene

PARALLEL = math.cos(math.radians(25))  # cameras within this look much the same way
_PROBED_VIEWS = 64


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


def poses_of(scene: Scene) -> NDArray[np.float64]:
    """[views, 3, 4], camera-to-world."""
    return packed_cameras(scene)[:, :12].reshape(-1, 3, 4)


def probed(scene: Scene) -> range:
    """Enough views to judge a scene by."""
    return range(0, len(scene), -(-len(scene) // _PROBED_VIEWS))


def pixel_size(scene: Scene, point: NDArray[np.floating]) -> float:
    """The median size of a pixel at `point`."""
    return float(np.median(_pixel_sizes(scene, point)))


def nearest_to_axes(poses: NDArray[np.float64], spread: float) -> NDArray[np.float64] | None:
    """The point nearest to all optical axes, or None if the mean squared sine between them and
    some one direction is at most `spread`."""
    eyes, axes = poses[..., 3], poses[..., 2]
    across = np.eye(3) - axes[:, :, None] * axes[:, None]
    if np.linalg.eigvalsh(across.mean(axis=0))[0] <= spread:
        return None
    focus = np.linalg.solve(across.sum(axis=0), np.einsum("vij,vj->i", across, eyes))
    return np.asarray(focus, np.float64)


def viewed_cube(scene: Scene) -> tuple[NDArray[np.float64], float] | None:
    """The point that the cameras face, if there is one, and half the side of a cube around it that
    is a little wider than the median view."""
    poses = poses_of(scene)
    focus = nearest_to_axes(poses, 1e-3)
    if focus is None or np.median(((focus - poses[..., 3]) * poses[..., 2]).sum(axis=1)) <= 0:
        return None
    sides = np.array([max(camera.size) for camera in scene.cameras])
    return focus, 0.55 * float(np.median(sides * _pixel_sizes(scene, focus)))


def look_one_way(scene: Scene) -> bool:
    return bool(np.linalg.norm(poses_of(scene)[..., 2].mean(axis=0)) > PARALLEL)


def _pixel_sizes(scene: Scene, point: NDArray[np.floating]) -> NDArray[np.float64]:
    cameras = packed_cameras(scene)
    distances = np.linalg.norm(cameras[:, 3:12:4] - point, axis=1)
    flat = [camera.orthographic for camera in scene.cameras]
    return np.asarray(np.where(flat, 1, distances) / cameras[:, 12])
