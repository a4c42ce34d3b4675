"""Bilinear look-ups in a cubemap, across its edges."""

from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from lightkiln.reference.voxels.grids import Floats, Indices

FACE_AXES = np.array([[1, 2], [0, 2], [1, 0]])  # the world axes of (u, v), for each major axis


def sample_cubemap(
    cubemap: ArrayLike, directions: ArrayLike, *, equiangular: bool = False
) -> Floats:
    """[K, C]: a cubemap [6, R, R, C] in directions [K, 3] of any length but zero.

    It is indexed [face, u, v], and its faces are -x, +x, -y, +y, -z, +z.
    """
    texels, vectors = np.asarray(cubemap, np.float64), np.asarray(directions, np.float64)
    side, each = texels.shape[1], np.arange(len(vectors))
    major = abs(vectors).argmax(axis=1)
    leading = vectors[each, major]
    face = 2 * major + (leading > 0)
    plane = np.take_along_axis(vectors, FACE_AXES[major], axis=1) / abs(leading)[:, None]
    if equiangular:
        plane = 4 / np.pi * np.arctan(plane)
    position = (plane + 1) * side / 2 - 0.5
    low = np.floor(position).astype(np.intp)

    values = np.zeros((len(vectors), texels.shape[3]))
    for corner in product([0, 1], repeat=2):
        weight = (1 - abs(position - (low + corner))).prod(axis=1, keepdims=True)
        tap_face, tap = _fold(face, low + corner, side)
        values += weight * texels[tap_face, tap[:, 0], tap[:, 1]]
    return values


def _fold(face: Indices, tap: Indices, side: int) -> tuple[Indices, Indices]:
    """The face [K] and (u, v) [K, 2] that hold taps which may lie one texel off their face."""
    each, axes = np.arange(len(face)), FACE_AXES[face // 2]
    # In a cube of side³ cells, the texels on either side of an edge cover the same cell.
    cell = np.empty((len(face), 3), np.intp)
    cell[each, face // 2] = face % 2 * (side - 1)
    np.put_along_axis(cell, axes, tap.clip(0, side - 1), axis=1)

    outside = (tap < 0) | (tap >= side)
    over = outside.argmax(axis=1)
    neighbor = 2 * axes[each, over] + (tap[each, over] >= side)
    # Only three faces meet at a corner, so the fourth tap there stays on its own.
    holder = np.where(outside.sum(axis=1) == 1, neighbor, face)
    return holder, np.take_along_axis(cell, FACE_AXES[holder // 2], axis=1)
