"""Values of grids at points, and of cubemaps in directions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightkiln import _native, previews
from lightkiln.tensors import FLOAT, Stream, Tensor, allocator, require_tensor
from lightkiln.voxels.field import (
    ORIGIN,
    Field,
    Gradients,
    box_placement,
    gradients_for,
    length_of,
    require_grid,
)
from lightkiln.voxels.lattice import Lattice, lattice_for


class Samples(NamedTuple):
    density: Tensor  # [P, 1]; it may be negative
    sh: Tensor  # [P, 3B]

    def __repr__(self) -> str:
        return previews.summary(self, self._asdict())


def sample(
    grid: Field, points: Tensor, *, out: Samples | None = None, stream: Stream = None
) -> Samples:
    """Interpolate a grid at world `points`, float32 [P, 3]. Outside the box, its border repeats."""
    require_grid(grid, "sample")
    if out is None:
        count, allocate = length_of(points, "sample: points"), allocator(points, stream)
        out = Samples(allocate((count, 1), FLOAT), allocate((count, grid.sh.shape[1]), FLOAT))
    elif not isinstance(out, Samples):
        raise TypeError(f"sample: out must be a Samples, got {type(out)}")
    require_tensor(points, "sample: points")
    _native.voxels_sample((*grid.tensors, points, None, *out), stream, _placement(grid))
    return out


def sample_backward(
    grid: Field,
    points: Tensor,
    *,
    density: Tensor = None,
    sh: Tensor = None,
    to_points: bool = False,
    deterministic: bool = False,
    out: Gradients | None = None,
    stream: Stream = None,
) -> Gradients:
    """The backward pass of `sample`, given the gradients of its `density`, its `sh`, or both.

    to_points: also give the gradient of the points.
    deterministic: add the points one at a time, which repeats bit for bit and is far slower.
    """
    require_grid(grid, "sample_backward")
    count = length_of(points, "sample_backward: points")
    out = gradients_for(grid, out, points, stream, touched=False)
    if to_points and out.points is None:
        out = out._replace(points=allocator(points, stream)((count, 3), FLOAT))
    tensors = (*grid.tensors, points, density, sh, out.density, out.sh, out.points)
    _native.voxels_sample_backward(tensors, stream, _placement(grid), deterministic)
    return out


def _placement(grid: Field) -> tuple[Any, ...]:
    return box_placement(*grid.box, grid.options, ORIGIN)


def dense_density(
    grid: Field,
    shape: int | Sequence[int] | None = None,
    *,
    out: Tensor = None,
    stream: Stream = None,
) -> Tensor:
    """The density at the voxel centres of a volume of `shape` that fills the grid's box."""
    require_grid(grid, "dense_density")
    return density_on(grid, lattice_for(grid, shape), out, stream)


def density_on(grid: Field, lattice: Lattice, out: Tensor = None, stream: Stream = None) -> Tensor:
    if out is None:
        out = allocator(grid.density, stream)(lattice.shape, FLOAT)
    elif tuple(getattr(out, "shape", lattice.shape)) != lattice.shape:
        raise ValueError(f"dense_density: out must be {list(lattice.shape)}, got {list(out.shape)}")
    _native.voxels_dense((*grid.tensors, out), stream, lattice.box_of(grid))
    return out


def sample_cubemap(
    cubemap: Tensor,
    directions: Tensor,
    *,
    equiangular: bool = False,
    out: Tensor = None,
    stream: Stream = None,
) -> Tensor:
    """Interpolate a float32 [6, R, R, C] cubemap across its edges, giving [P, C].

    `directions` is [P, 3], of any length. One that is zero or not finite gives zeros.
    docs/voxel-model.md has the layout of the faces.
    """
    if out is None:
        require_tensor(cubemap, "sample_cubemap: cubemap")
        channels = cubemap.shape[3] if len(cubemap.shape) == 4 else 0
        count = length_of(directions, "sample_cubemap: directions")
        out = allocator(cubemap, stream)((count, channels), FLOAT)
    _native.voxels_cubemap((cubemap, directions, out), stream, equiangular)
    return out
