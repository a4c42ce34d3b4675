"""Thumbnails of a material's maps."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.previews import SAMPLED_SIDE, Thumbnail, by_channels
from lightkiln.textures import tones
from lightkiln.textures.material import Map

if TYPE_CHECKING:
    from lightkiln.textures.texture import Texture


def texture_thumbnails(texture: "Texture") -> Iterator[Thumbnail]:
    """Only the texels that are shown are decoded."""
    shrink = max(1, max(texture.size) / SAMPLED_SIDE)
    counts = (max(1, round(side / shrink)) for side in texture.size)
    uv = np.dstack(np.meshgrid(*((np.arange(count) + 0.5) / count for count in counts)))
    return map_thumbnails(texture.sample(uv, int(np.log2(shrink))), texture.maps, texture.dtype)


def map_thumbnails(
    texels: NDArray[np.float32], maps: Iterable[Map], dtype: np.dtype[Any]
) -> Iterator[Thumbnail]:
    """`texels` [H, W, C] have white at 1, and `dtype` is that of their source."""
    for entry in maps:
        picture, caption = tones.picture_of(texels, entry), entry.name
        if tones.is_linear_color(entry, dtype):
            if (picture > 1).any():
                picture, caption = tones.squashed(picture), f"{caption}, tone-mapped"
            picture = tones.to_srgb(picture.clip(0))
        yield from by_channels(caption, picture)
