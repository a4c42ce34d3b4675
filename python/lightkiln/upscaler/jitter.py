"""The offsets by which a renderer shifts its frames."""

import math

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native
from lightkiln.arguments import image_size, integer

_PHASES_PER_PIXEL = 8
_MOST_PHASES = 2**20


def jitter_sequence(
    render_size: tuple[int, int], output_size: tuple[int, int], *, phases: int | None = None
) -> NDArray[np.float32]:
    """One period of the Halton (2, 3) sequence, as [phases, 2] render pixels within ±0.5.

    Under a jitter j, pixel p must see the scene at p + 0.5 − j: add j to a camera's cx and cy. By
    default each output pixel receives about eight samples in a period.
    """
    render = image_size(render_size, "render_size", 1, _native.MAX_RENDER_SIDE)
    output = image_size(output_size, "output_size", 1, _native.MAX_RENDER_SIDE)
    if phases is None:
        phases = math.ceil(_PHASES_PER_PIXEL * math.prod(output) / math.prod(render))
    indices = np.arange(1, integer(phases, "phases", 1, _MOST_PHASES) + 1)
    points = np.stack([_radical_inverse(indices, base) for base in (2, 3)], axis=1)
    return (points - 0.5).astype(np.float32)


def _radical_inverse(indices: NDArray[np.int64], base: int) -> NDArray[np.float64]:
    values, unit = np.zeros(len(indices)), 1.0
    while indices.any():
        indices, digits = np.divmod(indices, base)
        unit /= base
        values += unit * digits
    return values
