"""What the upscaler must make of some frames."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.reference import upscaling as reference
from lightkiln.tensors import to_numpy
from lightkiln.testing.expected import Expected, Floats
from lightkiln.upscaler import Weights, dither_table, load_weights

# Float16 colours, in the history's units, leave an RMS error of up to 2e-4. Summing the reference's
# layers in float16, as the GPU does, adds up to 1.4e-4. Mistakes in the model give 1e-3 and more.
RMS_TOLERANCE = 8e-4

# A history that is one float16 step away flips FP8 codes, which trained weights can magnify. Twins
# of the reference with such histories show where: pixels that one of them moves this far.
_TWINS, _UNDECIDED = 3, 5 * RMS_TOLERANCE


def toned(image: NDArray[Any], exposure: float, ldr: bool) -> Floats:
    values = image.astype(np.float64)
    if not ldr:
        values[..., :3] *= exposure / (1 + exposure * values[..., :3])
    return values


def upscale_frames(
    frames: Iterable[Mapping[str, Any]],
    output_size: tuple[int, int],
    ldr: bool = False,
    reversed_depth: bool = False,
    *,
    weights: Weights | str | os.PathLike[str] | None = None,
) -> list[Expected]:
    """As a new `Upscaler` on each of `frames`: the keywords of its calls, with planes of one size
    that are not packed, and a number or None as the exposure."""
    tensors, random, results = load_weights(weights).tensors, np.random.default_rng(0), []
    upscalers: list[reference.Upscaler] = []
    for frame in frames:
        if isinstance(frame.get("exposure"), str):
            raise ValueError("upscale_frames: exposure must be a number or None")
        given: dict[str, Any] = {
            name: to_numpy(value) for name, value in frame.items() if value is not None
        }
        height, width = given["depth"].shape
        settings = (width, height), output_size, tensors, dither_table(), ldr, reversed_depth
        upscalers = upscalers or [reference.Upscaler(*settings) for _ in range(1 + _TWINS)]
        curve = partial(toned, exposure=float(given.get("exposure", 0)) or 1, ldr=ldr)
        image, *others = (upscale(**given) for upscale in upscalers)
        moved = np.max([abs(curve(other) - curve(image)) for other in others], axis=(0, -1))
        results.append(Expected(image, RMS_TOLERANCE, True, moved < _UNDECIDED, curve))
        for twin in upscalers[1:]:
            nudged = twin.history * (1 + 2**-11 * random.uniform(-1, 1, twin.history.shape))
            twin.history = nudged.astype(np.float16).astype(np.float64)
    return results
