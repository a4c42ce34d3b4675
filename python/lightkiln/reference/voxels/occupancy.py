"""Where a grid is occupied, and how far its empty space extends."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from lightkiln.reference.voxels.grids import Mask


def dilate(mask: ArrayLike, times: int = 1) -> Mask:
    """[X, Y, Z]: sets every voxel with a set one among the 3×3×3 around it, `times` over."""
    grown = np.array(mask, np.bool_)
    for _ in range(times):
        grown = np.asarray(sliding_window_view(np.pad(grown, 1), (3, 3, 3)).any(axis=(3, 4, 5)))
    return grown


def skip_codes(links: ArrayLike) -> NDArray[np.int32]:
    """The links [X, Y, Z], with -(1 + k) in each empty voxel.

    The aligned block of side 2^k is the largest around that voxel with nothing in it. Blocks are
    cut off at the grid's edge, and stop growing once they span its shortest axis.
    """
    codes = np.array(links, np.int32)
    occupied = codes >= 0
    top = (min(codes.shape) - 1).bit_length()
    for level in range(top + 1):
        block = np.indices(codes.shape) >> level
        filled = np.zeros(codes.shape, np.bool_)
        filled[tuple(block[:, occupied])] = True
        codes[~filled[tuple(block)]] = -(1 + level)
    return codes


def distance_codes(links: ArrayLike) -> NDArray[np.int32]:
    """The links [X, Y, Z], with -D in each empty voxel.

    D is the L∞ distance to the nearest occupied voxel, or max(X, Y, Z) if there is none.
    """
    codes = np.array(links, np.int32)
    # No real distance reaches max(X, Y, Z), so it also serves as infinity.
    distance = np.where(codes >= 0, 0, max(codes.shape))
    for axis, count in enumerate(codes.shape):
        lines = np.moveaxis(distance, axis, -1)
        nearest = [np.maximum(abs(np.arange(count) - i), lines).min(axis=-1) for i in range(count)]
        distance = np.stack(nearest, axis=axis)
    return np.where(codes >= 0, codes, -distance).astype(np.int32)
