"""Stacking maps, whatever named them, into a `Material`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.images import resize_image
from lightkiln.limits import most_bytes_from
from lightkiln.textures.layout import level_count, level_size
from lightkiln.textures.material import MAX_CHANNELS, Map, Material, SuppliedMip
from lightkiln.textures.plain_names import distinct_names
from lightkiln.textures.reader import Image, Reader
from lightkiln.textures.tones import white

# What R, G and B hold in a packed map. glTF leaves metallicRoughness's red undefined.
PACKED = {
    "orm": ("occlusion", "roughness", "metalness"),
    "metallic_roughness": (None, "roughness", "metalness"),
}

# A material's name in its source, and how to load it.
Offer = tuple[str, Callable[[Reader], Material]]


@dataclass(frozen=True)
class Layer:
    """A map before stacking, still at its own size and in its own type."""

    name: str
    image: Image
    srgb: bool
    first: int | None = None  # None follows the layer before
    mask: int | None = None  # which of the layer's channels is the material's mask
    mips: Mapping[int, Image] = field(default_factory=dict)  # by level
    channels: Sequence[str] = ()  # by default made from `name`
    weights: Sequence[float] = ()
    bc_format: str = ""

    @property
    def count(self) -> int:
        return len(self.image.letters)


def channel_names(name: str, count: int) -> list[str]:
    if count == 1:
        return [name]
    image_letters = "ya" if count == 2 else "rgba"
    letters = "xyzw" if name.rpartition("_")[2] == "normal" else image_letters
    names = [f"{name}.{letter}" for letter in letters[:count]]
    if name in PACKED and count >= 3:
        names[:3] = [meaning or names[i] for i, meaning in enumerate(PACKED[name])]
    return names


def stack(
    layers: Sequence[Layer], reader: Reader, subject: str, width: int = 0, height: int = 0
) -> Material:
    """Layers in channel order, in the widest type and by default at the largest size.

    `subject` is what an error calls the material.
    """
    maps = []
    end = 0
    for layer in layers:
        first = end if layer.first is None else layer.first
        source = layer.image.source
        maps.append(Map(layer.name, first, layer.count, layer.srgb, source, layer.bc_format))
        end = first + layer.count
    if end > MAX_CHANNELS:
        files = ", ".join(f"{entry.source} ({entry.count})" for entry in maps)
        raise ValueError(f"{subject} has {end} channels, and the limit is {MAX_CHANNELS}: {files}")

    width = width or max(layer.image.size[0] for layer in layers)
    height = height or max(layer.image.size[1] for layer in layers)
    images = [image for layer in layers for image in (layer.image, *layer.mips.values())]
    dtype = np.result_type(*{image.pixels.dtype for image in images})
    held = sum(layer.image.pixels.nbytes for layer in layers)
    if (needed := width * height * end * dtype.itemsize) > (most := most_bytes_from(held)):
        raise ValueError(
            f"{subject} would be enlarged to {width}x{height}, which takes {needed:,} bytes, "
            f"and the limit for images of {held:,} bytes is {most:,}"
        )
    texels = np.zeros((height, width, end), dtype)
    channels = [f"unused{channel}" for channel in range(end)]
    weights = [1.0] * end
    alpha_channel = None
    mips = []
    for layer, entry in zip(layers, maps, strict=True):
        span = slice(entry.first, entry.first + entry.count)
        texels[..., span] = _conform(layer.image, (width, height), dtype, reader)
        channels[span] = layer.channels or channel_names(layer.name, layer.count)
        weights[span] = layer.weights or weights[span]
        if layer.mask is not None:
            alpha_channel = entry.first + layer.mask
        for level, size in _mip_sizes(layer, (width, height), reader):
            pixels = np.ascontiguousarray(_conform(layer.mips[level], size, dtype, reader))
            mips.append(SuppliedMip(level, entry.first, pixels))
    return Material(
        texels=texels,
        channels=tuple(distinct_names(channels)),
        maps=tuple(maps),
        alpha_channel=alpha_channel,
        notes=tuple(dict.fromkeys(reader.notes)),
        mips=tuple(sorted(mips, key=lambda mip: (mip.level, mip.first))),
        channel_weights=None if set(weights) == {1} else tuple(weights),
    )


def _mip_sizes(
    layer: Layer, size: tuple[int, int], reader: Reader
) -> Iterator[tuple[int, tuple[int, int]]]:
    """Each supplied level, and its size in the material. A resampled map's mips follow it."""
    chain, own_chain = _chain(size), _chain(layer.image.size)
    for level, mip in layer.mips.items():
        allowed = chain[level : level + 1] + own_chain[level : level + 1]
        last = f"the last level of {size[0]}x{size[1]} is {len(chain) - 1}"
        if not allowed:
            raise ValueError(f"{mip.source} is level {level}, but {last}")
        if mip.size not in allowed:
            expected = " or ".join(f"{width}x{height}" for width, height in dict.fromkeys(allowed))
            raise ValueError(
                f"{mip.source} is {mip.size[0]}x{mip.size[1]}, "
                f"but level {level} of {layer.image.source} must be {expected}"
            )
        if level < len(chain):
            yield level, chain[level]
        else:
            reader.notes.append(f"skipped {mip.source}: {last}")


def _chain(size: tuple[int, int]) -> list[tuple[int, int]]:
    return [level_size(size, level) for level in range(level_count(size))]


def _conform(
    image: Image, size: tuple[int, int], dtype: np.dtype[Any], reader: Reader
) -> NDArray[Any]:
    pixels = _widen(image.pixels, dtype)
    if image.size == size:
        return pixels
    width, height = image.size
    reader.warn(f"resampled {image.source} from {width}x{height} to {size[0]}x{size[1]}")
    return resize_image(pixels, size)


def _widen(pixels: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if pixels.dtype == dtype:
        return pixels
    wide = pixels.astype(dtype)
    if dtype == np.uint16:
        wide *= 257
    else:
        wide /= white(pixels)
    return wide
