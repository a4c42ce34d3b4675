"""The neural texture model in float64, written for reading and not for speed.

Step numbers are those of docs/texture-model.md. Nothing is rounded on the way to the result: a
caller that wants a device's float16 taps or weights passes them in already rounded.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from lightkiln.reference.fp8 import from_e4m3

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

FINE_INPUTS = 48
COARSE_INPUTS = 16
CORNERS = ((0, 0), (1, 0), (0, 1), (1, 1))  # (column, row) offsets from the cell
FLOAT16_MAX = 65504.0
SRGB_KNEE = 0.04045  # the encoded value at which the curve's straight piece ends


@dataclass(frozen=True)
class Model:
    """A texture of W x H texels, C channels and L levels.

    Attributes:
        size: (W, H).
        cell: Texels along the side of a fine cell at level 0, 4 or 2.
        features: (F, G) of each pair of grids. The first is (F, G, 2) if its fine grid is narrow.
        latents: All grids end to end, as packed uint8 codes or float values [N].
        taps: [P, 4, 48], by level and position in the cell, corner and network input.
        offsets: [L - 1, 64], so [0, 64] without mips.
        weights: [144, 64], a row per neuron: floats, int8, or uint8 holding FP8.
        weight_scales: [144], the factor from a row's stored weights to its real ones.
        biases: [144].
        ranges: [C, 4], the scale, bias, low and high of each channel.
        hdr: The numbers of the HDR channels.
        srgb: The numbers of the sRGB channels.
    """

    size: tuple[int, int]
    cell: int
    features: tuple[tuple[int, ...], ...]
    latents: NDArray[Any]
    taps: NDArray[Any]
    offsets: NDArray[Any]
    weights: NDArray[Any]
    weight_scales: NDArray[Any]
    biases: NDArray[Any]
    ranges: NDArray[Any]
    hdr: tuple[int, ...] = ()
    srgb: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        _check_model(self)

    @property
    def levels(self) -> int:
        return len(self.offsets) + 1


@dataclass(frozen=True)
class Gradients:
    """Gradients for the unpacked latent values [N], taps, offsets, real weights and biases."""

    latents: Floats
    taps: Floats
    offsets: Floats
    weights: Floats
    biases: Floats

    def __add__(self, other: "Gradients") -> "Gradients":
        return Gradients(**{name: own + getattr(other, name) for name, own in vars(self).items()})


def level_size(size: tuple[int, int], level: int) -> tuple[int, int]:
    """The (width, height) of a level of a texture whose level 0 has `size`."""
    return max(1, size[0] >> level), max(1, size[1] >> level)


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


def latent_values(model: Model) -> Floats:
    """The values [N] of all latents."""
    narrow = _narrow_count(model)
    if model.latents.dtype.kind == "f" or not narrow:
        return unpack_latents(model.latents)
    index = np.arange(narrow)
    codes = 4 * (model.latents[index // 4] >> 2 * (index % 4) & 3) + 2
    rest = unpack_latents(model.latents[math.ceil(narrow / 4) :])
    return np.concatenate([(codes - 7.5) / 8, rest])


def to_unit(texels: NDArray[Any]) -> Floats:
    """uint8 and uint16 texels as fractions of 255 and 65535. Floats keep their values."""
    if texels.dtype.kind == "f":
        return np.asarray(texels, np.float64)
    if texels.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"to_unit: texels must be uint8, uint16 or float, got {texels.dtype}")
    return texels.astype(np.float64) / np.iinfo(texels.dtype).max


def hdr_encode(x: ArrayLike) -> Floats:
    """An HDR channel's values as they are fitted."""
    x = np.asarray(x, np.float64)
    return np.asarray(np.sign(x) * np.log2(1 + 4 * np.abs(x)))


def hdr_decode(v: ArrayLike) -> Floats:
    """An HDR channel's values from fitted ones (step 6)."""
    v = np.asarray(v, np.float64)
    with np.errstate(over="ignore"):
        return np.asarray(np.sign(v) * np.minimum((np.exp2(np.abs(v)) - 1) / 4, FLOAT16_MAX))


def next_mip(texels: NDArray[Any], srgb: Sequence[int] = ()) -> NDArray[Any]:
    """The generated level below `texels` [H, W, C], in their type. Ties round to even."""
    height, width, _ = texels.shape
    y, x = np.indices(level_size((width, height), 1)[::-1])
    blocks = np.stack(
        [
            texels[np.minimum(2 * y + down, height - 1), np.minimum(2 * x + right, width - 1)]
            for right, down in CORNERS
        ]
    )
    # Integers are averaged as they are, not as fractions, so that ties are exact. So are the
    # blocks of an sRGB channel that lie wholly on the curve's straight piece.
    mean = blocks.astype(np.float64).mean(axis=0)
    white = np.iinfo(texels.dtype).max if texels.dtype.kind == "u" else 1
    for c in srgb:
        unit = to_unit(blocks[..., c])
        curved = white * _srgb_encode(_srgb_decode(unit).mean(axis=0))
        mean[..., c] = np.where(unit.max(axis=0) <= SRGB_KNEE, mean[..., c], curved)
    return np.asarray(np.rint(mean) if texels.dtype.kind == "u" else mean, texels.dtype)


def network_output(model: Model, level: int = 0) -> Floats:
    """The network's output [H, W, C] (steps 1 to 4), NaNs and infinities included."""
    # Step 5 gives non-finite outputs a meaning, so they are no cause for a warning.
    with np.errstate(invalid="ignore", over="ignore"):
        first, second, last = _layers(model)
        hidden = _hard_gelu(first.apply(_network_input(model, level)))
        hidden = _hard_gelu(second.apply(hidden))
        return last.apply(hidden)


def kink_distance(model: Model, level: int = 0) -> Floats:
    """[H, W]: how near any hidden sum comes to +-1.5, where hardGELU's slope jumps by 1/2."""
    first, second, _ = _layers(model)
    first_sums = first.apply(_network_input(model, level))
    sums = np.concatenate([first_sums, second.apply(_hard_gelu(first_sums))], axis=-1)
    return np.asarray(np.abs(np.abs(sums) - 1.5).min(axis=-1))


def decode(model: Model, dtype: DTypeLike, level: int = 0, linear: bool = False) -> NDArray[Any]:
    """The texels [H, W, C] (steps 1 to 7) as uint8, uint16, float16, float32 or float64."""
    dtype = np.dtype(dtype)
    if dtype not in (np.uint8, np.uint16, np.float16, np.float32, np.float64):
        raise ValueError(
            f"decode: dtype must be uint8, uint16, float16, float32 or float64, got {dtype}"
        )
    value = _clamped_value(model, network_output(model, level))
    for c in model.hdr:
        value[..., c] = hdr_decode(value[..., c])
    for c in model.srgb if linear else ():
        value[..., c] = _srgb_decode(value[..., c])
    if dtype.kind == "u":
        value = np.rint(np.clip(value, 0, 1) * np.iinfo(dtype.name).max)
    elif dtype == np.float16:
        value = np.clip(value, -FLOAT16_MAX, FLOAT16_MAX)
    return value.astype(dtype)


def decode_slope(model: Model, level: int = 0, linear: bool = False) -> Floats:
    """The derivative [H, W, C] of steps 5 and 6 by the network's output.

    It passes straight through the clamp of step 5 and the limit of step 6, and takes the slope of
    step 6 at the value that they leave. It is 0 where an output is not finite.
    """
    output = network_output(model, level)
    value = _clamped_value(model, output)
    slope = np.where(np.isfinite(output), model.ranges[:, 0].astype(np.float64), 0.0)
    for c in model.hdr:
        slope[..., c] *= math.log(2) * (np.abs(hdr_decode(value[..., c])) + 0.25)
    for c in model.srgb if linear else ():
        slope[..., c] *= _srgb_decode_slope(value[..., c])
    return slope


def mean_squared_error(
    image: NDArray[Any],
    source: NDArray[Any],
    *,
    valid: ArrayLike | None = None,
    mask_channel: int | None = None,
    hdr: Sequence[int] = (),
) -> Floats:
    """Each channel's squared error divided by W * H, [C].

    Args:
        image: Decoded texels [H, W, C].
        source: Texels [H, W, C], not necessarily of the same type.
        valid: A bool per channel. The error of a channel that is not valid is 0.
        mask_channel: The alpha channel, if masked texels are ignored.
        hdr: The channels whose values x count as x / (1 + |x|).
    """
    _check_shape("mean_squared_error: source", source, image.shape)
    counted = _unmasked(source, mask_channel)
    if valid is not None:
        counted &= np.asarray(valid, bool)
    error = np.where(counted, _compared(image, hdr) - _compared(source, hdr), 0.0)
    return np.asarray(np.mean(error**2, axis=(0, 1)))


def training_error(
    model: Model, source: NDArray[Any], level: int = 0, *, mask_channel: int | None = None
) -> Floats:
    """The error e [H, W, C] of the training loss; gain * e is the gradient at the output.

    Step 5 plays no part in e, so a non-finite output gives a non-finite error.

    Args:
        model: The model in training.
        source: The level's texels [H, W, C], with HDR channels already through `hdr_encode`.
        level: The level they belong to.
        mask_channel: The alpha channel, if masked texels are ignored.
    """
    output = network_output(model, level)
    _check_shape("training_error: source", source, output.shape)
    scale, bias, low, high = model.ranges.astype(np.float64).T
    target = to_unit(source)
    error = output * scale + bias - target
    clamped = ((target <= low) & (error < 0)) | ((target >= high) & (error > 0))
    return np.where(_unmasked(source, mask_channel) & ~clamped, error, 0.0)


def mask_error(
    model: Model, source: NDArray[Any], level: int, channel: int, margin: float, weight: float
) -> Floats:
    """[h, w]: what takes the place of e in the mask's channel."""
    scale, bias, _, _ = model.ranges[channel].astype(np.float64)
    value = network_output(model, level)[..., channel] * scale + bias
    target = to_unit(source)[..., channel]
    error: Floats = np.select(
        [target <= 0, target >= 1],
        [weight * np.maximum(value + margin, 0), weight * np.minimum(value - 1 - margin, 0)],
        value.clip(0, 1) - target,
    )
    return error


def backward(model: Model, output_gradient: NDArray[Any], level: int = 0) -> Gradients:
    """The gradients of sum(output_gradient * network_output(model, level)); both are [H, W, C]."""
    inputs = _network_input(model, level)
    height, width, _ = inputs.shape
    _check_shape("backward: output_gradient", output_gradient, (height, width, len(model.ranges)))
    first, second, last = _layers(model)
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

    fine, coarse = _interpolations(model, level)
    d_fine_inputs, d_coarse_inputs = np.split(d_inputs, [FINE_INPUTS], axis=-1)
    pair, _, tap_rows = _place(model, level)
    d_grids = [np.zeros(shape) for shape in _grid_shapes(model)]
    d_grids[2 * pair] = fine.grid_gradient(d_fine_inputs)
    d_grids[2 * pair + 1] = coarse.grid_gradient(d_coarse_inputs)
    d_taps = np.zeros(model.taps.shape)
    d_taps[tap_rows] = fine.taps_gradient(d_fine_inputs)
    d_offsets = np.zeros(model.offsets.shape)
    if level > 0:
        d_offsets[level - 1] = d_inputs.sum(axis=(0, 1))
    d_latents = np.concatenate([d_grid.ravel() for d_grid in d_grids])
    return Gradients(d_latents, d_taps, d_offsets, d_weights, d_biases)


def _pairs(model: Model) -> list[tuple[int, int]]:
    """The first level of each pair, and its cell there."""
    second_pair = 3 if model.cell == 4 else 2
    return [(0, model.cell)] + [(level, 2) for level in range(second_pair, model.levels, 2)]


def _grid_shapes(model: Model) -> list[tuple[int, int, int]]:
    """The [rows, columns, features] of every grid, in the order of `latents`."""
    shapes = []
    for (level, cell), features in zip(_pairs(model), model.features, strict=True):
        width, height = level_size(model.size, level)
        for side, count in zip((cell, 2 * cell), features[:2], strict=True):
            shapes.append((math.ceil(height / side), math.ceil(width / side), count))
    return shapes


def _narrow_count(model: Model) -> int:
    """How many latents have 2 bits."""
    return math.prod(_grid_shapes(model)[0]) if len(model.features[0]) == 3 else 0


def _place(model: Model, level: int) -> tuple[int, int, slice]:
    """A level's pair, its cell and its rows of `taps`."""
    if not 0 <= level < model.levels:
        raise ValueError(f"level must be from 0 to {model.levels - 1}, got {level}")
    pairs = [(start, cell) for start, cell in _pairs(model) if start <= level]
    start, cell = pairs[-1]
    row = 0 if start == 0 else len(model.taps) - 5
    for _ in range(start, level):
        row += cell**2
        cell //= 2
    return len(pairs) - 1, cell, slice(row, row + cell**2)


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


def _bilinear_taps(cell: int) -> Floats:
    """Step 3 as a fixed table of taps, [cell * cell, 4, 16]."""
    taps = np.empty((cell**2, 4, COARSE_INPUTS))
    for y, x in np.ndindex(cell, cell):
        u, v = (x + 0.5) / cell, (y + 0.5) / cell
        for c, (right, down) in enumerate(CORNERS):
            taps[cell * y + x, c] = (u if right else 1 - u) * (v if down else 1 - v)
    return taps


def _interpolations(model: Model, level: int) -> tuple[_Interpolation, _Interpolation]:
    pair, cell, tap_rows = _place(model, level)
    shapes = _grid_shapes(model)
    parts = np.split(latent_values(model), np.cumsum([math.prod(s) for s in shapes[:-1]]))
    fine, coarse = (parts[i].reshape(shapes[i]) for i in (2 * pair, 2 * pair + 1))
    size = level_size(model.size, level)
    return (
        _Interpolation(size, cell, fine, model.taps[tap_rows].astype(np.float64)),
        _Interpolation(size, 2 * cell, coarse, _bilinear_taps(2 * cell)),
    )


def _network_input(model: Model, level: int) -> Floats:
    fine, coarse = _interpolations(model, level)
    inputs = np.concatenate([fine.apply(), coarse.apply()], axis=-1)
    if level > 0:
        inputs += model.offsets[level - 1]
    return inputs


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


def _clamped_value(model: Model, output: Floats) -> Floats:
    """Step 5."""
    scale, bias, low, high = model.ranges.astype(np.float64).T
    return np.asarray(np.clip(np.where(np.isfinite(output), output, 0.0) * scale + bias, low, high))


def _srgb_decode(v: Floats) -> Floats:
    return np.where(v <= SRGB_KNEE, v / 12.92, (np.abs(v + 0.055) / 1.055) ** 2.4)


def _srgb_decode_slope(v: Floats) -> Floats:
    return np.where(v <= SRGB_KNEE, 1 / 12.92, 2.4 / 1.055 * (np.abs(v + 0.055) / 1.055) ** 1.4)


def _srgb_encode(x: Floats) -> Floats:
    return np.where(x <= SRGB_KNEE / 12.92, x * 12.92, 1.055 * np.abs(x) ** (1 / 2.4) - 0.055)


def _compared(texels: NDArray[Any], hdr: Sequence[int]) -> Floats:
    """Texels as they count in the mean squared error."""
    values = to_unit(texels).copy()
    for c in hdr:
        x = np.clip(values[..., c], -FLOAT16_MAX, FLOAT16_MAX)
        values[..., c] = x / (1 + np.abs(x))
    return values


def _unmasked(source: NDArray[Any], mask_channel: int | None) -> NDArray[np.bool_]:
    """False for the other channels of each texel whose alpha is 0, [H, W, C]."""
    unmasked = np.ones(source.shape, bool)
    if mask_channel is not None:
        unmasked[source[..., mask_channel] == 0] = False
        unmasked[..., mask_channel] = True
    return unmasked


def _check_model(model: Model) -> None:
    if min(model.size) < 1:
        raise ValueError(f"size must be positive, got {model.size}")
    if model.cell not in (2, 4):
        raise ValueError(f"cell must be 2 or 4, got {model.cell}")
    _check_shape("offsets", model.offsets, (0, 64), (int(math.log2(max(model.size))), 64))
    pairs = len(_pairs(model))
    if len(model.features) != pairs or not all(
        fine in range(2, FINE_INPUTS + 1, 2)
        and coarse in range(2, COARSE_INPUTS + 1, 2)
        and bits in ([[], [2]] if number == 0 else [[]])
        for number, (fine, coarse, *bits) in enumerate(model.features)
    ):
        raise ValueError(
            f"features must be {pairs} of (F, G), even and from 2 to (48, 16), got {model.features}"
        )
    count = sum(math.prod(shape) for shape in _grid_shapes(model))
    if model.latents.dtype == np.uint8:
        narrow = _narrow_count(model)
        count = math.ceil(narrow / 4) + (count - narrow) // 2
    _check_shape("latents", model.latents, (count,))
    shared = 21 if model.cell == 4 else 5
    tap_rows = (shared, shared + 5) if model.levels > 1 else (model.cell**2,)
    _check_shape("taps", model.taps, *((rows, 4, FINE_INPUTS) for rows in tap_rows))
    _check_shape("weights", model.weights, (144, 64))
    _check_shape("weight_scales", model.weight_scales, (144,))
    _check_shape("biases", model.biases, (144,))
    if model.ranges.shape not in [(channels, 4) for channels in range(1, 17)]:
        raise ValueError(f"ranges must be [1 to 16, 4], got {list(model.ranges.shape)}")
    marked = (*model.hdr, *model.srgb)
    if len(set(marked)) < len(marked) or not set(marked) <= set(range(len(model.ranges))):
        raise ValueError(
            f"hdr and srgb must be distinct channels from 0 to {len(model.ranges) - 1}, "
            f"got {model.hdr} and {model.srgb}"
        )


def _check_shape(name: str, array: NDArray[Any], *shapes: tuple[int, ...]) -> None:
    if array.shape not in shapes:
        expected = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise ValueError(f"{name} must be {expected}, got {list(array.shape)}")
