"""The fixed shapes of the model (docs/texture-model.md), and the grids that give a bit rate."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

FINE_CELL, COARSE_CELL = 4, 8  # texels from one node to the next
FINE_INPUTS, COARSE_INPUTS = 48, 16
WIDTH = 64
LAYER_ROWS = (slice(0, 64), slice(64, 128), slice(128, 144))
NEURONS = LAYER_ROWS[-1].stop
TAPS_SHAPE = (FINE_CELL**2, 4, FINE_INPUTS)
LATENT_STEP = 1 / 8
LATENT_LIMIT = 7.5 * LATENT_STEP

# Training keeps weights, taps and biases in one vector.
TAPS_AT = NEURONS * WIDTH
BIASES_AT = TAPS_AT + math.prod(TAPS_SHAPE)
PARAMETERS = BIASES_AT + NEURONS

TEXEL_DTYPES = tuple(map(np.dtype, ("uint8", "uint16", "float16", "float32")))

# (fine, coarse) features, the most first among those of equal rate
FEATURE_COUNTS = [
    (fine, coarse) for fine in range(FINE_INPUTS, 0, -2) for coarse in range(COARSE_INPUTS, 0, -2)
]


def rate_of(features: tuple[int, int]) -> float:
    """Bits of latents a texel, at sizes that are multiples of 8."""
    return 4 * (features[0] / FINE_CELL**2 + features[1] / COARSE_CELL**2)


def features_for(bits_per_texel: float) -> tuple[int, int]:
    """The feature counts with the highest rate up to `bits_per_texel`, as even as can be."""
    least, most = rate_of(FEATURE_COUNTS[-1]), rate_of(FEATURE_COUNTS[0])
    if not least <= bits_per_texel <= most:
        raise ValueError(f"bits_per_texel must be from {least} to {most:g}, got {bits_per_texel}")
    affordable = [features for features in FEATURE_COUNTS if rate_of(features) <= bits_per_texel]
    return max(affordable, key=lambda pair: (rate_of(pair), -abs(pair[0] - pair[1])))


def check_features(features: tuple[int, int]) -> None:
    if tuple(features) not in FEATURE_COUNTS:
        raise ValueError(
            f"features must be two even numbers, 2 to {FINE_INPUTS} for the fine grid and "
            f"2 to {COARSE_INPUTS} for the coarse, got {features}"
        )


def grid_shape(size: tuple[int, int], cell: int, depth: int) -> tuple[int, int, int]:
    return -(-size[1] // cell), -(-size[0] // cell), depth


def split_parameters(
    vector: NDArray[Any],
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Views of the weights, taps and biases in parameter vectors along the last axis."""
    batch = vector.shape[:-1]
    return (
        vector[..., :TAPS_AT].reshape(*batch, NEURONS, WIDTH),
        vector[..., TAPS_AT:BIASES_AT].reshape(*batch, *TAPS_SHAPE),
        vector[..., BIASES_AT:],
    )


def first_parameters(channels: int, seed: int) -> NDArray[np.float32]:
    """He-initialised weights, and taps that are bilinear weights made unlike one another."""
    random = np.random.default_rng(seed)
    vector = np.zeros(PARAMETERS, np.float32)
    weights, taps, _ = split_parameters(vector)
    used = LAYER_ROWS[-1].start + channels
    weights[:used] = random.normal(0, math.sqrt(2 / WIDTH), (used, WIDTH))
    weights[LAYER_ROWS[-1]] *= 0.3
    fraction = (np.arange(FINE_CELL) + 0.5) / FINE_CELL
    along = np.stack([1 - fraction, fraction], axis=1)
    bilinear = np.einsum("yj,xi->yxji", along, along).reshape(*TAPS_SHAPE[:2], 1)
    taps[:] = bilinear + np.sqrt(bilinear) * random.normal(0, 0.3, TAPS_SHAPE)
    return vector
