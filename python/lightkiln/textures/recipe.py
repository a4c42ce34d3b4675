"""How a texture is trained: rates, batches and the phases of rounding."""

import math
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from lightkiln.textures import layout

MAX_STEPS = 10**9
_MAX_STEP_TILES = 4224  # what the kernels accept


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of a run. Phases are fractions of it."""

    network_rate: float = 0.02
    latent_rate: float = 0.2
    network_decay: tuple[float, float] = (0.95, 0.99)  # Adam's beta1 and beta2
    latent_decay: tuple[float, float] = (0.6, 0.99)
    noise: float = 0.7  # on latents not yet rounded, in quantisation steps
    latent_rounding: tuple[float, float] = (0.7, 0.97)  # the first and the last latent freezes
    weight_rounding: tuple[float, float] = (0.8, 0.94)
    step_tiles: int = 2112  # most 8x8 tiles in a step: 16 for each multiprocessor of an H100

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name == "step_tiles":
                fits = type(value) is int and 1 <= value <= _MAX_STEP_TILES
                wanted = f"an integer from 1 to {_MAX_STEP_TILES}"
            elif field.name.endswith("_decay"):
                fits, wanted = len(value) == 2 and all(0 <= v < 1 for v in value), "two values in [0, 1)"
            elif field.name.endswith("_rounding"):
                fits, wanted = len(value) == 2 and 0 <= value[0] < value[1] <= 1, "a phase in [0, 1]"
            else:
                fits, wanted = 0 <= value < math.inf, "finite and not negative"
            if not fits:
                raise ValueError(f"Recipe: {field.name} must be {wanted}, got {value!r}")

    def steps_per_epoch(self, size: tuple[int, int], steps: int) -> int:
        """Small images take several steps an epoch too, once there are enough epochs, since the
        network then moves more often for the same work."""
        tiles = _tiles(size)
        return max(-(-tiles // self.step_tiles), min(16, tiles // 16, steps // 200))

    def default_steps(self, size: tuple[int, int], on_gpu: bool) -> int:
        tiles = _tiles(size)
        if on_gpu:
            epochs = np.clip(3000 * 65536 / tiles, 1000, 3000)
        else:
            epochs = np.clip(150 * math.sqrt(65536 / tiles), 60, 600)
        return int(epochs) * self.steps_per_epoch(size, MAX_STEPS)

    def schedule(self, first: int, end: int, steps: int) -> NDArray[np.float32]:
        """For steps `first` to `end` - 1: the network's rate, the latents', noise and snap."""
        step = np.arange(first, end)
        done = step / steps
        warm = np.minimum(1, (step + 1) / min(80, steps / 10))
        begin, finish = self.latent_rounding
        rounded = np.clip((done - begin) / (finish - begin), 0, 1)
        columns = (
            self.network_rate * warm * (1 + np.cos(np.pi * done)) / 2,
            self.latent_rate * (1 - done),
            np.full(len(step), self.noise),
            np.where(rounded < 1, 0.5 * rounded**3, 1),
        )
        return np.stack(columns, axis=1).astype(np.float32)


def _tiles(size: tuple[int, int]) -> int:
    return math.prod(layout.grid_shape(size, layout.COARSE_CELL, 1))
