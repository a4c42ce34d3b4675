"""Lens distortion. docs/cameras.md gives the formulas."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.arguments import number

NEWTON_STEPS = 12  # as LK_NEWTON_STEPS
TOLERANCE = 1e-4  # in focal lengths; a point that is missed by more has no ray
_COEFFICIENTS = ("k1", "k2", "p1", "p2", "k3", "k4")


@dataclass(frozen=True)
class Distortion:
    """Radial terms in r² to r⁸ (`k1` to `k4`) and tangential ones, as in OpenCV and COLMAP.

    With `fisheye`, r is a ray's angle from the axis rather than its tangent.
    """

    k1: float = 0.0
    k2: float = 0.0
    p1: float = 0.0
    p2: float = 0.0
    k3: float = 0.0
    k4: float = 0.0
    fisheye: bool = False

    def __post_init__(self) -> None:
        for name in _COEFFICIENTS:
            object.__setattr__(self, name, number(getattr(self, name), name))
        object.__setattr__(self, "fisheye", bool(self.fisheye))

    @property
    def packed(self) -> tuple[float, ...]:
        """The fields in order, as in `lk_lens`."""
        return self.k1, self.k2, self.p1, self.p2, self.k3, self.k4, float(self.fisheye)

    def apply(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Where an ideal point lands, in focal lengths. It takes arrays of any framework."""
        r2 = x * x + y * y
        radial = 1 + r2 * (self.k1 + r2 * (self.k2 + r2 * (self.k3 + r2 * self.k4)))
        return (
            x * radial + 2 * self.p1 * x * y + self.p2 * (r2 + 2 * x * x),
            y * radial + 2 * self.p2 * x * y + self.p1 * (r2 + 2 * y * y),
        )

    def newton_step(self, x: Any, y: Any, seen_x: Any, seen_y: Any) -> tuple[Any, Any]:
        """A better guess at the ideal point that lands on the seen one."""
        xx, xy, yy = self.slopes(x, y)
        landed_x, landed_y = self.apply(x, y)
        miss_x, miss_y, determinant = landed_x - seen_x, landed_y - seen_y, xx * yy - xy * xy
        return (
            x - (yy * miss_x - xy * miss_y) / determinant,
            y - (xx * miss_y - xy * miss_x) / determinant,
        )

    def slopes(self, x: Any, y: Any) -> tuple[Any, Any, Any]:
        """The Jacobian of `apply`, which is symmetric: xx, xy and yy."""
        r2 = x * x + y * y
        radial = 1 + r2 * (self.k1 + r2 * (self.k2 + r2 * (self.k3 + r2 * self.k4)))
        growth = 2 * (self.k1 + r2 * (2 * self.k2 + r2 * (3 * self.k3 + r2 * 4 * self.k4)))
        return (
            radial + growth * x * x + 2 * self.p1 * y + 6 * self.p2 * x,
            growth * x * y + 2 * self.p1 * x + 2 * self.p2 * y,
            radial + growth * y * y + 2 * self.p2 * x + 6 * self.p1 * y,
        )

    def explains(self, x: Any, y: Any, seen_x: Any, seen_y: Any) -> Any:
        """Whether the ideal point lands on the seen one, without the image being folded there."""
        xx, xy, yy = self.slopes(x, y)
        landed_x, landed_y = self.apply(x, y)
        miss = abs(landed_x - seen_x) + abs(landed_y - seen_y)
        return (miss < TOLERANCE) & (xx > 0) & (xx * yy > xy * xy)

    def remove(self, seen_x: NDArray[Any], seen_y: NDArray[Any]) -> tuple[Any, Any]:
        """The inverse of `apply`, or NaN where there is none."""
        x, y = seen_x, seen_y
        with np.errstate(all="ignore"):
            for _ in range(NEWTON_STEPS):
                before, (x, y) = (x, y), self.newton_step(x, y, seen_x, seen_y)
                if not (abs(x - before[0]) + abs(y - before[1]) > 1e-6).any():
                    break
            found = self.explains(x, y, seen_x, seen_y)
        return np.where(found, x, np.nan), np.where(found, y, np.nan)
