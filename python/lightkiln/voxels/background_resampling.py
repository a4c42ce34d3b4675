"""Changing a background's resolution, and dropping the texels that do not matter."""

import numpy as np

from lightkiln import _native
from lightkiln.arguments import integer, number
from lightkiln.tensors import FLOAT, INT, Tensor, allocator, device_of, to_numpy, upload
from lightkiln.voxels.background import Background
from lightkiln.voxels.field import Field, require_background
from lightkiln.voxels.grid import Grid
from lightkiln.voxels.host_grid import MAX_BACKGROUND_RESOLUTION, check_background_size

_NAME = "resample_background"


def resample_background(
    grid: Field, resolution: int | None = None, *, threshold: float = 1.0
) -> Grid:
    """The same grid with a new background, whose rows are in C order. It waits for the GPU.

    resolution: R, the texels from pole to pole; by default the old number.
    threshold: a texel is kept if any layer of it, or of its eight neighbours, is denser.
    """
    old = require_background(grid, _NAME)
    side = old.links.shape[1] if resolution is None else resolution
    side = integer(side, "resolution", 1, MAX_BACKGROUND_RESOLUTION)
    threshold, allocate = number(threshold, "threshold"), allocator(old.data)
    device, layers = device_of(old.data, "background.data"), old.data.shape[1]
    links = allocate((2 * side, side), INT)

    def sample(texels: Tensor, data: Tensor, peaks: Tensor) -> None:
        tensors = (old.links, old.data, texels, data, peaks, links, None)
        _native.voxels_background_sample(tensors, None, _NAME)

    sample(None, None, peaks := allocate((2 * side * side,), FLOAT))
    kept = to_numpy(peaks).reshape(2 * side, side) > np.float32(threshold)
    for axis in (0, 1):
        kept = kept | np.roll(kept, 1, axis) | np.roll(kept, -1, axis)
    texels = np.flatnonzero(kept).astype(INT)
    check_background_size(len(texels), layers)
    sample(upload(texels, device), data := allocate((len(texels), layers, 4), FLOAT), None)
    return Grid(*grid.tensors[:3], *grid.box, grid.options, Background(links, data, old.frame))
