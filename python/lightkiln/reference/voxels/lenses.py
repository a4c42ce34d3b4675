"""Lens distortion, and its inverse by following each point out from the axis."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.reference.voxels.grids import Floats

_STAGES, _CORRECTIONS = 32, 4
_IMAGINARY_STEP = 1e-30  # a complex step gives a polynomial's slope, with nothing to cancel
_LARGEST_MISS = 1e-9  # focal lengths


@dataclass(frozen=True, kw_only=True)
class Lens:
    """Radial and tangential terms. With `fisheye`, an ideal point's radius is its ray's angle from
    the axis, and otherwise that angle's tangent."""

    k1: float = 0.0
    k2: float = 0.0
    k3: float = 0.0
    k4: float = 0.0
    p1: float = 0.0
    p2: float = 0.0
    fisheye: bool = False


def distort(lens: Lens, ideal: NDArray[Any]) -> NDArray[Any]:
    """[K, 2]: where ideal points [K, 2] land, in focal lengths from the principal point."""
    x, y = ideal.T
    r2 = x**2 + y**2
    radial = 1 + lens.k1 * r2 + lens.k2 * r2**2 + lens.k3 * r2**3 + lens.k4 * r2**4
    return np.column_stack(
        [
            x * radial + 2 * lens.p1 * x * y + lens.p2 * (r2 + 2 * x**2),
            y * radial + 2 * lens.p2 * x * y + lens.p1 * (r2 + 2 * y**2),
        ]
    )


def undistort(lens: Lens, seen: Floats) -> Floats:
    """[K, 2]: the ideal points that land on `seen` [K, 2], or NaN beyond where the image folds."""
    ideal, lost = np.zeros_like(seen), np.zeros(len(seen), np.bool_)
    for stage in range(1, _STAGES + 1):
        goal = seen * stage / _STAGES
        for _ in range(_CORRECTIONS):
            nudged = [distort(lens, ideal + 1j * _IMAGINARY_STEP * axis) for axis in np.eye(2)]
            slopes = np.stack(nudged, axis=2).imag / _IMAGINARY_STEP
            lost |= np.linalg.eigvalsh(slopes)[:, 0] <= 0
            slopes[lost] = np.eye(2)
            ideal += np.linalg.solve(slopes, (goal - distort(lens, ideal))[..., None])[..., 0]
            ideal[lost] = 0
    lost |= abs(distort(lens, ideal) - seen).max(axis=1) > _LARGEST_MISS
    return np.where(lost[:, None], np.nan, ideal)


def directions_through(lens: Lens, seen: Floats) -> Floats:
    """[K, 3]: the rays that land on `seen` [K, 2], in the camera's axes and of any length."""
    ideal = undistort(lens, seen)
    if not lens.fisheye:
        return np.column_stack([ideal, np.ones(len(ideal))])
    angle, turn = np.hypot(*ideal.T), np.arctan2(ideal[:, 1], ideal[:, 0])
    off_axis = np.sin(angle)
    return np.column_stack([off_axis * np.cos(turn), off_axis * np.sin(turn), np.cos(angle)])
