"""A grid as the kernels take it, and the tensors that its gradients are added to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lightkiln import previews
from lightkiln.camera import Camera
from lightkiln.tensors import BOOL, FLOAT, Stream, Tensor, require_tensor, zeros
from lightkiln.voxels.background import Background
from lightkiln.voxels.options import Frame, Options, Triple, box_frame

ORIGIN = (0.0, 0.0, 0.0)
_NO_LENS = (0.0,) * 7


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
    def background_tensors(self) -> tuple[Tensor, Tensor]:
        return (self.background.links, self.background.data) if self.background else (None, None)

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

    def __repr__(self) -> str:
        return previews.summary(self, self._asdict())


def zero_gradients(grid: Field, *, stream: Stream = None) -> Gradients:
    """Cleared `density`, `sh` and `touched` for a grid, and `background` if it has one."""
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
        background=grid.background and zeros(like, grid.background.data.shape, FLOAT, stream),
    )


def require_grid(grid: object, operation: str) -> None:
    if not isinstance(grid, Field):
        raise TypeError(f"{operation}: grid must be a Grid, got {type(grid)}")


def require_background(grid: Field, operation: str) -> Background:
    require_grid(grid, operation)
    if grid.background is None:
        raise ValueError(f"{operation}: the grid has no background")
    return grid.background


def length_of(tensor: Tensor, argument: str) -> int:
    """Of the first axis, before results that long are allocated. The kernels' own checks name any
    other fault."""
    require_tensor(tensor, argument)
    length = int(tensor.shape[0]) if len(tensor.shape) else 0
    if length > 2**30:
        raise ValueError(f"{argument} must have at most 2^30 rows, got {length}")
    return length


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


def anchor_of(center: Triple, options: Options) -> Triple:
    """The world point that is moved to the origin, in float64, before cameras reach a kernel. A
    scene far from the origin would otherwise lose its precision."""
    if options.ndc is None:
        return center
    return options.ndc_frame.origin if options.ndc_frame else ORIGIN


def moved(grid: Field, anchor: Triple) -> Field:
    """The same field, in a world whose origin is at `anchor`."""
    options, background, center = grid.options, grid.background, grid.center
    if options.ndc is None:
        center = _less(center, anchor)
    elif frame := options.ndc_frame:
        options = replace(options, ndc_frame=Frame(_less(frame.origin, anchor), frame.axes))
    if background and (frame := background.frame):
        background = replace(background, frame=Frame(_less(frame.origin, anchor), frame.axes))
    return Field(*grid.tensors, center, grid.radius, options, background)


def background_frame(grid: Field) -> Frame:
    """That of a grid's background, which by default follows its box."""
    own = grid.background and grid.background.frame
    return own or box_frame(*grid.box)


def placement_of(grid: Field, options: Options, anchor: Triple = ORIGIN) -> tuple[Any, ...]:
    """Where a grid and its background lie for a kernel, whose world's origin is at `anchor`."""
    if grid.background is None:
        return box_placement(*grid.box, options, anchor)
    if options.ndc is not None:
        raise ValueError("a grid in NDC reaches infinity, so it cannot have a background")
    sphere = _packed(background_frame(grid), anchor)
    return _less(grid.center, anchor), grid.radius, (0.0, 0.0), None, sphere


def box_placement(
    center: Triple, radius: Triple, options: Options, anchor: Triple
) -> tuple[Any, ...]:
    if options.ndc_frame is not None:
        return center, radius, options.ndc, _packed(options.ndc_frame, anchor)
    return _less(center, anchor), radius


def _packed(frame: Frame, anchor: Triple) -> tuple[float, ...]:
    return *_less(frame.origin, anchor), *frame.inverse


def _less(point: Triple, anchor: Triple) -> Triple:
    return point[0] - anchor[0], point[1] - anchor[1], point[2] - anchor[2]


def lens_of(camera: Camera) -> tuple[float, ...]:
    return camera.distortion.packed if camera.distortion else _NO_LENS


def view_of(camera: Camera, anchor: Triple, options: Options) -> tuple[Any, ...]:
    """A camera for a kernel, whose world's origin is at `anchor`."""
    packed = np.array([camera.on_host().packed])
    packed[0, 3:12:4] -= anchor
    ndc = options.ndc if options.ndc and options.ndc_frame is None else (0.0, 0.0)
    return packed.astype(FLOAT), *camera.size, camera.orthographic, lens_of(camera), ndc
