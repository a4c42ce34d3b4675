"""What a fit does, stage by stage. docs/voxel-model.md explains the choices."""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native
from lightkiln.arguments import integer, number, numbers
from lightkiln.voxels.host_grid import MAX_BACKGROUND_RESOLUTION, MAX_LAYERS
from lightkiln.voxels.options import Options

MAX_RESOLUTION = 1290  # its cube is below 2^31
MAX_STEPS = 10**8
_VARIATION_EPSILON = 1e-9


@dataclass(frozen=True)
class Stage:
    """Steps at one resolution. Densities are in units in which the box's longest side is 2.

    resolution: voxels along that side.
    rays: in a step. Fewer are drawn while their records would not fit.
    density_rate, color_rate: learning rates at the stage's start and end; geometric in between.
    density_variation, color_variation: weights of the mean total variation.
    density_epsilon, color_epsilon: RMSProp's. Gradients below them take shorter steps.
    keep_weight, keep_stop, dilations: on entering any stage but the first, voxels are kept if their
        `max_weights`, at a stop threshold of `keep_stop`, reach `keep_weight / resolution`.
    max_rows: the weakest of those are dropped to stay within it.
    crop: on entering, shrink the box to what the cameras see.
    fullness: the most voxels, as a share of the resolution's cube. A fuller box has larger ones.
    spread: the weight of the mean spread of a ray's weights along it, which clears floaters.
    background_*: the same for a background, whose densities are per radius of its unit sphere.
        Its variation is of density, then colour, and `background_keep` is the threshold of
        `resample_background`.
    """

    resolution: int
    steps: int
    rays: int
    density_rate: tuple[float, float]
    color_rate: tuple[float, float]
    density_variation: float = 0.0
    color_variation: float = 0.0
    density_epsilon: float = 1e-8
    color_epsilon: float = 1e-8
    keep_weight: float = 0.256
    keep_stop: float = 0.2
    dilations: int = 2
    max_rows: int = 44_000_000
    crop: bool = False
    fullness: float = 1.0
    spread: float = 0.0
    background_resolution: int = 64
    background_density_rate: tuple[float, float] = (3.0, 3.0)
    background_color_rate: tuple[float, float] = (0.1, 0.1)
    background_variation: tuple[float, float] = (0.0, 0.0)
    background_epsilon: float = 1e-8
    background_keep: float = 1.0

    def __post_init__(self) -> None:
        _check(
            self,
            resolution=(2, MAX_RESOLUTION),
            steps=(0, MAX_STEPS),
            rays=(1, 2**24),
            dilations=(0, 64),
            density_rate=(1e-20, 1e20),
            color_rate=(1e-20, 1e20),
            density_epsilon=(1e-18, 1),
            color_epsilon=(1e-18, 1),
            keep_stop=(0, 1),
            max_rows=(1, 2**30),
            fullness=(1e-3, 1),
            background_resolution=(1, MAX_BACKGROUND_RESOLUTION),
            background_density_rate=(1e-20, 1e20),
            background_color_rate=(1e-20, 1e20),
            background_epsilon=(1e-18, 1),
        )


@dataclass(frozen=True)
class Recipe:
    """Stages, and what they share. The defaults are svox2's.

    ball: start with the ball inside the box, rather than all of it.
    first_density: what every voxel starts with.
    warmup_steps: over which the density's rate rises from a hundredth.
    step_size, stop_threshold: as in `Options`, for training and for the result.
    stratified: spread rays evenly over the pixels, rather than draw each alone.
    alpha_weight: of the squared error of alpha, as a fourth channel, if any pixel is transparent.
    beta, sparsity: as in `render_rays_backward`, so sparsity sees the world's densities.
    decay: RMSProp's.
    growth: the density's rate is times 1 + growth * d, for a voxel whose optical depth is ±d, up
        to 8. Surfaces then harden quickly, while thin fog moves gently.
    shared_moments: a channel's nine harmonics share one moment, which halves the memory.
    band_rates, band_decay: for harmonics of degree 0, 1 and 2, a factor on the colour's rate, and
        the weight decay in units of that rate.
    slices: a step applies total variation to one of this many runs of rows, in turn.
    round_steps: between refreshes of what rays can skip.
    records: room for a step's visits of rays to voxels, of 32 bytes each.
    layers: of an unbounded scene's background; 0 for none.
    clearance: what a camera sees within this share of its distance to the box's centre is empty.
    witnesses: so is what lies between the cameras and that centre in fewer views than this.
    opaque: train alpha even if no pixel is transparent, so that the grid hides the plain colour.
    refine_poses, refine_exposure: as in `fit`.
    """

    stages: tuple[Stage, ...]
    ball: bool = True
    first_density: float = 0.1
    warmup_steps: int = 0
    step_size: float = 0.5
    stop_threshold: float = 1e-7
    stratified: bool = False
    alpha_weight: float = 0.0
    beta: float = 0.0
    sparsity: float = 0.0
    decay: float = 0.95
    growth: float = 0.0
    shared_moments: bool = False
    band_rates: tuple[float, float, float] = (1.0, 1.0, 1.0)
    band_decay: tuple[float, float, float] = (0.0, 0.0, 0.0)
    slices: int = 100
    round_steps: int = 16
    records: int = 2**23
    layers: int = 0
    clearance: float = 0.0
    witnesses: int = 0
    opaque: bool = False
    refine_poses: bool = False
    refine_exposure: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "stages", tuple(self.stages))
        if not self.stages or not all(isinstance(stage, Stage) for stage in self.stages):
            raise TypeError(f"stages must be one Stage or more, got {self.stages!r}")
        Options(self.step_size, stop_threshold=self.stop_threshold)
        longest_ray = math.sqrt(3) * max(stage.resolution for stage in self.stages) / self.step_size
        _check(
            self,
            first_density=(1e-6, 1e6),
            decay=(0, 1),
            slices=(1, 2**20),
            round_steps=(1, _native.MAX_ROUND),
            records=(8 * math.ceil(longest_ray + 1), 2**28),
            layers=(0, MAX_LAYERS),
            clearance=(0, 1),
        )
        if self.layers == 1:
            raise ValueError("layers must be 0, or at least 2")
        integer(self.steps, "steps", 1, MAX_STEPS)

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    def first_step(self, stage: int) -> int:
        return sum(earlier.steps for earlier in self.stages[:stage])

    def slices_in(self, stage: Stage) -> int:
        weights = stage.density_variation, stage.color_variation, *stage.background_variation
        return self.slices if any(weights) else 0

    def calibration_rate(self, step: int) -> float:
        """Whole steps at first; toward the end, short ones that average their noise away."""
        return min(1.0, 0.1 + 2 * (1 - step / self.steps))

    def schedule(
        self, stage: int, first: int, count: int, units: tuple[float, float]
    ) -> NDArray[np.float32]:
        """The kernels' rates and weights for `count` steps. `units` are half the box's longest
        side, and the radius of the background's unit sphere."""
        own, steps, (unit, radius) = self.stages[stage], np.arange(first, first + count), units
        done = (steps - self.first_step(stage)) / own.steps
        ends = (
            own.density_rate,
            own.color_rate,
            own.background_density_rate,
            own.background_color_rate,
        )
        density, color, far_density, far_color = (a * (b / a) ** done for a, b in ends)
        if self.warmup_steps:
            density *= 0.01 + 0.99 * np.sin(np.pi / 2 * np.minimum(steps / self.warmup_steps, 1))
        # The mean is over a slice's share of a whole cube, and differences are per 1/256 of it.
        term = self.slices / own.resolution**2 / 256
        weights = own.density_variation * term * unit, own.color_variation * term
        columns = density / unit, color, *weights, far_density / radius, far_color
        return np.column_stack(np.broadcast_arrays(*columns)).astype(np.float32)

    def method(
        self, stage: Stage, units: tuple[float, float], has_alpha: bool, masked: bool
    ) -> tuple[Any, ...]:
        """The kernels' other settings."""
        (unit, radius), alpha_weight = units, self.alpha_weight * (has_alpha or self.opaque)
        term = self.slices / (2 * stage.background_resolution**2 * max(self.layers, 1))
        return (
            self.stratified,
            masked,
            (alpha_weight, self.beta, self.sparsity, stage.spread / unit),
            (self.decay, stage.density_epsilon * unit, stage.color_epsilon),
            self.growth,
            _VARIATION_EPSILON / unit**2,
            self.band_rates,
            self.band_decay,
            (
                radius,
                *(each * term for each in stage.background_variation),
                stage.background_epsilon,
            ),
        )


def _check(recipe: Any, **ranges: tuple[float, float]) -> None:
    """Make every field a plain value of its declared type, in its range or else not negative."""
    for field in fields(recipe):
        name, value, limits = field.name, getattr(recipe, field.name), ranges.get(field.name, (0,))
        if field.type is bool:
            value = bool(value)
        elif field.type is int:
            value = integer(value, name, *map(int, limits))
        elif field.type is float:
            value = number(value, name, *limits)
        elif name != "stages":
            count = len(field.type.__args__)  # type: ignore[union-attr]
            value = numbers(value, name, count, *limits)
        object.__setattr__(recipe, name, value)
