"""Packed frames and the planes that networks read. docs/pixels.md gives the bits of each."""

import math

import numpy as np

from lightkiln import _native
from lightkiln.arguments import image_size, integer
from lightkiln.pixels.formats import FORMATS, Format, find_format
from lightkiln.tensors import BYTE, FLOAT, HALF, Stream, Tensor, allocator, require_tensor

# The format that each plane is, its shape after [H, W], and its type.
_PLANES = {
    "color": (FORMATS["rgba16f"].code, (4,), HALF),
    "motion": (FORMATS["rg16f"].code, (2,), HALF),
    "depth": (FORMATS["r32f"].code, (), FLOAT),
    "exposure": (FORMATS["r32f"].code, (), FLOAT),
}
_BY_NAME = dict(FORMATS).get
_UNSTATED = -1
_LONGEST = 2**40  # of a side or a pitch, so that no product of the kernels overflows


def decode(
    packed: Tensor,
    format: str | Format,
    plane: str = "color",
    *,
    size: tuple[int, int] | None = None,
    pitch: int | None = None,
    out: Tensor = None,
    stream: Stream = None,
) -> Tensor:
    """Unpack a frame of bytes to a plane. Channels that the format lacks are (0, 0, 0, 1).

    packed: uint8 [H, W·bytes], with rows at any pitch and address. Given `size`, which is
        (width, height), its rows may be longer, or it may be flat with rows `pitch` bytes apart.
    plane: "color" is float16 [H, W, 4], "motion" float16 [H, W, 2], and "depth" and "exposure"
        float32 [H, W].
    """
    found = find_format(format)
    if not isinstance(plane, str) or plane not in _PLANES:
        raise ValueError(f"unknown plane {plane!r}; the planes are {', '.join(_PLANES)}")
    code, channels, dtype = _PLANES[plane]
    stated = (_UNSTATED, _UNSTATED) if size is None else image_size(size, "size", 0, _LONGEST)
    if out is None:
        require_tensor(packed, "decode: packed")
        shape = tuple(packed.shape)
        if size is not None:
            width, height = stated
        else:
            width, height = (shape[1] // found.bytes, shape[0]) if len(shape) == 2 else (0, 0)
        fits = width * height * found.bytes <= math.prod(shape)  # if not, the kernel says why
        out = allocator(packed, stream)(((height, width) if fits else (0, 0)) + channels, dtype)
    _native.pixels_decode((packed, out), stream, found.code, code, stated, _checked_pitch(pitch))
    return out


def encode(
    color: Tensor,
    format: str | Format,
    *,
    pitch: int | None = None,
    out: Tensor = None,
    stream: Stream = None,
) -> Tensor:
    """Pack a plane to uint8 [H, W·bytes].

    color: the colour plane; for a format of two channels the motion plane, and for one of one
        channel the depth plane.
    out: may have rows at any pitch and address, or be flat with rows `pitch` bytes apart. Bytes
        between rows are left as they are.
    """
    # The usual case calls no Python function, as each would show in the host's time.
    found = (type(format) is str and _BY_NAME(format)) or find_format(format)
    if out is None:
        if pitch is not None:
            raise ValueError("encode: pitch is that of out, a flat buffer, which was not given")
        require_tensor(color, "encode: color")
        height, width = (*tuple(color.shape), 0, 0)[:2]  # the kernel refuses any other rank
        out = allocator(color, stream)((height, width * found.bytes), BYTE)
    stated = _UNSTATED if pitch is None else _checked_pitch(pitch)
    _native.pixels_encode((color, out), stream, found.code, stated)
    return out


def count_nonfinite(
    color: Tensor, *, accumulate: bool = False, out: Tensor = None, stream: Stream = None
) -> Tensor:
    """The NaNs and the infinities of a colour plane, as int64 [2] on its device.

    Nothing is read back. With `accumulate` the counts are added to `out`, so that one look at it
    can cover many frames.
    """
    if out is None:
        if accumulate:
            raise ValueError("count_nonfinite: accumulate needs out, the counters to add to")
        require_tensor(color, "count_nonfinite: color")
        out = allocator(color, stream)((2,), np.dtype(np.int64))
    _native.pixels_count_nonfinite((color, out), stream, accumulate)
    return out


def _checked_pitch(pitch: int | None) -> int:
    return _UNSTATED if pitch is None else integer(pitch, "pitch", 0, _LONGEST)
