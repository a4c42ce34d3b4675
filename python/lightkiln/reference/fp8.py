"""FP8 E4M3FN: a sign, four bits of exponent and three of mantissa, with no infinities.

Codes are found by searching the table of their values, and not by any library's cast.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Codes = NDArray[np.uint8]

_SIGN = 0x80
_NAN = 0x7F  # all codes below it are finite, and in ascending order


def e4m3_values() -> Floats:
    """The value of every FP8 E4M3FN code, [256]."""
    code = np.arange(256)
    exponent = (code >> 3) & 15
    fraction = (code & 7) / 8
    magnitude = np.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7))
    magnitude[[_NAN, _SIGN | _NAN]] = np.nan
    return np.where(code & _SIGN, -magnitude, magnitude)


def from_e4m3(codes: ArrayLike) -> Floats:
    """The values of uint8 codes."""
    return np.asarray(e4m3_values()[np.asarray(codes)])


@np.errstate(invalid="ignore")  # widening a signalling NaN
def to_e4m3(values: ArrayLike) -> Codes:
    """The nearest codes, and the even one at a tie. Beyond ±448, infinity included, they saturate.

    Zeros and NaNs keep their sign.
    """
    exact = np.asarray(values, np.float64)
    finite = e4m3_values()[:_NAN]
    midpoints = (finite[:-1] + finite[1:]) / 2
    # These differ only at a tie.
    lower = np.searchsorted(midpoints, abs(exact), side="left")
    upper = np.searchsorted(midpoints, abs(exact), side="right")
    magnitude = np.where(np.isnan(exact), _NAN, np.where(lower % 2 == 0, lower, upper))
    return np.asarray(magnitude | _SIGN * np.signbit(exact), np.uint8)


@np.errstate(invalid="ignore")
def dither_to_e4m3(values: ArrayLike, noise: NDArray[Any]) -> Codes:
    """Stochastic rounding in float16 arithmetic, by the top seven bits of uint16 `noise`.

    Those bits are added to the seven that a float16 mantissa loses. The two arguments broadcast.
    Infinities saturate and NaN stays NaN: a caller that wants them to be 0 replaces them first.
    """
    value = np.asarray(np.clip(values, -1024, 1024)).astype(np.float16)
    power_bits = value.view(np.uint16) & 0xFC00
    power = power_bits.view(np.float16)
    noisy_power = (power_bits | np.asarray(noise, np.uint16) >> 9).view(np.float16)
    noisy = (value + noisy_power) - power
    truncated = (noisy.view(np.uint16) & 0xFF80).view(np.float16)
    return to_e4m3(np.where(np.isnan(value), value, truncated))
