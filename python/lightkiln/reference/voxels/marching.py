"""Where rays sample a grid, and how much light reaches each sample. Nothing is skipped."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lightkiln.reference.voxels.grids import Cells, Floats, Grid, Indices, Mask, interpolate, locate

OPAQUE_LENGTH = 1e9  # world units


@dataclass(frozen=True, kw_only=True)
class Options:
    """How rays are marched.

    Attributes:
        step_size: The distance between samples, in voxels.
        sigma_thresh: Only samples of greater density count. They are said to pass.
        stop_thresh: A ray stops, and becomes opaque, once its transmittance is below this.
        near_clip: No sample lies nearer to a ray's origin than this, in world units.
        background: The RGB colour behind the grid.
        last_sample_opaque: A ray's last sample in the box, if it passes, takes all the light that
            is left. The depth ignores this.
    """

    step_size: float = 0.5
    sigma_thresh: float = 1e-8
    stop_thresh: float = 1e-7
    near_clip: float = 0.0
    background: ArrayLike = (1.0, 1.0, 1.0)
    last_sample_opaque: bool = False


@dataclass(frozen=True)
class Rays:
    """Q rays in a grid's coordinates. Sample i lies at origin + (start + i * step) * heading."""

    length: Floats  # [Q], of the direction as it was given
    direction: Floats  # [Q, 3], in the world, of length 1
    speed: Floats  # [Q], voxels per world unit along the ray
    origin: Floats  # [Q, 3], in voxels
    heading: Floats  # [Q, 3], in voxels, of length 1
    start: Floats  # [Q], in voxels
    entry_axis: Indices  # [Q], the axis of the face where `start` lies; -1 if at the near clip
    count: Indices  # [Q], the samples in the box

    def at(self, ray: Indices, t: Floats) -> Floats:
        """[K, 3]: the points `t` [K] voxels along those rays [K]."""
        return self.origin[ray] + t[:, None] * self.heading[ray]


@dataclass(frozen=True)
class Step:
    """The K samples that pass, among the i-th of every ray. No ray appears twice."""

    index: int  # i
    ray: Indices  # [K]
    t: Floats  # voxels from the origin
    cells: Cells
    sigma: Floats
    opaque: Mask  # the last of its ray, under `last_sample_opaque`
    before: Floats  # the transmittance up to the sample
    after: Floats  # and past it, before any stop
    plain_after: Floats  # the same, were no sample opaque


def unit_rays(origins: ArrayLike, directions: ArrayLike) -> tuple[Mask, Floats, Floats, Floats]:
    """Which are rays [Q], their origins and unit directions [Q, 3], and the lengths [Q] given.

    Those that are not finite or have no direction get harmless values.
    """
    origin, given = np.asarray(origins, np.float64), np.asarray(directions, np.float64)
    valid = np.asarray(np.isfinite(np.hstack([origin, given])).all(axis=1) & given.any(axis=1))
    origin, given = np.where(valid[:, None], origin, 0), np.where(valid[:, None], given, 1)
    length = np.linalg.norm(given, axis=1)
    return valid, origin, given / length[:, None], length


def cast(grid: Grid, origins: ArrayLike, directions: ArrayLike, options: Options) -> Rays:
    """Clips world rays [Q, 3] to the box. One that is not finite or has no direction misses."""
    if not options.step_size > 0:
        raise ValueError(f"step_size must be positive, got {options.step_size}")
    valid, origin, direction, length = unit_rays(grid.coordinates(origins), directions)
    speed = np.linalg.norm(direction * grid.scale, axis=1)
    heading = direction * grid.scale / speed[:, None]

    # An axis that a ray does not move along sets no bound, unless the ray lies beside the box.
    moving = heading != 0
    valid &= (moving | ((origin >= -0.5) & (origin <= grid.size - 0.5))).all(axis=1)
    faces = np.stack([-0.5 - origin, grid.size - 0.5 - origin]) / np.where(moving, heading, 1)
    entries = np.where(moving, faces.min(axis=0), -np.inf)
    end = np.where(moving, faces.max(axis=0), np.inf).min(axis=1)
    entry, near = entries.max(axis=1), options.near_clip * speed
    start = np.maximum(entry, near)
    count = np.where(valid & (start <= end), np.floor((end - start) / options.step_size) + 1, 0)
    entry_axis = np.where(entry > near, entries.argmax(axis=1), -1)
    return Rays(length, direction, speed, origin, heading, start, entry_axis, count.astype(np.intp))


def cast_backward(
    grid: Grid,
    rays: Rays,
    options: Options,
    *,
    d_direction: Floats,
    d_speed: Floats,
    d_origin: Floats,
    d_heading: Floats,
    d_start: Floats,
) -> tuple[Floats, Floats]:
    """Gradients [Q, 3] for the origins and directions that were cast, given those for `rays`."""
    d_speed = d_speed + np.where(rays.entry_axis < 0, d_start * options.near_clip, 0)
    # Along the axis of entry, start = (face - origin) / heading.
    entered = rays.entry_axis[:, None] == np.arange(3)
    d_face = np.where(entered, d_start[:, None], 0) / np.where(entered, rays.heading, 1)
    d_origin = d_origin - d_face
    d_heading = d_heading - d_face * rays.start[:, None]

    # The heading and the speed are the direction and the length of one vector.
    d_velocity = across(d_heading, rays.heading) / rays.speed[:, None]
    d_velocity += d_speed[:, None] * rays.heading
    d_direction = d_direction + d_velocity * grid.scale
    return d_origin * grid.scale, across(d_direction, rays.direction) / rays.length[:, None]


def march(grid: Grid, rays: Rays, options: Options) -> tuple[list[Step], Floats]:
    """The samples that pass, front to back, and each ray's final transmittance [Q]."""
    transmittance = np.ones(len(rays.count))
    stopped = np.zeros(len(rays.count), np.bool_)
    steps = []
    for i in range(rays.count.max(initial=0)):
        ray = np.flatnonzero((i < rays.count) & ~stopped)
        t = rays.start[ray] + i * options.step_size
        sigma = interpolate(grid.density, locate(grid, rays.at(ray, t)))[:, 0]
        passes = sigma > options.sigma_thresh
        if not passes.any():
            continue
        ray, t, sigma = ray[passes], t[passes], sigma[passes]

        opaque = (rays.count[ray] == i + 1) & options.last_sample_opaque
        before = transmittance[ray]
        delta = options.step_size / rays.speed[ray]
        after = before * np.exp(-sigma * np.where(opaque, OPAQUE_LENGTH, delta))
        plain_after = before * np.exp(-sigma * delta)
        cells = locate(grid, rays.at(ray, t))
        steps.append(Step(i, ray, t, cells, sigma, opaque, before, after, plain_after))
        transmittance[ray] = after
        stopped[ray] = after < options.stop_thresh
    return steps, np.where(stopped, 0, transmittance)


def across(vectors: Floats, unit: Floats) -> Floats:
    """[Q, 3]: the part of each vector at a right angle to a unit one."""
    return np.asarray(vectors - np.vecdot(vectors, unit)[:, None] * unit)
