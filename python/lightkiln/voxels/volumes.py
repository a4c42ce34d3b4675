"""Kernels on whole volumes, which are [X, Y, Z] with sides of up to 16384."""

import math
from collections.abc import Sequence

from lightkiln import _native
from lightkiln.camera import Camera
from lightkiln.tensors import (
    BOOL,
    BYTE,
    FLOAT,
    INT,
    Stream,
    Tensor,
    allocator,
    require_tensor,
    zeros,
)
from lightkiln.voxels.field import anchor_of, as_cameras, box_placement, march_of, view_of
from lightkiln.voxels.host_grid import MAX_SIDE
from lightkiln.voxels.options import Frame, Options, box


def dilate(mask: Tensor, *, out: Tensor = None, stream: Stream = None) -> Tensor:
    """Set each voxel that has a set voxel in its 3x3x3 neighbourhood.

    `mask` is bool, or uint8 in which anything but 0 is set. The result has its type.
    """
    if out is None:
        shape = _shape_to_allocate(mask, "dilate: mask")
        out = allocator(mask, stream)(shape, BYTE if "uint8" in str(mask.dtype) else BOOL)
    _native.voxels_dilate((mask, out), stream)
    return out


def skip_codes(links: Tensor, *, out: Tensor = None, stream: Stream = None) -> Tensor:
    """Replace each negative int32 link by -(1 + k), where 2^k is the side of the largest empty
    aligned block around it. These are the codes that svox2 reads. `out=links` works in place."""
    return _codes(links, out, stream, exact=False)


def distance_codes(links: Tensor, *, out: Tensor = None, stream: Stream = None) -> Tensor:
    """Replace each negative int32 link by minus its chessboard distance to the nearest link that is
    not, or to minus the longest side if there is none. `out=links` works in place."""
    return _codes(links, out, stream, exact=True)


def _codes(links: Tensor, out: Tensor, stream: Stream, *, exact: bool) -> Tensor:
    shape = _shape_to_allocate(links, "distance_codes: links" if exact else "skip_codes: links")
    allocate = allocator(links, stream)
    out = allocate(shape, INT) if out is None else out
    workspace = allocate((_workspaces(shape)[exact],), BYTE)
    _native.voxels_codes((links, out, workspace), stream, exact)
    return out


def max_weights(
    density: Tensor,
    camera: Camera | Sequence[Camera],
    center: float | Sequence[float] = 0.0,
    radius: float | Sequence[float] = 1.0,
    *,
    step_size: float = 0.5,
    stop_threshold: float = 0.2,
    last_sample_opaque: bool = False,
    ndc: tuple[float, float] | None = None,
    ndc_frame: Frame | None = None,
    out: Tensor = None,
    stream: Stream = None,
) -> Tensor:
    """For each voxel, the largest share of any pixel that a sample beside it takes.

    `density` is a float32 volume that fills the box `center ± radius`. `out` is raised, never
    lowered, so that it gathers cameras over several calls. With `last_sample_opaque`, a ray that
    reaches its last sample gives it a weight of 1. `Options` explains the rest.
    """
    cameras = as_cameras(camera, "max_weights")
    middle, half = box(center, radius)
    options = Options(
        step_size,
        stop_threshold=stop_threshold,
        last_sample_opaque=last_sample_opaque,
        ndc=ndc,
        ndc_frame=ndc_frame,
    )
    occupancy = find_occupancy(None, density, stream, "max_weights")
    out = zeros(density, density.shape, FLOAT, stream) if out is None else out
    anchor, tensors = anchor_of(middle, options), (density, occupancy, out)
    placement, march = box_placement(middle, half, options, anchor), march_of(options)
    for each in cameras:
        _native.voxels_weights(tensors, stream, placement, march, view_of(each, anchor, options))
    return out


def find_occupancy(links: Tensor, density: Tensor, stream: Stream, operation: str) -> Tensor:
    """Where rays can skip, from either links or a dense density."""
    volume, name = (density, "density") if links is None else (links, "links")
    sizes = _workspaces(_shape_to_allocate(volume, f"{operation}: {name}"))[2:]
    occupancy, workspace = (allocator(volume, stream)((size,), BYTE) for size in sizes)
    _native.voxels_occupancy((links, density, occupancy, workspace), stream, operation)
    return occupancy


def _shape_to_allocate(volume: Tensor, argument: str) -> tuple[int, ...]:
    """Its shape, or an empty one if the kernel will refuse it, which then says why."""
    require_tensor(volume, argument)
    shape = tuple(volume.shape)
    if len(shape) == 3 and (max(shape) > MAX_SIDE or math.prod(shape) >= 2**31):
        raise ValueError(
            f"{argument} must have sides of at most {MAX_SIDE} and fewer than 2^31 voxels, "
            f"got {list(shape)}"
        )
    return shape if len(shape) == 3 else (0, 0, 0)


def _workspaces(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _native.voxels_workspaces(shape) if all(shape) else (0, 0, 0, 0)
