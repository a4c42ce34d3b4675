"""Poses that no fit could work with, as far as their geometry shows."""

import math

import numpy as np
from numpy.typing import NDArray

from lightkiln.framing import nearest_to_axes, poses_of, probed
from lightkiln.projection import project
from lightkiln.scene import Scene

_PROBED_POINTS = 4096
_LEAST_PARALLAX = 0.005  # radians, of the nearer points: a few pixels
_ORBIT_SPREAD = 0.1  # about an arc of 65 degrees
_ORBIT_MISS = math.tan(math.radians(10))  # of the median camera
_ORBIT_DEPTHS = 2.5  # the furthest cameras' distance over the nearest's


def nothing_in_common(remedy: str) -> ValueError:
    return ValueError(
        "fit: the cameras look at nothing in common; check that their poses are camera-to-world "
        f"with the layout's axes, or {remedy}"
    )


def probed_points(views: Scene) -> NDArray[np.float64]:
    """[N, 3]: some of the scene's points, or none."""
    if views.points is None or not len(known := views.points.positions):
        return np.empty((0, 3))
    return known[:: -(-len(known) // _PROBED_POINTS)]


def require_parallax(views: Scene) -> None:
    eyes, known = poses_of(views)[..., 3], probed_points(views)
    least = 1e-9 * abs(eyes).max()
    if len(known):
        least += _LEAST_PARALLAX * np.quantile(np.linalg.norm(known - eyes[0], axis=1), 0.1)
    if np.ptp(eyes, axis=0).max() <= least:
        raise ValueError(
            "fit: all cameras stand at one point, so the images hold no depth; if they moved, "
            "check that their poses are camera-to-world"
        )


def require_points_ahead(views: Scene, remedy: str) -> None:
    """Cameras with their axes mixed up would see far more of the points if they turned round."""
    known, ahead, behind = probed_points(views), 0, 0
    for camera in (views.cameras[at] for at in probed(views)):
        ahead += int(project(camera, known)[1].sum())
        behind += int(project(camera, 2 * camera.camera_to_world[:3, 3] - known)[1].sum())
    if behind > 4 * ahead:
        raise nothing_in_common(remedy)


def require_camera_to_world(views: Scene, remedy: str) -> None:
    """An orbit's inverse poses huddle together, and would pass for a forward-facing capture.
    A scene with points has had its poses checked against those."""
    poses = poses_of(views)
    turned = poses[..., :3].transpose(0, 2, 1)
    inverses = np.concatenate([turned, -turned @ poses[..., 3:]], axis=2)
    if not len(probed_points(views)) and _is_orbit(inverses) and not _is_orbit(poses):
        raise ValueError(
            "fit: the poses seem to be world-to-camera, as only their inverses face a common "
            f"point; invert them, or {remedy}"
        )


def _is_orbit(poses: NDArray[np.float64]) -> bool:
    """Facing in or out, as inverting a pose in another convention's axes turns it round."""
    focus = nearest_to_axes(poses, _ORBIT_SPREAD)
    if focus is None:
        return False
    local = np.einsum("vi,vij->vj", focus - poses[..., 3], poses[..., :3])
    depths = local[:, 2] * np.sign(np.median(local[:, 2]))
    near, far = np.quantile(depths, (0.1, 0.9))
    aimed = np.linalg.norm(local[:, :2], axis=1) < _ORBIT_MISS * depths
    return bool(far < _ORBIT_DEPTHS * near and aimed.mean() > 0.5)
