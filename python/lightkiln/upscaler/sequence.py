"""Consecutive frames held in memory, for training and for scoring."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lightkiln.tensors import Tensor


@dataclass(frozen=True)
class Sequence:
    """T frames as `Upscaler` takes them. The planes share one framework and one device."""

    color: Tensor  # float16 [T, H, W, 3 or 4], not yet exposed
    depth: Tensor  # float32 [T, H, W]
    motion: Tensor  # float16 [T, H, W, 2], in render pixels toward the frame before, without jitter
    truth: Tensor  # float16 [T, H', W', 3]: the mean of `color` over each output pixel
    jitter: NDArray[np.float32]  # [T, 2]
    exposure: NDArray[np.float32]  # [T]
    reset: NDArray[np.bool_]  # [T]; the first frame of a run resets whatever this says
    ldr: bool = False
    reversed_depth: bool = False
    loops: bool = False  # the first frame follows the last, and its motion leads there
    name: str = ""

    def with_planes(self, convert: Callable[[Tensor], Tensor]) -> "Sequence":
        names = "color", "depth", "motion", "truth"
        return replace(self, **{name: convert(getattr(self, name)) for name in names})

    def __len__(self) -> int:
        return len(self.jitter)

    @property
    def render_size(self) -> tuple[int, int]:
        return self.color.shape[2], self.color.shape[1]

    @property
    def output_size(self) -> tuple[int, int]:
        return self.truth.shape[2], self.truth.shape[1]
