from functools import partial

import numpy as np

from lightkiln import pixels
from operations.drawing import Call, operation


def plane(dice, channels):
    shape = dice.size(0, 9), dice.size(0, 2100)
    if channels == 1:
        return dice.floats(*shape, high=2)
    return dice.floats(*shape, 2 if channels == 2 else 4, high=2, dtype=np.float16)


@operation("pixels.decode", out=True)
def decode(dice):
    format = dice.pick(*pixels.FORMATS.values())
    call = partial(pixels.decode, format=format, plane=dice.pick("color", "motion", "depth"))
    return Call(call, packed=dice.integers(dice.size(0, 9), dice.size(0, 2100) * format.bytes))


@operation("pixels.encode", out=True)
def encode(dice):
    format = dice.pick(*pixels.FORMATS.values())
    return Call(partial(pixels.encode, format=format), color=plane(dice, format.channels))


@operation("pixels.count_nonfinite", out=True)
def count_nonfinite(dice):
    color = plane(dice, 4)
    color[color > 1.9] = dice.pick(np.nan, np.inf)
    return Call(pixels.count_nonfinite, color=color)


@operation("pixels.to_fp8", out=True)
def to_fp8(dice):
    values = plane(dice, dice.pick(1, 2))
    noise = dice.integers(*values.shape, high=2**16, dtype=np.uint16)
    call = partial(pixels.to_fp8, dither=dice.pick(None, 7))
    return Call(call, values=values, dither=dice.pick(None, noise))


@operation("pixels.from_fp8", out=True)
def from_fp8(dice):
    call = partial(pixels.from_fp8, dtype=dice.pick(np.float16, np.float32))
    return Call(call, codes=dice.integers(dice.size(0, 9000)))
