"""The neural texture model in float64, written for reading and not for speed.

Step numbers are those of docs/texture-model.md. Nothing is rounded on the way to the result: a
caller that wants a device's float16 taps or weights passes them in already rounded.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from lightkiln.reference.fp8 import from_e4m3

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

FINE_CELL = 4  # texels along a cell's side
COARSE_CELL = 8
FINE_INPUTS = 48
COARSE_INPUTS = 16
CORNERS = ((0, 0), (1, 0), (0, 1), (1, 1))  # (column, row) offsets from the cell


@dataclass(frozen=True)
class Model:
    """One level of a texture of W x H texels and C channels.

    Attributes:
        size: (W, H).
        fine: Packed uint8 codes [ceil(H/4), ceil(W/4), F/2], or float values [.., .., F].
        coarse: Packed uint8 codes [ceil(H/8), ceil(W/8), G/2], or float values [.., .., G].
        taps: [16, 4, 48], by position in the cell, corner and network input.
        weights: [144, 64], a row per neuron: floats, int8, or uint8 holding FP8.
        weight_scales: [144], the factor from a row's stored weights to its real ones.
        biases: [144].
        ranges: [C, 4], the scale, bias, low and high of each channel.
    """

    size: tuple[int, int]
    fine: NDArray[Any]
    coarse: NDArray[Any]
    taps: NDArray[Any]
    weights: NDArray[Any]
    weight_scales: NDArray[Any]
    biases: NDArray[Any]
    ranges: NDArray[Any]


@dataclass(frozen=True)
class Gradients:
    """Gradients for the unpacked latent values, the taps, the real weights and the biases."""

    fine: Floats
    coarse: Floats
    taps: Floats
    weights: Floats
    biases: Floats


def unpack_latents(grid: NDArray[Any]) -> Floats:
    """The values [..., F] of packed uint8 codes [..., F/2]. A float grid keeps its values."""
    if grid.dtype.kind == "f":
        return np.asarray(grid, np.float64)
    if grid.dtype != np.uint8:
        raise ValueError(f"unpack_latents: grid must be uint8 or float, got {grid.dtype}")
    codes = np.empty((*grid.shape[:-1], 2 * grid.shape[-1]))
    codes[..., 0::2] = grid & 15
    codes[..., 1::2] = grid >> 4
    return (codes - 7.5) / 8


def to_unit(texels: NDArray[Any]) -> Floats:
    """uint8 and uint16 texels as fractions of 255 and 65535. Floats keep their values."""
    if texels.dtype.kind == "f":
        return np.asarray(texels, np.float64)
    if texels.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"to_unit: texels must be uint8, uint16 or float, got {texels.dtype}")
    return texels.astype(np.float64) / np.iinfo(texels.dtype).max


def network_output(model: Model) -> Floats:
    """The network's output [H, W, C] (steps 1 to 4), NaNs and infinities included."""
    # Step 5 gives non-finite outputs a meaning, so they are no cause for a warning.
    with np.errstate(invalid="ignore", over="ignore"):
        first, second, last = _layers(model)
        hidden = _hard_gelu(first.apply(_network_input(model)))
        hidden = _hard_gelu(second.apply(hidden))
        return last.apply(hidden)


def kink_distance(model: Model) -> Floats:
    """[H, W]: how near any hidden sum comes to +-1.5, where hardGELU's slope jumps by 1/2."""
    first, second, _ = _layers(model)
    first_sums = first.apply(_network_input(model))
    sums = np.concatenate([first_sums, second.apply(_hard_gelu(first_sums))], axis=-1)
    return np.asarray(np.abs(np.abs(sums) - 1.5).min(axis=-1))


def decode(model: Model, dtype: DTypeLike) -> NDArray[Any]:
    """The texels [H, W, C] (steps 1 to 6) as uint8, uint16, float16, float32 or float64."""
    dtype = np.dtype(dtype)
    if dtype not in (np.uint8, np.uint16, np.float16, np.float32, np.float64):
        raise ValueError(
            f"decode: dtype must be uint8, uint16, float16, float32 or float64, got {dtype}"
        )
    scale, bias, low, high = model.ranges.astype(np.float64).T
    output = network_output(model)
    output = np.where(np.isfinite(output), output, 0.0)
    value: Floats = np.clip(output * scale + bias, low, high)
    if dtype.kind == "u":
        value = np.rint(np.clip(value, 0, 1) * np.iinfo(dtype.name).max)
    elif dtype == np.float16:
        value = np.clip(value, -65504, 65504)
    return value.astype(dtype)


def mean_squared_error(
    image: NDArray[Any],
    source: NDArray[Any],
    *,
    valid: ArrayLike | None = None,
    mask_channel: int | None = None,
) -> Floats:
    """Each channel's squared error divided by W * H, [C].

    Args:
        image: Decoded texels [H, W, C].
        source: Texels [H, W, C], not necessarily of the same type.
        valid: A bool per channel. The error of a channel that is not valid is 0.
        mask_channel: The alpha channel, if masked texels are ignored.
    """
    _check_shape("mean_squared_error: source", source, image.shape)
    counted = _unmasked(source, mask_channel)
    if valid is not None:
        counted &= np.asarray(valid, bool)
    error = np.where(counted, to_unit(image) - to_unit(source), 0.0)
    return np.asarray(np.mean(error**2, axis=(0, 1)))


def training_error(
    model: Model, source: NDArray[Any], *, mask_channel: int | None = None
) -> Floats:
    """The error e [H, W, C] of the training loss; gain * e is the gradient at the output.

    Step 5 plays no part in e, so a non-finite output gives a non-finite error.

    Args:
        model: The model in training.
        source: Texels [H, W, C].
        mask_channel: The alpha channel, if masked texels are ignored.
    """
    output = network_output(model)
    _check_shape("training_error: source", source, output.shape)
    scale, bias, low, high = model.ranges.astype(np.float64).T
    target = to_unit(source)
    error = output * scale + bias - target
    clamped = ((target <= low) & (error < 0)) | ((target >= high) & (error > 0))
    return np.where(_unmasked(source, mask_channel) & ~clamped, error, 0.0)


def backward(model: Model, output_gradient: NDArray[Any]) -> Gradients:
    """The gradients of sum(output_gradient * network_output(model)); both are [H, W, C]."""
    width, height = model.size
    _check_shape("backward: output_gradient", output_gradient, (height, width, len(model.ranges)))
    first, second, last = _layers(model)
    inputs = _network_input(model)
    first_sums = first.apply(inputs)
    second_sums = second.apply(_hard_gelu(first_sums))

    d_output = output_gradient.astype(np.float64)
    d_second_sums = (d_output @ last.weights) * _hard_gelu_slope(second_sums)
    d_first_sums = (d_second_sums @ second.weights) * _hard_gelu_slope(first_sums)
    d_inputs = d_first_sums @ first.weights

    d_weights = np.zeros(model.weights.shape)
    d_biases = np.zeros(model.biases.shape)
    for layer, layer_inputs, d_sums in (
        (first, inputs, d_first_sums),
        (second, _hard_gelu(first_sums), d_second_sums),
        (last, _hard_gelu(second_sums), d_output),
    ):
        d_weights[layer.rows] = np.einsum("yxo,yxi->oi", d_sums, layer_inputs)
        d_biases[layer.rows] = d_sums.sum(axis=(0, 1))

    fine, coarse = _interpolations(model)
    d_fine_inputs, d_coarse_inputs = np.split(d_inputs, [FINE_INPUTS], axis=-1)
    return Gradients(
        fine=fine.grid_gradient(d_fine_inputs),
        coarse=coarse.grid_gradient(d_coarse_inputs),
        taps=fine.taps_gradient(d_fine_inputs),
        weights=d_weights,
        biases=d_biases,
    )


@dataclass(frozen=True)
class _Interpolation:
    """N network inputs read from a grid with a node per cell x cell texels (steps 1 to 3)."""

    size: tuple[int, int]  # (W, H)
    cell: int
    grid: Floats  # [rows, columns, features]
    taps: Floats  # [cell * cell, 4, N]

    def positions(self) -> Indices:
        """Each texel's position p within its cell, [H, W]."""
        y, x = np.indices(self.size[::-1])
        return np.asarray(self.cell * (y % self.cell) + x % self.cell)

    def corner(self, c: int) -> tuple[Indices, Indices, Indices]:
        """The index in the grid that each input reads at corner c; it broadcasts to [H, W, N]."""
        width, height = self.size
        rows, columns, features = self.grid.shape
        y, x, n = np.ogrid[:height, :width, : self.taps.shape[2]]
        right, down = CORNERS[c]
        return (y // self.cell + down) % rows, (x // self.cell + right) % columns, n % features

    def apply(self) -> Floats:
        p = self.positions()
        return np.asarray(sum(self.taps[p, c] * self.grid[self.corner(c)] for c in range(4)))

    def grid_gradient(self, d_inputs: Floats) -> Floats:
        p = self.positions()
        d_grid = np.zeros(self.grid.shape)
        for c in range(4):
            np.add.at(d_grid, self.corner(c), d_inputs * self.taps[p, c])
        return d_grid

    def taps_gradient(self, d_inputs: Floats) -> Floats:
        p = self.positions()
        d_taps = np.zeros(self.taps.shape)
        for c in range(4):
            np.add.at(d_taps[:, c], p, d_inputs * self.grid[self.corner(c)])
        return d_taps


def _bilinear_taps() -> Floats:
    """Step 3 as a fixed table of taps, [64, 4, 16]."""
    taps = np.empty((COARSE_CELL**2, 4, COARSE_INPUTS))
    for y, x in np.ndindex(COARSE_CELL, COARSE_CELL):
        u, v = (x + 0.5) / COARSE_CELL, (y + 0.5) / COARSE_CELL
        for c, (right, down) in enumerate(CORNERS):
            taps[COARSE_CELL * y + x, c] = (u if right else 1 - u) * (v if down else 1 - v)
    return taps


def _interpolations(model: Model) -> tuple[_Interpolation, _Interpolation]:
    width, height = model.size
    fine, coarse = unpack_latents(model.fine), unpack_latents(model.coarse)
    # Wrapping would let a grid of the wrong size, or a transposed one, pass unnoticed.
    for name, grid, cell in (("fine", fine, FINE_CELL), ("coarse", coarse, COARSE_CELL)):
        _check_shape(name, grid, (-(-height // cell), -(-width // cell), grid.shape[-1]))
    return (
        _Interpolation(model.size, FINE_CELL, fine, model.taps.astype(np.float64)),
        _Interpolation(model.size, COARSE_CELL, coarse, _bilinear_taps()),
    )


def _network_input(model: Model) -> Floats:
    fine, coarse = _interpolations(model)
    return np.concatenate([fine.apply(), coarse.apply()], axis=-1)


@dataclass(frozen=True)
class _Layer:
    rows: slice  # of the model's weights and biases
    weights: Floats  # [neurons, 64], scaled
    biases: Floats  # [neurons]

    def apply(self, inputs: Floats) -> Floats:
        return inputs @ self.weights.T + self.biases


def _layers(model: Model) -> list[_Layer]:
    stored = from_e4m3(model.weights) if model.weights.dtype == np.uint8 else model.weights
    weights = stored.astype(np.float64) * model.weight_scales.astype(np.float64)[:, None]
    biases = model.biases.astype(np.float64)
    layer_rows = slice(0, 64), slice(64, 128), slice(128, 128 + len(model.ranges))
    return [_Layer(rows, weights[rows], biases[rows]) for rows in layer_rows]


def _hard_gelu(v: Floats) -> Floats:
    return np.asarray(v * np.clip(v / 3 + 0.5, 0, 1))


def _hard_gelu_slope(v: Floats) -> Floats:
    """The slope jumps at -1.5 and 1.5, where it is taken from the straight side: 0 and 1."""
    return np.select([v <= -1.5, v >= 1.5], [0.0, 1.0], 2 * v / 3 + 0.5)


def _unmasked(source: NDArray[Any], mask_channel: int | None) -> NDArray[np.bool_]:
    """False for the other channels of each texel whose alpha is 0, [H, W, C]."""
    unmasked = np.ones(source.shape, bool)
    if mask_channel is not None:
        unmasked[source[..., mask_channel] == 0] = False
        unmasked[..., mask_channel] = True
    return unmasked


def _check_shape(name: str, array: NDArray[Any], shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must be {list(shape)}, got {list(array.shape)}")
