"""Pulsar's camera vectors as the kernels' cameras, on the host, and the gradient's way back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

LENGTHS = (8, 10, 11, 13)


@dataclass(frozen=True)
class CameraVectors:
    """`values` is [views, length]: the eye, 3 or 6 numbers of rotation, focal length, sensor width
    and optionally the principal point's offset."""

    values: NDArray[np.float64]
    width: int
    height: int
    orthographic: bool
    right_handed: bool
    rotate_eye: bool

    @property
    def _focal_at(self) -> int:
        return 6 if self.values.shape[1] < 11 else 9

    @property
    def focal_lengths(self) -> NDArray[np.float64]:
        return self.values[:, self._focal_at]

    @property
    def sensor_widths(self) -> NDArray[np.float64]:
        return self.values[:, self._focal_at + 1]

    @property
    def _offsets(self) -> NDArray[np.float64]:
        given = self.values[:, self._focal_at + 2 :]
        return np.trunc(given) if given.size else np.zeros((len(given), 2))

    @cached_property
    def packed(self) -> NDArray[np.float32]:
        """[views, 16], as lightkiln.Camera packs itself."""
        return self._pack(self.values[:, None])[:, 0].astype(np.float32)

    def pullback(self, as_pulsar: bool) -> NDArray[np.float32]:
        """[views, 16, length]: a packed camera's gradient times this is the vector's."""
        step = 1e-30  # a complex step differentiates to full precision, as nothing is subtracted
        nudged = self.values[:, None] + 1j * step * np.eye(self.values.shape[1])
        jacobian = self._pack(nudged).imag.swapaxes(1, 2) / step
        if as_pulsar and not self.orthographic and self._offsets.any():
            jacobian[:, 12:] += self._offset_error(jacobian)
        return np.asarray(jacobian, np.float32)

    def _offset_error(self, jacobian: NDArray[np.float64]) -> NDArray[np.float64]:
        """Pulsar's backward pass takes each ray to lie |offset| pixels further right and down.

        The extra terms are linear in the summed gradient of the rays, which the gradients of fx,
        fy, cx and cy determine. Returns what to add to those four rows.
        """
        views = len(self.values)
        axes = self.packed[:, :12].reshape(views, 3, 4)
        # The rays' gradient in the world for each of the four, over the focal length in pixels.
        rays = axes[:, :, [2, 2, 0, 1]] * [1, 1, -1, -1]
        by_axis = jacobian[:, :12].reshape(views, 3, 4, -1)[:, :, :2]
        error: NDArray[np.float64] = np.einsum(
            "vwi,va,vwap->vip", rays, np.abs(self._offsets), by_axis
        )
        error[:, 2:, self._focal_at + 1] -= np.abs(self._offsets) / self.sensor_widths[:, None]
        return error

    def _pack(self, vectors: NDArray[Any]) -> NDArray[Any]:
        """[views, n, length] to [views, n, 16], for real or complex numbers."""
        at = self._focal_at
        rotation = (
            _from_axis_angle(vectors[..., 3:6]) if at == 6 else _from_two_rows(vectors[..., 3:9])
        )
        eye = vectors[..., :3, None]
        axes = rotation * [1, -1, -1 if self.right_handed else 1]
        pose = np.concatenate([axes, rotation @ eye if self.rotate_eye else eye], axis=-1)
        packed = np.empty((*vectors.shape[:2], 16), vectors.dtype)
        packed[..., :12] = pose.reshape(*vectors.shape[:2], 12)
        focal = 1 if self.orthographic else vectors[..., at, None]
        packed[..., 12:14] = focal * self.width / vectors[..., at + 1, None]
        packed[..., 14:] = (np.array([self.width, self.height]) / 2 - self._offsets)[:, None]
        return packed


def _cross_matrix(vectors: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(
        vectors[..., [[0, 2, 1], [2, 0, 0], [1, 0, 0]]] * [[0, -1, 1], [1, 0, -1], [-1, 1, 0]]
    )


def _from_axis_angle(vectors: NDArray[Any]) -> NDArray[Any]:
    # The tiny angle keeps Rodrigues' formula, and its derivative, defined at no rotation.
    angle = np.sqrt((vectors * vectors).sum(axis=-1) + 1e-16)[..., None, None]
    cross = _cross_matrix(vectors)
    return np.asarray(
        np.eye(3)
        + np.sin(angle) / angle * cross
        + 2 * (np.sin(angle / 2) / angle) ** 2 * (cross @ cross)
    )


def _from_two_rows(vectors: NDArray[Any]) -> NDArray[Any]:
    def unit(rows: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(rows / np.sqrt((rows * rows).sum(axis=-1, keepdims=True)))

    first = unit(vectors[..., :3])
    second = unit(vectors[..., 3:] - first * (first * vectors[..., 3:]).sum(axis=-1, keepdims=True))
    return np.stack([first, second, (_cross_matrix(first) @ second[..., None])[..., 0]], axis=-2)
