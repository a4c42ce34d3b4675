"""Random periodic curves, and rigid transforms, over all frames at once."""

import math
from dataclasses import dataclass

import numpy as np

from lightkiln.upscaler.scenes.dice import Dice
from lightkiln.upscaler.scenes.tables import Floats

_SHORTEST_CYCLE = 12  # frames; quicker swings would be shaking rather than motion


@dataclass(frozen=True)
class Clock:
    """Draws curves that repeat after `period` frames. Speeds are per frame."""

    dice: Dice
    times: Floats  # [T + 1]: the frame before the first, then each frame
    period: int

    def _phase(self, cycles: int) -> Floats:
        # The remainder makes times that are a period apart agree to the bit.
        return (cycles * self.times % self.period) * (math.tau / self.period) + self.dice.angle()

    def path(self, speed: float, reach: float) -> Floats:
        """[T + 1, 2] offsets that stay within about `reach`, and slow down if they must."""
        dice = self.dice
        lap = speed * self.period / math.tau
        cycles = math.ceil(lap / reach) + dice.pick({0: 6, 1: 2, 2: 1})
        cycles = max(min(cycles, self.period // _SHORTEST_CYCLE), 1)
        phase = self._phase(cycles)
        form = dice.pick({"ellipse": 3, "wander": 3, "steady": 3, "stop and go": 1})
        if form == "ellipse":
            x, y = 1.1 * np.sin(phase), dice.uniform(0.4, 1.1) * np.cos(phase)
        elif form == "wander":
            overtone = dice.randint(2, 4)
            x = np.sin(phase) + 0.6 / overtone * np.sin(self._phase(overtone * cycles))
            y = 0.8 * np.cos(phase) + 0.6 / overtone * np.sin(self._phase(overtone * cycles))
        elif form == "steady":
            x, y = np.arcsin(np.sin(phase)), np.zeros_like(phase)
        else:
            x, y = np.clip(2 * np.sin(phase), -1.2, 1.2), np.zeros_like(phase)
        heading = dice.choice((0, math.pi / 2)) if dice.chance(0.25) else dice.angle()
        turned = min(lap / cycles, reach) * (x + 1j * y) * np.exp(1j * heading)
        return np.stack([turned.real, turned.imag], axis=1)

    def swing(self, speed: float, reach: float) -> Floats:
        """[T + 1] values within ±reach."""
        lap = 1.4 * speed * self.period / math.tau
        cycles = max(min(math.ceil(lap / reach), self.period // _SHORTEST_CYCLE), 1)
        return min(lap / cycles, reach) * np.sin(self._phase(cycles))

    def spin(self, speed: float) -> Floats:
        """[T + 1] angles: whole turns where `speed` nearly allows them, otherwise a swing."""
        turns, sign = speed * self.period / math.tau, self.dice.sign()
        return sign * (self.swing(speed, math.pi) if turns < 0.7 else self._phase(round(turns)))

    def flicker(self) -> Floats:
        """[T + 1] values within [0, 1] that pulse, blink, or switch now and then."""
        dice = self.dice
        wave = np.sin(self._phase(max(round(self.period / dice.log_uniform(5, 100)), 1)))
        return 0.5 + 0.5 * wave if dice.chance(0.5) else (wave > dice.uniform(-0.6, 0.6)) * 1.0


def rotation(vectors: Floats) -> Floats:
    """[..., 3, 3] rotations about [..., 3] vectors, by their lengths in radians."""
    angle = np.sqrt(np.square(vectors).sum(axis=-1))[..., None, None]
    cross = np.zeros((*vectors.shape, 3))
    cross[..., (2, 0, 1), (1, 2, 0)] = vectors
    cross[..., (1, 2, 0), (2, 0, 1)] = -vectors
    first, second = np.sinc(angle / math.pi), np.sinc(angle / math.tau) ** 2 / 2
    return np.asarray(np.eye(3) + first * cross + second * (cross @ cross))


def rotate(rotations: Floats, vectors: Floats) -> Floats:
    return np.asarray(np.einsum("...ij,...j->...i", rotations, vectors))
