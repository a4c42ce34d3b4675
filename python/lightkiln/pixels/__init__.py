"""Frames to and from the pixel formats of graphics APIs, and numbers to and from FP8."""

from lightkiln.pixels.formats import FORMATS, Format, find_format
from lightkiln.pixels.fp8 import from_fp8, to_fp8
from lightkiln.pixels.frames import count_nonfinite, decode, encode

__all__ = [
    "FORMATS",
    "Format",
    "count_nonfinite",
    "decode",
    "encode",
    "find_format",
    "from_fp8",
    "to_fp8",
]
