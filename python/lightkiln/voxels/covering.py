"""A grid's surface as coloured spheres."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln import previews
from lightkiln.voxels.dense import Block, require_memory
from lightkiln.voxels.grid import Grid
from lightkiln.voxels.surface import count_crossings, crossings, solid_density, surface_colors, unit

_RADIUS = 0.72  # in voxels; a flat wall has holes below √½, and more only swells the outline
_SUNK = 0.5  # in voxels; more would swap the sides of a wall one voxel thick
_SPHERE_BYTES = 300  # at the peak


class SurfaceSpheres(NamedTuple):
    centers: NDArray[np.float64]  # [N, 3], in the world
    radii: NDArray[np.float32]  # [N]
    colors: NDArray[np.float32]  # [N, 3], from 0 to 1
    level: float  # the density on the surface

    def __repr__(self) -> str:
        return previews.summary(self, self._asdict())


def extract_spheres(
    grid: Grid, resolution: int | None = None, *, level: float | None = None
) -> SurfaceSpheres:
    """A sphere under each point where the surface passes between two voxels, so that the two sides
    of a thin wall keep their colours. The options are those of `extract_mesh`."""
    block = Block.of(grid, resolution, "extract_spheres")
    padded, level = solid_density(block, level, "extract_spheres")
    count = count_crossings(padded, level)
    require_memory(padded.nbytes + _SPHERE_BYTES * count, f"extract_spheres: {count:,} spheres")
    layers = [_surface_points(padded, level, *layer) for layer in crossings(padded, level)]
    indices, normals = (np.concatenate(parts) for parts in zip(*layers, strict=True))
    del padded, layers

    colors = surface_colors(block, indices, normals)
    indices -= _SUNK * normals
    centers = block.to_world(indices)
    # Voxels in NDC grow long with depth, but are only seen end on.
    steps = np.eye(3)[: 2 if block.forward_facing else 3]
    sides = [np.linalg.norm(block.to_world(indices + step) - centers, axis=1) for step in steps]
    radii = (_RADIUS * np.max(sides, axis=0)).astype(np.float32)
    return SurfaceSpheres(centers, radii, colors, level)


def _surface_points(
    padded: NDArray[np.float32], level: float, x: int, axis: int, crossed: NDArray[np.bool_]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """One layer's crossings along an axis, as points among the voxels, and their normals."""
    steps = np.eye(3, dtype=np.intp)
    y, z = np.divmod(np.flatnonzero(crossed), crossed.shape[1])
    first = np.column_stack([np.full_like(y, x), y, z])

    def at(offset: NDArray[np.intp] | int) -> NDArray[np.float32]:
        return np.asarray(padded[tuple((first + offset).T)])

    def edge(offset: NDArray[np.intp]) -> NDArray[np.float32]:
        return np.asarray(np.clip([at(offset), at(offset + steps[axis])], 0, 2 * level).sum(axis=0))

    own, other = at(0), at(steps[axis])
    falls = [
        own.clip(0, 2 * level) - other.clip(0, 2 * level)
        if across == axis
        else (edge(-steps[across]) - edge(steps[across])) / 4
        for across in range(3)
    ]
    points = first - 1 + np.outer((level - own) / (other - own), steps[axis])
    return points, unit(np.column_stack(falls))
