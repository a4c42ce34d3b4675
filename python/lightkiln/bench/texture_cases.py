"""Seeded textures and measures that `lightkiln compare`, the benchmarks and the tests share."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lightkiln.bench.results import relative_error
from lightkiln.reference import textures as reference
from lightkiln.textures import quantization
from lightkiln.textures.layout import (
    FEATURE_COUNTS,
    LATER_TAP_ROWS,
    LAYER_ROWS,
    NEURONS,
    WIDTH,
    Features,
    Layout,
    first_parameters,
    level_count,
    level_size,
    pair_levels,
    shared_tap_rows,
    split_parameters,
)
from lightkiln.textures.model import Labels, Model
from lightkiln.textures.quantization import WeightFormat

RELATIVE = "relative L2"


@dataclass(frozen=True)
class Case:
    size: tuple[int, int]
    channels: int
    features: Features = (16, 16)
    weights: WeightFormat = "int8"
    dtype: str = "uint8"
    cell: int = 4
    mips: Literal["", "shared", "own"] = ""  # whether later pairs have taps of their own
    curves: bool = False  # the first map is sRGB, and the channels after it but the mask are HDR

    def __str__(self) -> str:
        shape = f"{self.size[0]}x{self.size[1]}x{self.channels}"
        name = f"{shape}-{self.dtype}-{'+'.join(map(str, self.features))}-{self.weights}"
        return (
            name + "-cell2" * (self.cell == 2) + "-mips" * bool(self.mips) + "-curves" * self.curves
        )

    def layout(self) -> Layout:
        levels = level_count(self.size) if self.mips else 1
        later = [
            FEATURE_COUNTS[37 * n % len(FEATURE_COUNTS)] for n in pair_levels(self.cell, levels)[1:]
        ]
        tap_rows = shared_tap_rows(self.cell) + LATER_TAP_ROWS * (self.mips == "own")
        features = (self.features, *later)
        return Layout(
            self.size,
            self.channels,
            self.cell,
            features,
            levels,
            tap_rows if levels > 1 else self.cell**2,
        )

    def model(self, seed: int = 0, layout: Layout | None = None) -> Model:
        """Random, with outputs spread over their ranges and a few past them.
        The last channel is the alpha mask."""
        random, layout = np.random.default_rng(seed), layout or self.layout()
        weights, taps, _, _ = split_parameters(first_parameters(layout, seed))
        weights[LAYER_ROWS[-1]] *= 4
        scales = quantization.row_scales(weights, self.weights)
        ranges = random.uniform([0.15, 0.4, -0.1, 0.8], [0.3, 0.6, 0.2, 1.1], (self.channels, 4))
        labels = Labels.numbered(self.channels, alpha_channel=self.channels - 1)
        first, *others = labels.maps
        offsets = random.normal(0, 0.2, (layout.levels - 1, WIDTH))
        return Model(
            layout,
            np.dtype(self.dtype),
            replace(labels, maps=(replace(first, srgb=self.curves), *others)),
            hdr=tuple(range(first.count, self.channels - 1)) if self.curves else (),
            latents=random.integers(0, 256, layout.code_bytes, np.uint8),
            **quantization.store_inputs(taps[: layout.tap_rows], offsets, layout.cell),
            weights=quantization.store_weights(weights, scales, self.weights),
            weight_scales=scales,
            biases=random.normal(0, 0.3, NEURONS).astype(np.float32),
            ranges=ranges.astype(np.float32),
        )

    def source(self, seed: int = 0, level: int = 0) -> NDArray[Any]:
        """Noise in which about a sixth of the values are exactly 0, and as many exactly 1."""
        shape = (*level_size(self.size, level)[::-1], self.channels)
        values = np.random.default_rng(seed + 1).uniform(-0.25, 1.25, shape).clip(0, 1)
        dtype = np.dtype(self.dtype)
        return (np.rint(values * np.iinfo(dtype).max) if dtype.kind == "u" else values).astype(
            dtype
        )


def parameter_error(vector: NDArray[np.float32], expected: reference.Gradients) -> float:
    exact = (expected.weights, expected.taps, expected.offsets, expected.biases)
    pairs = zip(split_parameters(vector), exact, strict=True)
    return float(np.max([relative_error(found[: len(part)], part) for found, part in pairs]))


# Sizes lie on and either side of the kernels' tiles: 4, 8, 16 and 64 texels.
CASES = (
    Case((1, 1), 1, (2, 2), "float16", "float32"),
    Case((7, 9), 3, (8, 8), "fp8", "uint16"),
    Case((64, 16), 9, (16, 16), "int8", "float16"),
    Case((65, 17), 16, (48, 16), "int8", "float32"),
    Case((127, 33), 5, (10, 6), "float16", "uint8"),
    Case((129, 63), 13, (20, 12), "fp8", "float16"),
    Case((160, 96), 9, (16, 16), "int8", "uint8"),
    Case((75, 21), 7, (22, 10, 2), "int8", "float16"),
    Case((37, 29), 4, (14, 12, 2), "int8", "uint8", mips="own"),
    Case((3, 2), 2, (4, 2), "float16", "uint8", mips="shared"),
    Case((67, 41), 9, (16, 16), "int8", "uint8", mips="own"),
    Case((33, 70), 16, (18, 6), "fp8", "float32", cell=2, mips="shared", curves=True),
    Case((48, 32), 6, (14, 16), "int8", "float16", curves=True),
)
