"""The sparse grid, and trilinear interpolation in it."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightkiln.reference.voxels.frames import Frame, Ndc

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
Table = NDArray[np.floating[Any]]  # stored at any precision, and widened as it is read

CORNERS = np.array(list(product([0, 1], repeat=3)))  # [8, 3]


@dataclass(frozen=True)
class Background:
    """Values on concentric spheres, evenly spaced in 1 / radius from the unit sphere to infinity.

    Attributes:
        links: [2R, R], each texel's row, by longitude and latitude. A negative link reads as 0.
        data: [rows, L, 4]: a first harmonic for each colour, then the density per world unit.
        frame: Where the unit sphere lies. None is the ellipsoid inside the grid's box.
    """

    links: NDArray[np.integer[Any]]
    data: Table
    frame: Frame | None = None

    @property
    def table(self) -> Table:
        """[rows * L, 4]."""
        return self.data.reshape(-1, 4)


@dataclass(frozen=True)
class Grid:
    """Values at the centres of the voxels that fill the world box `center` ± `radius`.

    Attributes:
        links: [X, Y, Z], each voxel's row. A negative link is an empty voxel, which reads as 0.
        density: [M, 1], per world unit. It may be negative.
        sh: [M, 3B], with B = 1, 4 or 9. The column is channel * B + harmonic.
        center, radius: [3], or one number for all three axes.
        background: What lies beyond the box.
        ndc: With it, the box lies in these coordinates, while rays, points and depths are the
            world's. Densities and spreads are by the length in NDC.
    """

    links: NDArray[np.integer[Any]]
    density: Table
    sh: Table
    center: ArrayLike = 0.0
    radius: ArrayLike = 1.0
    background: Background | None = None
    ndc: Ndc | None = None

    def __post_init__(self) -> None:
        if self.background and self.ndc:
            raise ValueError("a grid in NDC reaches infinity, and cannot have a background")

    @property
    def size(self) -> Indices:
        """[3]: (X, Y, Z)."""
        return np.array(self.links.shape)

    @property
    def scale(self) -> Floats:
        """[3]: voxels per world unit."""
        return self.size / (2 * np.asarray(self.radius, np.float64))

    def coordinates(self, points: ArrayLike) -> Floats:
        """Points [K, 3] in voxels, with centres at integers: the box is [-1/2, N - 1/2]."""
        offset = np.asarray(points, np.float64) - np.asarray(self.center, np.float64)
        return offset * self.scale + (self.size - 1) / 2

    def world_coordinates(self, points: ArrayLike) -> Floats:
        """The same for world points [K, 3], which first go through any `ndc`."""
        return self.coordinates(self.ndc.points(points) if self.ndc else points)


@dataclass(frozen=True)
class Cells:
    """The eight voxels around each of K points."""

    rows: Indices  # [K, 8], negative if empty
    factors: Floats  # [K, 8, 3], each corner's weight along each axis
    clamped: Mask  # [K, 3], beyond the outermost centres

    @property
    def weights(self) -> Floats:
        """[K, 8]."""
        return self.factors[..., 0] * self.factors[..., 1] * self.factors[..., 2]


def sample(grid: Grid, points: ArrayLike) -> tuple[Floats, Floats]:
    """The density [K, 1] and sh [K, 3B] at world points [K, 3]. Borders extend outwards."""
    cells = locate(grid, grid.world_coordinates(points))
    return interpolate(grid.density, cells), interpolate(grid.sh, cells)


def sample_backward(
    grid: Grid, points: ArrayLike, density: ArrayLike | None = None, sh: ArrayLike | None = None
) -> tuple[Floats, Floats]:
    """The gradients of a loss for the grid's density [M, 1] and sh [M, 3B].

    `density` [K, 1] and `sh` [K, 3B] are its gradients for the samples. None means zero.
    """
    cells = locate(grid, grid.world_coordinates(points))
    d_density, d_sh = np.zeros(grid.density.shape), np.zeros(grid.sh.shape)
    for d_table, d_values in (d_density, density), (d_sh, sh):
        if d_values is not None:
            scatter(d_table, cells, np.asarray(d_values, np.float64))
    return d_density, d_sh


def point_gradient(grid: Grid, points: ArrayLike, density: ArrayLike, sh: ArrayLike) -> Floats:
    """[K, 3]: the gradient of the same loss for the points."""
    cells = locate(grid, grid.world_coordinates(points))
    d_voxels = coordinate_gradient(grid.density, cells, np.asarray(density, np.float64))
    d_voxels += coordinate_gradient(grid.sh, cells, np.asarray(sh, np.float64))
    d_points = d_voxels * grid.scale
    return grid.ndc.points_backward(points, d_points) if grid.ndc else d_points


def locate(grid: Grid, coordinates: Floats) -> Cells:
    """The cells of points [K, 3], given in voxels."""
    if grid.size.min() < 2:
        raise ValueError(f"sampling needs 2 voxels or more along each axis, got {grid.links.shape}")
    inside = np.clip(coordinates, 0, grid.size - 1)
    low = np.minimum(inside.astype(np.intp), grid.size - 2)
    fraction = (inside - low)[:, None]
    x, y, z = np.moveaxis(low[:, None] + CORNERS, -1, 0)
    return Cells(
        rows=grid.links[x, y, z].astype(np.intp),
        factors=np.where(CORNERS, fraction, 1 - fraction),
        clamped=inside != coordinates,
    )


def read(table: Table, rows: Indices) -> Floats:
    """[..., C]: those rows [...] of a table [M, C], with zeros for the negative ones."""
    values = np.zeros((*rows.shape, table.shape[1]))
    values[rows >= 0] = table[rows[rows >= 0]]
    return values


def interpolate(table: Table, cells: Cells) -> Floats:
    """[K, C]: a table [M, C] at the points."""
    return np.asarray(np.einsum("kn,knc->kc", cells.weights, read(table, cells.rows)))


def scatter(d_table: Floats, cells: Cells, d_values: Floats) -> None:
    """Adds the gradient of `interpolate` for its table to `d_table` [M, C], given [K, C]."""
    occupied = cells.rows >= 0
    shares = cells.weights[..., None] * d_values[:, None]
    np.add.at(d_table, cells.rows[occupied], shares[occupied])


def coordinate_gradient(table: Table, cells: Cells, d_values: Floats) -> Floats:
    """[K, 3]: the gradient of `interpolate` for the points, in voxels, given [K, C]."""
    d_weights = np.vecdot(read(table, cells.rows), d_values[:, None])
    other_two = np.roll(cells.factors, 1, axis=2) * np.roll(cells.factors, 2, axis=2)
    slopes = (2 * CORNERS - 1) * other_two
    return np.where(cells.clamped, 0, (d_weights[..., None] * slopes).sum(axis=1))
