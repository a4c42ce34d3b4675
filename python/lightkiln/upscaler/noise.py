"""The table that dithers features to FP8: blue noise in space and in time.

It is made by void-and-cluster (Ulichney, 1993) with the energy of Wolfe et al. (2022), under which
a cell repels the cells of its own frame, and its own position in the other frames. All arithmetic
is on integers, so every machine makes the same table.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

_FRAMES, _SIDE, _LEVELS = 8, 16, 128
_CELLS = _SIDE * _SIDE
_SEEDS = 24  # cells of each frame that are placed by a hash, and then relaxed
_RELAXATIONS = 48
_UNIT = 1 << 40  # the energy at no distance
_TAKEN = 1 << 56  # more than all the energy that a cell can receive
_TIME_WEIGHTS = (0, 8, 5, 3, 2)  # eighths of _UNIT, by distance in frames


@cache
def dither_table() -> NDArray[np.uint16]:
    """uint16 [8, 16, 16], by frame, row and column. It is read-only, and tiles along every axis.

    The top seven bits hold max(u − 1, 0), where each frame has every u from 0 to 127 twice. The
    dither's float16 sum rounds to even, and so carries one level early. Taking 1 off makes it
    exactly unbiased for 127 of the 128 fractions of a step, and keeps representable values.
    """
    levels = _ranks() * _LEVELS // _CELLS
    table = (np.maximum(levels - 1, 0) << 9).astype(np.uint16).reshape(_FRAMES, _SIDE, _SIDE)
    table.flags.writeable = False
    return table


class _Pattern:
    """A set of cells, and the energy with which it repels each cell."""

    def __init__(self) -> None:
        # A Gaussian with a deviation of 1.5 cells is 0.8 to the power of the squared distance.
        gaussian = np.array([_UNIT * 4**n // 5**n for n in range(_SIDE**2 // 2 + 1)], np.int64)
        squares = _ring_distances(_SIDE) ** 2
        squares = squares[:, None, :, None] + squares[None, :, None, :]
        self.space = gaussian[squares.reshape(_CELLS, _CELLS)]
        np.fill_diagonal(self.space, _TAKEN)
        self.time = np.array(_TIME_WEIGHTS, np.int64)[_ring_distances(_FRAMES)] * (_UNIT // 8)
        self.energy = np.zeros((_FRAMES, _CELLS), np.int64)

    def add(self, frame: int, cell: int, sign: int = 1) -> int:
        self.energy[frame] += sign * self.space[cell]
        self.energy[:, cell] += sign * self.time[frame]
        return cell

    def fill_largest_void(self, frame: int) -> int:
        return self.add(frame, int(self.energy[frame].argmin()))

    def thin_tightest_cluster(self, frame: int) -> int:
        return self.add(frame, int(self.energy[frame].argmax()), sign=-1)


def _ranks() -> NDArray[np.int64]:
    """[frames, cells]: the order in which each frame's cells are taken. The frames take turns."""
    pattern, frames = _Pattern(), range(_FRAMES)
    for frame in frames:
        shuffled = sorted((_hash(frame * _CELLS + cell), cell) for cell in range(_CELLS))
        for _, cell in shuffled[:_SEEDS]:
            pattern.add(frame, cell)
    for _ in range(_RELAXATIONS):
        for frame in frames:
            pattern.thin_tightest_cluster(frame)
            pattern.fill_largest_void(frame)

    ranks, relaxed = np.empty((_FRAMES, _CELLS), np.int64), pattern.energy.copy()
    for rank in reversed(range(_SEEDS)):
        for frame in frames:
            ranks[frame, pattern.thin_tightest_cluster(frame)] = rank
    pattern.energy = relaxed
    for rank in range(_SEEDS, _CELLS):
        for frame in frames:
            ranks[frame, pattern.fill_largest_void(frame)] = rank
    return ranks


def _ring_distances(length: int) -> NDArray[np.int64]:
    apart = abs(np.arange(length)[:, None] - np.arange(length))
    return np.asarray(np.minimum(apart, length - apart), np.int64)


def _hash(value: int) -> int:
    for _ in range(3):
        value = (value + 1) * 0x9E3779B1 & 0xFFFFFFFF
        value ^= value >> 15
    return value
