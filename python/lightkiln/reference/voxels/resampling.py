"""Moving a grid to a new resolution, and keeping only the voxels that matter."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from lightkiln.reference.voxels.background import locate_texels
from lightkiln.reference.voxels.cameras import View, camera_rays
from lightkiln.reference.voxels.frames import Ndc
from lightkiln.reference.voxels.grids import Background, Floats, Grid, interpolate, locate
from lightkiln.reference.voxels.marching import Options, cast, march
from lightkiln.reference.voxels.ndc import warp
from lightkiln.reference.voxels.occupancy import dilate, skip_codes


def max_weights(
    density: ArrayLike,
    views: Sequence[View],
    *,
    center: ArrayLike = 0.0,
    radius: ArrayLike = 1.0,
    step_size: float = 0.5,
    stop_thresh: float = 0.2,
    last_sample_opaque: bool = False,
    ndc: Ndc | None = None,
) -> Floats:
    """[X, Y, Z]: the largest share of any pixel taken by a sample that has the voxel as a corner.

    `density` is dense, [X, Y, Z]. With `last_sample_opaque`, a ray that gets to its last sample
    gives it a share of 1, whatever the density there and however little light is left.
    """
    dense = np.asarray(density, np.float64)
    links = np.arange(dense.size).reshape(dense.shape)
    grid = Grid(links, dense.reshape(-1, 1), np.empty((dense.size, 0)), center, radius)
    options = Options(step_size=step_size, stop_thresh=stop_thresh)

    largest = np.zeros(dense.size)
    for view in views:
        origins, directions = camera_rays(view)
        if ndc:
            warped = warp(ndc, origins, directions, 0)
            origins, directions = warped.origins, warped.directions
        rays = cast(grid, origins, directions, options)
        last = rays.start + (rays.count - 1) * step_size
        arrives = rays.count > 0
        for step in march(grid, rays, options)[0]:
            np.maximum.at(largest, step.cells.rows, (step.before - step.after)[:, None])
            arrives[step.ray] = (step.after >= stop_thresh) | (step.t == last[step.ray])
        if last_sample_opaque:
            ray = np.flatnonzero(arrives)
            largest[locate(grid, rays.at(ray, last[ray])).rows] = 1
    return largest.reshape(dense.shape)


def resample(
    grid: Grid,
    size: tuple[int, int, int],
    *,
    threshold: float,
    views: Sequence[View] | None = None,
    dilations: int = 2,
    max_elements: int = 0,
) -> Grid:
    """A grid of `size` voxels in the same box, with its rows in C order and with skip codes.

    Args:
        grid: The grid to sample.
        size: The new (X, Y, Z).
        threshold: The least score of a voxel that is kept.
        views: The score is the voxel's `max_weights` in these or, if None, its density.
        dilations: How many layers of neighbours are kept too.
        max_elements: Raises the threshold to the score of this rank; 0 sets no limit. Voxels that
            tie with that score stay, and dilation comes after, so there may be more rows.
    """
    voxels = np.indices(size).reshape(3, -1).T
    coordinates = (voxels + 0.5) * grid.size / size - 0.5
    density = interpolate(grid.density, locate(grid, coordinates))
    score = density.reshape(size)
    if views is not None:
        score = max_weights(score, views, center=grid.center, radius=grid.radius, ndc=grid.ndc)
    if 0 < max_elements < np.count_nonzero(score >= threshold):
        threshold = np.sort(score, axis=None)[-max_elements]

    kept = dilate(score >= threshold, dilations).ravel()
    links = np.where(kept, np.cumsum(kept) - 1, -1).reshape(size)
    sh = interpolate(grid.sh, locate(grid, coordinates[kept]))
    return replace(grid, links=skip_codes(links), density=density[kept], sh=sh)


def resample_background(
    background: Background, resolution: int | None = None, *, threshold: float = 1.0
) -> Background:
    """A background of R = `resolution`, with its rows in C order and -1 for its empty links.

    A new texel takes the old values in its own direction. It is kept if any layer of the 3×3 texels
    around it, which wrap along both axes, has a density above `threshold`.
    """
    old, layers = background.links.shape[1], background.data.shape[1]
    side = old if resolution is None else resolution
    size = (2 * side, side, layers)
    coordinates = np.indices(size).reshape(3, -1).T * (old, old, side) / side
    values = interpolate(background.table, locate_texels(background, coordinates)).reshape(*size, 4)
    dense = (values[..., 3] > threshold).any(axis=2)
    kept = np.any([np.roll(dense, by, (0, 1)) for by in product((-1, 0, 1), repeat=2)], axis=0)
    links = np.where(kept, np.cumsum(kept).reshape(size[:2]) - 1, -1).astype(np.int32)
    return Background(links, values[kept], background.frame)
