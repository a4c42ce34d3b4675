"""Texels back to a folder of images."""

import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.files import check_writable
from lightkiln.images import write_image
from lightkiln.textures import naming
from lightkiln.textures.material import MAX_MAP_CHANNELS, Map

_SUFFIXES = {
    np.dtype(np.uint8): ".png",
    np.dtype(np.uint16): ".png",
    np.dtype(np.float16): ".exr",
    np.dtype(np.float32): ".exr",
}
# No leading dot, and nothing that Linux, macOS or Windows reads as more than a letter of a name.
_PLAIN_NAME = re.compile(r'(?!\.)[^/\\:*?"<>|]+')
# File systems allow 255; the channel number and the suffix take 7.
_MAX_NAME_BYTES = 248


def save_maps(
    texels: NDArray[Any], maps: Sequence[Map], folder: str | os.PathLike[str]
) -> list[Path]:
    """Write [H, W, C] texels as one image per map: PNG, or EXR for linear floats.

    Each name starts with the map's first channel, as in "03_normal.png", which lets
    `load_material(folder)` restore any order and keep channels it would otherwise drop.
    `folder` is created if need be. Returns the paths in the order of `maps`.

    Raises ValueError, before writing anything, unless the maps have plain, distinct names and
    cover each channel once.
    """
    texels = np.asarray(texels)
    folder = Path(folder)
    if texels.ndim != 3 or texels.size == 0 or texels.dtype not in _SUFFIXES:
        raise ValueError(
            "save_maps: texels must be a non-empty uint8, uint16, float16 or float32 [H, W, C], "
            f"got {texels.dtype} {list(texels.shape)}"
        )
    _check_names([entry.name for entry in maps])
    _check_coverage(maps, texels.shape[2])

    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"cannot write maps to {folder}: it is not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    pictures = [_picture(texels, entry) for entry in maps]
    paths = [
        folder / (naming.exported_stem(entry.first, entry.name) + _SUFFIXES[picture.dtype])
        for entry, picture in zip(maps, pictures, strict=True)
    ]
    for path in paths:
        check_writable(path)
    for path, picture in zip(paths, pictures, strict=True):
        write_image(path, picture)

    images = [path for path in sorted(folder.iterdir()) if naming.reason_to_skip(path) is None]
    if others := [path for path in images if path not in paths]:
        warnings.warn(
            f"{folder} also holds {naming.list_names(others)}, "
            "so it may not load as the material just saved",
            stacklevel=2,
        )
    return paths


def _picture(texels: NDArray[Any], entry: Map) -> NDArray[Any]:
    picture = texels[..., entry.first : entry.first + entry.count]
    # Renderers read EXR as linear, so an sRGB map that a float neighbour widened goes back to PNG.
    if entry.srgb and picture.dtype.kind == "f" and picture.min() >= 0 and picture.max() <= 1:
        return np.rint(picture.astype(np.float32) * 65535).astype(np.uint16)
    return picture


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


def _check_coverage(maps: Sequence[Map], channel_count: int) -> None:
    for entry in maps:
        if not 1 <= entry.count <= MAX_MAP_CHANNELS:
            raise ValueError(
                f"save_maps: the map {entry.name!r} must have 1 to {MAX_MAP_CHANNELS} channels, "
                f"got {entry.count}"
            )
    covered = sorted(entry.first + offset for entry in maps for offset in range(entry.count))
    if covered != list(range(channel_count)):
        raise ValueError(
            f"save_maps: the maps must cover channels 0 to {channel_count - 1} once each, "
            f"got {covered}"
        )
