"""Seeded textures that `lightkiln compare`, the benchmarks and the tests share."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.reference import textures as reference
from lightkiln.textures import layout, quantization
from lightkiln.textures.model import Labels, Model
from lightkiln.textures.quantization import WeightFormat


@dataclass(frozen=True)
class Case:
    size: tuple[int, int]
    channels: int
    features: tuple[int, int] = (16, 16)
    weights: WeightFormat = "int8"
    dtype: str = "uint8"

    def __str__(self) -> str:
        shape = f"{self.size[0]}x{self.size[1]}x{self.channels}"
        return f"{shape}-{self.dtype}-{self.features[0]}+{self.features[1]}-{self.weights}"

    def model(self, seed: int = 0) -> Model:
        """Random, with outputs spread over their ranges and a few past them.
        The last channel is the alpha mask."""
        random = np.random.default_rng(seed)
        weights, taps, _ = layout.split_parameters(layout.first_parameters(self.channels, seed))
        weights[layout.LAYER_ROWS[-1]] *= 4
        scales = quantization.row_scales(weights, self.weights)
        ranges = random.uniform([0.15, 0.4, -0.1, 0.8], [0.3, 0.6, 0.2, 1.1], (self.channels, 4))

        def grid(cell: int, features: int) -> NDArray[np.uint8]:
            return random.integers(
                0, 256, layout.grid_shape(self.size, cell, features // 2), np.uint8
            )

        return Model(
            self.size,
            np.dtype(self.dtype),
            Labels.numbered(self.channels, alpha_channel=self.channels - 1),
            fine=grid(layout.FINE_CELL, self.features[0]),
            coarse=grid(layout.COARSE_CELL, self.features[1]),
            taps=taps.astype(np.float16),
            weights=quantization.store_weights(weights, scales, self.weights),
            weight_scales=scales,
            biases=random.normal(0, 0.3, layout.NEURONS).astype(np.float32),
            ranges=ranges.astype(np.float32),
        )

    def source(self, seed: int = 0) -> NDArray[Any]:
        """Noise in which about a sixth of the values are exactly 0, and as many exactly 1."""
        shape = (self.size[1], self.size[0], self.channels)
        values = np.random.default_rng(seed + 1).uniform(-0.25, 1.25, shape).clip(0, 1)
        dtype = np.dtype(self.dtype)
        return (np.rint(values * np.iinfo(dtype).max) if dtype.kind == "u" else values).astype(
            dtype
        )


def as_reference(model: Model) -> reference.Model:
    return reference.Model(model.size, **model.tensors())


# Sizes lie on and either side of the kernels' tiles: 4, 8, 16 and 64 texels.
CASES = (
    Case((1, 1), 1, (2, 2), "float16", "float32"),
    Case((7, 9), 3, (8, 8), "fp8", "uint16"),
    Case((64, 16), 9, (16, 16), "int8", "float16"),
    Case((65, 17), 16, (48, 16), "int8", "float32"),
    Case((127, 33), 5, (10, 6), "float16", "uint8"),
    Case((129, 63), 13, (20, 12), "fp8", "float16"),
    Case((160, 96), 9, (16, 16), "int8", "uint8"),
)
