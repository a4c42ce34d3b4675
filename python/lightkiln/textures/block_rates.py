"""The rate and quality of block compression, to judge a neural texture by."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightkiln.arguments import integer
from lightkiln.metrics import psnr
from lightkiln.textures import blocks, dds, tones
from lightkiln.textures.layout import level_count, level_size
from lightkiln.textures.material import Material

_FORMATS_BY_COUNT = {"BC1": ("BC4", "BC5", "BC1", "BC3"), "BC7": ("BC4", "BC5", "BC7", "BC7")}


@dataclass(frozen=True)
class BlockQuality:
    bits_per_texel: float  # of all maps together, without headers
    psnr: float  # of level 0, over all the maps' channels; infinite if exact
    map_psnr: dict[str, float]  # by map name
    map_formats: dict[str, str]


def block_quality(
    material: Material, format: str = "BC7", *, hdr: Sequence[bool] | None = None, levels: int = 1
) -> BlockQuality:
    """Block-compress each map, decode it again and measure as `Texture.compare` does.

    format: "BC7" or "BC1", for maps of three channels. One channel is BC4, two are BC5, and four
        are BC7, or BC3 beside BC1. A map with values above 1 is BC6H.
    hdr: the channels whose error is that of x / (1 + |x|). By default, those of BC6H maps.
    levels: how many mip levels the rate counts.

    Raises ValueError if no block format holds a map: it has negative values, or is HDR with alpha.
    """
    by_count = _FORMATS_BY_COUNT.get(str(format).upper())
    if by_count is None:
        raise ValueError(f"block_quality: format must be BC7 or BC1, got {format!r}")
    height, width, count = material.texels.shape
    if hdr is not None and len(hdr) != count:
        raise ValueError(f"block_quality: hdr must be {count} booleans, got {hdr}")
    levels = integer(levels, "block_quality: levels", 1, level_count((width, height)))

    formats = {}
    for entry in material.maps:
        picture = tones.picture_of(material.texels, entry)
        if tones.is_within(picture):
            formats[entry.name] = by_count[entry.count - 1]
        elif entry.count < 4 and tones.is_within(picture, np.inf):
            formats[entry.name] = "BC6H"
        else:
            trait = "is HDR with alpha" if tones.is_within(picture, np.inf) else "goes below 0"
            raise ValueError(f"there is no block compression figure, as {entry.name!r} {trait}")

    errors: dict[str, list[float]] = {entry.name: [] for entry in material.maps}
    for entry in material.maps:
        picture, name = tones.picture_of(material.texels, entry), formats[entry.name]
        data = blocks.encode(picture, name, exact_opacity=False)
        decoded = blocks.decode(data, name, (width, height))
        for channel in range(entry.count):
            a, b = tones.fractions(picture[..., channel]), tones.fractions(decoded[..., channel])
            if name == "BC6H" if hdr is None else hdr[entry.first + channel]:
                a, b = tones.squashed(a), tones.squashed(b)
            errors[entry.name].append(float(np.square(a - b).mean(dtype=np.float64)))

    nbytes = sum(
        dds.FORMATS[name].nbytes(*level_size((width, height), level))
        for name in formats.values()
        for level in range(levels)
    )
    return BlockQuality(
        bits_per_texel=8 * nbytes / (width * height),
        psnr=psnr(float(np.concatenate(list(errors.values())).mean())),
        map_psnr={name: psnr(float(np.mean(mse))) for name, mse in errors.items()},
        map_formats=formats,
    )
