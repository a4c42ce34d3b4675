"""Cameras that show a grid or a cloud well, for the viewer and for the `render` commands."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera, orbit
from lightkiln.spheres import Cloud
from lightkiln.voxels import Frame, Grid
from lightkiln.voxels.domain import NDC_SLOPE, SURROUNDED_REACH

Axis = Literal["x", "y", "z", "-x", "-y", "-z"]

ELEVATION = 25.0  # degrees
_NARROW_FOV = math.radians(40)  # across the shorter side of an orbit's frames
_MARGIN = 1.05  # an orbit shows a ball this much larger than the one that it frames
_FOV_DEGREES = 65  # across the longer side, from within a capture
_SWAY = 0.6  # of the way to a forward-facing capture's outermost camera
_FRAMED = 0.6  # of a forward-facing grid's width, whose rim few of the cameras saw
_STRAY = 3  # times the distance within which nine points in ten lie
_HORIZON = 100  # in radii of the framed ball


def axis_vector(axis: Axis) -> NDArray[np.float64]:
    return np.asarray(np.eye(3)["xyz".index(axis[-1])] * (-1 if axis.startswith("-") else 1))


def _orbit_distance(reach: float) -> float:
    return _MARGIN * reach / math.sin(_NARROW_FOV / 2)


def orbit_around(
    middle: NDArray[np.float64],
    reach: float,
    frames: int,
    size: tuple[int, int],
    up: Axis | None,
    elevation: float | None = None,
) -> list[Camera]:
    """Cameras that each show the whole of a ball of radius `reach`."""
    fov = 2 * math.atan(math.tan(_NARROW_FOV / 2) * size[0] / min(size))
    return orbit(
        middle,
        _orbit_distance(reach),
        frames,
        size=size,
        elevation_degrees=ELEVATION if elevation is None else elevation,
        up=axis_vector(up or "z"),
        fov_degrees=math.degrees(fov),
    )


def circle(
    sphere: Frame,
    angles: NDArray[np.float64],
    tilt: float,
    size: tuple[int, int],
    up: Axis | None,
) -> list[Camera]:
    """Among an unbounded scene's cameras. `sphere` has their mean right, down and forward."""
    axes = np.array(sphere.axes)
    radius = np.linalg.norm(axes[0])
    pole = -axes[1] / np.linalg.norm(axes[1]) if up is None else axis_vector(up)
    sides = np.cross(axes[[2, 0]], pole)
    right = sides[int(np.linalg.norm(sides[0]) < 0.1 * radius)]
    right /= np.linalg.norm(right)
    level = np.cos(angles)[:, None] * np.cross(right, pole) + np.sin(angles)[:, None] * right
    offsets = radius / SURROUNDED_REACH * (math.cos(tilt) * level + math.sin(tilt) * pole)
    slope = math.tan(math.radians(_FOV_DEGREES) / 2) * size[0] / max(size)
    fov = 2 * math.degrees(math.atan(slope))
    return [
        Camera.look_at(sphere.origin + offset, sphere.origin, pole, size=size, fov_degrees=fov)
        for offset in offsets
    ]


def sway(grid: Grid, turns: NDArray[np.float64], size: tuple[int, int]) -> list[Camera]:
    """Before a forward-facing grid."""
    frame, ndc = grid.options.ndc_frame, grid.options.ndc
    if frame is None or ndc is None:
        raise ValueError("cannot orbit a forward-facing grid that has no ndc_frame; pass --scene")
    axes = np.array(frame.axes)
    circle = np.column_stack([np.cos(turns), np.sin(turns)]) * _SWAY * 2 * NDC_SLOPE / ndc
    focal = float(np.max(np.multiply(size, ndc) / grid.radius[:2])) / 2 / _FRAMED
    rotation = (axes / np.linalg.norm(axes, axis=1, keepdims=True)).T
    return [
        Camera(np.column_stack([rotation, eye]), focal, focal, size[0] / 2, size[1] / 2, *size)
        for eye in frame.origin + circle @ axes[:2]
    ]


def grid_ball(grid: Grid) -> tuple[NDArray[np.float64], float]:
    """Around the part of the grid's box that has voxels, which is often a small one."""
    occupied = grid.links.numpy() >= 0
    if not occupied.any():
        return np.array(grid.center), math.hypot(*grid.radius)
    layers = (np.flatnonzero(occupied.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1)))
    # Interpolation spreads a voxel to the centres of its neighbours.
    low, high = np.array([(found[0] - 0.5, found[-1] + 1.5) for found in layers]).T
    half_voxel = np.divide(grid.radius, grid.shape)
    middle = grid.center + (low + high - grid.shape) * half_voxel
    return middle, math.hypot(*(high - low) * half_voxel)


def cloud_ball(cloud: Cloud) -> tuple[NDArray[np.float64], float]:
    """The centre and radius of a ball around all spheres but strays."""
    centers = cloud.centers.astype(np.float64)
    if len(centers) == 0:
        return np.zeros(3), 1.0
    extents = np.linalg.norm(centers - np.median(centers, axis=0), axis=1) + cloud.radii
    kept = extents <= _STRAY * np.quantile(extents, 0.9, method="lower")
    centers, radii = centers[kept], cloud.radii[kept]
    middle = (centers.min(axis=0) + centers.max(axis=0)) / 2
    return middle, float((np.linalg.norm(centers - middle, axis=1) + radii).max()) or 1.0


def as_orbited(cloud: Cloud, middle: NDArray[np.float64], reach: float) -> Cloud:
    """The cloud as cameras around its ball should draw it."""
    # Softness is a share of the depth range, so one distant stray would blur everything else.
    if cloud.near is None:
        distance, depth = _orbit_distance(reach), _MARGIN * reach
        cloud = replace(cloud, near=distance - depth, far=distance + depth)
    kept = np.linalg.norm(cloud.centers - middle, axis=1) <= _HORIZON * reach
    names = ("centers", "radii", "features", "opacity")
    return replace(cloud, **{name: getattr(cloud, name)[kept] for name in names})
