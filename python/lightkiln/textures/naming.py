"""What each file in a material's folder is, judged by the names alone.

A name is read as words: the material's, then a role's spelling, then perhaps a number. Tags
such as "2K" and "JPG" may stand anywhere.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

# Roles in channel order. Of two spellings in one material, the earlier is taken.
_SPELLINGS = {
    "color": "basecolor basecolour albedo color colour col diffusecolor diffuse diff",
    "normal": "normalgl normalopengl normalogl norgl nrmgl normal normals nor norm nrm "
    "normaldx normaldirectx nordx nrmdx",
    "orm": "orm arm occlusionroughnessmetallic occlusionroughnessmetalness occlusionroughmetal "
    "aoroughnessmetallic aoroughmetal",
    "metallic_roughness": "metallicroughness metalnessroughness metalroughness metalrough "
    "roughnessmetallic",
    "occlusion": "ambientocclusion occlusion mixedao ao occ",
    "roughness": "roughness specularroughness rough",
    "glossiness": "glossiness gloss smoothness",
    "metalness": "metalness metallic metal",
    "specular": "specular specularcolor specularlevel spec",
    "height": "displacement height displ disp",
    "bump": "bump",
    "opacity": "opacity opacitymask alphamask alpha",
    "emissive": "emissive emission emissivecolor emissioncolor emit",
    "transmission": "transmission translucency translucent",
    "scattering": "scattering subsurface sss",
}
ROLES = tuple(_SPELLINGS)
_ROLE_OF = {spelling: role for role, line in _SPELLINGS.items() for spelling in line.split()}

# Of one map in two formats, the earlier is taken: lossless first, and integers before floats.
IMAGE_SUFFIXES = (
    *(".png", ".tif", ".tiff", ".tga", ".bmp", ".ppm", ".pgm"),
    *(".exr", ".pfm", ".hdr"),
    *(".jxl", ".jp2", ".webp", ".jpg", ".jpeg", ".dds"),
)

UDIM = "(?!1000)1[0-9]{3}"  # the pattern of a tile's number

# Before a role's spelling these make it another map: "coat_normal" is not the normal.
_QUALIFIERS = {
    *("anisotropy", "bent", "clearcoat", "coat", "detail", "rough"),
    *("scattering", "sheen", "subsurface", "transmission"),
}
_PREVIEW_WORDS = {"preview", "thumb", "thumbnail"}
_FILLER_WORDS = {"map", "tex", "texture", "srgb", "linear", "raw"}

_CAMEL_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_TAG = re.compile(r"\d+k|\d+x\d+|\d+bits?|jpe?g|png|exr|tiff?")
_WORD = re.compile(r"\d+(?:k|x\d+|bits?)(?![a-z])|\d+|[^\W\d_]+")
_TILED = re.compile(rf"(.+)([._])({UDIM})")
# Sides of images that lie in the range of tile numbers.
_SIZE_TAGS = {"1024", "1080", "1200", "1280", "1440", "1500", "1536", "1600", "1920"}
_MIP = re.compile(r"(.+)\.(\d\d?)")
_EXPORTED = re.compile(r"(\d\d)_(.+)")

_Words = tuple[str, ...]


@dataclass(frozen=True)
class _Reading:
    """One way to understand a file's name."""

    path: Path
    name: str  # a role, or an unrecognised map's own name
    material: _Words = ()
    spelling: str = ""
    numbers: _Words = ()  # after the role: a variant or a tile


def split_tiles(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """The images of each UDIM tile, with those that have no tile; empty unless there are several.

    A number after a dot is a tile. One after an underscore may be a size or a serial number, so
    it counts only in a folder where some map comes with several.
    """
    matches = {path: match for path in paths if (match := _TILED.fullmatch(path.stem))}
    numbers_of_map: dict[str, set[str]] = {}
    for match in matches.values():
        numbers_of_map.setdefault(match[1].casefold(), set()).add(match[3])
    tiles = {match[3] for match in matches.values() if match[2] == "."}
    series = [found for found in numbers_of_map.values() if len(found) > 1 and found - _SIZE_TAGS]
    if series:
        tiles.update(*series, {match[3] for match in matches.values()} - _SIZE_TAGS)
    tile_of = {path: match[3] for path, match in matches.items() if match[3] in tiles}
    if len(tiles) < 2:
        return {}
    return {tile: [p for p in paths if tile_of.get(p, tile) == tile] for tile in sorted(tiles)}


def choose_maps(paths: Iterable[Path], tile: str = "") -> tuple[dict[str, Path], list[str]]:
    """Pick one image for each map. Returns them by map name, and a note per file passed over.

    `tile` is read as no part of a name, and an image that bears it outranks one that does not.
    Raises ValueError if the images belong to several materials.
    """
    paths = sorted(paths)
    own = {
        path: path.with_stem(match[1])
        for path in paths
        if (match := _TILED.fullmatch(path.stem)) and match[3] == tile
    }
    files = {path: path for path in paths if path not in own} | {own[path]: path for path in own}
    rivals: dict[str, list[_Reading]] = {}
    notes = []
    for untiled in _read_together(sorted(files)):
        reading = replace(untiled, path=files[untiled.path])
        if reading.name == "preview":
            notes.append(f"skipped {reading.path.name}: a preview")
        else:
            rivals.setdefault(reading.name, []).append(reading)

    chosen = {}
    first_words: set[str] = set()
    for name, readings in rivals.items():
        if len({(reading.material, reading.numbers) for reading in readings}) > 1:
            raise ValueError(
                f"{paths[0].parent} holds {len(readings)} {name} maps "
                f"({list_names(reading.path for reading in readings)}): "
                "give each material a folder of its own"
            )
        best, *others = sorted(readings, key=lambda r: (r.path not in own, _preference(r)))
        chosen[name] = best.path
        first_words.update(best.material[:1] if name in ROLES else ())
        notes += [
            f"skipped {other.path.name}: {best.path.name} is the {name} map" for other in others
        ]
    if len(first_words) > 1:
        notes.append(
            f"took {list_names(chosen.values())} as one material, though their names differ"
        )
    return chosen, notes


def name_of_map(path: Path) -> str:
    """The role that a lone image's name gives it, or else a name made from the file's."""
    readings = _readings(path)
    return readings[0].name if readings else _own_name(_words(path))


def channel_order(name: str) -> tuple[int, str]:
    """Sort key for map names: the roles in their order, then the rest alphabetically."""
    return (ROLES.index(name) if name in ROLES else len(ROLES)), name


def exported_stem(first_channel: int, name: str) -> str:
    """The name, less its suffix, under which `save_maps` writes a map."""
    return f"{first_channel:02d}_{name}"


def parse_exported(path: Path) -> tuple[int, str] | None:
    """The first channel and map name in a file name of `exported_stem`'s form."""
    match = _EXPORTED.fullmatch(path.stem)
    return (int(match[1]), match[2]) if match else None


def parse_mip(path: Path) -> tuple[str, int] | None:
    """The map's stem and the level in a name such as "color.01.png"."""
    match = _MIP.fullmatch(path.stem)
    return (match[1], int(match[2])) if match else None


def reason_to_skip(path: Path) -> str | None:
    """Why a folder's entry cannot be a map, or None if it can."""
    if path.name.startswith("."):
        return "hidden"
    if path.is_dir():
        return "a folder"
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        return "not a supported image format"
    return None


def list_names(paths: Iterable[Path], limit: int = 20) -> str:
    """File names for a one-line message."""
    names = [path.name for path in paths]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def _tokens(path: Path) -> list[str]:
    return _WORD.findall(_CAMEL_BOUNDARY.sub("_", path.stem).lower())


def _words(path: Path) -> _Words:
    return tuple(token for token in _tokens(path) if not _TAG.fullmatch(token))


def _tags(path: Path) -> set[str]:
    return {token for token in _tokens(path) if _TAG.fullmatch(token)}


def _own_name(words: _Words) -> str:
    return "_".join(words) or "map"


def _readings(path: Path) -> list[_Reading]:
    """Each way to split a name into material and map, likeliest first; none if no role fits."""
    words = _words(path)
    end = len(words)
    while end and (words[end - 1].isdecimal() or words[end - 1] in _FILLER_WORDS):
        end -= 1
    numbers = tuple(word for word in words[end:] if word.isdecimal())

    plain, qualified = [], []
    for start in range(end):
        spelling = "".join(words[start:end]).replace("map", "")
        if spelling not in _ROLE_OF:
            continue
        plain.append(_Reading(path, _ROLE_OF[spelling], words[:start], spelling, numbers))
        if start and words[start - 1] in _QUALIFIERS:
            name = _own_name(words[start - 1 : end])
            qualified.append(_Reading(path, name, words[: start - 1], numbers=numbers))
    return plain + qualified


def _read_together(paths: Sequence[Path]) -> list[_Reading]:
    """Read each name in the light of the others.

    "rusty_metal_rough" is a roughness map beside "rusty_metal_diff" and a packed map beside
    "rusty_diff", so the split whose material the most files share wins.
    """
    options = {path: _readings(path) for path in paths}
    votes = Counter(
        material for path in paths for material in {reading.material for reading in options[path]}
    )
    best = {
        path: max(readings, key=lambda reading: votes[reading.material])
        for path, readings in options.items()
        if readings
    }
    materials = Counter(reading.material for reading in best.values())

    def bears_only_the_material(path: Path) -> bool:
        # "Metal032.png" reads as a metalness map, but of a material that no other file has.
        siblings = materials[best[path].material] - 1 if path in best else 0
        return bool(_words(path)) and materials[_words(path)] > siblings

    bare = [path for path in paths if bears_only_the_material(path)]
    readings = [reading for path, reading in best.items() if path not in bare]
    has_color = any(reading.name == "color" for reading in readings)
    tags_of_maps = [_tags(reading.path) for reading in readings]
    for path in bare:
        # "brick.png" beside "brick_normal.png" is the colour. A preview lacks the maps' tags.
        is_color = not has_color and _tags(path) in tags_of_maps
        readings.append(_Reading(path, "color" if is_color else "preview", _words(path)))

    material = max(materials, key=materials.__getitem__, default=())
    readings += [
        _read_unrecognised(path, material)
        for path in paths
        if path not in best and path not in bare
    ]
    return readings


def _read_unrecognised(path: Path, material: _Words) -> _Reading:
    words = _words(path)
    if words[: len(material)] != material:
        material = ()
    own = words[len(material) :]
    return _Reading(path, "preview" if _PREVIEW_WORDS & set(own) else _own_name(own), material)


def _preference(reading: _Reading) -> tuple[int, int, int]:
    """Sort key among files that hold one map: by spelling, then resolution tag, then format."""
    spellings = [*_ROLE_OF, ""]
    resolutions = [int(tag[:-1]) for tag in _tags(reading.path) if tag.endswith("k")]
    return (
        spellings.index(reading.spelling),
        -max(resolutions, default=0),
        IMAGE_SUFFIXES.index(reading.path.suffix.lower()),
    )
