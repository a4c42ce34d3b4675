"""How rays are marched. docs/voxel-model.md gives the mathematics."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Real
from typing import TypeAlias

import numpy as np

from lightkiln.arguments import LARGEST, number, numbers

Triple: TypeAlias = tuple[float, float, float]

_SMALLEST_STEP = 0.01  # bounds the samples on a ray
# A ray that stops is opaque, but its depth lacks the share of the light that was left. Motion that
# is found from depth needs a `stop_threshold` of at most this.
STOP_FOR_MOTION = 1e-3


@dataclass(frozen=True)
class Frame:
    """Coordinates placed in the world: the point q is at `origin` + Σ q[i] * `axes`[i]."""

    origin: Triple
    axes: tuple[Triple, Triple, Triple]

    def __post_init__(self) -> None:
        if not hasattr(self.axes, "__len__") or len(self.axes) != 3:
            raise ValueError(f"axes must be three vectors, got {self.axes!r}")
        axes = tuple(numbers(axis, "an axis", 3) for axis in self.axes)
        sizes = np.linalg.svd(axes, compute_uv=False)
        if sizes[2] <= max(1e-6 * sizes[0], 1 / LARGEST):
            raise ValueError(f"axes must span three dimensions, got {axes}")
        object.__setattr__(self, "origin", triple(self.origin, "origin"))
        object.__setattr__(self, "axes", axes)

    @cached_property
    def inverse(self) -> tuple[float, ...]:
        """The matrix that takes an offset from `origin` to these coordinates, row by row."""
        return tuple(np.linalg.inv(np.transpose(self.axes)).ravel().tolist())


@dataclass(frozen=True)
class Options:
    """The defaults are svox2's.

    step_size: between samples, in voxels.
    sigma_threshold: a sample counts only if its density is above this.
    stop_threshold: a ray ends, opaque, once less than this share of its light is left.
    near_clip: the distance at which rays start, in world units.
    background: a colour, or one brightness.
    last_sample_opaque: the last sample in the box absorbs all the light that is left.
    ndc: (2 fx / width, 2 fy / height), if the grid lies in the normalised device coordinates of a
        forward-facing scene. It applies to cameras. Rays, points and depths are in NDC too.
    ndc_frame: the place in the world of the camera that `ndc` belongs to, with axes as long as its
        near plane is far. With it, rays, points and depths are the world's, like cameras.
    """

    step_size: float = 0.5
    sigma_threshold: float = 1e-8
    stop_threshold: float = 1e-7
    near_clip: float = 0.0
    background: Triple = (1.0, 1.0, 1.0)
    last_sample_opaque: bool = False
    ndc: tuple[float, float] | None = None
    ndc_frame: Frame | None = None

    def __post_init__(self) -> None:
        if self.ndc_frame is not None:
            if not isinstance(self.ndc_frame, Frame):
                raise TypeError(f"ndc_frame must be a Frame, got {self.ndc_frame!r}")
            if self.ndc is None:
                raise ValueError("ndc_frame needs ndc")
        fields = {
            "step_size": number(self.step_size, "step_size", _SMALLEST_STEP, 1000),
            "sigma_threshold": number(self.sigma_threshold, "sigma_threshold", 0),
            "stop_threshold": number(self.stop_threshold, "stop_threshold", 0, 1),
            "near_clip": number(self.near_clip, "near_clip", 0),
            "background": triple(self.background, "background"),
            "last_sample_opaque": bool(self.last_sample_opaque),
            "ndc": None if self.ndc is None else numbers(self.ndc, "ndc", 2, 1 / LARGEST),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)


def triple(
    value: float | Sequence[float], name: str, least: float = -LARGEST, most: float = LARGEST
) -> Triple:
    """Three floats, from three numbers or one."""
    alone = isinstance(value, Real) or getattr(value, "ndim", None) == 0
    x, y, z = numbers([value] * 3 if alone else value, name, 3, least, most)
    return x, y, z


def box(center: float | Sequence[float], radius: float | Sequence[float]) -> tuple[Triple, Triple]:
    return triple(center, "center"), triple(radius, "radius", 1 / LARGEST)


@lru_cache(maxsize=16)  # checking and inverting one takes longer than a launch
def box_frame(center: Triple, radius: Triple) -> Frame:
    """The frame in which a box is [-1, 1]³. A box that is too flat has none."""
    x, y, z = radius
    try:
        return Frame(center, ((x, 0, 0), (0, y, 0), (0, 0, z)))
    except ValueError as error:
        raise ValueError(f"the background needs a frame, as the box is flat: {error}") from None
