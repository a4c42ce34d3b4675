"""Texel values between integer and float types, and between sRGB and linear."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lightkiln.textures.material import HALF_MAX, LIGHT_MAPS, Map

Picture: TypeAlias = NDArray[Any]  # [H, W, C] of one map


def picture_of(texels: NDArray[Any], entry: Map) -> Picture:
    return texels[..., entry.first : entry.first + entry.count]


def white(values: NDArray[Any]) -> int:
    """What stands for 1 in their type."""
    return int(np.iinfo(values.dtype).max) if values.dtype.kind == "u" else 1


def fractions(values: NDArray[Any]) -> NDArray[np.float32]:
    """A float32 copy, in which an integer type's range is [0, 1]."""
    result = values.astype(np.float32)
    if values.dtype.kind == "u":
        result /= white(values)
    return result


def quantized(values: NDArray[Any], dtype: type[np.uint8 | np.uint16]) -> NDArray[Any]:
    """The nearest values of an integer type. NaN becomes 0."""
    if values.dtype == dtype:
        return values
    clipped = np.nan_to_num(fractions(values).clip(0, 1), copy=False)
    return np.asarray(np.rint(clipped * np.iinfo(dtype).max), dtype)


def is_within(values: NDArray[Any], most: float = 1) -> bool:
    """Whether all lie from 0 to `most`, as integers do and NaN does not."""
    return values.dtype.kind == "u" or bool(values.min() >= 0 and values.max() <= most)


def count_outside(values: NDArray[Any], least: float, most: float) -> int:
    if values.dtype.kind == "u":
        return 0
    return values.size - int(np.count_nonzero((values >= least) & (values <= most)))


def squashed(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """x / (1 + |x|), on which the error of an HDR channel is measured."""
    values = values.clip(-HALF_MAX, HALF_MAX)
    return values / (1 + abs(values))


def is_linear_color(entry: Map, dtype: np.dtype[Any]) -> bool:
    """Whether a map holds light, which would look too dark if shown as it is stored."""
    return entry.name in LIGHT_MAPS and not entry.srgb and dtype.kind == "f"


def to_linear(picture: Picture) -> Picture:
    return _alpha_aside(
        picture,
        lambda v: np.where(v <= 0.04045, v / 12.92, ((abs(v) + 0.055) / 1.055) ** 2.4),
    )


def to_srgb(picture: Picture) -> Picture:
    return _alpha_aside(
        picture,
        lambda v: np.where(v <= 0.0031308, v * 12.92, 1.055 * abs(v) ** (1 / 2.4) - 0.055),
    )


def _alpha_aside(picture: Picture, curve: Callable[[Picture], Picture]) -> Picture:
    result = fractions(picture)
    color = result[..., :-1] if picture.shape[2] in (2, 4) else result
    color[:] = curve(color)
    return result
