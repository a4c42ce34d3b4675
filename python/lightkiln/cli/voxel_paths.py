"""The cameras that `voxels render` moves around a grid when it has no scene."""

import math

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.cli import drawing
from lightkiln.voxels import Frame, Grid
from lightkiln.voxels.domain import NDC_SLOPE, SURROUNDED_REACH

_FOV_DEGREES = 65  # across the longer side, from within a capture
_SWAY = 0.6  # of the way to a forward-facing capture's outermost camera
_FRAMED = 0.6  # of a forward-facing grid's width, whose rim few of the cameras saw


def path_for(
    grid: Grid,
    frames: int | None,
    size: tuple[int, int] | None,
    up: drawing.Axis | None,
    elevation: float | None,
    arc: float | None,
) -> list[Camera]:
    """An orbit around a bounded grid, one among a capture's cameras, or a sway before it."""
    count, pixels = frames or drawing.FRAMES, size or drawing.SIZE
    turns = np.linspace(0, 2 * math.pi, count, endpoint=False)
    if grid.options.ndc is not None:
        if (up, elevation, arc) != (None, None, None):
            raise ValueError("--up, --elevation and --arc are for orbits; this grid faces forward")
        return _sway(grid, turns, pixels)
    if grid.background is None or grid.background.frame is None:
        if arc is not None:
            raise ValueError("--arc is for a fitted unbounded scene, which knows its front")
        return drawing.orbit_around(*_bounding_ball(grid), frames, size, up, elevation)
    angles = turns if arc is None else math.radians(arc) / 2 * np.sin(turns)
    tilt = math.radians(elevation if elevation is not None else 0 if arc else drawing.ELEVATION)
    return _circle(grid.background.frame, angles, tilt, pixels, up)


def _circle(
    sphere: Frame,
    angles: NDArray[np.float64],
    tilt: float,
    size: tuple[int, int],
    up: drawing.Axis | None,
) -> list[Camera]:
    """A fit's sphere has the mean camera's axes: right, down and forward."""
    axes = np.array(sphere.axes)
    radius = np.linalg.norm(axes[0])
    pole = -axes[1] / np.linalg.norm(axes[1]) if up is None else drawing.axis_vector(up)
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


def _sway(grid: Grid, turns: NDArray[np.float64], size: tuple[int, int]) -> list[Camera]:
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


def _bounding_ball(grid: Grid) -> tuple[NDArray[np.float64], float]:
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
