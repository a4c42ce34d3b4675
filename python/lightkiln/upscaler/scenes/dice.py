"""Single random draws, which the standard library makes several times faster than NumPy."""

import math
from collections.abc import Mapping
from random import Random
from typing import TypeVar

import numpy as np

from lightkiln.upscaler.scenes.tables import Floats

_Option = TypeVar("_Option")


class Dice(Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def log_uniform(self, low: float, high: float) -> float:
        return low * math.pow(high / low, self.random())

    def pick(self, weights: Mapping[_Option, float]) -> _Option:
        return self.choices(list(weights), list(weights.values()))[0]

    def angle(self) -> float:
        return self.uniform(-math.pi, math.pi)

    def sign(self) -> int:
        return self.choice((-1, 1))

    def direction(self) -> Floats:
        vector = [self.gauss() for _ in range(3)]
        return np.divide(vector, math.hypot(*vector))


def stream(validation: bool, *keys: int | str) -> Dice:
    """Dice that depend on all of their keys. Validation and training never share any."""
    return Dice(" ".join(map(str, ("validation" if validation else "training", *keys))))
