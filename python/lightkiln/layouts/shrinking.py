"""Smaller images, in which a pixel is the mean of the area that it covers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def shrink_image(rgba: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    """Colours count by their alpha, so what is hidden does not bleed into edges."""
    if rgba.shape[1::-1] == size:
        return rgba
    if rgba[..., 3].min() == 255:
        means = _area_means(rgba, size)
    else:
        weighted = rgba.astype(np.uint16)
        weighted[..., :3] *= rgba[..., 3:]
        means = _area_means(weighted, size)
        means[..., :3] /= np.maximum(means[..., 3:], 1e-12)
    return np.ascontiguousarray(np.rint(means), np.uint8)


def shrink_mask(kept: NDArray[np.bool_], size: tuple[int, int]) -> NDArray[np.bool_]:
    """A pixel is kept if all of its area is: otherwise its colour is partly what was masked."""
    if kept.shape[::-1] != size:
        kept = _area_means(~kept[..., None], size)[..., 0] == 0
    return np.ascontiguousarray(kept)


def _area_means(values: NDArray[Any], size: tuple[int, int]) -> NDArray[np.float32]:
    return _row_means(_row_means(values, size[1]).swapaxes(0, 1), size[0]).swapaxes(0, 1)


def _row_means(values: NDArray[Any], count: int) -> NDArray[np.float32]:
    # In units of 1/count of an old row, every edge is an integer.
    old = len(values)
    starts = np.arange(count) * old
    first, last = starts // count, (starts + old - 1) // count
    means = np.zeros((count, *values.shape[1:]), np.float32)
    for step in range((last - first).max() + 1):
        rows = first + step
        overlap = np.minimum((rows + 1) * count, starts + old) - np.maximum(rows * count, starts)
        weights = (overlap.clip(0) / old).astype(np.float32)
        means += values[np.minimum(rows, last)] * weights[:, None, None]
    return means
