"""Generated textures: linear [side, side, 3] colours within [0, 1], which tile."""

import math

import numpy as np

from lightkiln.upscaler.scenes.tables import TILE_SIDE, Floats


def _colors(rng: np.random.Generator, count: int) -> Floats:
    gray = rng.uniform(rng.uniform(0.05, 0.5), 1.0, (count, 1))
    hues = rng.uniform(0, 1, (count, 3))
    return np.square(gray * (1 - rng.uniform(0, 0.9) * hues))


def _noise_field(rng: np.random.Generator, slope: float, stretch: float = 1.0) -> Floats:
    """All octaves at once, with unit variance. Amplitude falls as frequency ** -slope."""
    across, down = np.fft.rfftfreq(TILE_SIDE)[None], np.fft.fftfreq(TILE_SIDE)[:, None]
    lowest = rng.uniform(1, 12) / TILE_SIDE
    amplitude = (across**2 + (stretch * down) ** 2 + lowest**2) ** (-slope / 2)
    field = np.fft.irfft2(amplitude * np.fft.rfft2(rng.normal(size=(TILE_SIDE, TILE_SIDE))))
    return np.asarray((field - field.mean()) / field.std())


def noise(rng: np.random.Generator) -> Floats:
    """Clouds, ridges, marble or terraces, through a random colour ramp."""
    field = _noise_field(rng, rng.uniform(0.9, 2.0), float(rng.choice([1, 1, 1, 3, 8])))
    forms = (field, 2 * np.abs(field) - 1.6, 2 * np.sin(2.5 * field), np.round(1.5 * field) / 1.5)
    field = forms[rng.choice(len(forms), p=(0.5, 0.2, 0.15, 0.15))]
    ramp = _colors(rng, int(rng.integers(3, 7)))
    ramp[0] *= 0.2
    stops = np.linspace(-2, 2, len(ramp))
    return np.stack([np.interp(field, stops, channel) for channel in ramp.T], axis=-1)


def dead_leaves(rng: np.random.Generator) -> Floats:
    """Overlapping discs, blades or rectangles, whose power-law sizes mimic photographs."""
    count, largest = 1400, 48
    square, aligned = rng.random(2) < 0.35
    thinness = rng.choice([1, 1, 0.5, 0.15])
    smallest = rng.uniform(2, 5) / math.sqrt(thinness)
    radii = np.minimum(smallest / np.sqrt(1 - rng.random(count)), largest)
    radii[:60] = largest  # these cover the canvas
    angles = rng.normal(0, (0 if square else 0.25) if aligned else 3, count)
    slopes = rng.normal(0, rng.choice([0, 0.3]), count)
    corners = rng.integers(0, TILE_SIDE, (count, 2))
    colors = _colors(rng, count)
    leaf = np.zeros((TILE_SIDE, TILE_SIDE), np.intp)
    shading = np.ones((TILE_SIDE, TILE_SIDE))
    for index, (radius, angle) in enumerate(zip(radii, angles, strict=True)):
        reach = math.ceil(radius * (1.42 if square else 1))
        steps = np.arange(-reach, reach + 1) / radius
        cos, sin = math.cos(angle), math.sin(angle)
        along = cos * steps + sin * steps[:, None]
        across = (cos * steps[:, None] - sin * steps) / thinness
        inside = np.maximum(along**2, across**2) if square else along**2 + across**2
        rows, columns = np.nonzero(inside < 1)
        where = (rows + corners[index, 0]) % TILE_SIDE, (columns + corners[index, 1]) % TILE_SIDE
        leaf[where] = index
        shading[where] = 1 + slopes[index] * along[rows, columns]
    shading *= np.exp(rng.choice([0, 0.1, 0.25]) * _noise_field(rng, 1.0))
    return np.asarray(np.clip(colors[leaf] * shading[..., None], 0, 1))
