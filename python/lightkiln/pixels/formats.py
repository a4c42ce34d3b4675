"""The formats and their names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType


@dataclass(frozen=True)
class Format:
    name: str
    bytes: int  # of a pixel
    channels: int
    dxgi: tuple[str, ...]  # without DXGI_FORMAT_
    vulkan: tuple[str, ...]  # without VK_FORMAT_
    code: int = field(repr=False)  # its lk_format


# In the order of lk_format. DXGI names packed fields from the lowest bit, Vulkan from the highest.
_TABLE = (
    ("rgba16f", 8, 4, "R16G16B16A16_FLOAT", "R16G16B16A16_SFLOAT"),
    ("rgba32f", 16, 4, "R32G32B32A32_FLOAT", "R32G32B32A32_SFLOAT"),
    ("rgba8", 4, 4, "R8G8B8A8_UNORM", "R8G8B8A8_UNORM A8B8G8R8_UNORM_PACK32"),
    ("bgra8", 4, 4, "B8G8R8A8_UNORM", "B8G8R8A8_UNORM"),
    ("rgba8_srgb", 4, 4, "R8G8B8A8_UNORM_SRGB", "R8G8B8A8_SRGB A8B8G8R8_SRGB_PACK32"),
    ("bgra8_srgb", 4, 4, "B8G8R8A8_UNORM_SRGB", "B8G8R8A8_SRGB"),
    ("rgb10a2", 4, 4, "R10G10B10A2_UNORM", "A2B10G10R10_UNORM_PACK32"),
    ("r11g11b10f", 4, 3, "R11G11B10_FLOAT", "B10G11R11_UFLOAT_PACK32"),
    ("rgb9e5", 4, 3, "R9G9B9E5_SHAREDEXP", "E5B9G9R9_UFLOAT_PACK32"),
    ("rg16f", 4, 2, "R16G16_FLOAT", "R16G16_SFLOAT"),
    ("rg32f", 8, 2, "R32G32_FLOAT", "R32G32_SFLOAT"),
    ("rg16unorm", 4, 2, "R16G16_UNORM", "R16G16_UNORM"),
    ("rg16snorm", 4, 2, "R16G16_SNORM", "R16G16_SNORM"),
    ("r16f", 2, 1, "R16_FLOAT", "R16_SFLOAT"),
    ("r32f", 4, 1, "R32_FLOAT D32_FLOAT", "R32_SFLOAT D32_SFLOAT"),
    ("r16unorm", 2, 1, "R16_UNORM D16_UNORM", "R16_UNORM D16_UNORM"),
    (
        "depth24",
        4,
        1,
        "D24_UNORM_S8_UINT R24_UNORM_X8_TYPELESS",
        "D24_UNORM_S8_UINT X8_D24_UNORM_PACK32",
    ),
)

FORMATS: Mapping[str, Format] = MappingProxyType(
    {
        name: Format(name, size, channels, tuple(dxgi.split()), tuple(vulkan.split()), code)
        for code, (name, size, channels, dxgi, vulkan) in enumerate(_TABLE)
    }
)

_BY_NAME = {
    name.lower(): each
    for each in FORMATS.values()
    for name in (
        each.name,
        *each.dxgi,
        *each.vulkan,
        *(f"DXGI_FORMAT_{name}" for name in each.dxgi),
        *(f"VK_FORMAT_{name}" for name in each.vulkan),
    )
}


def find_format(name: str | Format) -> Format:
    """The format of that name, or of that DXGI or Vulkan name, in any letter case."""
    if isinstance(name, Format):
        return name
    found = _BY_NAME.get(name.lower()) if isinstance(name, str) else None
    if found is None:
        raise ValueError(
            f"unknown format {name!r}; the formats are {', '.join(FORMATS)}, "
            "and their DXGI and Vulkan names"
        )
    return found
