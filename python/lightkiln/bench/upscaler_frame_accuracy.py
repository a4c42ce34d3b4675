"""The distance of the whole upscaler from its reference, over a few frames.

The weights are random, so that every input of every layer counts, and the tolerances do not depend
on training. Errors are those of x / (1 + x) for exposed colour x, and of alpha as it is.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.bench.placement import uploader
from lightkiln.bench.results import Deviation
from lightkiln.reference import upscaling as reference
from lightkiln.reference.fp8 import to_e4m3
from lightkiln.reference.upscaler import CHANGE_SLOT, STATE_SLOTS, Floats
from lightkiln.tensors import to_numpy
from lightkiln.testing.upscaler import RMS_TOLERANCE, toned
from lightkiln.upscaler import Upscaler, Weights, dither_table
from lightkiln.upscaler.frame import SLOTS
from lightkiln.upscaler.weights import SHAPES

Frame = dict[str, Any]  # the arguments of one call

# An FP8 code that rounds the other way moves a few pixels, by up to 6e-3 with float16 sums.
LARGEST_TOLERANCE = 3e-2

_EXPOSURES = (1.0, 2.5, 0.7, 0.7, 40.0, 30.0)
_RESET_AT = 4
# The variance of a layer's weights times its inputs, where it is not a ReLU's 2. The network's
# results are kept small, as they magnify each FP8 code that rounds the other way.
_GAINS = {"embedding": 1.0, "narrow.5": 0.05, "filter.2": 1.0}
_MEMORY_GAIN = 8  # of the state and the motion change, which the colours would drown


@dataclass(frozen=True)
class Case:
    render_size: tuple[int, int]
    output_size: tuple[int, int]
    ldr: bool = False
    reversed_depth: bool = False
    channels: int = 3

    def frames(self) -> list[Frame]:
        """Noisy waves, and patches that each have their own depth, motion and brightness."""
        random = np.random.default_rng([*self.render_size, *self.output_size])
        y, x = np.mgrid[: self.render_size[1], : self.render_size[0]]
        waves = random.uniform(-0.8, 0.8, (2, self.channels))
        frames = []
        for t, exposure in enumerate(_EXPOSURES):
            patch = (x + t) // 7 % 4, y // 5 % 4
            noise = random.normal(0, 0.3, (*x.shape, 1))
            wave = np.sin(np.dstack([x + 0.7 * t, y]) @ waves) + noise
            color = np.exp(wave + random.normal(-1.5, 0.7, (4, 4, 1))[patch])
            color[..., :3] /= 1 if self.ldr else math.sqrt(exposure)
            speeds = random.choice([0, 0.1, 0.5, 2], (4, 4, 1))
            frames.append(
                {
                    "color": color.astype(np.float16),
                    "depth": random.uniform(1, 9, (4, 4))[patch].astype(np.float32),
                    "motion": (speeds * random.normal(size=(4, 4, 2)))[patch].astype(np.float16),
                    "jitter": tuple(random.uniform(-0.5, 0.5, 2).astype(np.float32).tolist()),
                    "exposure": exposure,
                    "reset": t == _RESET_AT,
                }
            )
        return frames


# Sides lie on both sides of the kernels' tiles of 16, 32 and 64 pixels.
CASES = {
    "one-pixel": Case((1, 1), (1, 1), channels=4),
    "one-pixel-3x": Case((1, 1), (3, 3), ldr=True),
    "1x": Case((65, 31), (65, 31), reversed_depth=True),
    "1.5x-ldr": Case((42, 22), (63, 33), ldr=True, channels=4),
    "2x": Case((33, 17), (66, 34), channels=4),
    "2x-whole-tiles": Case((64, 32), (128, 64), ldr=True, reversed_depth=True),
    "3x": Case((15, 16), (45, 48)),
    "3x-rounded-down": Case((31, 5), (95, 17)),
    "unequal": Case((17, 63), (47, 65), channels=4),
}


@cache
def random_weights() -> Weights:
    random, tensors = np.random.default_rng(0), dict[str, NDArray[Any]]()
    for name, shape in SHAPES.items():
        layer, part = name.rsplit(".", 1)
        variance = 0.01 if part == "bias" else _GAINS.get(layer, 2) / math.prod(shape[:-1])
        values = random.normal(0, math.sqrt(variance), shape)
        if name == "embedding.weights":
            values.reshape(4, SLOTS, -1)[:, [*STATE_SLOTS, CHANGE_SLOT]] *= _MEMORY_GAIN
        tensors[name] = to_e4m3(values) if name == "embedding.weights" else values.astype("float16")
    return Weights(tensors, "random")


@cache
def _expected(case: Case) -> list[Floats]:
    sizes, tensors = (case.render_size, case.output_size), random_weights().tensors
    upscale = reference.Upscaler(*sizes, tensors, dither_table(), case.ldr, case.reversed_depth)
    return [upscale(**frame) for frame in case.frames()]


def judge(name: str, images: list[NDArray[Any]]) -> Iterator[Deviation]:
    """`images` are the results of the case's frames, with `random_weights`."""
    case = CASES[name]
    errors = np.array(
        [
            toned(image, exposure, case.ldr) - toned(expected, exposure, case.ldr)
            for image, expected, exposure in zip(images, _expected(case), _EXPOSURES, strict=True)
        ]
    )
    rms, largest = float(np.sqrt(np.square(errors).mean())), float(abs(errors).max())
    yield Deviation("upscaler.frames", name, rms, RMS_TOLERANCE, "RMS")
    yield Deviation("upscaler.frame_pixels", name, largest, LARGEST_TOLERANCE, "largest")


def compare(name: str, device: str) -> Iterator[Deviation]:
    case, put = CASES[name], uploader(device)
    sizes = case.render_size, case.output_size
    upscale = Upscaler(*sizes, case.ldr, case.reversed_depth, device, weights=random_weights())
    images = []
    for frame in case.frames():
        planes = {plane: put(frame[plane]) for plane in ("color", "depth", "motion")}
        images.append(to_numpy(upscale(**frame | planes)))
    return judge(name, images)


def deviations(device: str) -> Iterator[Deviation]:
    for name in CASES:
        yield from compare(name, device)
