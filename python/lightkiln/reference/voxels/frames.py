"""Coordinates placed in the world, and the normalised device coordinates that build on them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

_Floats = NDArray[np.float64]

LEAST_Z = 1e-6  # points behind an NDC frame's camera are brought up to this


@dataclass(frozen=True)
class Frame:
    """The point q lies at `origin` + Σ q[i] * `axes`[i]. The axes need not be at right angles."""

    origin: ArrayLike
    axes: ArrayLike

    def vectors(self, world: ArrayLike) -> _Floats:
        """World vectors [K, 3] in these coordinates."""
        return np.asarray(world, np.float64) @ np.linalg.inv(np.asarray(self.axes, np.float64))

    def points(self, world: ArrayLike) -> _Floats:
        """World points [K, 3] in these coordinates."""
        return self.vectors(np.asarray(world, np.float64) - np.asarray(self.origin, np.float64))

    def backward(self, d_local: _Floats) -> _Floats:
        """[K, 3]: the gradient of either for what it was given."""
        return d_local @ np.linalg.inv(np.asarray(self.axes, np.float64)).T


@dataclass(frozen=True)
class Ndc:
    """A camera's frustum from its near plane to infinity, as the slab from z = -1 to z = 1.

    Attributes:
        scale: (2 fx / W, 2 fy / H) of that camera.
        frame: Its place in the world, with the near plane at z = 1.
    """

    scale: tuple[float, float]
    frame: Frame

    def project(self, local: _Floats) -> _Floats:
        """[K, 3]: where points [K, 3] of the frame lie in the slab."""
        return np.column_stack([local[:, :2] * self.scale / local[:, 2:], 1 - 2 / local[:, 2]])

    def project_backward(self, local: _Floats, d_projected: _Floats) -> _Floats:
        """[K, 3]: the gradient of `project` for its points."""
        d_lateral, z = d_projected[:, :2] * self.scale / local[:, 2:], local[:, 2]
        d_z = 2 * d_projected[:, 2] / z**2 - np.vecdot(d_lateral, local[:, :2]) / z
        return np.column_stack([d_lateral, d_z])

    def points(self, world: ArrayLike) -> _Floats:
        """World points [K, 3] in the slab."""
        return self.project(_in_front(self.frame.points(world)))

    def points_backward(self, world: ArrayLike, d_projected: _Floats) -> _Floats:
        """[K, 3]: the gradient of `points`."""
        local = self.frame.points(world)
        d_local = self.project_backward(_in_front(local), d_projected)
        d_local[local[:, 2] < LEAST_Z, 2] = 0
        return self.frame.backward(d_local)


def _in_front(local: _Floats) -> _Floats:
    return np.column_stack([local[:, :2], np.maximum(local[:, 2], LEAST_Z)])
