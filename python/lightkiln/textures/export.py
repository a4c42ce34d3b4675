"""Texels back to a folder of images."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from lightkiln.files import check_writable, replacing
from lightkiln.images import write_image
from lightkiln.textures import block_choice, blocks, dds, naming, tones
from lightkiln.textures.layout import TEXEL_DTYPES, level_count, level_size
from lightkiln.textures.material import HALF_MAX, MAX_MAP_CHANNELS, Map
from lightkiln.textures.tones import Picture

FileFormat: TypeAlias = Literal["png", "exr", "dds"]

# No leading dot, and nothing that Linux, macOS or Windows reads as more than a letter of a name.
_PLAIN_NAME = re.compile(r'(?!\.)[^/\\:*?"<>|]+')
# File systems allow 255; the channel number, the level and the suffix take 10.
_MAX_NAME_BYTES = 245


def save_maps(
    texels: NDArray[Any],
    maps: Sequence[Map],
    folder: str | os.PathLike[str],
    *,
    mips: Sequence[NDArray[Any]] = (),
    format: FileFormat | None = None,
    block_formats: str | Mapping[str, str] | None = None,
) -> list[Path]:
    """Write [H, W, C] texels as one image per map, in `folder`, which is created if need be.

    mips: levels 1, 2 and so on, each [max(1, H >> level), max(1, W >> level), C]. A DDS holds its
        own; the others go to "mips/03_normal.01.png" and the like.
    format: "png", "exr" or "dds". By default PNG, or EXR for linear floats, with no conversion.
    block_formats: for DDS, "BC1" to "BC7" for every map that it can hold, or formats by map name.

    Each name starts with the map's first channel, as in "03_normal.png", which lets
    `load_material(folder)` restore any order and keep channels it would otherwise drop.
    Returns the paths in the order of `maps`, level by level. Warns of values that it clips and of
    block formats that it replaces.

    Raises ValueError, before writing anything, unless the maps have plain, distinct names and
    do not overlap.
    """
    levels = [np.asarray(level) for level in (texels, *mips)]
    _check_levels(levels)
    _check_names([entry.name for entry in maps])
    _check_channels(maps, levels[0].shape[2])
    if format not in (None, *get_args(FileFormat)):
        raise ValueError(f"save_maps: format must be 'png', 'exr', 'dds' or None, got {format!r}")
    if block_formats and format != "dds":
        raise ValueError(f"save_maps: block_formats needs format='dds', got {format!r}")

    folder = Path(folder)
    chains = [[tones.picture_of(level, entry) for level in levels] for entry in maps]
    if format == "dds":
        paths, notices = _save_dds(maps, chains, folder, block_formats)
    else:
        paths, notices = _save_images(maps, chains, folder, format)

    present = sorted([*folder.iterdir(), *folder.glob("mips/*")])
    if others := [x for x in present if x not in paths and naming.reason_to_skip(x) is None]:
        notices.append(
            f"{folder} also holds {naming.list_names(others)}, "
            "so it may not load as the material just saved"
        )
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    return paths


def _save_images(
    maps: Sequence[Map], chains: list[list[Picture]], folder: Path, format: str | None
) -> tuple[list[Path], list[str]]:
    suffixes = [format or _natural_format(*pair) for pair in zip(maps, chains, strict=True)]
    by_level = [
        [_path(folder, entry, suffix, level) for entry, suffix in zip(maps, suffixes, strict=True)]
        for level in range(len(chains[0]))
    ]
    paths = [path for level_paths in by_level for path in level_paths]
    _prepare(folder, paths)

    notices = []
    for index, (entry, chain, suffix) in enumerate(zip(maps, chains, suffixes, strict=True)):
        # Readers take a PNG's colour for sRGB, and an EXR's for linear.
        encodes = suffix == "png" and tones.is_linear_color(entry, chain[0].dtype)
        if encodes:
            notices.append(f"converted {entry.name!r} from linear to sRGB, as PNG colour is read")
        if suffix == "png":
            notices += _clipping(entry, chain, 0, 1)
        for level_paths, picture in zip(by_level, chain, strict=True):
            if suffix == "png" and picture.dtype.kind == "f":
                picture = tones.quantized(tones.to_srgb(picture) if encodes else picture, np.uint16)
            elif format == "exr" and entry.srgb:
                picture = tones.to_linear(picture)
            elif format == "exr" and picture.dtype.kind == "u":
                picture = tones.fractions(picture)
            write_image(level_paths[index], picture)
    return paths, notices


def _save_dds(
    maps: Sequence[Map],
    chains: list[list[Picture]],
    folder: Path,
    block_formats: str | Mapping[str, str] | None,
) -> tuple[list[Path], list[str]]:
    names, notices = block_choice.choose_formats(maps, chains, block_formats)
    paths = [_path(folder, entry, "dds") for entry in maps]
    _prepare(folder, paths)

    for entry, chain, name, path in zip(maps, chains, names, paths, strict=True):
        notices += _clipping(entry, chain, -HALF_MAX, HALF_MAX)
        format, (height, width, _) = dds.FORMATS[name], chain[0].shape
        alpha = block_choice.has_alpha(entry) and format.channels == 4
        with replacing(path) as temporary, temporary.open("wb") as file:
            file.write(dds.header(name, (width, height), len(chain), srgb=entry.srgb, alpha=alpha))
            for picture in chain:
                if entry.srgb and format.dxgi_srgb is None:
                    picture = tones.to_linear(picture)
                if alpha and entry.count == 2:
                    picture = picture[..., [0, 0, 0, 1]]
                file.write(blocks.encode(picture, name))
    return paths, notices


def _natural_format(entry: Map, chain: list[Picture]) -> str:
    # Renderers read EXR as linear, so an sRGB map that a float neighbour widened goes back to PNG.
    fits = chain[0].dtype.kind == "u" or (entry.srgb and all(map(tones.is_within, chain)))
    return "png" if fits else "exr"


def _clipping(entry: Map, chain: list[Picture], least: float, most: float) -> list[str]:
    count = sum(tones.count_outside(picture, least, most) for picture in chain)
    total = sum(picture.size for picture in chain)
    notice = f"clipped {count:,} of {total:,} values of {entry.name!r} to [{least:g}, {most:g}]"
    return [f"{notice}; EXR would keep them"] if count else []


def _path(folder: Path, entry: Map, suffix: str, level: int = 0) -> Path:
    stem = naming.exported_stem(entry.first, entry.name)
    return folder / (f"mips/{stem}.{level:02d}.{suffix}" if level else f"{stem}.{suffix}")


def _prepare(folder: Path, paths: Sequence[Path]) -> None:
    """Create the folders, and raise an OSError unless every path can be written inside `folder`."""
    parents = sorted({path.parent for path in paths})
    for parent in parents:
        # A link to a file is safe, as renaming replaces the link itself.
        if parent != folder and parent.is_symlink():
            raise NotADirectoryError(f"cannot write maps to {parent}: it is a symbolic link")
        if parent.exists() and not parent.is_dir():
            raise NotADirectoryError(f"cannot write maps to {parent}: it is not a folder")
    for parent in parents:
        parent.mkdir(parents=True, exist_ok=True)
    for path in paths:
        check_writable(path)


def _check_levels(levels: Sequence[NDArray[Any]]) -> None:
    texels, *mips = levels
    if texels.ndim != 3 or texels.size == 0 or texels.dtype not in TEXEL_DTYPES:
        raise ValueError(
            "save_maps: texels must be a non-empty uint8, uint16, float16 or float32 [H, W, C], "
            f"got {texels.dtype} {list(texels.shape)}"
        )
    height, width, count = texels.shape
    if len(mips) > (most := level_count((width, height)) - 1):
        raise ValueError(f"save_maps: {width}x{height} has at most {most} mips, got {len(mips)}")
    for level, mip in enumerate(mips, 1):
        shape = [*level_size((width, height), level)[::-1], count]
        if list(mip.shape) != shape or mip.dtype != texels.dtype:
            raise ValueError(
                f"save_maps: level {level} must be {texels.dtype} {shape}, "
                f"got {mip.dtype} {list(mip.shape)}"
            )


def _check_names(names: Sequence[str]) -> None:
    for name in names:
        if not (
            isinstance(name, str)
            and name.isprintable()
            and _PLAIN_NAME.fullmatch(name)
            and len(name.encode()) <= _MAX_NAME_BYTES
        ):
            raise ValueError(f"save_maps: the map name {name!r} is not a plain file name")
        if names.count(name) > 1:
            raise ValueError(f"save_maps: several maps are named {name!r}")


def _check_channels(maps: Sequence[Map], channel_count: int) -> None:
    for entry in maps:
        if not 1 <= entry.count <= MAX_MAP_CHANNELS:
            raise ValueError(
                f"save_maps: the map {entry.name!r} must have 1 to {MAX_MAP_CHANNELS} channels, "
                f"got {entry.count}"
            )
    covered = sorted(entry.first + offset for entry in maps for offset in range(entry.count))
    if not covered or covered != sorted(set(covered) & set(range(channel_count))):
        raise ValueError(
            f"save_maps: the maps must take channels from 0 to {channel_count - 1}, "
            f"at most once each, got {covered}"
        )
