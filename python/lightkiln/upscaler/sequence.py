"""Consecutive frames held in memory, for training and for scoring."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lightkiln import previews
from lightkiln.tensors import Tensor
from lightkiln.upscaler.frame import check_ratio, spelled
from lightkiln.upscaler.preview import frame_thumbnails

PLANES = ("color", "depth", "motion", "truth")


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

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        flags = [flag for flag in ("ldr", "reversed_depth", "loops") if getattr(self, flag)]
        sizes = f"{spelled(self.render_size)} to {spelled(self.output_size)}"
        return f"<Sequence{name}: {', '.join([f'{len(self)} frames', sizes, *flags])}>"

    def _repr_html_(self) -> str:
        planes = [previews.sliceable(getattr(self, name)) for name in PLANES]
        if not len(self) or any(plane is None for plane in planes):
            return previews.card(self)
        at = len(self) // 2  # the first frame may have no motion
        color, depth, motion, truth = (plane[at] for plane in planes)
        thumbnails = frame_thumbnails(
            color, depth, motion, truth, None if self.ldr else self.exposure[at]
        )
        return previews.card(self, thumbnails, f"frame {at}")

    def check(self) -> None:
        """Raise a ValueError unless the fields fit one another."""
        title = f"sequence {self.name!r}" if self.name else "the sequence"
        color, truth = tuple(self.color.shape), tuple(self.truth.shape)
        if len(color) != 4 or len(truth) != 4 or color[3] not in (3, 4) or 0 in color:
            raise ValueError(
                f"{title}: color and truth must be [T, H, W, 3 or 4] and [T, H', W', 3], "
                f"got {list(color)} and {list(truth)}"
            )
        frames = color[0]
        for name, shape in {
            "depth": color[:3],
            "motion": (*color[:3], 2),
            "truth": (frames, *truth[1:3], 3),
            "jitter": (frames, 2),
            "exposure": (frames,),
            "reset": (frames,),
        }.items():
            if (found := tuple(getattr(self, name).shape)) != shape:
                raise ValueError(f"{title}: {name} must be {list(shape)}, got {list(found)}")
        try:
            check_ratio(self.render_size, self.output_size)
        except ValueError as error:
            raise ValueError(f"{title}: {error}") from None
        if not (np.isfinite(self.exposure) & (self.exposure > 0)).all():
            raise ValueError(f"{title}: exposure must be positive and finite")
        if not (np.abs(self.jitter) <= 1).all():
            raise ValueError(f"{title}: jitter must be within ±1 render pixel")

    def with_planes(self, convert: Callable[[Tensor], Tensor]) -> "Sequence":
        return replace(self, **{name: convert(getattr(self, name)) for name in PLANES})

    def __len__(self) -> int:
        return len(self.jitter)

    @property
    def render_size(self) -> tuple[int, int]:
        return self.color.shape[2], self.color.shape[1]

    @property
    def output_size(self) -> tuple[int, int]:
        return self.truth.shape[2], self.truth.shape[1]
