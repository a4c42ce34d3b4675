"""Where a grid's surface lies and what colour it has, for meshes and spheres alike."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.arguments import number
from lightkiln.tensors import device_of, to_numpy, upload
from lightkiln.voxels.dense import Block
from lightkiln.voxels.rendering import render_rays

_PROBES = 128  # rays along each side of a face of the box
_LEVEL_SHARE = 0.4  # of the density that stops a typical ray; more opens holes in faint walls
_STANDOFF = 1.5  # voxels outside the surface at which the ray for its colour starts
_RAYS = 2**20  # at a time


def solid_density(
    block: Block, level: float | None, operation: str
) -> tuple[NDArray[np.float32], float]:
    """The density with a border of one voxel, and the level of its surface.

    The border mirrors its neighbours below the level, which closes the surface at the box's faces.
    """
    level = None if level is None else number(level, "level", 1e-30)
    padded = np.zeros([side + 2 for side in block.shape], np.float32)
    density = block.density(padded[1:-1, 1:-1, 1:-1])
    level = float(np.float32(level or _visible_level(block, density, operation)))
    if (densest := density.max()) <= level:
        raise ValueError(
            f"{operation}: there is no surface at a level of {level:g}, "
            f"as the highest density is {densest:g}"
        )
    for axis in range(3):
        layers = np.moveaxis(padded, axis, 0)
        layers[[0, -1]] = level - abs(layers[[1, -2]] - level)
    return padded, level


def _visible_level(block: Block, density: NDArray[np.float32], operation: str) -> float:
    """From rays along the axes: the highest density that each meets before half its light is gone.
    What is hidden or faint has no say, and neither have the units or the size of a voxel."""
    peaks = []
    for axis, way in [(2, 1)] if block.forward_facing else np.ndindex(3, 2):
        rays = np.moveaxis(density, axis, 2)[:, :, :: 1 if way else -1]
        rays = rays[:: math.ceil(len(rays) / _PROBES), :: math.ceil(rays.shape[1] / _PROBES)]
        rays = np.maximum(rays, 0)
        stopped = np.cumsum(rays, axis=2) * float(block.voxel[axis]) > math.log(2)
        rays[..., 1:][stopped[..., :-1]] = 0
        peaks.append(rays.max(axis=2)[stopped[..., -1]])
    if len(found := np.concatenate(peaks)) == 0:
        densest = density.max()
        remedy = f"; for its haze, give a level below {densest:g}" if densest > 0 else ""
        raise ValueError(f"{operation}: there is no surface, as the grid is transparent{remedy}")
    return _LEVEL_SHARE * float(np.median(found))


def crossings(
    padded: NDArray[np.float32], level: float
) -> Iterator[tuple[int, int, NDArray[np.bool_]]]:
    """Layer by layer: its x, an axis, and which of its voxels lie across the surface from the next
    one along that axis."""
    for x in range(len(padded) - 1):
        solid, beyond = padded[x : x + 2] > level
        yield x, 0, solid != beyond
        yield x, 1, solid[:-1] != solid[1:]
        yield x, 2, solid[:, :-1] != solid[:, 1:]


def count_crossings(padded: NDArray[np.float32], level: float) -> int:
    return sum(int(np.count_nonzero(crossed)) for _, _, crossed in crossings(padded, level))


def surface_colors(
    block: Block, indices: NDArray[Any], normals: NDArray[Any]
) -> NDArray[np.float32]:
    """The colours [N, 3] that a render shows at points among the voxels, seen from just outside
    along their `normals`, or from the front if the grid has been seen from nowhere else.

    The harmonics at a point will not do: they are meaningful only as blended along a ray.
    """
    colors = np.empty((len(indices), 3), np.float32)
    device = device_of(block.grid.density, "grid")
    for start in range(0, len(indices), _RAYS):
        part = slice(start, start + _RAYS)
        outward = np.zeros_like(normals[part]) if block.forward_facing else normals[part]
        outward = unit(outward, fallback=(0, 0, -1))
        origins = block.first + (indices[part] + _STANDOFF * outward) * block.voxel
        rays = [np.asarray(each, np.float32) for each in (origins, unit(-outward * block.voxel))]
        starts, directions = (upload(each, device) for each in rays)
        seen = render_rays(block.grid, starts, directions, stop_threshold=1e-3)
        color, alpha = to_numpy(seen.color), to_numpy(seen.alpha)[:, None]
        colors[part] = np.where(alpha > 1e-5, color / np.maximum(alpha, 1e-5), 0.5)
    return colors.clip(0, 1, out=colors)


def unit(vectors: NDArray[Any], fallback: tuple[int, int, int] = (0, 0, 1)) -> NDArray[np.float64]:
    """[N, 3] of length 1. `fallback` stands in for those of length 0."""
    vectors = np.asarray(vectors, np.float64)
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    return np.where(lengths > 0, vectors / np.where(lengths > 0, lengths, 1), fallback)
