"""A grid's surface as coloured triangles."""

from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.arguments import number
from lightkiln.voxels.dense import Block, require_memory
from lightkiln.voxels.grid import Grid
from lightkiln.voxels.mesh import Mesh
from lightkiln.voxels.surface import count_crossings, solid_density, surface_colors, unit

_VERTEX_BYTES = 400  # at the peak, with two triangles and the arrays that they are made from
_MOST_VERTICES = 2**28  # marching cubes counts the triangles' corners in an int32


def extract_mesh(
    grid: Grid, resolution: int | None = None, *, level: float | None = None, min_piece: float = 0.0
) -> Mesh:
    """The closed surface around the density above `level`, by marching cubes.

    resolution: voxels along the longest side. By default, and at most, the grid's.
    level: a density. By default it follows the density at which the grid stops rays.
    min_piece: drop connected pieces with fewer triangles than this share of the largest one's.
    """
    require_marching_cubes()
    min_piece = number(min_piece, "min_piece", 0, 1)
    block = Block.of(grid, resolution, "extract_mesh")
    padded, level = solid_density(block, level, "extract_mesh")
    _require_room(padded, level)
    # scikit-image has fixed tolerances, so it is given values in units of the level.
    padded /= level
    indices, triangles, _, _ = import_module("skimage.measure").marching_cubes(
        padded, 1.0, gradient_direction="ascent"
    )
    del padded
    indices -= 1
    if min_piece:
        indices, triangles = _without_small_pieces(indices, triangles, min_piece)

    normals = _vertex_normals(indices, triangles)
    colors = surface_colors(block, indices, normals)
    # Tangent planes, unlike normals, go through a projective matrix.
    planes = np.column_stack([normals, -np.einsum("ij,ij->i", normals, indices)])
    outward = unit(planes @ np.linalg.inv(block.index_to_world)[:, :3]).astype(np.float32)
    if np.linalg.det(block.index_to_world) < 0:
        triangles = triangles[:, ::-1]
    corners = np.ascontiguousarray(triangles, np.int32)
    return Mesh(block.to_world(indices), corners, outward, colors, level)


def require_marching_cubes() -> None:
    try:
        import_module("skimage.measure")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "a mesh needs scikit-image; pip install 'lightkiln[mesh]'", name="skimage"
        ) from error


def _require_room(padded: NDArray[np.float32], level: float) -> None:
    vertices = count_crossings(padded, level)
    what = f"extract_mesh: {vertices:,} vertices"
    if vertices > _MOST_VERTICES:
        raise ValueError(f"{what} are over the limit of {_MOST_VERTICES:,}; lower the resolution")
    require_memory(padded.nbytes + _VERTEX_BYTES * vertices, what)


def _without_small_pieces(
    points: NDArray[Any], triangles: NDArray[Any], share: float
) -> tuple[NDArray[Any], NDArray[Any]]:
    sparse, graphs = import_module("scipy.sparse"), import_module("scipy.sparse.csgraph")
    ends = (triangles[:, :2].ravel(), triangles[:, 1:].ravel())
    edges = sparse.coo_array((np.ones(len(ends[0]), bool), ends), shape=(len(points),) * 2)
    count, pieces = graphs.connected_components(edges, directed=False)
    sizes = np.bincount(pieces[triangles[:, 0]], minlength=count)
    kept = (sizes >= share * sizes.max())[pieces]
    numbers = np.cumsum(kept, dtype=np.int32) - 1
    return points[kept], numbers[triangles[kept[triangles[:, 0]]]]


def _vertex_normals(points: NDArray[Any], triangles: NDArray[Any]) -> NDArray[np.float64]:
    """From the triangles, by area. The density's gradient is too noisy to agree with them."""
    first = points[triangles[:, 0]]
    areas = np.cross(points[triangles[:, 1]] - first, points[triangles[:, 2]] - first)
    sums = np.zeros((3, len(points)))
    for corner, axis in np.ndindex(3, 3):
        sums[axis] += np.bincount(triangles[:, corner], areas[:, axis], len(points))
    return unit(sums.T)
