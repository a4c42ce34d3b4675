"""Changing a grid's resolution and box, and dropping the voxels that do not matter."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightkiln import _native
from lightkiln.arguments import integer, number
from lightkiln.camera import Camera
from lightkiln.tensors import BYTE, FLOAT, INT, Tensor, allocator, device_of, to_numpy, upload
from lightkiln.voxels.field import Field, background_frame, require_grid
from lightkiln.voxels.grid import Grid
from lightkiln.voxels.lattice import lattice_for
from lightkiln.voxels.sampling import density_on
from lightkiln.voxels.volumes import dilate, max_weights, skip_codes


def resample(
    grid: Field,
    shape: int | Sequence[int] | None,
    *,
    threshold: float,
    cameras: Camera | Sequence[Camera] | None = None,
    stop_threshold: float = 0.2,
    dilations: int = 2,
    max_voxels: int | None = None,
    max_rows: int | None = None,
    center: float | Sequence[float] | None = None,
    radius: float | Sequence[float] | None = None,
) -> Grid:
    """A new grid of `shape`, with rows in C order and skip codes. It waits for the GPU.

    threshold: a voxel is kept if its density is at least this or, given `cameras`, if its
        `max_weights` at that `stop_threshold` is.
    dilations: how many layers of neighbours are kept too.
    max_voxels: if more pass, the threshold rises to the score of that rank.
    max_rows: if more remain after dilation, `max_voxels` shrinks until they do not.
    center, radius: the new box; by default the old one. A background is shared, and stays put.
    """
    require_grid(grid, "resample")
    lattice = lattice_for(grid, shape, center, radius)
    threshold, volume = number(threshold, "threshold"), math.prod(lattice.shape)
    limits = [
        volume if value is None else integer(value, name, 1)
        for name, value in (("max_voxels", max_voxels), ("max_rows", max_rows))
    ]
    dilations = min(integer(dilations, "dilations", 0), max(lattice.shape))
    scores = density_on(grid, lattice)
    if cameras is not None:
        scores = max_weights(
            scores,
            cameras,
            *lattice[1:],
            stop_threshold=stop_threshold,
            ndc=grid.options.ndc,
            ndc_frame=grid.options.ndc_frame,
        )
    mask, counts = _select(scores, threshold, dilations, *limits)
    del scores

    allocate, rows = allocator(grid.density), int(counts.sum())
    links = allocate(lattice.shape, INT)
    starts = upload(np.cumsum(counts, dtype=INT) - counts, device_of(links, "links"))
    _native.voxels_number((None, mask, starts, links), None)
    del mask
    density, sh = allocate((rows, 1), FLOAT), allocate((rows, grid.sh.shape[1]), FLOAT)
    tensors = (*grid.tensors, None, voxels_of(links, rows), density, sh)
    _native.voxels_sample(tensors, None, lattice.box_of(grid), lattice.shape)
    background = grid.background
    if background is not None and lattice[1:] != grid.box:
        background = replace(background, frame=background_frame(grid))
    return Grid(skip_codes(links, out=links), density, sh, *lattice[1:], grid.options, background)


def prune(grid: Field, *, threshold: float, **keywords: Any) -> Grid:
    """`resample` at the grid's own shape."""
    return resample(grid, None, threshold=threshold, **keywords)


def voxels_of(links: Tensor, rows: int) -> Tensor:
    """int32 [rows]: where in the flattened links each row is. Every row must be linked."""
    voxels = allocator(links)((rows,), INT)
    _native.voxels_list((links, voxels), None)
    return voxels


def _select(
    scores: Tensor, threshold: float, dilations: int, max_voxels: int, max_rows: int
) -> tuple[Tensor, np.ndarray[Any, Any]]:
    """The mask of the voxels to keep, and how many each run of it has."""
    allocate = allocator(scores)
    mask, spare = allocate(scores.shape, BYTE), allocate(scores.shape, BYTE)
    runs = allocate((-(-math.prod(scores.shape) // _native.RUN_VOXELS),), INT)

    def count(source: Tensor) -> np.ndarray[Any, Any]:
        _native.voxels_number((source, mask, runs, None), None, threshold)
        return to_numpy(runs).copy()

    passed, ranked = int(count(scores).sum()), None
    while True:
        if passed > max_voxels:
            if ranked is None:
                values = to_numpy(scores)
                ranked = np.sort(values[values >= np.float32(threshold)])
            threshold = float(ranked[-max_voxels]) if max_voxels else math.nan  # nothing passes NaN
            count(scores)
        for _ in range(dilations):
            mask, spare = dilate(mask, out=spare), mask
        counts = count(None)
        if (rows := int(counts.sum())) <= max_rows:
            return mask, counts
        max_voxels = int(0.9 * min(passed, max_voxels) * max_rows / rows)
