"""Where a volume's voxels lie in the world."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightkiln.voxels.field import Field
from lightkiln.voxels.host_grid import check_shape
from lightkiln.voxels.options import Triple, box, triple


class Lattice(NamedTuple):
    shape: tuple[int, int, int]
    center: Triple
    radius: Triple

    def box_of(self, grid: Field) -> tuple[Triple, Triple]:
        """A grid's box, in units in which this lattice's voxels lie at their own indices."""
        sides = np.array(self.shape)
        scale = sides / 2 / self.radius
        center = np.subtract(grid.center, self.center) * scale + (sides - 1) / 2
        return box(center.tolist(), (np.divide(grid.radius, self.radius) * sides / 2).tolist())


def lattice_for(
    grid: Field,
    shape: int | Sequence[int] | None,
    center: float | Sequence[float] | None = None,
    radius: float | Sequence[float] | None = None,
) -> Lattice:
    """The grid's own, but for what is given."""
    sides: Any = grid.shape if shape is None else shape
    try:
        sides = tuple(map(operator.index, sides if hasattr(sides, "__len__") else [sides] * 3))
    except TypeError:
        raise TypeError(f"shape must be an integer or three, got {shape!r}") from None
    check_shape(sides)
    middle, half = (
        grid.center if center is None else center,
        grid.radius if radius is None else radius,
    )
    return Lattice(sides, *box(middle, half))


def cubic_lattice(center: Triple, radius: Triple, resolution: int, fullness: float = 1) -> Lattice:
    """Cubic voxels that cover a box, with `resolution` along its longest side, or fewer if there
    would be more than about `fullness` times its cube."""
    voxel = 2 * max(radius) / resolution
    voxel *= max(1, math.prod(half / max(radius) for half in radius) / fullness) ** (1 / 3)
    x, y, z = (max(2, min(resolution, int(np.ceil(2 * half / voxel - 1e-6)))) for half in radius)
    return Lattice((x, y, z), center, triple([side * voxel / 2 for side in (x, y, z)], "radius"))
