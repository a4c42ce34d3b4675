"""The rays of a camera's pixels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lightkiln.reference.voxels.grids import Floats
from lightkiln.reference.voxels.lenses import Lens, directions_through


@dataclass(frozen=True)
class View:
    """One camera.

    Attributes:
        camera_to_world: [3, 4] or [4, 4], with OpenCV axes: x right, y down, z forward.
        fx, fy: Focal lengths in pixels or, if orthographic, pixels per world unit.
        cx, cy: The principal point. The centre of pixel (x, y) is (x + 1/2, y + 1/2).
        ndc: For a grid in normalised device coordinates, (2 fx / W, 2 fy / H) of the camera that
            defines them. That one sits at the world's origin, with its near plane at z = 1.
            A grid with an `ndc` of its own takes the world's rays, and needs none here.
        distortion: The lens of a camera that is not orthographic.
    """

    camera_to_world: ArrayLike
    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int
    orthographic: bool = False
    ndc: tuple[float, float] | None = None
    distortion: Lens | None = None


def camera_rays(view: View) -> tuple[Floats, Floats]:
    """The origins and unit directions [H * W, 3] of the pixels, row by row.

    A direction is NaN where the lens admits no ray.
    """
    pose = np.asarray(view.camera_to_world, np.float64)[:3].T
    axes, forward, eye = pose[:3], pose[2], pose[3]
    y, x = np.divmod(np.arange(view.height * view.width), view.width)
    seen = np.column_stack([(x + 0.5 - view.cx) / view.fx, (y + 0.5 - view.cy) / view.fy])
    origins, lateral = np.tile(eye, (len(seen), 1)), seen @ axes[:2]
    if view.orthographic:
        origins, directions = eye + lateral, np.tile(forward, (len(seen), 1))
    elif view.distortion:
        directions = directions_through(view.distortion, seen) @ axes
    else:
        directions = forward + lateral
    if view.ndc is not None:
        origins, directions = _to_ndc(origins, directions, view.ndc)
    return origins, directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _to_ndc(origins: Floats, directions: Floats, ndc: tuple[float, float]) -> tuple[Floats, Floats]:
    """Each ray runs from where it crosses the near plane, z = -1, to its vanishing point, z = 1."""
    slope = directions[:, :2] / directions[:, 2:]
    crossing = origins[:, :2] + (1 - origins[:, 2:]) * slope
    ones = np.ones(len(origins))
    start, end = np.column_stack([crossing * ndc, -ones]), np.column_stack([slope * ndc, ones])
    return start, end - start
