"""Thumbnails of grids and meshes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.preview_cameras import views_around
from lightkiln.previews import SIDE, Thumbnail
from lightkiln.projection import project
from lightkiln.tensors import Tensor, to_numpy
from lightkiln.voxels.domain import SURROUNDED_REACH
from lightkiln.voxels.field import Field
from lightkiln.voxels.options import Frame
from lightkiln.voxels.rendering import render
from lightkiln.voxels.sampling import dense_density

_PROBES = 48  # along each side of the box, to find where the subject is
_FAINTEST = 0.05  # the optical depth across a probe's cell, below which it is haze
_MOST_STEPS = 512  # of a ray along the longest side
_CAPTURE_FOV = 65  # degrees
_SURFACE_POINTS = 200_000  # five for each pixel


def grid_thumbnails(grid: Field) -> Iterator[Thumbnail]:
    """Rendered on the grid's device, from which only small images come back."""
    background = grid.background and grid.background.converted(_detached)
    density, sh, options = _detached(grid.density), _detached(grid.sh), grid.options
    field = Field(grid.links, density, sh, grid.occupancy, *grid.box, options, background)
    step = max(options.step_size, max(grid.shape) / _MOST_STEPS)
    if options.ndc is not None:
        views = {"from the front": _facing_camera(field, options.ndc)}
    elif background and background.frame:
        views = _views_within(background.frame)
    else:
        views = views_around(*_subject_ball(field))
    for caption, camera in views.items():
        yield caption, to_numpy(render(field, camera, step_size=step).color)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if getattr(tensor, "requires_grad", False) else tensor


def _subject_ball(grid: Field) -> tuple[NDArray[np.float64], float]:
    cell = 2 * np.array(grid.radius) / _PROBES
    solid = np.argwhere(to_numpy(dense_density(grid, _PROBES)) * cell.max() > _FAINTEST)
    low, high = (solid.min(axis=0), solid.max(axis=0) + 1) if len(solid) else (0, _PROBES)
    middle = grid.center + cell * (low + high - _PROBES) / 2
    return middle, math.hypot(*cell * (high - low)) / 2


def _views_within(sphere: Frame) -> dict[str, Camera]:
    """From where a capture's cameras stood. A fit's sphere has their mean axes."""
    right, down, forward = np.array(sphere.axes) / SURROUNDED_REACH
    offsets = {"from the front": -forward, "from the right": right, "from behind": forward}
    return {
        caption: Camera.look_at(
            sphere.origin + offset,
            sphere.origin,
            -down,
            size=(SIDE, SIDE),
            fov_degrees=_CAPTURE_FOV,
        )
        for caption, offset in offsets.items()
    }


def _facing_camera(grid: Field, ndc: tuple[float, float]) -> Camera:
    """The camera that the NDC belong to, showing the middle of the box, as few saw its rim."""
    pose = np.eye(4)[:3]
    if frame := grid.options.ndc_frame:
        axes, scales = np.linalg.qr(np.transpose(frame.axes))
        pose = np.column_stack([axes * np.sign(np.diag(scales)), frame.origin])
    slopes = np.divide(grid.radius[:2], ndc) * 0.6
    focal = SIDE / 2 / slopes.max()
    width, height = np.rint(2 * focal * slopes).clip(1).astype(int)
    return Camera(pose, focal, focal, width / 2, height / 2, width, height)


def mesh_thumbnails(
    vertices: NDArray[Any], triangles: NDArray[Any], normals: NDArray[Any], colors: NDArray[Any]
) -> Iterator[Thumbnail]:
    """Each pixel shows the nearest of many random points on the surface, lit from the eye."""
    if len(triangles) == 0:
        return
    random = np.random.default_rng(0)
    corners = triangles[random.integers(len(triangles), size=_SURFACE_POINTS)]
    shares = random.dirichlet((1, 1, 1), _SURFACE_POINTS)
    points, outward, tints = (
        np.einsum("nk,nkc->nc", shares, values[corners]) for values in (vertices, normals, colors)
    )
    low, high = points.min(axis=0), points.max(axis=0)
    for caption, camera in views_around((low + high) / 2, math.dist(low, high) / 2 or 1).items():
        forward = camera.camera_to_world[:3, 2]
        positions, seen = project(camera, points)
        order = np.flatnonzero(seen)[np.argsort(points[seen] @ forward)]
        x, y = positions[order].astype(int).T
        ranks = np.full((SIDE + 1, SIDE + 1), len(order))
        np.minimum.at(ranks, (y, x), np.arange(len(order)))
        # A point covers 2x2 pixels, or what lies behind would show between the points.
        nearest = sliding_window_view(ranks, (2, 2)).min(axis=(2, 3))
        light = 0.4 + 0.6 * abs(outward[order] @ forward)
        yield caption, np.vstack([tints[order] * light[:, None], (1, 1, 1)])[nearest]
