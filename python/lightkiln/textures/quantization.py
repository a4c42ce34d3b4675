"""The stored forms of weights, taps and latents."""

import math
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lightkiln.textures.layout import CODE_BITS, LATENT_LIMIT, LATENT_STEP, Layout
from lightkiln.textures.material import HALF_MAX

WeightFormat: TypeAlias = Literal["int8", "fp8", "float16"]
WEIGHT_DTYPES: dict[WeightFormat, np.dtype[Any]] = {
    "int8": np.dtype(np.int8),
    "fp8": np.dtype(np.uint8),
    "float16": np.dtype(np.float16),
}

_CODES = np.arange(128)
# The E4M3FN values without a sign, in order: 0 to 448, then NaN.
_FP8 = np.where(_CODES < 8, _CODES * 2.0**-9, (8 + _CODES % 8) * 2.0 ** (_CODES // 8 - 10))
_FP8[-1] = np.nan


def check_weight_format(weight_format: str) -> None:
    if weight_format not in WEIGHT_DTYPES:
        raise ValueError(f"weights must be 'int8', 'fp8' or 'float16', got {weight_format!r}")


def row_scales(weights: NDArray[Any], weight_format: WeightFormat) -> NDArray[np.float32]:
    """Scales that put each row's largest weight at the top of the format's range."""
    if weight_format == "float16":
        return np.ones(len(weights), np.float32)
    largest = np.abs(weights).max(axis=1) / (127 if weight_format == "int8" else 448)
    return np.where(largest > 0, largest, 1).astype(np.float32)


def store_weights(
    weights: NDArray[Any], scales: NDArray[np.float32], weight_format: WeightFormat
) -> NDArray[Any]:
    """The nearest stored values, saturating."""
    scaled: NDArray[Any] = weights / scales[:, None]
    if weight_format == "float16":
        return scaled.clip(-HALF_MAX, HALF_MAX).astype(np.float16)
    if weight_format == "int8":
        return scaled.round().clip(-127, 127).astype(np.int8)
    codes = np.searchsorted((_FP8[:-2] + _FP8[1:-1]) / 2, np.abs(scaled))
    return np.where(scaled < 0, codes + 128, codes).astype(np.uint8)


def real_weights(stored: NDArray[Any], scales: NDArray[np.float32]) -> NDArray[np.float32]:
    values = np.concatenate([_FP8, -_FP8])[stored] if stored.dtype == np.uint8 else stored
    return values.astype(np.float32) * scales[:, None]


def store_inputs(taps: NDArray[Any], offsets: NDArray[Any], cell: int) -> dict[str, NDArray[Any]]:
    """A `Model`'s taps and offsets. Those of the mips take a byte each, to fit the mips' share of a
    small file; that adds an eighth of the noise that the latents' rounding does."""
    parts = taps[cell**2 :], offsets
    scales = np.array([np.abs(part).max(initial=0) / 127 or 1 for part in parts], np.float32)
    mip_taps, mip_offsets = (np.rint(parts[i] / scales[i]).astype(np.int8) for i in range(2))
    return {
        "taps": taps[: cell**2].astype(np.float16),
        "mip_taps": mip_taps,
        "mip_offsets": mip_offsets,
        "mip_scales": scales,
    }


def latent_levels(bits: int) -> tuple[float, float, float]:
    """The lowest and highest value that codes of `bits` stand for, and the step between values."""
    low, step = (8 >> bits) * LATENT_STEP - LATENT_LIMIT, 2 / 2**bits
    return low, low + 2 - step, step


def pack_latents(values: NDArray[Any], shape: Layout) -> NDArray[np.uint8]:
    """From [N], to the nearest codes."""
    parts = []
    first, rest = np.split(values, [math.prod(shape.grids[0])])
    for part, bits in (first, shape.bits), (rest, CODE_BITS):
        low, high, step = latent_levels(bits)
        codes = np.rint((part.clip(low, high) - low) / step).astype(np.uint8)
        digits = np.unpackbits(codes[:, None], axis=1, count=bits, bitorder="little")
        parts.append(np.packbits(digits, bitorder="little"))
    return np.concatenate(parts)


def unpack_latents(packed: NDArray[np.uint8], shape: Layout) -> NDArray[np.float32]:
    parts, first = [], math.prod(shape.grids[0])
    for count, bits in (first, shape.bits), (shape.latents - first, CODE_BITS):
        part, packed = np.split(packed, [-(-count * bits // 8)])
        digits = np.unpackbits(part, count=count * bits, bitorder="little").reshape(count, bits)
        low, _, step = np.array(latent_levels(bits), np.float32)
        parts.append(low + step * np.packbits(digits, axis=1, bitorder="little")[:, 0])
    return np.concatenate(parts)
