"""Pixel formats, written for reading and not for speed.

A pixel is a row of little-endian bit fields. `unpack` and `pack` move between bytes and fields, and
each kind of field has one rule to decode it and one to encode it. Rows here have no padding.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Fields = NDArray[np.uint32]

_SHARED_MANTISSA_BITS = 9
_SHARED_BIAS = 15
_SHARED_LARGEST = 511 / 512 * 2.0**16


@dataclass(frozen=True)
class Layout:
    kind: Literal["float", "unsigned float", "shared exponent", "unorm", "snorm", "srgb"]
    bits: tuple[int, ...]  # of each field, from the lowest
    blue_first: bool = False

    @property
    def bytes(self) -> int:
        return 4 if self.bits == (24,) else sum(self.bits) // 8

    @property
    def channels(self) -> int:
        return 3 if self.kind == "shared exponent" else len(self.bits)

    @property
    def plane(self) -> str:
        """What it encodes from."""
        return {1: "depth", 2: "motion"}.get(self.channels, "color")

    @property
    def order(self) -> list[int]:
        """The field of each channel, and also the channel of each field."""
        return [2, 1, 0, 3] if self.blue_first else list(range(len(self.bits)))

    @property
    def starts(self) -> list[int]:
        """The first bit of each field."""
        return [0, *accumulate(self.bits[:-1])]


LAYOUTS = {
    "rgba16f": Layout("float", (16, 16, 16, 16)),
    "rgba32f": Layout("float", (32, 32, 32, 32)),
    "rgba8": Layout("unorm", (8, 8, 8, 8)),
    "bgra8": Layout("unorm", (8, 8, 8, 8), blue_first=True),
    "rgba8_srgb": Layout("srgb", (8, 8, 8, 8)),
    "bgra8_srgb": Layout("srgb", (8, 8, 8, 8), blue_first=True),
    "rgb10a2": Layout("unorm", (10, 10, 10, 2)),
    "r11g11b10f": Layout("unsigned float", (11, 11, 10)),
    "rgb9e5": Layout("shared exponent", (9, 9, 9, 5)),
    "rg16f": Layout("float", (16, 16)),
    "rg32f": Layout("float", (32, 32)),
    "rg16unorm": Layout("unorm", (16, 16)),
    "rg16snorm": Layout("snorm", (16, 16)),
    "r16f": Layout("float", (16,)),
    "r32f": Layout("float", (32,)),
    "r16unorm": Layout("unorm", (16,)),
    "depth24": Layout("unorm", (24,)),
}

# The type of each plane, and the channels that it takes.
PLANES: dict[str, tuple[type[np.floating[Any]], slice | int]] = {
    "color": (np.float16, slice(4)),
    "motion": (np.float16, slice(2)),
    "depth": (np.float32, 0),
    "exposure": (np.float32, 0),
}


def unpack(packed: Bytes, format: str) -> Fields:
    """The fields [H, W, F] of bytes [H, W·bytes], red first."""
    layout = LAYOUTS[format]
    word = min(layout.bytes, 4)
    words = np.ascontiguousarray(packed).view(f"<u{word}").astype(np.uint32)
    words = words.reshape(len(packed), packed.shape[1] // layout.bytes, layout.bytes // word)
    fields = [
        (words[..., start // 32] >> start % 32) & (2**bits - 1)
        for start, bits in zip(layout.starts, layout.bits, strict=True)
    ]
    return np.stack([fields[field] for field in layout.order], axis=-1)


def pack(fields: Fields, format: str) -> Bytes:
    """The inverse of `unpack`. Bits outside every field are 0."""
    layout = LAYOUTS[format]
    height, width, _ = fields.shape
    word = min(layout.bytes, 4)
    words = np.zeros((height, width, layout.bytes // word), np.uint32)
    for start, channel in zip(layout.starts, layout.order, strict=True):
        words[..., start // 32] |= fields[..., channel] << start % 32
    return words.astype(f"<u{word}").view(np.uint8).reshape(height, width * layout.bytes)


@np.errstate(over="ignore", invalid="ignore")  # narrowing to infinity, and signalling NaNs
def decode(packed: Bytes, format: str, plane: str = "color") -> NDArray[np.floating[Any]]:
    """Bytes [H, W·bytes] as float16 [H, W, 4] or [H, W, 2], or as float32 [H, W]."""
    layout, (dtype, taken) = LAYOUTS[format], PLANES[plane]
    fields = unpack(packed, format)
    pixels = np.full((*fields.shape[:2], 4), (0, 0, 0, 1), np.float32)
    pixels[..., : layout.channels] = _values(fields, layout)
    return pixels[..., taken].astype(dtype)


@np.errstate(over="ignore", invalid="ignore")
def encode(plane: NDArray[np.floating[Any]], format: str) -> Bytes:
    """The bytes [H, W·bytes] of the plane that the format encodes from."""
    layout = LAYOUTS[format]
    values = np.atleast_3d(plane)[..., : layout.channels].astype(np.float32)
    return pack(_fields(values, layout).astype(np.uint32), format)


def count_nonfinite(color: NDArray[np.float16]) -> NDArray[np.int64]:
    """The numbers of NaNs and of infinities."""
    return np.array([np.isnan(color).sum(), np.isinf(color).sum()], np.int64)


def _values(fields: Fields, layout: Layout) -> NDArray[Any]:
    """Exact, or in float64. A quotient in float64 narrows to the correctly rounded float32."""
    bits = np.array(layout.bits)
    match layout.kind:
        case "float":
            return fields.astype(f"u{bits[0] // 8}").view(f"f{bits[0] // 8}")
        case "unsigned float":
            return np.asarray(fields << (15 - bits), np.uint16).view(np.float16)
        case "shared exponent":
            return np.asarray(fields[..., :3] * _shared_step(fields[..., 3:].astype(np.int32)))
        case "unorm":
            return np.asarray(fields / (2**bits - 1))
        case "snorm":
            return np.maximum(fields.astype(np.uint16).view(np.int16) / 32767, -1)
        case "srgb":
            return np.dstack([_to_linear(fields[..., :3] / 255), fields[..., 3] / 255])


def _fields(values: NDArray[np.float32], layout: Layout) -> NDArray[Any]:
    """Whole numbers, in any type."""
    bits = np.array(layout.bits)
    match layout.kind:
        case "float":
            return values.astype(f"f{bits[0] // 8}").view(f"u{bits[0] // 8}")
        case "unsigned float":
            half = np.where(np.signbit(values), 0, values.astype(np.float16).view(np.uint16))
            return np.asarray(np.where(np.isnan(values), 0x7E00, half) >> (15 - bits))
        case "shared exponent":
            return _share_exponent(_clamp(values, 0, _SHARED_LARGEST).astype(np.float64))
        case "unorm":
            largest = (2**bits - 1).astype(np.float64 if layout.bits == (24,) else np.float32)
            return np.asarray(np.rint(_clamp(values, 0, 1) * largest))
        case "snorm":
            signed = np.rint(_clamp(values, -1, 1) * np.float32(32767))
            return signed.astype(np.int16).view(np.uint16)
        case "srgb":
            linear = _clamp(values, 0, 1).astype(np.float64)
            return np.rint(np.dstack([_from_linear(linear[..., :3]), linear[..., 3]]) * 255)


def _clamp(values: NDArray[np.float32], low: float, high: float) -> NDArray[np.float32]:
    """NaN gives 0."""
    return np.where(np.isnan(values), 0, values).clip(low, high)


def _to_linear(srgb: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)


def _from_linear(linear: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def _shared_step(exponent: NDArray[np.int32]) -> NDArray[np.float64]:
    return np.ldexp(1.0, exponent - _SHARED_BIAS - _SHARED_MANTISSA_BITS)


def _share_exponent(rgb: NDArray[np.float64]) -> NDArray[np.float64]:
    """Vulkan's "RGB to shared exponent conversion". Halves round up, not to even."""
    largest = rgb.max(axis=-1, keepdims=True)
    floor_log2 = np.frexp(np.maximum(largest, 2.0 ** -(_SHARED_BIAS + 1)))[1] - 1
    exponent = floor_log2 + _SHARED_BIAS + 1
    exponent += np.floor(largest / _shared_step(exponent) + 0.5) == 2**_SHARED_MANTISSA_BITS
    return np.dstack([np.floor(rgb / _shared_step(exponent) + 0.5), exponent])
