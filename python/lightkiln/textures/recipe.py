"""How a texture is trained: rates, batches and the phases of rounding."""

import math
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from lightkiln.textures import layout

MAX_STEPS = 10**9
_MAX_STEP_TILES = 4224  # what the kernels accept

_Floats = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of a run. Phases are fractions of it.

    Rates are peaks for a run of 1000 epochs; shorter runs raise them and longer ones lower them.
    """

    network_rate: float = 0.021
    tap_rate: float = 0.02
    weight_decay: float = 0.02  # times the network's rate, until weights are rounded
    network_betas: tuple[float, float] = (0.92, 0.9)
    latent_rate: float = 0.6
    latent_betas: tuple[float, float] = (0.8, 0.72)
    noise: float = 1.0  # on latents at the start, in steps between levels; it fades to a tenth
    pull: float = 0.2  # toward the nearest level at the end, in rates for each step of distance
    latent_rounding: tuple[float, float] = (0.79, 0.97)  # the first and the last latent freezes
    # The same five for narrow latents, whose noise fades to two thirds.
    narrow_rate: float = 1.55
    narrow_betas: tuple[float, float] = (0.71, 0.66)
    narrow_noise: float = 0.6
    narrow_pull: float = 0.72
    narrow_rounding: tuple[float, float] = (0.69, 0.97)
    weight_rounding: tuple[float, float] = (0.8, 0.94)
    mask_margin: float = 0.04  # how far past 0 and 1 a mask's texels of those values are pushed
    mask_weight: float = 64.0  # of those texels at the end; it rises from 1
    mip_lag: float = 1.0  # dB that a level may fall below level 0 before its weight rises
    step_tiles: int = 2112  # most 8x8 tiles in a step: 16 for each multiprocessor of an H100

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name == "step_tiles":
                fits = type(value) is int and 1 <= value <= _MAX_STEP_TILES
                wanted = f"an integer from 1 to {_MAX_STEP_TILES}"
            elif field.name.endswith("_betas"):
                fits = len(value) == 2 and all(0 <= v < 1 for v in value)
                wanted = "two values in [0, 1)"
            elif field.name.endswith("_rounding"):
                fits = len(value) == 2 and 0 <= value[0] < value[1] <= 1
                wanted = "a phase in [0, 1]"
            else:
                fits, wanted = 0 <= value < math.inf, "finite and not negative"
            if not fits:
                raise ValueError(f"Recipe: {field.name} must be {wanted}, got {value!r}")

    def steps_per_epoch(self, size: tuple[int, int], steps: int) -> int:
        """Small images take several steps an epoch too, once there are enough epochs, since the
        network then moves more often for the same work."""
        tiles = _tiles(size)
        return max(-(-tiles // self.step_tiles), min(16, tiles // 32, steps // 200))

    def default_steps(self, size: tuple[int, int], on_gpu: bool) -> int:
        """Whole epochs: more on a GPU, and more for small images, where they cost little."""
        tiles = _tiles(size)
        if on_gpu:
            epochs = np.clip(1500 * math.sqrt(65536 / tiles), 1000, 4000)
        else:
            epochs = np.clip(150 * math.sqrt(65536 / tiles), 60, 600)
        return int(epochs) * self.steps_per_epoch(size, MAX_STEPS)

    def schedule(self, first: int, end: int, steps: int, epochs: float) -> NDArray[np.float32]:
        """For steps `first` to `end` - 1: the rates of the network and the taps, shrink and the
        mask's weight, then the courses of 4-bit latents and of narrow ones."""
        step = np.arange(first, end)
        done = step / steps
        warm = np.minimum(1, (step + 1) / min(80, steps / 10))
        haste = np.clip((1000 / epochs) ** 0.25, 0.5, 1.6)
        cosine = haste * warm * (1 + np.cos(np.pi * done)) / 2
        shrinking = step < int(self.weight_rounding[0] * steps)
        columns = (
            self.network_rate * cosine,
            self.tap_rate * cosine,
            self.weight_decay * self.network_rate * cosine * shrinking,
            self.mask_weight**done,
            *_course(
                done,
                self.latent_betas,
                haste * self.latent_rate,
                self.noise * (1 - 0.9 * done),
                self.pull * done**1.3,
                self.latent_rounding,
            ),
            *_course(
                done,
                self.narrow_betas,
                haste * self.narrow_rate,
                self.narrow_noise * (1 - done / 3),
                self.narrow_pull * done**2.3,
                self.narrow_rounding,
            ),
        )
        return np.stack(np.broadcast_arrays(*columns), axis=1).astype(np.float32)


def _course(
    done: _Floats,
    betas: tuple[float, float],
    peak: float,
    noise: _Floats,
    pull: _Floats,
    rounding: tuple[float, float],
) -> tuple[float | _Floats, ...]:
    """The betas, rate, noise, settling, pull and snap of latents of one width."""
    rate = peak * (1 - done) ** 1.55
    rounded = np.clip((done - rounding[0]) / (rounding[1] - rounding[0]), 0, 1)
    return *betas, rate, noise, done, pull * rate, np.where(rounded < 1, 0.5 * rounded**2, 1)


def _tiles(size: tuple[int, int]) -> int:
    return math.prod(layout.grid_shape(size, layout.TILE, 1))
