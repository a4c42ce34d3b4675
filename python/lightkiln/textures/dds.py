"""The DDS container, with the DX10 header."""

import struct
from typing import NamedTuple


class Format(NamedTuple):
    dxgi: int  # its DXGI_FORMAT
    dxgi_srgb: int | None
    channels: int
    bits: int  # a texel
    block: int = 4  # texels on a side

    def nbytes(self, width: int, height: int) -> int:
        return -(-width // self.block) * -(-height // self.block) * self.block**2 * self.bits // 8


FORMATS = {
    "BC1": Format(71, 72, channels=3, bits=4),  # the encoder never sets the 1-bit alpha
    "BC3": Format(77, 78, channels=4, bits=8),
    "BC4": Format(80, None, channels=1, bits=4),
    "BC5": Format(83, None, channels=2, bits=8),
    "BC6H": Format(95, None, channels=3, bits=8),  # unsigned
    "BC7": Format(98, 99, channels=4, bits=8),
    "R16F": Format(54, None, channels=1, bits=16, block=1),
    "RG16F": Format(34, None, channels=2, bits=32, block=1),
    "RGBA16F": Format(10, None, channels=4, bits=64, block=1),
}

_REQUIRED_FIELDS, _HAS_MIP_COUNT, _HAS_PITCH, _HAS_LINEAR_SIZE = 0x1007, 0x20000, 0x8, 0x80000
_HAS_FOURCC = 0x4
_IS_TEXTURE, _IS_MIP_CHAIN = 0x1000, 0x400008
_TEXTURE_2D = 3
_ALPHA_STRAIGHT, _ALPHA_OPAQUE = 1, 3


def header(
    name: str, size: tuple[int, int], levels: int = 1, *, srgb: bool = False, alpha: bool = True
) -> bytes:
    """What comes before the levels' data, which follow with no padding, the largest first."""
    format, (width, height) = FORMATS[name], size
    if format.block > 1:
        flag, extent = _HAS_LINEAR_SIZE, format.nbytes(width, height)
    else:
        flag, extent = _HAS_PITCH, format.nbytes(width, 1)
    flags = _REQUIRED_FIELDS | _HAS_MIP_COUNT | flag
    dxgi = format.dxgi_srgb if srgb and format.dxgi_srgb else format.dxgi
    return (
        struct.pack("<4s7I44x", b"DDS ", 124, flags, height, width, extent, 0, levels)
        + struct.pack("<2I4s20x", 32, _HAS_FOURCC, b"DX10")
        + struct.pack("<I16x", _IS_TEXTURE | (_IS_MIP_CHAIN if levels > 1 else 0))
        + struct.pack("<5I", dxgi, _TEXTURE_2D, 0, 1, _ALPHA_STRAIGHT if alpha else _ALPHA_OPAQUE)
    )
