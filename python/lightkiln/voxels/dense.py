"""A grid's density as one array in NumPy, and the matrix that places it in the world."""

import math
import os
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln import previews
from lightkiln.arguments import integer
from lightkiln.files import replacing
from lightkiln.tensors import to_numpy
from lightkiln.voxels.field import require_grid
from lightkiln.voxels.grid import Grid
from lightkiln.voxels.lattice import Lattice
from lightkiln.voxels.memory import physical_bytes
from lightkiln.voxels.options import Options, box
from lightkiln.voxels.sampling import density_on

FARTHEST = 50  # times the near plane's depth; NDC puts all the rest in the last 2% of its range
_SLAB_SAMPLES = 2**24


class DensityVolume(NamedTuple):
    """`index_to_world` @ (i, j, k, 1), over its last entry, is the centre of voxel [i, j, k]."""

    density: NDArray[np.float32]  # [X, Y, Z], per world unit, or per unit of NDC; not negative
    index_to_world: NDArray[np.float64]  # [4, 4]; projective for a forward-facing grid

    def __repr__(self) -> str:
        return previews.summary(self, self._asdict())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a compressed .npz with an array for each field."""
        with replacing(path) as temporary, temporary.open("wb") as file:
            np.savez_compressed(file, density=self.density, index_to_world=self.index_to_world)


def density_volume(grid: Grid, resolution: int | None = None) -> DensityVolume:
    """The density in the grid's box, averaged down to `resolution` voxels on its longest side."""
    block = Block.of(grid, resolution, "density_volume")
    density = block.density(np.empty(block.shape, np.float32))
    return DensityVolume(np.maximum(density, 0, out=density), block.index_to_world)


@dataclass(frozen=True, eq=False)
class Block:
    """The voxels that an export is made from."""

    grid: Grid  # moved to the origin, where float32 is precise; with no NDC and no background
    shape: tuple[int, int, int]
    first: NDArray[np.float64]  # the centre of voxel [0, 0, 0] in `grid`
    voxel: NDArray[np.float64]  # its sides in `grid`
    samples: int  # along each side of a voxel
    index_to_world: NDArray[np.float64]
    forward_facing: bool

    @classmethod
    def of(cls, grid: Grid, resolution: int | None, operation: str) -> "Block":
        require_grid(grid, operation)
        longest, options = max(grid.shape), grid.options
        wanted = longest if resolution is None else integer(resolution, "resolution", 2, longest)
        sides = np.array([max(2, round(side * wanted / longest)) for side in grid.shape])
        voxel = 2 * np.array(grid.radius) / sides
        first = voxel / 2 - grid.radius
        to_world = np.diag([*voxel, 1])
        to_world[:3, 3] = grid.center + first
        if options.ndc_frame is not None:
            nearest = grid.center[2] - grid.radius[2]
            sides[2] = min(sides[2], math.floor((1 - 2 / FARTHEST - nearest) / voxel[2]))
            if sides[2] < 1:
                raise ValueError(
                    f"{operation}: no layer of voxels ends within {FARTHEST} times the depth of "
                    "the near plane"
                )
            to_world = _ndc_to_world(options) @ to_world
        elif options.ndc is not None:
            message = "the grid does not record its place in the world, so the export is in NDC"
            warnings.warn(message, stacklevel=3)
        if grid.background is not None:
            warnings.warn("the background beyond the grid's box is left out", stacklevel=3)
        x, y, z = sides.tolist()
        require_memory(4 * (x + 2) * (y + 2) * (z + 2), f"{operation}: {x}x{y}x{z} voxels")
        plain = Options(options.step_size, options.sigma_threshold, background=(0, 0, 0))
        moved = Grid(grid.links, grid.density, grid.sh, 0.0, grid.radius, plain)
        samples = math.ceil(longest / wanted)
        return cls(moved, (x, y, z), first, voxel, samples, to_world, options.ndc is not None)

    def density(self, out: NDArray[np.float32]) -> NDArray[np.float32]:
        """Fill `out`, which has this shape. Averaging keeps a thin wall that one sample a voxel
        would miss. Unless it is averaged, density may be negative."""
        (x, y, z), fine = self.shape, self.samples
        thickness = max(1, _SLAB_SAMPLES // (y * z * fine**3))
        for start in range(0, x, thickness):
            layers = min(thickness, x - start)
            half = self.voxel * (layers, y, z) / 2
            middle = self.first + self.voxel * (start - 0.5, -0.5, -0.5) + half
            lattice = Lattice(
                (layers * fine, y * fine, z * fine), *box(middle.tolist(), half.tolist())
            )
            slab = to_numpy(density_on(self.grid, lattice))
            if fine > 1:
                slab = np.maximum(slab, 0).reshape(layers, fine, y, fine, z, fine)
                slab = slab.mean(axis=1).mean(axis=2).mean(axis=3)
            out[start : start + layers] = slab
        return out

    def to_world(self, indices: NDArray[Any]) -> NDArray[np.float64]:
        """Of points [N, 3] among the voxels."""
        placed = indices @ self.index_to_world[:, :3].T + self.index_to_world[:, 3]
        return np.asarray(placed[:, :3] / placed[:, 3:])


def require_memory(needed: int, what: str) -> None:
    if needed > (room := physical_bytes()):
        raise MemoryError(
            f"{what} can take {needed / 1e9:.1f} GB, and this machine has {room / 1e9:.1f} GB; "
            "lower the resolution"
        )


def _ndc_to_world(options: Options) -> NDArray[np.float64]:
    assert options.ndc
    assert options.ndc_frame
    (a, b), frame = options.ndc, np.eye(4)
    frame[:3] = np.column_stack([*options.ndc_frame.axes, options.ndc_frame.origin])
    # The frame's point is (x / a, y / b, 1) * 2 / (1 - z).
    unproject = [[2 / a, 0, 0, 0], [0, 2 / b, 0, 0], [0, 0, 0, 2], [0, 0, -1, 1]]
    return np.asarray(frame @ np.array(unproject))
