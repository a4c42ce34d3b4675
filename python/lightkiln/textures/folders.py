"""Materials that only file names describe: a folder of maps, or one image."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightkiln.textures import naming
from lightkiln.textures.layers import PACKED, Layer, Offer, stack
from lightkiln.textures.material import LIGHT_MAPS, MAX_CHANNELS, Material
from lightkiln.textures.reader import Image, Reader
from lightkiln.textures.tones import white

# What a packed channel is filled with when the material has no such map.
_BLANK = {"occlusion": 1, "metalness": 0}
_THREE_CHANNEL_ROLES = {"color", "normal", *PACKED}
_SCALAR_ROLES = {"occlusion", "roughness", "glossiness", "metalness", "height", "bump", "opacity"}
# Rounding in a lossy format's YCbCr can tint grey by a level or two.
_GREY_TOLERANCE = 2 / 255

_Mips = dict[str, dict[int, Path]]  # by the map's stem in folded case, then by level


class _Pick(NamedTuple):
    """The channels of a file, and so of its mips, that make a map."""

    name: str
    path: Path
    letters: str
    first: int | None = None


def open_image(path: Path) -> list[Offer]:
    def load(reader: Reader) -> Material:
        picks = _pick_by_role({naming.name_of_map(path): path}, reader)
        mips, _ = _find_mips(_mip_folders(path.parent), [path])
        return stack(_layers(picks, mips, reader), reader, str(path))

    return [(path.stem, load)]


def open_folder(folder: Path) -> list[Offer]:
    entries = sorted(folder.iterdir())
    mip_folders = _mip_folders(folder)
    reasons = {entry: naming.reason_to_skip(entry) for entry in entries if entry not in mip_folders}
    images = [entry for entry, reason in reasons.items() if reason is None]
    if not images:
        contents = f"it holds only {naming.list_names(entries)}" if entries else "it is empty"
        raise ValueError(f"no texture maps in {folder}: {contents}")
    skipped = [f"skipped {entry.name}: {reason}" for entry, reason in reasons.items() if reason]
    mips, strays = _find_mips(mip_folders, images)

    def load(tile: str, paths: Sequence[Path], reader: Reader) -> Material:
        reader.notes += skipped + strays
        picks = _pick_exported(paths, reader) or _pick_by_name(folder, paths, tile, reader)
        subject = f"tile {tile} of {folder}" if tile else str(folder)
        return stack(_layers(picks, mips, reader), reader, subject)

    if not _exported_names(images) and (tiles := naming.split_tiles(images)):
        return [(tile, partial(load, tile, paths)) for tile, paths in tiles.items()]
    return [(os.path.basename(os.path.abspath(folder)), partial(load, "", images))]


def _mip_folders(folder: Path) -> list[Path]:
    return [entry for entry in sorted(folder.glob("[mM][iI][pP][sS]")) if entry.is_dir()]


def _find_mips(folders: Sequence[Path], images: Sequence[Path]) -> tuple[_Mips, list[str]]:
    """The mips of `images`, and a note per other file."""
    mips: _Mips = {image.stem.casefold(): {} for image in images}
    reasons = {
        path: naming.reason_to_skip(path) for folder in folders for path in sorted(folder.iterdir())
    }
    candidates = [path for path, reason in reasons.items() if reason is None]
    for path in sorted(candidates, key=lambda p: naming.IMAGE_SUFFIXES.index(p.suffix.lower())):
        stem, level = naming.parse_mip(path) or ("", 0)
        if level == 0 or stem.casefold() not in mips:
            reasons[path] = "not NAME.01, NAME.02, ... for any map's NAME"
        elif (taken := mips[stem.casefold()].setdefault(level, path)) != path:
            reasons[path] = f"{taken.name} is that level"
    return mips, [f"skipped {_in_folder(path)}: {why}" for path, why in reasons.items() if why]


def _in_folder(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def _layers(picks: Sequence[_Pick], mips: _Mips, reader: Reader) -> list[Layer]:
    has_opacity = any(pick.name == "opacity" for pick in picks)
    layers = []
    for name, path, letters, first in picks:
        image = reader.select(reader.read(path), letters)
        levels = {}
        for level, file in mips[path.stem.casefold()].items():
            mip = reader.read(file, _in_folder(file))
            is_mask_as_grey = letters == "A" and "A" not in mip.letters
            levels[level] = reader.select(mip, "G" if is_mask_as_grey else letters)
        # An export keeps a manifest's names, such as "Albedo".
        role = name if first is None else naming.name_of_map(path)
        is_color = role in LIGHT_MAPS or name.endswith("_color")
        srgb = is_color and image.pixels.dtype != np.float32
        mask = 0 if name == "opacity" else None
        if name == "color" and len(letters) == 4 and not has_opacity:
            mask = 3
        layers.append(Layer(name, image, srgb, first, mask, levels))
    return layers


def _exported_names(images: Sequence[Path]) -> dict[int, str]:
    """Map names by first channel, if `images` are named as one export of `save_maps`."""
    names = dict(filter(None, map(naming.parse_exported, images)))
    return names if len(set(names.values())) == len(images) and max(names) < MAX_CHANNELS else {}


def _pick_exported(images: Sequence[Path], reader: Reader) -> list[_Pick]:
    """Every channel where it was stored, or nothing if the numbers are not channels after all."""
    picks, unused = [], list[int]()
    end = 0
    for (first, name), path in zip(_exported_names(images).items(), images, strict=False):
        picks.append(_Pick(name, path, reader.read(path).letters, first))
        # Lest "01_wood.jpg" open a gap, only the formats of an export may.
        if first < end or (first > end and path.suffix not in (".png", ".exr")):
            return []
        unused += range(end, first)
        end = first + len(picks[-1].letters)
    if unused and end > MAX_CHANNELS:
        return []
    if unused:
        gaps = ", ".join(map(str, unused))
        reader.notes.append(f"the files' numbers leave channels unused: {gaps}")
    return picks


def _pick_by_name(folder: Path, images: Sequence[Path], tile: str, reader: Reader) -> list[_Pick]:
    chosen, passed_over = naming.choose_maps(images, tile)
    reader.notes += passed_over
    if not chosen:
        raise ValueError(f"no texture maps in {folder}: it holds only {naming.list_names(images)}")
    if len(chosen) > MAX_CHANNELS:  # Spares decoding a whole folder of photographs.
        raise ValueError(
            f"{folder} has at least {len(chosen)} channels, and the limit is {MAX_CHANNELS}: "
            f"{naming.list_names(chosen.values())}"
        )
    picks = _without_packed_duplicates(_pick_by_role(chosen, reader), reader)
    return sorted(picks, key=lambda pick: naming.channel_order(pick.name))


def _pick_by_role(chosen: dict[str, Path], reader: Reader) -> list[_Pick]:
    picks = []
    for name, path in chosen.items():
        image = reader.read(path)
        # A Radiance file is a picture even if named "scrap_metal".
        is_picture = name not in naming.ROLES or path.suffix.lower() == ".hdr"
        role = "color" if len(chosen) == 1 and is_picture and "B" in image.letters else name
        picks.append(_Pick(role, path, _meaningful_letters(role, image)))
    return picks


def _meaningful_letters(role: str, image: Image) -> str:
    """Drop the channels that only the file format called for; restore those it left out."""
    body = image.letters.removesuffix("A")
    alpha = "A" if image.is_transparent else ""
    if body == "RG" or (role == "normal" and body + alpha == "RA"):
        return image.letters  # X and Y, with Z left to be reconstructed
    if role in _THREE_CHANNEL_ROLES:
        body = "RGB"
    elif body == "RGB" and _is_grey(image, _GREY_TOLERANCE if role in _SCALAR_ROLES else 0):
        body = "G"  # which YCbCr keeps best

    if role == "opacity" and alpha and len(body) == 1:
        grey = image.pixels[..., image.letters.index(body)]
        if np.ptp(grey) == 0 or np.array_equal(grey, image.pixels[..., -1]):
            body = ""  # The mask was saved as alpha.
    return body + alpha


def _is_grey(image: Image, tolerance: float) -> bool:
    red, green, blue = (image.pixels[..., channel] for channel in range(3))
    spread = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    return bool(spread.max() <= tolerance * white(image.pixels))


def _without_packed_duplicates(picks: Sequence[_Pick], reader: Reader) -> list[_Pick]:
    """Where a packed map repeats other maps, keep only what it adds, as single maps."""
    kept = [pick for pick in picks if pick.name not in PACKED]
    held = {pick.name for pick in kept}
    for packed in (pick for name in PACKED for pick in picks if pick.name == name):
        meanings = (*PACKED[packed.name], f"{packed.name}.a")
        singles = [
            _Pick(meaning, packed.path, letter)
            for meaning, letter in zip(meanings, packed.letters, strict=False)
            if meaning
        ]
        repeated = ", ".join(single.name for single in singles if single.name in held)
        if not repeated:
            kept.append(packed)
            held.update(single.name for single in singles)
            continue
        added = [pick for pick in singles if pick.name not in held and not _is_blank(pick, reader)]
        kept += added
        held.update(single.name for single in added)
        extent = "part of " if added else ""
        reader.notes.append(f"skipped {extent}{packed.path.name}: other maps hold its {repeated}")
    return kept


def _is_blank(pick: _Pick, reader: Reader) -> bool:
    pixels = reader.select(reader.read(pick.path), pick.letters).pixels
    return pick.name in _BLANK and bool((pixels == _BLANK[pick.name] * white(pixels)).all())
