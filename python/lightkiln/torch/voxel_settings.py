"""What a grid has beside its tensors, as a list of floats: an operator takes no dataclass.

Saved states hold the list too, so its order is fixed.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from lightkiln.voxels import Frame, Options
from lightkiln.voxels.options import Triple, box

_FRAME = 12  # floats: the origin, then each axis


class Settings(NamedTuple):
    center: Triple
    radius: Triple
    options: Options
    background_frame: Frame | None


def flatten(
    center: Triple, radius: Triple, options: Options, background_frame: Frame | None = None
) -> list[float]:
    """16 floats, and then both frames if there is either."""
    values = [
        *center,
        *radius,
        options.step_size,
        options.sigma_threshold,
        options.stop_threshold,
        options.near_clip,
        *options.background,
        1.0 if options.last_sample_opaque else 0.0,
        *(options.ndc or (0.0, 0.0)),
    ]
    if options.ndc_frame is None and background_frame is None:
        return values
    return values + _floats(options.ndc_frame) + _floats(background_frame)


@lru_cache(maxsize=64)  # checking the values takes longer than a launch
def unflatten(*values: float) -> Settings:
    if len(values) not in (16, 16 + 2 * _FRAME):
        raise ValueError(f"there must be 16 or {16 + 2 * _FRAME} numbers, got {len(values)}")
    step, sigma, stop, near, red, green, blue, opaque, a, b = values[6:16]
    ndc, ndc_frame = (a, b) if a else None, _frame(values[16 : 16 + _FRAME])
    options = Options(step, sigma, stop, near, (red, green, blue), bool(opaque), ndc, ndc_frame)
    return Settings(*box(values[:3], values[3:6]), options, _frame(values[16 + _FRAME :]))


def _floats(frame: Frame | None) -> list[float]:
    if frame is None:
        return [0.0] * _FRAME
    return [*frame.origin, *frame.axes[0], *frame.axes[1], *frame.axes[2]]


def _frame(values: Sequence[float]) -> Frame | None:
    if not any(values):
        return None
    origin, x, y, z = zip(values[::3], values[1::3], values[2::3], strict=True)
    return Frame(origin, (x, y, z))
