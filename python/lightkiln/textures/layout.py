"""The shapes of the model (docs/texture-model.md): the fixed ones, and those of one texture."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lightkiln.textures.material import MAX_CHANNELS, MAX_SIZE

# A node's, in the fine and the coarse grid; then NARROW_BITS, if the fine grid is narrow.
Features: TypeAlias = tuple[int, ...]

TILE = 8  # texels along the side of a training tile
CELLS = (4, 2)  # texels from one fine node to the next
LATER_CELL, LATER_TAP_ROWS = 2, 5  # of the pairs after the first
FINE_INPUTS, COARSE_INPUTS = 48, 16
WIDTH = 64
LAYER_ROWS = (slice(0, 64), slice(64, 128), slice(128, 144))
NEURONS = LAYER_ROWS[-1].stop
TAP_ROW = (4, FINE_INPUTS)
CODE_BITS, NARROW_BITS = 4, 2
LATENT_STEP = 1 / 8
LATENT_LIMIT = 7.5 * LATENT_STEP
MAX_LEVELS = MAX_SIZE.bit_length()
MAX_LATENTS = 2_000_000_000

# Training keeps weights, taps, offsets and biases in one vector, with room for any texture's.
MAX_TAP_ROWS = CELLS[0] ** 2 + 2 * LATER_TAP_ROWS
TAPS_AT = NEURONS * WIDTH
OFFSETS_AT = TAPS_AT + MAX_TAP_ROWS * math.prod(TAP_ROW)
BIASES_AT = OFFSETS_AT + (MAX_LEVELS - 1) * WIDTH
PARAMETERS = BIASES_AT + NEURONS

TEXEL_DTYPES = tuple(map(np.dtype, ("uint8", "uint16", "float16", "float32")))

# Every (fine, coarse) that a pair of grids may have.
FEATURE_COUNTS = [
    (fine, coarse) for fine in range(FINE_INPUTS, 0, -2) for coarse in range(COARSE_INPUTS, 0, -2)
]


def level_size(size: tuple[int, int], level: int) -> tuple[int, int]:
    return max(size[0] >> level, 1), max(size[1] >> level, 1)


def level_count(size: tuple[int, int]) -> int:
    """Of a whole chain."""
    return max(size).bit_length()


def grid_shape(size: tuple[int, int], cell: int, depth: int) -> tuple[int, int, int]:
    return -(-size[1] // cell), -(-size[0] // cell), depth


def pair_levels(cell: int, levels: int) -> list[int]:
    """The first level of each pair."""
    return [0, *range(cell.bit_length(), levels, LATER_CELL.bit_length())]


def shared_tap_rows(cell: int) -> int:
    """Of a texture with mips whose later pairs have no taps of their own."""
    return (4 * cell**2 - 1) // 3


def fine_bits(features: Features) -> int:
    return features[2] if len(features) > 2 else CODE_BITS


def rate_of(cell: int, features: Features) -> float:
    """Bits of latents a texel, at sizes that are multiples of the coarse cell."""
    return (fine_bits(features) * features[0] + features[1]) / cell**2


def check_dimensions(size: tuple[int, int], channels: int) -> None:
    if len(size) != 2 or not all(type(side) is int and 1 <= side <= MAX_SIZE for side in size):
        raise ValueError(f"a texture's width and height must be from 1 to {MAX_SIZE}, got {size}")
    if not 1 <= channels <= MAX_CHANNELS:
        raise ValueError(f"a texture holds 1 to {MAX_CHANNELS} channels, got {channels}")


@dataclass(frozen=True)
class Layout:
    size: tuple[int, int]  # (width, height)
    channels: int
    cell: int
    features: tuple[Features, ...]  # of each pair
    levels: int
    tap_rows: int

    def __post_init__(self) -> None:
        check_dimensions(self.size, self.channels)
        if type(self.cell) is not int or self.cell not in CELLS:
            raise ValueError(f"cell must be 2 or 4, got {self.cell!r}")
        for number, pair in enumerate(self.features):
            narrow = number == 0 and type(pair) is tuple and pair[2:] == (NARROW_BITS,)
            counts = pair[:2] if narrow else pair
            if counts not in FEATURE_COUNTS or not all(type(count) is int for count in pair):
                raise ValueError(
                    f"features must be two even numbers, 2 to {FINE_INPUTS} for the fine grid and "
                    f"2 to {COARSE_INPUTS} for the coarse, and optionally 2 for the bits "
                    f"of level 0's fine latents, got {pair}"
                )
        shared = shared_tap_rows(self.cell)
        tap_rows = (self.cell**2,) if self.levels == 1 else (shared, shared + LATER_TAP_ROWS)
        if (
            self.levels not in (1, level_count(self.size))
            or self.tap_rows not in tap_rows
            or len(self.features) != len(pair_levels(self.cell, self.levels))
        ):
            raise ValueError(f"the levels, pairs and taps do not agree in {self}")
        if self.latents > MAX_LATENTS:
            raise ValueError(f"a texture holds up to {MAX_LATENTS:,} latents, got {self.latents:,}")

    @cached_property
    def grids(self) -> list[tuple[int, int, int]]:
        """The shape of each, in the order of the latents."""
        return [
            grid_shape(
                level_size(self.size, level),
                (LATER_CELL if level else self.cell) << coarse,
                pair[coarse],
            )
            for level, pair in zip(pair_levels(self.cell, self.levels), self.features, strict=True)
            for coarse in (0, 1)
        ]

    @property
    def latents(self) -> int:
        return sum(map(math.prod, self.grids))

    @property
    def bits(self) -> int:
        """Of the first grid's codes."""
        return fine_bits(self.features[0])

    @property
    def code_bytes(self) -> int:
        """Of all latents, packed."""
        first = math.prod(self.grids[0])
        return -(-first * self.bits // 8) + (self.latents - first) // 2

    @property
    def rate(self) -> float:
        """Of level 0."""
        return rate_of(self.cell, self.features[0])

    @cached_property
    def native(self) -> tuple[Any, ...]:
        """As the extension takes it."""
        counts = bytes(count for pair in self.features for count in pair[:2])
        return *self.size, self.channels, self.cell, self.levels, self.tap_rows, counts, self.bits


def split_parameters(
    vector: NDArray[Any],
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Views of the weights, taps, offsets and biases in parameter vectors along the last axis."""
    batch = vector.shape[:-1]
    return (
        vector[..., :TAPS_AT].reshape(*batch, NEURONS, WIDTH),
        vector[..., TAPS_AT:OFFSETS_AT].reshape(*batch, MAX_TAP_ROWS, *TAP_ROW),
        vector[..., OFFSETS_AT:BIASES_AT].reshape(*batch, MAX_LEVELS - 1, WIDTH),
        vector[..., BIASES_AT:],
    )


def first_parameters(layout: Layout, seed: int) -> NDArray[np.float32]:
    """He-initialised weights, and taps that are bilinear weights made unlike one another."""
    random = np.random.default_rng(seed)
    vector = np.zeros(PARAMETERS, np.float32)
    weights, taps, _, _ = split_parameters(vector)
    used = LAYER_ROWS[-1].start + layout.channels
    weights[:used] = random.normal(0, math.sqrt(2 / WIDTH), (used, WIDTH))
    weights[LAYER_ROWS[-1]] *= 0.3

    def bilinear(cell: int) -> NDArray[np.float64]:
        fraction = (np.arange(cell) + 0.5) / cell
        along = np.stack([1 - fraction, fraction], axis=1)
        return np.asarray(np.einsum("yj,xi->yxji", along, along).reshape(cell**2, 4, 1))

    cells = [cell for cell in (4, 2, 1) if cell <= layout.cell] + [2, 1]
    plain = np.concatenate([bilinear(cell) for cell in cells])[: layout.tap_rows]
    taps[: len(plain)] = plain + np.sqrt(plain) * random.normal(0, 0.3, (len(plain), *TAP_ROW))
    return vector
