"""A material's images, stacked into one array of texels."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.images import MAX_SIDE, read_image, resize_image
from lightkiln.textures import naming

MAX_CHANNELS = 16
MAX_SIZE = MAX_SIDE
MAX_MAP_CHANNELS = 4

# What R, G and B hold in a packed map. glTF leaves metallicRoughness's red undefined.
_PACKED = {
    "orm": ("occlusion", "roughness", "metalness"),
    "metallic_roughness": (None, "roughness", "metalness"),
}
# What a packed channel is filled with when the material has no such map.
_BLANK = {"occlusion": 1, "metalness": 0}
_SRGB_ROLES = {"color", "emissive"}
_THREE_CHANNEL_ROLES = {"color", "normal", *_PACKED}
_SCALAR_ROLES = {"occlusion", "roughness", "glossiness", "metalness", "height", "bump", "opacity"}
# Rounding in a lossy format's YCbCr can tint grey by a level or two.
_GREY_TOLERANCE = 2 / 255


@dataclass(frozen=True)
class Map:
    """One source image's run of channels."""

    name: str  # unique within the material: a role such as "color", or made from the file's name
    first: int  # first channel
    count: int  # 1 to 4
    srgb: bool = False  # whether the values, alpha aside, are sRGB-encoded
    source: str = ""  # the file's name, without its folder
    bc_format: str = ""  # the block format that a manifest asks for, "BC1" to "BC7"


@dataclass(frozen=True)
class SuppliedMip:
    """One map's image of a level past 0, which replaces the generated one."""

    level: int
    first: int  # first channel
    pixels: NDArray[Any]  # [max(1, H >> level), max(1, W >> level), count], in the texels' type


@dataclass(frozen=True)
class Material:
    """The maps of one surface, at one size and in one type."""

    texels: NDArray[Any]  # [H, W, C], C-contiguous: uint8, uint16 or float32
    channels: tuple[str, ...]  # "color.r", ..., "normal.x", ..., "roughness"
    maps: tuple[Map, ...]
    alpha_channel: int | None  # the opacity map, or else the colour map's alpha
    notes: tuple[str, ...]  # files skipped and maps resampled
    mips: tuple[SuppliedMip, ...] = ()
    channel_weights: tuple[float, ...] | None = None  # in the loss, from a manifest

    def describe(self) -> str:
        """Which file was taken for what, one line per map, then the notes."""
        width = max((len(entry.name) for entry in self.maps), default=0)
        lines = []
        for entry in self.maps:
            span = range(entry.first, entry.first + entry.count)
            place = f"channel {span[0]}" if entry.count == 1 else f"channels {span[0]}-{span[-1]}"
            encoding = "sRGB" if entry.srgb else "linear"
            mask = f"  (mask in channel {self.alpha_channel})" if self.alpha_channel in span else ""
            lines.append(f"{entry.name:{width}}  {place:14}  {encoding:6}  {entry.source}{mask}")
        return "\n".join([*lines, *self.notes])


@dataclass(frozen=True)
class _Layer:
    """A map before stacking, still at its own size and in its own type."""

    name: str
    path: Path
    pixels: NDArray[Any]  # [H, W, C]


def load_material(path: str | os.PathLike[str]) -> Material:
    """Load a folder of maps, or one image. docs/materials.md has the naming rules.

    Raises OSError if `path` cannot be opened, and ValueError if it holds no material, several,
    a damaged image, or more than `MAX_CHANNELS` channels. Warns of each map it resamples.
    """
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"cannot load {path}: no such file or folder")
    if path.is_dir():
        layers, notes = _read_folder(path)
    elif path.suffix.lower() in (".json", ".gltf", ".glb"):
        raise ValueError(
            f"cannot load {path}: manifests and glTF files are not supported; "
            "pass the folder of images instead"
        )
    else:
        layers, notes = _read_layers({naming.name_of_map(path): path}), []

    maps = _lay_out(layers)
    count = sum(entry.count for entry in maps)
    if count > MAX_CHANNELS:
        files = ", ".join(f"{entry.source} ({entry.count})" for entry in maps)
        raise ValueError(f"{path} has {count} channels, and the limit is {MAX_CHANNELS}: {files}")

    texels, resamplings = _stack(layers, maps)
    for note in resamplings:
        warnings.warn(note, stacklevel=2)
    return Material(
        texels=texels,
        channels=tuple(name for entry in maps for name in _channel_names(entry)),
        maps=maps,
        alpha_channel=_alpha_channel(maps),
        notes=(*notes, *resamplings),
    )


def _read_folder(folder: Path) -> tuple[list[_Layer], list[str]]:
    entries = sorted(folder.iterdir())
    reasons = {entry: naming.reason_to_skip(entry) for entry in entries}
    images = [entry for entry in entries if reasons[entry] is None]
    notes = [f"skipped {entry.name}: {reason}" for entry, reason in reasons.items() if reason]
    if exported := _read_exported(images):
        return exported, notes

    chosen, passed_over = naming.choose_maps(images)
    if not chosen:
        contents = f"it holds only {naming.list_names(entries)}" if entries else "it is empty"
        raise ValueError(f"no texture maps in {folder}: {contents}")
    if len(chosen) > MAX_CHANNELS:  # Spares decoding a whole folder of photographs.
        raise ValueError(
            f"{folder} has at least {len(chosen)} channels, and the limit is {MAX_CHANNELS}: "
            f"{naming.list_names(chosen.values())}"
        )
    layers, duplicates = _without_packed_duplicates(_read_layers(chosen))
    layers.sort(key=lambda layer: naming.channel_order(layer.name))
    return layers, notes + passed_over + duplicates


def _read_exported(images: Sequence[Path]) -> list[_Layer] | None:
    """The layers exactly as stored, if `images` are one whole export of `save_maps`."""
    layers: list[_Layer] = []
    next_channel = 0
    for path in images:
        match naming.parse_exported(path):
            case (first, name) if first == next_channel and all(name != x.name for x in layers):
                layers.append(_Layer(name, path, _read_map(path)))
                next_channel += layers[-1].pixels.shape[2]
            case _:
                return None
    return layers


def _read_layers(chosen: dict[str, Path]) -> list[_Layer]:
    layers = []
    for name, path in chosen.items():
        pixels = _read_map(path)
        is_lone_picture = len(chosen) == 1 and name not in naming.ROLES and pixels.shape[2] >= 3
        role = "color" if is_lone_picture else name
        layers.append(_Layer(role, path, _meaningful_channels(role, pixels)))
    return layers


def _read_map(path: Path) -> NDArray[Any]:
    pixels = read_image(path)
    if pixels.shape[2] > MAX_MAP_CHANNELS:
        raise ValueError(
            f"{path} has {pixels.shape[2]} channels, and the limit for one image is "
            f"{MAX_MAP_CHANNELS}"
        )
    if pixels.dtype == np.float32 and not np.isfinite(pixels).all():
        raise ValueError(f"{path} holds NaN or infinite values")
    return pixels


def _white(dtype: np.dtype[Any]) -> int:
    return 1 if dtype == np.float32 else int(np.iinfo(dtype).max)


def _meaningful_channels(role: str, pixels: NDArray[Any]) -> NDArray[Any]:
    """Drop the channels that only the file format called for; restore those it left out."""
    count = pixels.shape[2]
    has_alpha = count in (2, 4)
    body = list(range(count - has_alpha))
    alpha = [count - 1] if has_alpha and (pixels[..., -1] != _white(pixels.dtype)).any() else []

    if role == "normal" and count == 2 and alpha:
        return pixels  # X and Y, with Z left to be reconstructed
    if role in _THREE_CHANNEL_ROLES:
        body = body if len(body) == 3 else body * 3
    elif len(body) == 3 and _is_grey(pixels, _GREY_TOLERANCE if role in _SCALAR_ROLES else 0):
        body = [1]  # green, which YCbCr keeps best

    if role == "opacity" and alpha and len(body) == 1:
        grey = pixels[..., body[0]]
        if np.ptp(grey) == 0 or np.array_equal(grey, pixels[..., -1]):
            body = []  # The mask was saved as alpha.
    kept = body + alpha
    return pixels if kept == list(range(count)) else pixels[..., kept]


def _is_grey(pixels: NDArray[Any], tolerance: float) -> bool:
    red, green, blue = (pixels[..., channel] for channel in range(3))
    spread = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    return bool(spread.max() <= tolerance * _white(pixels.dtype))


def _without_packed_duplicates(layers: Sequence[_Layer]) -> tuple[list[_Layer], list[str]]:
    """Where a packed map repeats other maps, keep only what it adds, as single maps."""
    kept = [layer for layer in layers if layer.name not in _PACKED]
    held = {layer.name for layer in kept}
    notes = []
    for packed in (layer for name in _PACKED for layer in layers if layer.name == name):
        meanings = dict(enumerate((*_PACKED[packed.name], f"{packed.name}.a")))
        singles = [
            _Layer(meaning, packed.path, packed.pixels[..., channel : channel + 1])
            for channel in range(packed.pixels.shape[2])
            if (meaning := meanings[channel])
        ]
        repeated = ", ".join(single.name for single in singles if single.name in held)
        if not repeated:
            kept.append(packed)
            held.update(single.name for single in singles)
            continue
        added = [single for single in singles if single.name not in held and not _is_blank(single)]
        kept += added
        held.update(single.name for single in added)
        extent = "part of " if added else ""
        notes.append(f"skipped {extent}{packed.path.name}: other maps hold its {repeated}")
    return kept, notes


def _is_blank(layer: _Layer) -> bool:
    white = _white(layer.pixels.dtype)
    return layer.name in _BLANK and bool((layer.pixels == _BLANK[layer.name] * white).all())


def _lay_out(layers: Sequence[_Layer]) -> tuple[Map, ...]:
    maps = []
    first = 0
    for layer in layers:
        count = layer.pixels.shape[2]
        srgb = layer.name in _SRGB_ROLES and layer.pixels.dtype != np.float32
        maps.append(Map(layer.name, first, count, srgb, layer.path.name))
        first += count
    return tuple(maps)


def _stack(layers: Sequence[_Layer], maps: Sequence[Map]) -> tuple[NDArray[Any], list[str]]:
    """The layers at the largest size and in the widest type, and a note per resampling."""
    height = max(layer.pixels.shape[0] for layer in layers)
    width = max(layer.pixels.shape[1] for layer in layers)
    dtype = np.result_type(*(layer.pixels.dtype for layer in layers))
    texels = np.empty((height, width, sum(entry.count for entry in maps)), dtype)
    notes = []
    for layer, entry in zip(layers, maps, strict=True):
        pixels = _widen(layer.pixels, dtype)
        if pixels.shape[:2] != (height, width):
            notes.append(
                f"resampled {entry.source} from {pixels.shape[1]}x{pixels.shape[0]} "
                f"to {width}x{height}"
            )
            pixels = resize_image(pixels, (width, height))
        texels[..., entry.first : entry.first + entry.count] = pixels
    return texels, notes


def _widen(pixels: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if pixels.dtype == dtype:
        return pixels
    wide = pixels.astype(dtype)
    if dtype == np.uint16:
        wide *= 257
    else:
        wide /= _white(pixels.dtype)
    return wide


def _channel_names(entry: Map) -> list[str]:
    if entry.count == 1:
        return [entry.name]
    image_letters = "ya" if entry.count == 2 else "rgba"
    letters = "xyzw" if entry.name == "normal" else image_letters
    names = [f"{entry.name}.{letter}" for letter in letters[: entry.count]]
    if entry.name in _PACKED and entry.count >= 3:
        names[:3] = [meaning or names[i] for i, meaning in enumerate(_PACKED[entry.name])]
    return names


def _alpha_channel(maps: Sequence[Map]) -> int | None:
    by_name = {entry.name: entry for entry in maps}
    if "opacity" in by_name:
        return by_name["opacity"].first
    if "color" in by_name and by_name["color"].count == 4:
        return by_name["color"].first + 3
    return None
