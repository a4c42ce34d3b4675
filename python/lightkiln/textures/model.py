"""Everything that a compressed texture consists of, on the host."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.textures.layout import NEURONS, TAP_ROW, TEXEL_DTYPES, WIDTH, Features, Layout
from lightkiln.textures.material import MAX_MAP_CHANNELS, Map, Material
from lightkiln.textures.quantization import WEIGHT_DTYPES, WeightFormat


def channel_bits(channels: Iterable[int]) -> int:
    return sum([1 << channel for channel in set(channels)])


@dataclass(frozen=True)
class Labels:
    """What the channels mean."""

    channels: tuple[str, ...]
    maps: tuple[Map, ...]
    alpha_channel: int | None = None

    @classmethod
    def numbered(cls, count: int, alpha_channel: int | None = None) -> "Labels":
        """For a bare array: one map if it fits an image, or else a map per three channels."""
        run = count if count <= MAX_MAP_CHANNELS else 3
        maps = (Map(f"map{at // run}", at, min(run, count - at)) for at in range(0, count, run))
        return cls(tuple(f"channel{c}" for c in range(count)), tuple(maps), alpha_channel)

    @classmethod
    def from_fields(cls, entries: dict[str, Any]) -> "Labels":
        """The inverse of `dataclasses.asdict`."""
        maps = tuple(Map(**entry) for entry in entries["maps"])
        return cls(tuple(entries["channels"]), maps, entries["alpha_channel"])

    @classmethod
    def of(cls, material: Material) -> "Labels":
        return cls(material.channels, material.maps, material.alpha_channel)

    @property
    def used_channels(self) -> tuple[int, ...]:
        """Those in a map. A manifest may leave gaps."""
        return tuple(entry.first + at for entry in self.maps for at in range(entry.count))

    @property
    def srgb_channels(self) -> tuple[int, ...]:
        """Those of sRGB maps, but for the mask and for the last of two or four."""
        encoded = (
            entry.first + at
            for entry in self.maps
            for at in range(entry.count - (entry.count % 2 == 0) if entry.srgb else 0)
        )
        return tuple(channel for channel in encoded if channel != self.alpha_channel)

    def check(self, count: int) -> None:
        if len(self.channels) != count or not all(isinstance(name, str) for name in self.channels):
            raise ValueError(f"channels must be {count} names, got {self.channels}")
        for entry in self.maps:
            kinds = tuple(map(type, astuple(entry)))
            if kinds != (str, int, int, bool, str, str) or not 1 <= entry.count <= MAX_MAP_CHANNELS:
                raise ValueError(f"a map is malformed: {entry}")
        covered = sorted(self.used_channels)
        if not covered or covered != sorted(set(covered) & set(range(count))):
            raise ValueError(f"maps must lie apart within {count} channels, got {covered}")
        alpha = self.alpha_channel
        if alpha is not None and not (type(alpha) is int and 0 <= alpha < count):
            raise ValueError(f"alpha_channel must be from 0 to {count - 1}, got {alpha!r}")


@dataclass(frozen=True, eq=False)
class Model:
    """The tensors of docs/file-formats.md, checked against one another."""

    layout: Layout
    dtype: np.dtype[Any]  # of the source's texels
    labels: Labels
    hdr: tuple[int, ...]  # the channels that pass through the HDR curve
    latents: NDArray[np.uint8] = field(repr=False)
    taps: NDArray[np.float16] = field(repr=False)  # level 0's
    mip_taps: NDArray[np.int8] = field(repr=False)
    mip_offsets: NDArray[np.int8] = field(repr=False)
    mip_scales: NDArray[np.float32] = field(repr=False)  # of those two
    weights: NDArray[Any] = field(repr=False)  # int8, float16, or uint8 holding FP8
    weight_scales: NDArray[np.float32] = field(repr=False)
    biases: NDArray[np.float32] = field(repr=False)
    ranges: NDArray[np.float32] = field(repr=False)

    def __post_init__(self) -> None:
        shape = self.layout
        if self.dtype not in TEXEL_DTYPES:
            raise ValueError(f"dtype must be uint8, uint16, float16 or float32, got {self.dtype}")
        self.labels.check(shape.channels)
        linear = set(range(shape.channels)) - set(self.labels.srgb_channels)
        if not all(type(channel) is int and channel in linear for channel in self.hdr):
            raise ValueError(f"hdr must list channels that are not sRGB, got {self.hdr}")
        self._expect("latents", [np.uint8], (shape.code_bytes,))
        self._expect("taps", [np.float16], (shape.cell**2, *TAP_ROW))
        self._expect("mip_taps", [np.int8], (shape.tap_rows - shape.cell**2, *TAP_ROW))
        self._expect("mip_offsets", [np.int8], (shape.levels - 1, WIDTH))
        self._expect("mip_scales", [np.float32], (2,))
        self._expect("weights", list(WEIGHT_DTYPES.values()), (NEURONS, WIDTH))
        self._expect("weight_scales", [np.float32], (NEURONS,))
        self._expect("biases", [np.float32], (NEURONS,))
        self._expect("ranges", [np.float32], (shape.channels, 4))

    def _expect(self, name: str, dtypes: Sequence[Any], shape: tuple[int, ...]) -> None:
        tensor = getattr(self, name)
        if tensor.dtype not in dtypes or tensor.shape != shape:
            wanted = " or ".join(np.dtype(dtype).name for dtype in dtypes)
            raise ValueError(
                f"{name} must be {wanted} {list(shape)}, got {tensor.dtype} {list(tensor.shape)}"
            )

    @property
    def size(self) -> tuple[int, int]:
        """(width, height)"""
        return self.layout.size

    @property
    def features(self) -> Features:
        """Of level 0's fine and coarse grid; then the fine one's bits, if under 4."""
        return self.layout.features[0]

    def __repr__(self) -> str:
        return (
            f"<Model: {self.size[0]}x{self.size[1]}, {self.layout.channels} channels, "
            f"{self.layout.latents:,} latents, {self.weight_format} weights>"
        )

    @property
    def weight_format(self) -> WeightFormat:
        return next(name for name, dtype in WEIGHT_DTYPES.items() if dtype == self.weights.dtype)

    def tensors(self) -> dict[str, NDArray[Any]]:
        """As they are stored."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self) if not entry.repr}

    def operands(self) -> dict[str, NDArray[Any]]:
        """As docs/texture-model.md has them, in the order that the kernels take."""
        return {
            "latents": self.latents,
            "taps": np.concatenate([self.taps, self.mip_taps * self.mip_scales[0]]),
            "offsets": self.mip_offsets * self.mip_scales[1],
            "weights": self.weights,
            "weight_scales": self.weight_scales,
            "biases": self.biases,
            "ranges": self.ranges,
        }
