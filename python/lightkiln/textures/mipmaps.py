"""A source's mip chain: supplied levels, and a box filter for the rest."""

from collections.abc import Iterator, Sequence
from typing import Any

from lightkiln import _native
from lightkiln.tensors import (
    Stream,
    Tensor,
    allocator,
    device_of,
    empty,
    numpy_dtype,
    require_tensor,
    to_numpy,
    upload,
)
from lightkiln.textures.layout import TEXEL_DTYPES, check_dimensions, level_count, level_size
from lightkiln.textures.material import Material, SuppliedMip
from lightkiln.textures.model import Labels, channel_bits


def generate_mips(material: Material | Tensor, *, stream: Stream = None) -> list[Tensor]:
    """Levels 1 and on of a material or of [H, W, C], as `compress` fits them, in the framework of
    the texels and on their device."""
    texels = material.texels if isinstance(material, Material) else material
    require_tensor(texels, "generate_mips: material")
    if len(texels.shape) != 3:
        raise ValueError(f"generate_mips: material must be [H, W, C], got {list(texels.shape)}")
    check_dimensions((int(texels.shape[1]), int(texels.shape[0])), texels.shape[2])
    if numpy_dtype(texels.dtype) not in TEXEL_DTYPES:
        raise ValueError(
            f"generate_mips: material must be uint8, uint16, float16 or float32, got {texels.dtype}"
        )
    allocate = allocator(texels, stream)
    if not isinstance(material, Material):
        return list(levels_below(texels, (), (), stream, allocate))
    return list(
        levels_below(texels, Labels.of(material).srgb_channels, material.mips, stream, allocate)
    )


def supplied_levels(levels: Sequence[Tensor | None], channels: int) -> list[SuppliedMip]:
    """From whole images of levels 1 and on, where None is a level to generate."""
    supplied = []
    for level, image in enumerate(levels, start=1):
        if image is not None:
            require_tensor(image, f"mip {level}")
            if tuple(image.shape[2:]) != (channels,):
                raise ValueError(f"mip {level} must be [h, w, {channels}], got {list(image.shape)}")
            supplied.append(SuppliedMip(level, 0, to_numpy(image)))
    return supplied


def levels_below(
    texels: Tensor,
    srgb_channels: Sequence[int],
    supplied: Sequence[SuppliedMip],
    stream: Stream,
    allocate: Any = None,
) -> Iterator[Tensor]:
    """Levels 1 and on, on the device of `texels`; by default as `lightkiln.Array`s.
    Each is read to make the next."""
    height, width, channels = map(int, texels.shape)
    device, dtype = device_of(texels, "material"), numpy_dtype(texels.dtype)
    _check_supplied(supplied, (width, height), channels, dtype)
    for level in range(1, level_count((width, height))):
        shape = (*level_size((width, height), level)[::-1], channels)
        smaller = allocate(shape, dtype) if allocate else empty(shape, dtype, device, stream)
        _native.texture_prepare(
            (texels, smaller, None), stream, (0, channel_bits(srgb_channels)), True, 0
        )
        if replacements := [mip for mip in supplied if mip.level == level]:
            host = to_numpy(smaller)
            for mip in replacements:
                host[..., mip.first : mip.first + mip.pixels.shape[2]] = mip.pixels
            smaller = smaller if host is smaller else upload(host, device)
        texels = smaller
        yield texels


def _check_supplied(
    supplied: Sequence[SuppliedMip], size: tuple[int, int], channels: int, dtype: Any
) -> None:
    for mip in supplied:
        if not 1 <= mip.level < level_count(size):
            raise ValueError(f"{size[0]}x{size[1]} texels have no mip {mip.level}")
        width, height = level_size(size, mip.level)
        shape = mip.pixels.shape
        fits = len(shape) == 3 and 0 <= mip.first <= channels - shape[2]
        if not fits or shape[:2] != (height, width) or mip.pixels.dtype != dtype:
            raise ValueError(
                f"mip {mip.level} must be {dtype} [{height}, {width}, C] within {channels} "
                f"channels, got {mip.pixels.dtype} {list(shape)} from channel {mip.first}"
            )
