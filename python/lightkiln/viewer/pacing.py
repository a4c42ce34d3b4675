"""When a window needs a frame, and how large a one the device can afford."""

import math
from collections.abc import Hashable

REST_SECONDS = 0.15  # without a change, before larger and slower frames begin
SETTLING_FRAMES = 32  # a period of the upscaler's jitter
_TRAINING_FRAMES = 4
_MOST_PIXELS = 2560 * 1440
_SHRINKS = (1, 1.5, 2, 3, 4, 6, 8)  # few, since a new size costs the upscaler its history
_RESTING_SHRINK = 2  # at most
_MOVING_BUDGET, _TRAINING_BUDGET, _RESTING_BUDGET = 0.06, 0.2, 1.0  # seconds a frame


class Pacer:
    """Small frames while the view changes; then large ones until they have converged; then none.

    Call `next_size`, and `drew` after each frame that it asks for. Times are in seconds.
    """

    def __init__(self) -> None:
        self._view: Hashable = None
        self._subject: object = None
        self._pixel_seconds = 1e-6  # a guess, until a frame has been measured
        self._moving_shrink = self._shrink = math.inf
        self._size, self._count = (0, 0), 0  # of the frames that show the present view
        self._moving, self._moved_at = False, -math.inf
        self.settled = False

    def next_size(
        self,
        now: float,
        view: Hashable,
        subject: object,
        window: tuple[int, int],
        upscale: bool,
        training: bool,
    ) -> tuple[int, int] | None:
        """`view` stands for the camera and the mode."""
        scale = min(1, math.sqrt(_MOST_PIXELS / math.prod(window)))
        seconds = self._pixel_seconds * math.prod(window) * scale**2
        self._moving = (view, window, upscale) != self._view
        if self._moving:
            self._view, self._count, self.settled = (view, window, upscale), 0, False
            fitting = _shrink_for(seconds, _MOVING_BUDGET)
            if not _shrink_for(seconds, 2 * _MOVING_BUDGET) <= self._moving_shrink <= fitting:
                self._moving_shrink = fitting
            self._shrink = self._moving_shrink
        elif now - self._moved_at < REST_SECONDS:
            return None
        elif training:
            self._shrink = min(self._shrink, _shrink_for(seconds, _TRAINING_BUDGET))
        else:
            self._shrink = min(self._shrink, _shrink_for(seconds, _RESTING_BUDGET), _RESTING_SHRINK)

        width, height = (max(1, round(side * scale / self._shrink)) for side in window)
        if (width, height) != self._size or subject is not self._subject:
            self._size, self._subject, self._count = (width, height), subject, 0
        wanted = 1 if not upscale else _TRAINING_FRAMES if training else SETTLING_FRAMES
        self.settled = self._count >= wanted
        return None if self.settled else self._size

    def drew(self, now: float, seconds: float) -> None:
        self._pixel_seconds = seconds / math.prod(self._size)
        self._count += 1
        if self._moving:
            self._moved_at = now


def _shrink_for(seconds: float, budget: float) -> float:
    """The least that brings a full frame of `seconds` within `budget`, or else the most."""
    return next((each for each in _SHRINKS if seconds / each**2 <= budget), _SHRINKS[-1])
