"""Generated materials, for the demo and for benchmarks that have no real ones."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from lightkiln.textures.material import Map, Material

_MAPS = (
    Map("color", 0, 3, srgb=True),
    Map("normal", 3, 3),
    Map("occlusion", 6, 1),
    Map("roughness", 7, 1),
    Map("height", 8, 1),
)
_CHANNELS = (
    *("color.r", "color.g", "color.b", "normal.x", "normal.y", "normal.z"),
    *("occlusion", "roughness", "height"),
)
_COBALT, _TURQUOISE, _IVORY = (0.1, 0.24, 0.6), (0.1, 0.66, 0.7), (0.93, 0.9, 0.82)
_GOLD, _CLAY, _GROUT = (0.95, 0.64, 0.24), (0.56, 0.4, 0.35), (0.3, 0.26, 0.24)

_Plane: TypeAlias = NDArray[np.float64]
# The distance to the nearest joint in sides of the swatch, the glaze's colour and its roughness.
_Pattern: TypeAlias = tuple[_Plane, _Plane, float]


def _noise(random: np.random.Generator, side: int, falloff: float) -> NDArray[np.float64]:
    """Tiling noise of unit variance whose amplitude falls as frequency^-falloff."""
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    spectrum = np.fft.rfft2(random.normal(size=(side, side))) / (frequency + 4 / side) ** falloff
    values = np.fft.irfft2(spectrum, (side, side))
    return (values - values.mean()) / values.std()


def brick_wall(side: int = 256, seed: int = 0) -> Material:
    """A tiling material of `side`² texels and nine 8-bit channels."""
    random = np.random.default_rng(seed)
    grain, stains, wear, moss = (_noise(random, side, falloff) for falloff in (1.0, 1.8, 1.5, 1.6))
    courses = 2 * max(side // 64, 1)
    y, x = np.mgrid[:side, :side] / side * courses
    course = y.astype(int)
    along = (x + course % 2) / 2
    to_joint = np.minimum(0.5 - abs(y % 1 - 0.5), 1 - 2 * abs(along % 1 - 0.5)) + 0.02 * wear
    brick = np.clip((to_joint - 0.06) / 0.06, 0, 1)
    tone = random.uniform(0.7, 1.15, (courses, courses // 2))[
        course, along.astype(int) % (courses // 2)
    ]

    height = 0.25 + 0.45 * brick + 0.03 * wear + 0.012 * grain
    slope = [np.roll(height, 1, axis) - np.roll(height, -1, axis) for axis in (1, 0)]
    normal = np.stack([2.5 * slope[0], -2.5 * slope[1], np.ones_like(height)], axis=-1)
    normal /= np.linalg.norm(normal, axis=-1, keepdims=True)

    green = np.clip(moss - 0.6 - brick, 0, 1)[..., None]
    clay = (tone + 0.08 * stains)[..., None] * [0.66, 0.31, 0.22]
    color = brick[..., None] * clay + (1 - brick[..., None]) * [0.72, 0.7, 0.64]
    color = ((1 - green) * color + green * [0.25, 0.38, 0.14]) * (1 + 0.07 * grain[..., None])
    occlusion = 0.55 + 0.65 * height
    roughness = 0.9 - 0.25 * brick + 0.05 * stains + 0.02 * grain

    texels = np.dstack([color, normal / 2 + 0.5, occlusion, roughness, height])
    return Material(np.rint(texels.clip(0, 1) * 255).astype(np.uint8), _CHANNELS, _MAPS, None, ())


def glazed_tiles(side: int = 256, seed: int = 0) -> Material:
    """A sheet of four patterns that each tile alone, with the channels of `brick_wall`. In reading
    order they are stars, scales, paving and gilt flutes. `side` is even."""
    random, half = np.random.default_rng(seed), side // 2
    y, x = (np.mgrid[:half, :half] + 0.5) / half
    swatches = [_glazed(*pattern(x, y), random) for pattern in (_stars, _scales, _paving, _flutes)]
    texels = np.vstack([np.hstack(swatches[:2]), np.hstack(swatches[2:])])
    return Material(np.rint(texels.clip(0, 1) * 255).astype(np.uint8), _CHANNELS, _MAPS, None, ())


def _stars(x: _Plane, y: _Plane) -> _Pattern:
    across, down = abs(x - 0.5), abs(y - 0.5)
    star = np.minimum(np.maximum(across, down), (across + down) / np.sqrt(2)) * np.sqrt(8)
    rings = np.array([0.3, 0.72, 1])  # the last star's points touch its neighbours'
    colors = np.array([_GOLD, _COBALT, _IVORY, _TURQUOISE])[np.searchsorted(rings, star)]
    return abs(star[..., None] - rings).min(axis=2) / np.sqrt(8), colors, 0.2


def _scales(x: _Plane, y: _Plane) -> _Pattern:
    row, down = np.divmod(4 * y, 1)
    upper = np.hypot(2 * ((2 * x + row / 2) % 1) - 1, down)
    lower = np.hypot(2 * ((2 * x + (row + 1) / 2) % 1) - 1, down - 1)
    row = (row + (upper > 1)).astype(int)
    colors = np.array([_TURQUOISE, _COBALT, _TURQUOISE, _IVORY])[row % 4]
    return np.where(upper > 1, np.minimum(upper - 1, 1 - lower), 1 - upper) / 4, colors, 0.15


def _paving(x: _Plane, y: _Plane) -> _Pattern:
    row, down = np.divmod(4 * y, 1)
    column, across = np.divmod((2 * x + row / 2) % 2, 1)
    tone = 1 + 0.12 * np.sin(2.4 * row + 4 * column)
    to_joint = np.minimum((0.5 - abs(down - 0.5)) / 4, (0.5 - abs(across - 0.5)) / 2)
    return to_joint, tone[..., None] * _CLAY, 0.85


def _flutes(x: _Plane, y: _Plane) -> _Pattern:
    flute, across = np.divmod(4 * (x + abs(y - 0.5) / 2), 1)
    return (0.5 - abs(across - 0.5)) / 3, (1 - 0.1 * (flute[..., None] % 2)) * _GOLD, 0.3


def _glazed(to_joint: _Plane, glaze: _Plane, rough: float, random: np.random.Generator) -> _Plane:
    side = len(to_joint)
    grain, pooling, waves = (_noise(random, side, falloff) for falloff in (0.8, 1.8, 2.4))
    tile = np.clip((to_joint - 0.006) * side / 1.5 + 0.5, 0, 1)
    pillow = 1 - np.exp(-np.maximum(to_joint - 0.006, 0) / 0.02)
    height = 0.2 + 0.6 * pillow + 0.03 * waves + 0.006 * rough * grain
    slope = [np.roll(height, 1, axis) - np.roll(height, -1, axis) for axis in (1, 0)]
    normal = np.stack([slope[0], -slope[1], np.full_like(height, 64 / side)], axis=-1)
    normal /= np.linalg.norm(normal, axis=-1, keepdims=True)
    color = glaze * (1 + 0.05 * pooling + 0.035 * rough * grain)[..., None]
    color = _GROUT + tile[..., None] * (color - _GROUT)
    roughness = 0.9 + tile * (rough + 0.02 * pooling - 0.9)
    return np.dstack([color, normal / 2 + 0.5, 0.7 + 0.3 * pillow, roughness, height])
