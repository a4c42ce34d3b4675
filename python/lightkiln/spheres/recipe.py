"""How spheres are fitted: their number and size by stage, softness and rates."""

import math
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightkiln.spheres.sampling import require_samples


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Pairs are values at the start and the end of a run, which is geometric in between.

    Lengths are in radii of the first spheres, so that nothing depends on the scene's units.
    """

    stages: int = 12  # spheres are pruned and split between them
    growing: float = 0.7  # the share of the stages that add spheres
    start: float = 0.25  # the first spheres, as a share of the most
    samples: int = 2  # along each side of a pixel, in the late stages
    late: float = 0.5  # their share
    softness: tuple[float, float] = (6.0, 0.8)  # the depth over which a weight falls by e
    center_rate: tuple[float, float] = (0.08, 0.002)  # in radii of the sphere that moves
    radius_rate: tuple[float, float] = (0.01, 0.001)
    color_rate: tuple[float, float] = (0.03, 0.002)
    opacity_rate: tuple[float, float] = (0.006, 0.0002)
    carve: tuple[float, float] = (0.015, 0.004)
    first_opacity: float = 0.8
    most_radius: float = 2.0
    least_pixels: float = 0.6  # the least radius, in pixels at the scene's distance
    epsilon: float = 1e-4
    prune_below: float = 5e-3  # the RMS gradient of a sphere's colour, under which none sees it
    child_radius: float = 0.8  # of its parent's

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not all(0 < number < math.inf for number in np.ravel(value)):
                raise ValueError(f"Recipe: {field.name} must be positive and finite, got {value!r}")
        require_samples(self.samples, "Recipe")

    def budget(self, stage: int, first: int, most: int) -> int:
        """How many spheres there may be after `stage`, which counts from 1."""
        return int(
            max(first, first * (most / first) ** min(1, stage / (self.growing * self.stages)))
        )

    def samples_at(self, stage: int, stages: int) -> int:
        return self.samples if stage > (1 - self.late) * stages else 1

    def schedule(
        self, views: NDArray[np.intp], done: NDArray[np.float64], lengths: "Lengths"
    ) -> NDArray[np.float32]:
        """A row of lk_fit_entry for each step, given its image and the share of the run done."""

        def along(pair: tuple[float, float]) -> NDArray[np.float64]:
            return np.asarray(pair[0] * (pair[1] / pair[0]) ** done)

        least = self.least_pixels * lengths.pixel
        columns: tuple[ArrayLike, ...] = (
            views,
            np.clip(along(self.softness) * lengths.radius / (lengths.far - lengths.near), 1e-5, 1),
            *map(along, (self.center_rate, self.radius_rate, self.color_rate, self.opacity_rate)),
            least,
            max(least, self.most_radius * lengths.large),
            along(self.carve),
            self.epsilon,
        )
        return np.stack(np.broadcast_arrays(*columns), axis=1).astype(np.float32)


@dataclass(frozen=True)
class Lengths:
    """In the scene's units."""

    radius: float  # the median of the first spheres'
    large: float  # the radius of the larger among them, such as those of a distant wall
    pixel: float  # at the cameras' typical distance
    near: float
    far: float
