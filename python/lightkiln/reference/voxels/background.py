"""Rays through the concentric spheres beyond a grid, and their gradient."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lightkiln.reference.voxels.frames import Frame
from lightkiln.reference.voxels.grids import (
    CORNERS,
    Background,
    Cells,
    Floats,
    Grid,
    Indices,
    coordinate_gradient,
    interpolate,
    scatter,
)
from lightkiln.reference.voxels.harmonics import CONSTANT
from lightkiln.reference.voxels.marching import Options, across, unit_rays

CLEARANCE = 1e-3  # a ray visits only the spheres that it enters by this much


@dataclass(frozen=True)
class Lines:
    """Q rays in a background's frame. Where a ray starts along its line does not matter."""

    frame: Frame
    length: Floats  # [Q], of the direction as it was given
    direction: Floats  # [Q, 3], in the world, of length 1
    origin: Floats  # [Q, 3], in the frame
    heading: Floats  # [Q, 3], in the frame, of length 1
    unit: Floats  # [Q], the frame's unit along the ray, in world units
    closest: Floats  # [Q, 3], the line's nearest point to the middle
    inner: Floats  # [Q], the radius where the background starts; infinite for what is not a ray


@dataclass(frozen=True)
class Crossing:
    """The K rays that leave one sphere, with light to spend."""

    ray: Indices  # [K]
    radius: float
    half_chord: Floats
    bearing: Floats  # [K, 3], the unit vector to where they leave
    coordinates: Floats  # [K, 3], in texels and layers
    cells: Cells
    values: Floats  # [K, 4]
    first: Floats  # 1 on the first sphere of a ray, and otherwise 0
    delta: Floats  # in world units
    before: Floats  # the transmittance up to the sample, the grid's included
    after: Floats

    @property
    def sigma(self) -> Floats:
        """[K]. It is 0 for a sample that does not pass."""
        return np.maximum(self.values[:, 3], 0)

    @property
    def emitted(self) -> Floats:
        """[K, 3]."""
        return np.asarray(np.maximum(0, 0.5 + CONSTANT * self.values[:, :3]))


@dataclass(frozen=True)
class Passage:
    """What becomes of the light that Q rays bring from the grid."""

    background: Background
    lines: Lines
    crossings: list[Crossing]  # from the inside out
    left: Floats  # [Q], the transmittance at the end, which a stop does not clear
    color: Floats  # [Q, 3], from the spheres and from what is behind them
    sparsity: Floats  # [Q]


def pass_through(
    grid: Grid, origins: ArrayLike, directions: ArrayLike, light: Floats, options: Options
) -> Passage:
    """Continues world rays [Q, 3] that have the transmittance `light` [Q] behind the grid."""
    assert grid.background
    background, lines = grid.background, _lines(grid, origins, directions)
    count = int(background.data.shape[1] / options.step_size) + 2
    left, going, previous = light.copy(), light > 0, 1 / lines.inner
    color, sparsity, unvisited = np.zeros((len(left), 3)), np.zeros(len(left)), np.ones(len(left))
    crossings = []
    for i in range(count):
        radius = count / (count - i - 0.5)
        ray = np.flatnonzero(going & (radius >= lines.inner))
        closest = lines.closest[ray]
        half_chord = np.sqrt(radius**2 - np.vecdot(closest, closest))
        bearing = (closest + half_chord[:, None] * lines.heading[ray]) / radius
        coordinates = _coordinates(background, bearing, radius)
        cells = locate_texels(background, coordinates)
        values = interpolate(background.table, cells)
        delta = lines.unit[ray] * (previous[ray] - 1 / radius)
        after = left[ray] * np.exp(-np.maximum(values[:, 3], 0) * delta)
        place = (radius, half_chord, bearing, coordinates, cells)
        crossing = Crossing(ray, *place, values, unvisited[ray], delta, left[ray], after)
        crossings.append(crossing)

        color[ray] += (crossing.before - after)[:, None] * crossing.emitted
        sparsity[ray] += np.log1p(2 * crossing.sigma**2)
        left[ray], previous[ray], unvisited[ray] = after, 1 / radius, 0
        going[ray] = after >= options.stop_thresh
    color += left[:, None] * np.broadcast_to(options.background, 3)
    return Passage(background, lines, crossings, left, color, sparsity)


def pass_through_backward(
    passage: Passage, options: Options, d_color: Floats, d_sparsity: Floats
) -> tuple[Floats, Floats, Floats]:
    """Gradients for the background's data, and [Q, 3] for the origins and the directions.

    At a pole, where longitude has no slope, a sample's place passes no gradient to its ray.
    """
    background, lines = passage.background, passage.lines
    d_table = np.zeros(background.table.shape)
    d_closest, d_heading = np.zeros((2, *d_color.shape))
    d_unit, d_inner = np.zeros((2, len(d_color)))

    behind = passage.left * (d_color @ np.broadcast_to(options.background, 3))
    for crossing in reversed(passage.crossings):
        ray, sigma, emitted = crossing.ray, crossing.sigma, crossing.emitted
        weight, value = crossing.before - crossing.after, np.vecdot(d_color[ray], emitted)
        d_thickness = crossing.after * value - behind[ray]
        behind[ray] += weight * value
        d_sigma = d_thickness * crossing.delta + d_sparsity[ray] * 4 * sigma / (1 + 2 * sigma**2)
        d_rgb = np.where(emitted > 0, CONSTANT * weight[:, None] * d_color[ray], 0)
        d_values = np.column_stack([d_rgb, np.where(sigma > 0, d_sigma, 0)])
        scatter(d_table, crossing.cells, d_values)

        d_delta, unit = d_thickness * sigma, lines.unit[ray]
        d_unit[ray] += d_delta * crossing.delta / unit
        d_inner[ray] -= crossing.first * d_delta * unit / lines.inner[ray] ** 2
        d_coordinates = coordinate_gradient(background.table, crossing.cells, d_values)
        d_exit = _coordinates_backward(background, crossing.bearing, d_coordinates)
        d_exit /= crossing.radius
        d_half_chord = np.vecdot(d_exit, lines.heading[ray])
        d_closest[ray] += (
            d_exit - (d_half_chord / crossing.half_chord)[:, None] * lines.closest[ray]
        )
        d_heading[ray] += d_exit * crossing.half_chord[:, None]

    outside = np.isfinite(lines.inner) & (lines.inner > 1)
    d_miss = np.where(outside, d_inner / (lines.inner - CLEARANCE), 0)
    d_closest += d_miss[:, None] * lines.closest
    d_heading -= np.vecdot(lines.origin, lines.heading)[:, None] * d_closest
    d_heading -= np.vecdot(d_closest, lines.heading)[:, None] * lines.origin
    # The heading and 1 / unit are the direction and the length of one vector.
    d_velocity = across(d_heading, lines.heading) - (d_unit * lines.unit)[:, None] * lines.heading
    d_direction = across(lines.frame.backward(d_velocity * lines.unit[:, None]), lines.direction)
    return (
        d_table.reshape(background.data.shape),
        lines.frame.backward(across(d_closest, lines.heading)),
        d_direction / lines.length[:, None],
    )


def locate_texels(background: Background, coordinates: Floats) -> Cells:
    """The cells in `background.table` of points [K, 3]. The first two axes wrap."""
    (around, down), layers = background.links.shape, background.data.shape[1]
    inside = np.column_stack([coordinates[:, :2], coordinates[:, 2].clip(0, layers - 1)])
    low = np.floor(inside).astype(np.intp)
    fraction = (inside - low)[:, None]
    x, y, z = np.moveaxis(low[:, None] + CORNERS, -1, 0)
    links = background.links[x % around, y % down].astype(np.intp)
    return Cells(
        rows=np.where(links < 0, -1, links * layers + np.minimum(z, layers - 1)),
        factors=np.where(CORNERS, fraction, 1 - fraction),
        clamped=inside != coordinates,
    )


def _lines(grid: Grid, origins: ArrayLike, directions: ArrayLike) -> Lines:
    assert grid.background
    frame = grid.background.frame or Frame(grid.center, np.eye(3) * np.asarray(grid.radius))
    valid, world_origin, direction, length = unit_rays(origins, directions)
    origin, velocity = frame.points(world_origin), frame.vectors(direction)
    unit = 1 / np.linalg.norm(velocity, axis=1)
    heading = velocity * unit[:, None]
    closest = across(origin, heading)
    inner = np.where(valid, np.maximum(1, np.linalg.norm(closest, axis=1) + CLEARANCE), np.inf)
    return Lines(frame, length, direction, origin, heading, unit, closest, inner)


def _coordinates(background: Background, bearing: Floats, radius: float) -> Floats:
    """[K, 3]: longitude about y, the angle from +y, and the layer."""
    (x, y, z), side = bearing.T, background.links.shape[1]
    layer = (1 - 1 / radius) * background.data.shape[1] - 0.5
    longitude, latitude = np.arctan2(x, z), np.arctan2(y, np.hypot(x, z))
    texels = side * (1 + longitude / np.pi), side * (0.5 - latitude / np.pi)
    return np.column_stack([*texels, np.full(len(x), layer)])


def _coordinates_backward(background: Background, bearing: Floats, d_coordinates: Floats) -> Floats:
    x, _, z = bearing.T
    d_longitude, d_polar, _ = d_coordinates.T * background.links.shape[1] / np.pi
    off_axis = np.where(np.hypot(x, z) > 0, np.hypot(x, z), np.inf)
    d_turn = d_longitude / off_axis**2
    return np.column_stack([d_turn * z, -d_polar / off_axis, -d_turn * x])
