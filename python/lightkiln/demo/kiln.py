"""The subject: a tiled kiln with pots around it, as points on surfaces turned about z."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
_Profile: TypeAlias = Sequence[tuple[float, float]]  # (radius, z); the outside is on its right

CENTER, RADIUS = (0.0, 0.0, 0.66), (1.0, 1.0, 0.82)  # of a box that holds everything
FRONT = math.radians(-72)  # the azimuth of an arch on the sunny side
WALL, _INNER_WALL, _EAVES = 0.5, 0.44, 0.56
_ARCHES, _ARCH_WIDTH, _ARCH_SPRING = 5, 0.125, 0.23  # the width is from the middle
_STARS, _SCALES, _PAVING, _GILT = (0, 0), (1, 0), (0, 1), (1, 1)  # places in `glazed_tiles`

_DOME = [(0.46, 0.62), (0.58, 0.76), (0.55, 1.0), (0.22, 1.14), (0.085, 1.26), (0.075, 1.36)]
_CROWN = [(0.075, 1.34), (0.085, 1.39), (0.13, 1.43), (0.1, 1.46), (0.06, 1.42), (0, 1.38)]
_CORNICE = [(0.49, 0.54), (0.56, 0.55), (0.56, 0.62), (0.45, 0.63)]
_POT = [(0.2, 0), (0.32, 0.2), (0.52, 0.6), (0.16, 0.8), (0.1, 0.93), (0.24, 1), (0, 0.9)]
# The heights and patterns of those between the arches.
_POTS = ((0.3, _SCALES), (0.2, _GILT), (0.3, _STARS), (0.22, _GILT), (0.27, _SCALES))


class Surface(NamedTuple):
    positions: Floats  # [N, 3]
    normals: Floats  # [N, 3]
    tangents: Floats  # [N, 3], along u
    uv: Floats  # [N, 2], in the sheet
    footprints: Floats  # [N]: from one point to the next, in uv
    heat: Floats  # [N]: how much it glows by itself, from 0 to 1

    def where(self, kept: NDArray[np.bool_]) -> "Surface":
        return Surface(*(each[kept] for each in self))


def kiln(spacing: float) -> Surface:
    """Points about `spacing` apart."""

    def turned(profile: _Profile, pattern: tuple[int, int], repeats: int) -> Surface:
        return _turned(profile, pattern, repeats, spacing)

    def pot(height: float, pattern: tuple[int, int], at: tuple[float, float]) -> Surface:
        shape = turned([(height * r, height * z) for r, z in _rounded(_POT)], pattern, 4)
        return shape._replace(positions=shape.positions + np.array([*at, 0], np.float32))

    outer = turned([(WALL, 0), (WALL, _EAVES)], _STARS, 3 * _ARCHES)
    inner = turned([(_INNER_WALL, _EAVES), (_INNER_WALL, 0)], _PAVING, 12)
    fired = pot(0.3, _GILT, (0, 0))
    parts = [
        *(wall.where(from_arches(wall.positions) > 0) for wall in (outer, inner)),
        *_reveals(outer, spacing),
        turned(_rounded(_CORNICE), _GILT, 12),
        turned(_rounded(_DOME), _SCALES, 10),
        turned(_rounded(_CROWN), _GILT, 3),
        turned([(0.96, -0.13), (0.96, -0.015)], _STARS, 52),
        turned([(0.96, -0.015), (0.97, 0), (0.92, 0.005)], _GILT, 24),
        turned([(0.92, 0), (0, 0)], _PAVING, 12),
        fired._replace(heat=0.1 + 10 * fired.positions[:, 2] ** 2),
    ]
    for index, (height, pattern) in enumerate(_POTS):
        angle = (index + 0.5) * math.tau / _ARCHES
        parts.append(pot(height, pattern, (0.75 * math.cos(angle), 0.75 * math.sin(angle))))
    return Surface(*map(np.concatenate, zip(*parts, strict=True)))


def from_arches(points: Floats) -> Floats:
    """Along the wall, the distance of points [N, 3] from the nearest arch: negative within it."""
    x, y, z = points.T
    bay = math.tau / _ARCHES
    aside = WALL * abs((np.arctan2(y, x) + bay / 2) % bay - bay / 2)
    rise = np.maximum(z - _ARCH_SPRING, 0)
    return np.asarray(np.hypot(aside + _ARCH_WIDTH, rise) - 2 * _ARCH_WIDTH, np.float32)


def _reveals(wall: Surface, spacing: float) -> list[Surface]:
    """A gilt frame around each arch, which goes through the wall."""
    gap = from_arches(wall.positions)
    wall = wall._replace(uv=wall.uv + np.divide(_GILT, 2).astype(np.float32))
    frame, rim = (wall.where((gap > 0) & (gap < width)) for width in (0.025, 1.5 * spacing))
    depths = np.arange(0, WALL - _INNER_WALL, spacing, dtype=np.float32)
    return [frame._replace(positions=frame.positions + 0.012 * frame.normals)] + [
        rim._replace(positions=rim.positions - depth * rim.normals, normals=-rim.normals)
        for depth in depths
    ]


def _rounded(profile: _Profile) -> _Profile:
    """Chaikin's corner cutting."""
    points = np.array(profile)
    for _ in range(5):
        cuts = np.stack([3 * points[:-1] + points[1:], points[:-1] + 3 * points[1:]], axis=1) / 4
        points = np.vstack([points[0], cuts.reshape(-1, 2), points[-1]])
    return [(radius, z) for radius, z in points]


def _turned(profile: _Profile, pattern: tuple[int, int], repeats: int, spacing: float) -> Surface:
    """Rings of points, with a pattern `repeats` times around. Its tiles stay square, so they
    shrink toward the axis."""
    corners = np.array(profile)
    lengths = np.append(0, np.hypot(*np.diff(corners, axis=0).T).cumsum())
    along, step = np.linspace(0, lengths[-1], math.ceil(lengths[-1] / spacing) + 1, retstep=True)
    radius, z = (np.interp(along, lengths, each) for each in corners.T)
    outward, upward = np.gradient(z, step), -np.gradient(radius, step)
    counts = np.maximum(np.ceil(math.tau * radius / spacing), 1).astype(int)
    rows = np.cumsum(repeats * step / (math.tau * np.maximum(radius, spacing)))

    ring = np.repeat(np.arange(len(counts)), counts)
    turn = (np.arange(len(ring)) - (counts.cumsum() - counts)[ring] + ring % 2 / 2) / counts[ring]
    cos, sin = np.cos(math.tau * turn), np.sin(math.tau * turn)
    footprints = repeats / counts[ring] / 2
    inset = np.minimum(2 * footprints, 0.5)[:, None]  # keeps filters off the next pattern
    swatch = np.clip(np.column_stack([repeats * turn, -rows[ring]]) % 1, inset, 1 - inset)
    columns = (
        np.column_stack([radius[ring] * cos, radius[ring] * sin, z[ring]]),
        np.column_stack([outward[ring] * cos, outward[ring] * sin, upward[ring]]),
        np.column_stack([-sin, cos, 0 * cos]),
        (swatch + pattern) / 2,
        footprints,
        0 * cos,
    )
    return Surface(*(each.astype(np.float32) for each in columns))
