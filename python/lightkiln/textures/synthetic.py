"""A generated brick wall, for the demo and for benchmarks that have no real materials."""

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
