"""A material's images, stacked into one array of texels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from lightkiln import previews
from lightkiln.images import MAX_SIDE

MAX_CHANNELS = 16
MAX_SIZE = MAX_SIDE
MAX_MAP_CHANNELS = 4
HALF_MAX = 65504  # float16's largest value, and so a texel's
LIGHT_MAPS = ("color", "emissive")  # the names of those that hold light, and not data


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

    def __repr__(self) -> str:
        return previews.summary(
            self, {"level": self.level, "first": self.first, "pixels": self.pixels}
        )


@dataclass(frozen=True)
class Material:
    """The maps of one surface, at one size and in one type."""

    texels: NDArray[Any]  # [H, W, C], C-contiguous: uint8, uint16 or float32
    channels: tuple[str, ...]  # "color.r", ..., "normal.x", ..., "roughness"
    maps: tuple[Map, ...]  # in channel order; a channel in none of them is unused, and holds 0
    alpha_channel: int | None  # the mask
    notes: tuple[str, ...]  # files skipped, maps renamed or resampled, values clamped
    mips: tuple[SuppliedMip, ...] = ()
    channel_weights: tuple[float, ...] | None = None  # in the loss, from a manifest

    def __repr__(self) -> str:
        height, width, count = self.texels.shape
        names = previews.printable(", ".join(entry.name for entry in self.maps))
        return f"<Material: {width}x{height}, {count} channels of {self.texels.dtype}: {names}>"

    def _repr_html_(self) -> str:
        from lightkiln.textures.preview import map_thumbnails  # which imports this module

        texels = previews.sampled(self.texels)
        thumbnails = map_thumbnails(texels, self.maps, self.texels.dtype)
        return previews.card(self, thumbnails, self.describe())

    def describe(self) -> str:
        """Which file was taken for what, one line per map, then the notes."""
        width = max((len(entry.name) for entry in self.maps), default=0)
        lines = []
        for entry in self.maps:
            last = entry.first + entry.count - 1
            place = f"channel {last}" if entry.count == 1 else f"channels {entry.first}-{last}"
            encoding = "sRGB" if entry.srgb else "linear"
            remarks = "; ".join(self._remarks(entry))
            line = f"{entry.name:{width}}  {place:14}  {encoding:6}  {entry.source}"
            lines.append(f"{line}  ({remarks})" if remarks else line)
        return "\n".join([*lines, *self.notes])

    def _remarks(self, entry: Map) -> Iterator[str]:
        span = range(entry.first, entry.first + entry.count)
        if self.alpha_channel in span:
            yield f"mask in channel {self.alpha_channel}"
        if levels := sorted(mip.level for mip in self.mips if mip.first == entry.first):
            is_run = len(levels) == levels[-1] - levels[0] + 1 > 1
            yield "mips " + (f"{levels[0]}-{levels[-1]}" if is_run else ", ".join(map(str, levels)))
        weights = [f"{weight:g}" for weight in (self.channel_weights or ())[span.start : span.stop]]
        if set(weights) - {"1"}:
            yield "weight " + (weights[0] if len(set(weights)) == 1 else ", ".join(weights))
        if entry.bc_format:
            yield entry.bc_format
