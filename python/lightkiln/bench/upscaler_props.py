"""Procedural triangle meshes and bitmaps, from which the Mitsuba scenes are built.

Lengths are metres, with y up. Bitmaps are linear colour, [rows, columns, 3].
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Mesh:
    vertices: Floats  # [V, 3]
    faces: NDArray[np.int64]  # [F, 3]
    uv: Floats  # [V, 2]

    def at(self, offset: ArrayLike, turn: float = 0, axis: ArrayLike = (0, 1, 0)) -> "Mesh":
        """Turned about the origin, then moved."""
        return replace(self, vertices=rotate(self.vertices, turn, axis) + np.asarray(offset))


def rotate(points: Floats, angle: float, axis: ArrayLike = (0, 1, 0)) -> Floats:
    unit = np.asarray(axis) / np.linalg.norm(np.asarray(axis))
    along = (points @ unit)[..., None] * unit
    across = (points - along) * np.cos(angle) + np.cross(unit, points) * np.sin(angle)
    return np.asarray(along + across)


def join(meshes: Iterable[Mesh]) -> Mesh:
    parts = list(meshes)
    starts = np.cumsum([0] + [len(part.vertices) for part in parts[:-1]])
    return Mesh(
        np.concatenate([part.vertices for part in parts]),
        np.concatenate([part.faces + start for part, start in zip(parts, starts, strict=True)]),
        np.concatenate([part.uv for part in parts]),
    )


def sheet(points: ArrayLike, repeats: ArrayLike = 1) -> Mesh:
    """A smooth surface through `points` [rows, columns, 3]."""
    grid = np.asarray(points, np.float64)
    rows, columns = grid.shape[:2]
    first = np.arange(rows * columns).reshape(rows, columns)[:-1, :-1].reshape(-1, 1)
    faces = first + np.array([0, columns, 1, 1, columns, columns + 1])
    uv = np.stack(np.meshgrid(np.linspace(0, 1, columns), np.linspace(0, 1, rows)), axis=-1)
    return Mesh(grid.reshape(-1, 3), faces.reshape(-1, 3), uv.reshape(-1, 2) * np.asarray(repeats))


def panel(corner: ArrayLike, right: ArrayLike, down: ArrayLike, tile: float = 0) -> Mesh:
    """A parallelogram on which a bitmap repeats every `tile` metres, or else appears once."""
    a, u, v = np.array([corner, right, down], np.float64)
    repeats = np.linalg.norm([u, v], axis=1) / tile if tile else 1
    return sheet([[a, a + u], [a + v, a + u + v]], repeats)


def box(low: ArrayLike, size: ArrayLike, tile: float = 0) -> Mesh:
    a, (x, y, z) = np.asarray(low), np.diag(np.asarray(size))
    sides = [(y, x, -y), (y + z, x, -y), (y, z, -y), (y + x, z, -y), (y, x, z), (0, x, z)]
    return join(panel(a + corner, right, down, tile) for corner, right, down in sides)


def lathe(radii: ArrayLike, heights: ArrayLike, sides: int = 32) -> Mesh:
    """A profile revolved about y. Its seam faces −z."""
    angle = np.linspace(0, 2 * np.pi, sides + 1)
    r, y = np.asarray(radii)[:, None], np.asarray(heights)[:, None]
    return sheet(np.stack(np.broadcast_arrays(-r * np.sin(angle), y, -r * np.cos(angle)), axis=-1))


def ball(radius: float, squash: float = 1) -> Mesh:
    angle = np.linspace(0.01, np.pi - 0.01, 17)  # the poles stay open, so that normals exist
    return lathe(radius * np.sin(angle), squash * radius * np.cos(angle))


def tube(path: ArrayLike, radius: float, sides: int = 6) -> Mesh:
    points = np.asarray(path, np.float64)
    tangent = np.gradient(points, axis=0)
    u = np.cross(tangent, (0.13, 0.21, 0.97))  # any direction that no path follows
    u, v = (w / np.linalg.norm(w, axis=1, keepdims=True) for w in (u, np.cross(tangent, u)))
    angle = np.linspace(0, 2 * np.pi, sides + 1)[:, None]
    ring = u[:, None] * np.cos(angle) + v[:, None] * np.sin(angle)
    return sheet(points[:, None] + radius * ring)


def hoop(radius: float, thickness: float) -> Mesh:
    """In the plane z = 0."""
    angle = np.linspace(0, 2 * np.pi, 41)
    return tube(radius * np.stack([np.cos(angle), np.sin(angle), 0 * angle], axis=1), thickness)


def leaves(rng: np.random.Generator, roots: Floats, tips: Floats, width: float) -> Mesh:
    """A kite from each root to its tip, facing a random way, with one texel's colour."""
    side = np.cross(tips - roots, rng.normal(size=roots.shape))
    side *= width / 2 / np.linalg.norm(side, axis=1, keepdims=True)
    middle = 0.6 * roots + 0.4 * tips
    faces = 4 * np.arange(len(roots))[:, None] + np.array([0, 1, 2, 0, 2, 3])
    vertices = np.stack([roots, middle + side, tips, middle - side], axis=1).reshape(-1, 3)
    return Mesh(vertices, faces.reshape(-1, 3), rng.random((len(roots), 2)).repeat(4, axis=0))


def mix(a: ArrayLike, b: ArrayLike, share: NDArray[Any]) -> Floats:
    amount = np.clip(share.astype(np.float64), 0, 1)[..., None]
    return np.asarray((1 - amount) * np.asarray(a) + amount * np.asarray(b))


def noise(rng: np.random.Generator, size: int, slope: float = 1, stretch: float = 1) -> Floats:
    """[size, size] around 0.5. It tiles, and its amplitude falls as frequency ** −slope."""
    frequency = np.fft.fftfreq(size, 1 / size)
    radius = np.maximum(np.hypot(stretch * frequency, frequency[:, None]), 2)
    field = np.fft.ifft2(np.fft.fft2(rng.normal(size=(size, size))) / radius**slope).real
    return np.asarray(0.5 + 0.2 * (field - field.mean()) / field.std())


def courses(
    rng: np.random.Generator, face: Floats, joint: ArrayLike, block: tuple[int, int]
) -> Floats:
    """`face` cut into staggered bricks or planks of `block` texels, each with its own shade."""
    y, x = np.indices(face.shape[:2])
    x = (x + y // block[1] % 2 * block[0] // 2) % face.shape[1]
    shade = rng.uniform(0.7, 1.2, face.shape)[y // block[1], x // block[0], :1]
    return mix(face * shade, joint, (x % block[0] == 0) | (y % block[1] == 0))


def lettering(
    rng: np.random.Generator, columns: int, rows: int, paper: ArrayLike, ink: ArrayLike
) -> Floats:
    """Words in an invented alphabet, whose letters are strokes between the points of a 3×3 grid."""
    texels = np.stack(np.meshgrid(np.arange(12), np.arange(20)), axis=-1)
    alphabet = np.zeros((30, 20, 12))  # the last five are spaces
    for letter in alphabet[:25]:
        stops = np.stack(np.divmod(rng.permutation(9)[:5], 3), axis=1) * (3.5, 6) + (2, 4)
        pen = np.linspace(stops[:-1], stops[1:], 24).reshape(-1, 1, 1, 2)
        letter[:] = np.clip(1.5 - np.linalg.norm(texels - pen, axis=-1).min(axis=0), 0, 1)
    page = alphabet[rng.integers(30, size=(rows, columns))].transpose(0, 2, 1, 3)
    return mix(paper, ink, np.pad(page.reshape(20 * rows, 12 * columns), 8))


def sky(rng: np.random.Generator) -> Floats:
    """Clouds, by latitude and longitude."""
    clear = mix((0.15, 0.35, 0.9), (0.75, 0.85, 1), np.linspace(0, 2, 512)[:, None] ** 4)
    return mix(clear, (1.5, 1.45, 1.4), 4 * noise(rng, 512, 1.4, 1.5) - 2.2)
