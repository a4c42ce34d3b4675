"""Random changes of colour for training. They are affine, so the truth stays the frames' mean."""

import numpy as np
from numpy.typing import NDArray

_EXPOSURE_OCTAVES = 1.5
_MUTED_CHANCE, _HAZY_CHANCE = 0.45, 0.22
_SWITCH_CHANCE = 0.012  # of a frame, that the light changes at once


class Grade:
    """A look that lasts, and a light that now and then switches. LDR stays within 0 to 1."""

    def __init__(self, random: np.random.Generator, ldr: bool) -> None:
        self.random, self.ldr = random, ldr
        saturation = random.random() if random.random() < _MUTED_CHANCE else 1
        contrast = 2 ** -random.uniform(0, 6) if random.random() < _HAZY_CHANCE else 1
        gain = 1 if ldr else 2 ** (random.uniform(-1, 1) * _EXPOSURE_OCTAVES)
        colours = saturation * random.permutation(np.eye(3)) + (1 - saturation) / 3
        self.matrix = gain * contrast * colours
        self.haze = (1 - contrast) * random.random() ** 2 * random.uniform(0.5, 1, 3)
        self.light = np.ones(3)

    def maps(self, exposures: NDArray[np.float32]) -> tuple[NDArray[np.float32], ...]:
        """For the next frames, color @ matrix + offset as [T, 3, 3] and [T, 3]."""
        lights = np.array([self._next_light() for _ in exposures])
        maps = self.matrix * lights[:, None], self.haze * lights / exposures[:, None]
        return tuple(each.astype(np.float32) for each in maps)

    def _next_light(self) -> NDArray[np.float64]:
        if self.random.random() < _SWITCH_CHANCE:
            reach = 2 ** self.random.uniform(-3, 1.5)
            octaves = reach * (self.random.normal() + self.random.normal(0, 0.3, 3))
            self.light = 2 ** (-np.abs(octaves) if self.ldr else octaves.clip(-6, 6))
        return self.light
