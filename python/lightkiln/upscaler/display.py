"""HDR colour as a display shows it, which is also where the upscaler's PSNR is taken."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_WHITE = 1e6  # x / (1 + x) is 1 from here on, to within a 16-bit step


def tone_map(color: NDArray[Any], exposure: float = 1.0) -> NDArray[np.float32]:
    """sRGB-encoded x / (1 + x) of the exposed colour. NaN and negative values become 0."""
    exposed = np.nan_to_num(color * np.float64(exposure)).clip(0, _WHITE).astype(np.float32)
    linear = exposed / (1 + exposed)
    encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.asarray(encoded, np.float32)
