"""Materials that a JSON manifest of the RTXNTC SDK describes. docs/materials.md has its fields."""

import difflib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from lightkiln.arguments import LARGEST
from lightkiln.textures import naming
from lightkiln.textures.documents import JsonObject, blaming, is_whole, locate, parse_json, shown
from lightkiln.textures.layers import Layer, Offer, channel_names, stack
from lightkiln.textures.layout import MAX_LEVELS
from lightkiln.textures.material import MAX_CHANNELS, MAX_SIZE, Material
from lightkiln.textures.plain_names import distinct_plain_names
from lightkiln.textures.reader import Image, Reader

_ROLE_OF_LABEL = {
    "albedo": "color",
    **dict.fromkeys(("alpha", "mask", "alphamask"), "opacity"),
    **dict.fromkeys(("displ", "displacement"), "height"),
    **dict.fromkeys(("emissive", "emission"), "emissive"),
    **dict.fromkeys(("metalness", "metallic"), "metalness"),
    **dict.fromkeys(("occlusion", "ao"), "occlusion"),
    "specularcolor": "specular",
    **{role: role for role in ("glossiness", "normal", "roughness", "transmission")},
}
_UDIM_MARK = re.compile("<UDIM>", re.IGNORECASE)

_Rule = tuple[Callable[[Any], object], str]  # a test, and what it asks for in words


def _whole(least: int, most: int) -> _Rule:
    return lambda value: is_whole(value, least, most), f"a whole number from {least} to {most}"


def _text(pattern: str, wanted: str) -> _Rule:
    return lambda value: isinstance(value, str) and re.fullmatch(f"(?ais){pattern}", value), wanted


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) and value else [value]


def _are_weights(value: Any) -> bool:
    return all(type(weight) in (int, float) and 0 <= weight <= LARGEST for weight in _listed(value))


_FLAG: _Rule = (lambda value: isinstance(value, bool), "true or false")
_RUN = _text("R|G|B|A|RG|GB|BA|RGB|GBA|RGBA", 'a run of RGBA such as "RGB" or "A"')
_ROOT_FIELDS: dict[str, _Rule] = {
    "textures": (lambda value: isinstance(value, list) and value, "a list of one entry or more"),
    "width": _whole(1, MAX_SIZE),
    "height": _whole(1, MAX_SIZE),
}
_ENTRY_FIELDS: dict[str, _Rule] = {
    "fileName": _text(".+", "a path"),
    "name": _text(".*", "a string"),
    "isSRGB": _FLAG,
    "verticalFlip": _FLAG,
    "channelSwizzle": _text("[RGBA]{1,4}", "1 to 4 letters of RGBA"),
    "firstChannel": _whole(0, MAX_CHANNELS - 1),
    "mipLevel": _whole(0, MAX_LEVELS - 1),
    "lossFunctionScale": (_are_weights, "a number that is not negative, or one per channel"),
    "bcFormat": _text("BC[1-7]|BC6H|none", '"BC1" to "BC7" or "none"'),
    "semantics": (lambda value: isinstance(value, dict), 'an object such as {"Albedo": "RGB"}'),
}


@dataclass(frozen=True)
class _Entry:
    place: str  # what messages call it
    fields: Mapping[str, Any]
    name: str
    level: int
    swizzle: str
    files: Mapping[str, Path]  # by UDIM tile, or under "" for every tile

    def file(self, tile: str) -> Path | None:
        return self.files.get(tile) or self.files.get("")


def open_manifest(path: Path) -> list[Offer]:
    data = path.read_bytes()
    with blaming(f"cannot load {path}"):
        root = parse_json(data)
        _check_fields(root, _ROOT_FIELDS, required="textures")
        entries = [_entry(path.parent, *numbered) for numbered in enumerate(root["textures"])]
        maps = _group_levels(entries)

    def load(tile: str, reader: Reader) -> Material:
        with blaming(f"cannot load {f'tile {tile} of ' if tile else ''}{path}"):
            size = int(root.get("width", 0)), int(root.get("height", 0))
            return stack(_layers(maps, tile, reader), reader, "it", *size)

    tiles = sorted({tile for base, *_ in maps for tile in base.files if tile})
    return [(tile or path.stem, partial(load, tile)) for tile in tiles or [""]]


def _check_fields(fields: Any, rules: Mapping[str, _Rule], required: str = "") -> None:
    if not isinstance(fields, JsonObject):
        raise ValueError(f'it must be an object with a "{required}", got {shown(fields)}')
    if fields.repeated:
        raise ValueError(f"{shown(fields.repeated[0])} is given twice")
    for key, value in fields.items():
        if key not in rules:
            raise ValueError(f"unknown field {shown(key)}; {_suggestion(key, rules)}")
        test, wanted = rules[key]
        if not test(value):
            raise ValueError(f"{key} must be {wanted}, got {shown(value)}")
    if required and required not in fields:
        raise ValueError(f'"{required}" is missing')


def _suggestion(key: str, known: Collection[str]) -> str:
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(key.lower(), by_lower, n=1)
    return f'did you mean "{by_lower[nearest[0]]}"?' if nearest else f"use {', '.join(known)}"


def _entry(folder: Path, index: int, fields: Any) -> _Entry:
    file_name = fields.get("fileName") if isinstance(fields, dict) else None
    place = f"textures[{index}]" + (f" ({shown(file_name)})" if isinstance(file_name, str) else "")
    with blaming(place):
        _check_fields(fields, _ENTRY_FIELDS, required="fileName")
        if "semantics" in fields:
            labels = JsonObject([(key.lower(), run) for key, run in fields["semantics"].items()])
            labels.repeated += fields["semantics"].repeated
            with blaming("semantics"):
                _check_fields(labels, dict.fromkeys(_ROLE_OF_LABEL, _RUN))
        reference = PurePosixPath(fields["fileName"].replace("\\", "/"))
        files = _find_files(folder, reference)
    name = fields.get("name") or re.sub("(?i)[._-]?<UDIM>", "", reference.stem)
    level, swizzle = int(fields.get("mipLevel", 0)), fields.get("channelSwizzle", "").upper()
    return _Entry(place, fields, name, level, swizzle, files)


def _find_files(folder: Path, reference: PurePosixPath) -> dict[str, Path]:
    before, *after = _UDIM_MARK.split(reference.name, maxsplit=1)
    if not after:
        return {"": locate(folder, str(reference))}
    folder = locate(folder, str(reference.parent))
    pattern = re.compile(f"{re.escape(before)}({naming.UDIM}){re.escape(after[0])}", re.IGNORECASE)
    tiles = {match[1] for path in folder.iterdir() if (match := pattern.fullmatch(path.name))}
    if not tiles:
        raise ValueError(f"no file in {folder} matches it with a tile from 1001 to 1999")
    return {tile: locate(folder, before + tile + after[0]) for tile in tiles}


def _group_levels(entries: Sequence[_Entry]) -> list[list[_Entry]]:
    """For each map, its entry of level 0 and then those of its mips."""
    maps = [[entry] for entry in entries if entry.level == 0]
    if len(maps) > MAX_CHANNELS:
        raise ValueError(f"{maps[MAX_CHANNELS][0].place}: the limit is {MAX_CHANNELS} channels")
    for mip in (entry for entry in entries if entry.level):
        owners = [levels for levels in maps if levels[0].name == mip.name]
        if not owners:
            raise ValueError(
                f"{mip.place}: no entry named {shown(mip.name)} has mipLevel 0; "
                'give a mip the "name" of its map'
            )
        if len(owners) > 1:  # A packed file may be listed once for each swizzle.
            owners = [levels for levels in owners if levels[0].swizzle == mip.swizzle]
        if len(owners) != 1:
            raise ValueError(f"{mip.place}: several maps are named {shown(mip.name)}; rename them")
        for other in owners[0]:
            if other.level == mip.level:
                raise ValueError(f"{mip.place}: {other.place} is level {mip.level} already")
        owners[0].append(mip)
    return maps


def _layers(maps: Sequence[Sequence[_Entry]], tile: str, reader: Reader) -> list[Layer]:
    names = distinct_plain_names([levels[0].name for levels in maps])
    found: list[tuple[_Entry, Layer]] = []
    for name, (base, *mips) in zip(names, maps, strict=True):
        if (file := base.file(tile)) is None:
            reader.notes.append(f"skipped {base.place}: it has no tile {tile}")
            continue
        if name != base.name:
            reader.notes.append(f"renamed the map {shown(base.name)} to {shown(name)}")
        with blaming(base.place):
            layer = _layer(name, base, _image(base, file, base.swizzle, reader))
            masked = [entry.place for entry, other in found if other.mask is not None]
            if masked and layer.mask is not None:
                raise ValueError(f"a material has one mask, and {masked[0]} holds it")
        levels = {
            mip.level: _mip(mip, mip_file, base, layer, reader)
            for mip in mips
            if (mip_file := mip.file(tile))
        }
        found.append((base, replace(layer, mips=levels)))
    return _placed(found)


def _image(entry: _Entry, file: Path, swizzle: str, reader: Reader) -> Image:
    image = reader.read(file)
    image = reader.select(image, swizzle or image.letters)
    return replace(image, pixels=image.pixels[::-1]) if entry.fields.get("verticalFlip") else image


def _mip(entry: _Entry, file: Path, base: _Entry, layer: Layer, reader: Reader) -> Image:
    with blaming(entry.place):
        for key in ("isSRGB", "firstChannel"):
            if key in entry.fields and entry.fields[key] != base.fields.get(key, entry.fields[key]):
                raise ValueError(f"its {key} differs from that of {base.place}")
        fits = len(reader.read(file).letters) == layer.count
        image = _image(entry, file, entry.swizzle or ("" if fits else base.swizzle), reader)
        if len(image.letters) != layer.count:
            raise ValueError(
                f"it has {len(image.letters)} channels and {base.place} has {layer.count}; "
                "give both a channelSwizzle"
            )
    return replace(image, source=entry.place)


def _layer(name: str, entry: _Entry, image: Image) -> Layer:
    fields, count = entry.fields, len(image.letters)
    weights = [float(weight) for weight in _listed(fields.get("lossFunctionScale", 1))]
    if len(weights) not in (1, count):
        raise ValueError(f"lossFunctionScale has {len(weights)} numbers for {count} channels")

    channels, masks = channel_names(name, count), set[int]()
    # Longest first, so that the alpha of an "Albedo" that spans RGBA can be named too.
    for label, run in sorted(fields.get("semantics", {}).items(), key=lambda item: -len(item[1])):
        is_alpha_of_grey = run.upper() == "A" and image.letters == "RA"
        start = 1 if is_alpha_of_grey else "RGBA".index(run.upper())
        if start + len(run) > count:
            raise ValueError(
                f'semantics: {label} is "{run}", but the map has only "{"RGBA"[:count]}" '
                "(channels are lettered anew after channelSwizzle)"
            )
        role = _ROLE_OF_LABEL[label.lower()]
        channels[start : start + len(run)] = channel_names(role, len(run))
        if role == "opacity":
            masks.update(range(start, start + len(run)))
    if len(masks) > 1:
        raise ValueError(f"semantics: the mask must be one channel, got {len(masks)}")

    return Layer(
        name,
        image,
        srgb=fields.get("isSRGB", False),
        first=int(fields["firstChannel"]) if "firstChannel" in fields else None,
        mask=min(masks, default=None),
        channels=channels,
        weights=weights * (count // len(weights)),
        bc_format=fields.get("bcFormat", "").upper().replace("NONE", "").removesuffix("H"),
    )


def _placed(found: Sequence[tuple[_Entry, Layer]]) -> list[Layer]:
    """In channel order: each where it asks to be, then the others in the first free run."""
    owners = [""] * MAX_CHANNELS
    placed = {}
    for entry, layer in sorted(found, key=lambda pair: pair[1].first is None):
        starts = range(MAX_CHANNELS - layer.count + 1)
        free = [start for start in starts if not any(owners[start : start + layer.count])]
        first = min(free, default=-1) if layer.first is None else layer.first
        if first not in starts:
            room = "in any free run" if layer.first is None else f"from channel {first} on"
            raise ValueError(
                f"{entry.place}: its {layer.count} channels do not fit {room}; "
                f"the limit is {MAX_CHANNELS} in all"
            )
        if first not in free:
            clash = next(channel for channel in range(first, MAX_CHANNELS) if owners[channel])
            raise ValueError(f"{entry.place}: it overlaps {owners[clash]} in channel {clash}")
        owners[first : first + layer.count] = [entry.place] * layer.count
        placed[first] = replace(layer, first=first)
    return [placed[first] for first in sorted(placed)]
