"""Which rays and points lie clear of the jumps in voxel rendering, where float32 may fall on either
side. Comparisons leave out the rest, and so can hold these to tight tolerances."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from lightkiln.reference.voxels import Grid, Options, dilate
from lightkiln.reference.voxels.background import pass_through
from lightkiln.reference.voxels.grids import (
    Floats,
    Indices,
    Mask,
    coordinate_gradient,
    interpolate,
    locate,
)
from lightkiln.reference.voxels.harmonics import CONSTANT, harmonics
from lightkiln.reference.voxels.marching import cast, march
from lightkiln.reference.voxels.ndc import warp

# A position is a few float32 roundings, of 6e-8 each, of the largest length that went into it.
_ROUNDING = 4e-7
_ALPHA_ROUNDING = 2**-25
_COLOR_SLOPE = 4  # a voxel, for harmonics of about 1


def clear_points(grid: Grid, points: ArrayLike, distance: float) -> Mask:
    """[K]: further than `distance` voxels from the faces of cells, where slopes jump."""
    coordinates = grid.world_coordinates(points)
    return np.asarray((abs(coordinates - coordinates.round()) > distance).all(axis=1))


def clear_rays(grid: Grid, origins: ArrayLike, directions: ArrayLike, options: Options) -> Mask:
    """[Q]: no sample is within rounding of the face where the ray leaves, of a cell's face beside
    an occupied voxel, of either threshold, or of the clamp of a colour. The same holds in a
    background."""
    if grid.ndc:
        warped = warp(grid.ndc, origins, directions, options.near_clip)
        plain, unclipped = replace(grid, ndc=None), replace(options, near_clip=0.0)
        return clear_rays(plain, warped.origins, warped.directions, unclipped)

    rays, step = cast(grid, origins, directions, options), options.step_size
    slack = _ROUNDING * (np.linalg.norm(rays.origin, axis=1) + grid.size.max())

    # A ray that grazes the face where it enters slides its samples along itself.
    each = np.arange(len(slack))
    slack /= np.where(rays.entry_axis < 0, 1, abs(rays.heading[each, rays.entry_axis]))
    clear = np.ones(len(slack), np.bool_)
    for index, hits in (rays.count - 1, rays.count > 1), (rays.count, rays.count > 0):
        point = rays.at(each, rays.start + index * step)
        to_face = np.minimum(abs(point + 0.5), abs(point + 0.5 - grid.size)).min(axis=1)
        clear &= ~hits | (to_face > slack)

    ray, index = np.nonzero(np.arange(rays.count.max(initial=0)) < rays.count[:, None])
    points = rays.at(ray, rays.start[ray] + index * step)
    nearest = points.round().astype(np.intp).clip(0, grid.size - 1)
    near = dilate(grid.links >= 0)[tuple(nearest.T)]
    ray, points, slack = ray[near], points[near], slack[ray[near]]
    on_face = (abs(points - points.round()) < slack[:, None]).any(axis=1)

    cells = locate(grid, points)
    sigma = interpolate(grid.density, cells)[:, 0]
    slopes = coordinate_gradient(grid.density, cells, np.ones((len(ray), 1)))
    doubt = slack * abs(slopes).sum(axis=1) + _ROUNDING * abs(sigma)
    on_threshold = abs(sigma - options.sigma_thresh) < doubt

    passes, delta = sigma > options.sigma_thresh, step / rays.speed[ray]
    thickness, thickness_doubt = (_along(ray, passes * delta * x) for x in (sigma, doubt))
    limit = -np.log(options.stop_thresh) if options.stop_thresh else np.inf
    on_stop = abs(thickness - limit) < thickness_doubt
    reached = thickness - passes * delta * sigma < limit

    count = grid.sh.shape[1] // 3
    coefficients = interpolate(grid.sh, cells).reshape(len(ray), 3, count)
    color = 0.5 + np.vecdot(coefficients, harmonics(rays.direction, count)[ray, None])
    on_clamp = passes & (abs(color).min(axis=1) < _COLOR_SLOPE * slack)

    clear[ray[reached & (on_face | on_threshold | on_stop | on_clamp)]] = False
    if grid.background:
        clear &= _clear_of_spheres(grid, origins, directions, options)
    return clear


def _clear_of_spheres(
    grid: Grid, origins: ArrayLike, directions: ArrayLike, options: Options
) -> Mask:
    light = march(grid, cast(grid, origins, directions, options), options)[1]
    passage = pass_through(grid, origins, directions, light, options)
    lines, table = passage.lines, passage.background.table
    texels_a_radian = passage.background.links.shape[1] / np.pi
    line_slack = _ROUNDING * (np.linalg.norm(lines.origin, axis=1) + 1)
    clear = np.ones(len(light), np.bool_)
    for crossing in passage.crossings:
        clear &= abs(lines.inner - crossing.radius) > line_slack
        ray, cells, values = crossing.ray, crossing.cells, crossing.values
        # A ray that grazes a sphere slides along it, and longitudes crowd at the poles.
        off_axis = np.maximum(np.hypot(crossing.bearing[:, 0], crossing.bearing[:, 2]), _ROUNDING)
        angle_slack = line_slack[ray] / crossing.half_chord / off_axis + np.pi * _ROUNDING
        slack, texels = texels_a_radian * angle_slack, crossing.coordinates[:, :2]
        on_face = (abs(texels - texels.round()) < slack[:, None]).any(axis=1)

        slopes = coordinate_gradient(table, cells, np.tile([0.0, 0, 0, 1], (len(ray), 1)))
        on_threshold = abs(values[:, 3]) < slack * abs(slopes).sum(axis=1)
        # The light that leaves the grid is known from a float32 alpha.
        stop_slack = slack * options.stop_thresh + _ALPHA_ROUNDING * crossing.after / light[ray]
        on_stop = abs(crossing.after - options.stop_thresh) < stop_slack
        on_clamp = abs(0.5 + CONSTANT * values[:, :3]).min(axis=1) < _COLOR_SLOPE * slack
        clear[ray[on_face | on_threshold | on_stop | on_clamp]] = False
    return clear


def _along(ray: Indices, values: Floats) -> Floats:
    """[K]: running sums that start again with each ray. `ray` [K] is sorted."""
    sums = np.cumsum(values)
    return np.asarray(sums - (sums - values)[np.searchsorted(ray, ray)])
