"""A grid as the kernels take it, and the tensors that its gradients are added to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lightkiln.camera import Camera
from lightkiln.tensors import BOOL, FLOAT, Stream, Tensor, require_tensor, zeros
from lightkiln.voxels.background import Background
from lightkiln.voxels.options import Options, Triple

ORIGIN = (0.0, 0.0, 0.0)


@dataclass(frozen=True, eq=False, repr=False)
class Field:
    """The parts of a `Grid`, unchecked."""

    links: Tensor
    density: Tensor
    sh: Tensor
    occupancy: Tensor  # bytes: where rays can skip
    center: Triple
    radius: Triple
    options: Options
    background: Background | None = None

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.links, self.density, self.sh, self.occupancy

    @property
    def box(self) -> tuple[Triple, Triple]:
        return self.center, self.radius

    @property
    def shape(self) -> tuple[int, int, int]:
        x, y, z = self.links.shape
        return x, y, z


class Gradients(NamedTuple):
    """Backward passes add to `density` and `sh`, set rows of `touched`, and overwrite the rest.
    A field that is None is not computed."""

    density: Tensor = None  # [M, 1]
    sh: Tensor = None  # [M, 3B]
    touched: Tensor = None  # bool [M]
    origins: Tensor = None  # [Q, 3]
    directions: Tensor = None  # [Q, 3]
    points: Tensor = None  # [P, 3]
    background: Tensor = None  # like the background's data; added to


def zero_gradients(grid: Field, *, stream: Stream = None) -> Gradients:
    """Cleared `density`, `sh` and `touched` for a grid."""
    require_grid(grid, "zero_gradients")
    return gradients_for(grid, None, grid.density, stream)


def gradients_for(
    grid: Field, out: Gradients | None, like: Tensor, stream: Stream, *, touched: bool = True
) -> Gradients:
    if isinstance(out, Gradients):
        return out
    if out is not None:
        raise TypeError(f"out must be a Gradients, got {type(out)}")
    rows = grid.density.shape[0]
    return Gradients(
        zeros(like, (rows, 1), FLOAT, stream),
        zeros(like, grid.sh.shape, FLOAT, stream),
        zeros(like, (rows,), BOOL, stream) if touched else None,
    )


def require_grid(grid: object, operation: str) -> None:
    if not isinstance(grid, Field):
        raise TypeError(f"{operation}: grid must be a Grid, got {type(grid)}")


def length_of(tensor: Tensor, argument: str) -> int:
    """Of the first axis. The kernels' own checks name any other fault."""
    require_tensor(tensor, argument)
    return int(tensor.shape[0]) if len(tensor.shape) else 0


def changed(options: Options, changes: dict[str, Any]) -> Options:
    return replace(options, **changes) if changes else options


def march_of(options: Options) -> tuple[Any, ...]:
    return (
        options.step_size,
        options.sigma_threshold,
        options.stop_threshold,
        options.near_clip,
        options.background,
        options.last_sample_opaque,
    )


def as_cameras(camera: Camera | Sequence[Camera], operation: str) -> Sequence[Camera]:
    cameras = [camera] if isinstance(camera, Camera) else camera
    if not (
        isinstance(cameras, Sequence)
        and cameras
        and all(isinstance(each, Camera) for each in cameras)
    ):
        raise TypeError(
            f"{operation}: camera must be a Camera or a sequence of some, got {camera!r}"
        )
    return cameras


def view_of(camera: Camera, center: Triple, options: Options) -> tuple[Triple, tuple[Any, ...]]:
    """A box's centre and a camera, for a kernel. Where it can, it moves both so that the centre is
    the origin, in float64: a scene far from the origin would otherwise lose its precision."""
    packed = np.array([camera.on_host().packed])
    if options.ndc is None:
        packed[0, 3:12:4] -= center
        center = ORIGIN
    ndc = options.ndc or (0.0, 0.0)
    return center, (packed.astype(FLOAT), *camera.size, camera.orthographic, ndc)
