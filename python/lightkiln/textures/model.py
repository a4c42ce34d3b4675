"""Everything that a compressed texture consists of, on the host."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.textures import layout
from lightkiln.textures.material import MAX_CHANNELS, MAX_MAP_CHANNELS, MAX_SIZE, Map
from lightkiln.textures.quantization import WEIGHT_DTYPES, WeightFormat

TENSOR_NAMES = ("fine", "coarse", "taps", "weights", "weight_scales", "biases", "ranges")


@dataclass(frozen=True)
class Labels:
    """What the channels mean. Decoding does not depend on it."""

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
    def from_fields(cls, fields: dict[str, Any]) -> "Labels":
        """The inverse of `dataclasses.asdict`."""
        maps = tuple(Map(**entry) for entry in fields["maps"])
        return cls(tuple(fields["channels"]), maps, fields["alpha_channel"])

    def check(self, count: int) -> None:
        if len(self.channels) != count or not all(isinstance(name, str) for name in self.channels):
            raise ValueError(f"channels must be {count} names, got {self.channels}")
        for entry in self.maps:
            kinds = tuple(map(type, astuple(entry)))
            if kinds != (str, int, int, bool, str, str) or not 1 <= entry.count <= MAX_MAP_CHANNELS:
                raise ValueError(f"a map is malformed: {entry}")
        covered = sorted(entry.first + at for entry in self.maps for at in range(entry.count))
        if not covered or covered != sorted(set(covered) & set(range(count))):
            raise ValueError(f"maps must lie apart within {count} channels, got {covered}")
        alpha = self.alpha_channel
        if alpha is not None and not (type(alpha) is int and 0 <= alpha < count):
            raise ValueError(f"alpha_channel must be from 0 to {count - 1}, got {alpha!r}")


@dataclass(frozen=True, eq=False)
class Model:
    """The tensors of docs/texture-model.md, checked against one another."""

    size: tuple[int, int]  # (width, height)
    dtype: np.dtype[Any]  # of the source's texels
    labels: Labels
    fine: NDArray[np.uint8] = field(repr=False)
    coarse: NDArray[np.uint8] = field(repr=False)
    taps: NDArray[np.float16] = field(repr=False)
    weights: NDArray[Any] = field(repr=False)  # int8, float16, or uint8 holding FP8
    weight_scales: NDArray[np.float32] = field(repr=False)
    biases: NDArray[np.float32] = field(repr=False)
    ranges: NDArray[np.float32] = field(repr=False)

    def __post_init__(self) -> None:
        channels = len(self.labels.channels)
        check_dimensions(self.size, channels)
        if self.dtype not in layout.TEXEL_DTYPES:
            raise ValueError(f"dtype must be uint8, uint16, float16 or float32, got {self.dtype}")
        self.labels.check(channels)
        for name, cell in (("fine", layout.FINE_CELL), ("coarse", layout.COARSE_CELL)):
            depth = getattr(self, name).shape[-1:] or (0,)
            self._expect(name, [np.uint8], layout.grid_shape(self.size, cell, *depth))
        layout.check_features(self.features)
        self._expect("taps", [np.float16], layout.TAPS_SHAPE)
        self._expect("weights", list(WEIGHT_DTYPES.values()), (layout.NEURONS, layout.WIDTH))
        self._expect("weight_scales", [np.float32], (layout.NEURONS,))
        self._expect("biases", [np.float32], (layout.NEURONS,))
        self._expect("ranges", [np.float32], (channels, 4))

    def _expect(self, name: str, dtypes: Sequence[Any], shape: tuple[int, ...]) -> None:
        tensor = getattr(self, name)
        if tensor.dtype not in dtypes or tensor.shape != shape:
            wanted = " or ".join(np.dtype(dtype).name for dtype in dtypes)
            raise ValueError(
                f"{name} must be {wanted} {list(shape)}, got {tensor.dtype} {list(tensor.shape)}"
            )

    @property
    def features(self) -> tuple[int, int]:
        """Of the fine and the coarse grid."""
        return 2 * self.fine.shape[2], 2 * self.coarse.shape[2]

    @property
    def weight_format(self) -> WeightFormat:
        return next(name for name, dtype in WEIGHT_DTYPES.items() if dtype == self.weights.dtype)

    def tensors(self) -> dict[str, NDArray[Any]]:
        return {name: getattr(self, name) for name in TENSOR_NAMES}


def check_dimensions(size: tuple[int, int], channels: int) -> None:
    if len(size) != 2 or not all(type(side) is int and 1 <= side <= MAX_SIZE for side in size):
        raise ValueError(f"a texture's width and height must be from 1 to {MAX_SIZE}, got {size}")
    if not 1 <= channels <= MAX_CHANNELS:
        raise ValueError(f"a texture holds 1 to {MAX_CHANNELS} channels, got {channels}")
