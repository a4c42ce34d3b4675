"""A cloud of spheres with its render settings, and its files."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightkiln import previews
from lightkiln.camera import Camera
from lightkiln.container import Format, Header, Tensors, loading
from lightkiln.spheres.ply import is_ply, read_ply, write_ply

_FORMAT = Format("lightkiln.spheres", 1, "sphere cloud")
_ARRAYS = ("centers", "radii", "features", "opacity")
_SETTINGS = ("gamma", "near", "far", "background")
_PLY_GAMMA = 1e-3
_DEPTH_MARGIN = 0.05  # a fraction of the depth, far above the renderer's rounding
_FARTHEST = 9e17  # with that margin, within the renderer's range


@dataclass(frozen=True, eq=False)
class Cloud:
    """N spheres with K features each, and the settings that they are rendered with.

    `centers` is [N, 3], `radii` [N], `features` [N, K] and `opacity` [N], all held as float32.
    `near` and `far` are both None where no range is known. `background` is K floats.
    """

    centers: NDArray[np.float32]
    radii: NDArray[np.float32]
    features: NDArray[np.float32]
    opacity: NDArray[np.float32]
    gamma: float
    near: float | None
    far: float | None
    background: tuple[float, ...]

    def __post_init__(self) -> None:
        centers = _array(self.centers, "centers", ("N", 3))
        count = len(centers)
        features = _array(self.features, "features", (count, "K"))
        if features.shape[1] == 0:
            raise ValueError("features must have at least one channel")
        _array(self.background, "background", features.shape[1:])
        if not 0 < self.gamma < math.inf:
            raise ValueError(f"gamma must be positive and finite, got {self.gamma}")
        fields = {
            "centers": centers,
            "radii": _array(self.radii, "radii", (count,), low=0),
            "features": features,
            "opacity": _array(self.opacity, "opacity", (count,), low=0, high=1),
            "gamma": float(self.gamma),
            "background": tuple(map(float, self.background)),
        }
        if self.near is not None or self.far is not None:
            if self.near is None or self.far is None or not 0 <= self.near < self.far < math.inf:
                raise ValueError(
                    "near and far must be finite with 0 <= near < far, or both None, "
                    f"got {self.near} and {self.far}"
                )
            fields |= {"near": float(self.near), "far": float(self.far)}
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        count, features = self.features.shape
        depths = "" if self.near is None else f", near {self.near:.4g}, far {self.far:.4g}"
        return f"<Cloud: {count:,} spheres of {features} features, gamma {self.gamma:.3g}{depths}>"

    def _repr_html_(self) -> str:
        from lightkiln.spheres.preview import cloud_thumbnails  # which imports this module

        return previews.card(self, cloud_thumbnails(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .lks file, or a binary PLY if that is the suffix.

        PLY keeps 8-bit colour, from 1 or 3 features, and none of the render settings.
        """
        if Path(path).suffix.lower() == ".ply":
            write_ply(Path(path), self.centers, self.radii, self.features, self.opacity)
        else:
            header = {name: getattr(self, name) for name in _SETTINGS}
            _FORMAT.write(path, header, {name: getattr(self, name) for name in _ARRAYS})

    def depth_range(self, cameras: Camera | Iterable[Camera]) -> tuple[float, float]:
        """A (near, far), with near > 0, that culls no sphere: the stored one if it will do.

        A sphere that contains a camera, reaches behind an orthographic one, or is too far for
        float32, lies outside every such range and is not counted.
        """
        first, last, back = math.inf, 0.0, 0.0
        for camera in [cameras] if isinstance(cameras, Camera) else cameras:
            # The renderer culls by the depth of a sphere's front.
            with np.errstate(over="ignore", invalid="ignore"):
                fronts = self._depths(camera) - self.radii
                backs = fronts + 2 * self.radii
            ahead = (fronts > 0) & (backs < _FARTHEST)
            first = min(first, float(fronts.min(initial=np.inf, where=ahead)))
            last = max(last, float(fronts.max(initial=0, where=ahead)))
            back = max(back, float(backs.max(initial=0, where=ahead)))
        if self.near and self.far and self.near <= first and last <= self.far < _FARTHEST:
            return self.near, self.far
        if first == math.inf:
            return 1.0, 2.0  # With nothing in view, any range will do.
        return first * (1 - _DEPTH_MARGIN), back * (1 + _DEPTH_MARGIN)

    def _depths(self, camera: Camera) -> NDArray[np.float32]:
        # tolist() also reads a tensor that has a gradient or lies on a GPU.
        pose = np.array(camera.camera_to_world.tolist(), np.float32)
        offsets = self.centers - pose[:3, 3]
        depths: NDArray[np.float32] = (
            offsets @ pose[:3, 2]
            if camera.orthographic
            else np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
        )
        return depths


def load(path: str | os.PathLike[str]) -> Cloud:
    """Read a .lks file, or the points of a PLY file. docs/file-formats.md describes both."""
    path = Path(path)
    with loading(path):
        if is_ply(path):
            return Cloud(*read_ply(path), _PLY_GAMMA, None, None, (1.0, 1.0, 1.0))
    return _FORMAT.read(path, _cloud)


def _cloud(header: Header, tensors: Tensors) -> Cloud:
    fields: dict[str, Any] = tensors | {name: header[name] for name in _SETTINGS}
    return Cloud(**fields)


def _array(
    value: ArrayLike,
    name: str,
    shape: tuple[int | str, ...],
    low: float = -math.inf,
    high: float = math.inf,
) -> NDArray[Any]:
    """Finite, contiguous float32. A letter in `shape` matches any length."""
    with np.errstate(over="ignore"):
        array = np.asarray(value, np.float32, order="C")
    if array.ndim != len(shape) or any(
        isinstance(wanted, int) and wanted != length
        for wanted, length in zip(shape, array.shape, strict=True)
    ):
        raise ValueError(f"{name} must be [{', '.join(map(str, shape))}], got {list(array.shape)}")
    for rule, holds in [
        ("finite", np.isfinite(array)),
        (f"at least {low}", array >= low),
        (f"at most {high}", array <= high),
    ]:
        if not holds.all():
            place = np.unravel_index(holds.argmin(), array.shape)
            raise ValueError(f"{name} must be {rule}, got {array[place]!s} at index {place[0]}")
    return array
