"""Radii for bare points, from the distance to their neighbours.

Points that are close along a Z-order curve are close in space. Where the curve jumps, a shifted
copy of it usually does not, so a few sorts stand in for a search tree.
"""

import numpy as np
from numpy.typing import NDArray

# Spheres that reach their fourth neighbour close the gaps in a surface, gridded or random.
_NEIGHBOR = 4
_WINDOW = 8  # candidates on either side along a curve
_CELLS = 2**20  # on an axis; a shift needs a 21st bit, and three axes then fill a 64-bit key
_SHIFTS = (_CELLS // 3, 2 * _CELLS // 3)  # thirds move the cell walls at every scale
_CHUNK = 8192  # points whose candidates stay in cache
_LONE_RADIUS = 1.0


def estimate_radii(centers: NDArray[np.float32]) -> NDArray[np.float32]:
    """A positive radius [N] for each of the finite points [N, 3]."""
    if len(centers) == 0:
        return np.empty(0, np.float32)
    cells = _cells(centers)
    # Repeated points, as in a mesh with split vertices, would otherwise be at distance 0.
    _, distinct, inverse = np.unique(_z_order(cells), return_index=True, return_inverse=True)
    if len(distinct) == 1:
        return np.full(len(centers), _LONE_RADIUS, np.float32)
    points, cells = centers[distinct], cells[distinct]
    radii = _reach(points)
    for shift in _SHIFTS:
        order = np.argsort(_z_order(cells + np.uint32(shift)))
        radii[order] = np.minimum(radii[order], _reach(points[order]))
    # A stray point would otherwise grow until it hid the rest.
    limit = 2 * np.quantile(radii, 0.9, method="lower")
    return np.minimum(radii, limit, out=radii)[inverse]


def _cells(centers: NDArray[np.float32]) -> NDArray[np.uint32]:
    """Coordinates in a cubic grid around most of the points, whatever the distance of strays."""
    sample = centers[:: len(centers) // 10_000 + 1].astype(np.float64)
    low, high = np.quantile(sample, [0.01, 0.99], axis=0, method="nearest")
    side = 16 * ((high - low).max() or np.ptp(centers, axis=0).max() or 1)
    unit = (centers - (low + high) / 2) / side + 0.5
    cells: NDArray[np.uint32] = (unit.clip(0, 1) * (_CELLS - 1)).astype(np.uint32)
    return cells


def _z_order(cells: NDArray[np.uint32]) -> NDArray[np.uint64]:
    """Keys that interleave the bits of [N, 3] coordinates, looked up 11 bits at a time."""
    bits = np.arange(11)
    spread = ((np.arange(2048)[:, None] >> bits & 1) << 3 * bits).sum(1).astype(np.uint64)
    keys = np.zeros(len(cells), np.uint64)
    for axis, column in enumerate(cells.T):
        keys |= (spread << axis)[column & 2047] | (spread << 33 + axis)[column >> 11]
    return keys


def _reach(points: NDArray[np.float32]) -> NDArray[np.float32]:
    """An upper bound on each point's distance to its fourth neighbour, from nearby rows."""
    rank = min(_NEIGHBOR, len(points) - 1) - 1
    padded = np.pad(points.T, ((0, 0), (_WINDOW, _WINDOW)), constant_values=np.inf).copy("C")
    offsets = [offset for offset in range(2 * _WINDOW + 1) if offset != _WINDOW]
    reach = np.empty(len(points), np.float32)
    for start in range(0, len(points), _CHUNK):
        stop = min(start + _CHUNK, len(points))
        own = padded[:, start + _WINDOW : stop + _WINDOW]
        squares = [np.square(padded[:, start + at : stop + at] - own).sum(0) for at in offsets]
        reach[start:stop] = np.sort(np.stack(squares, 1))[:, rank]
    return np.sqrt(reach, out=reach)
