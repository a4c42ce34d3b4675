"""Four animated sets, described for Mitsuba. Times count frames, and lengths are metres."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lightkiln.bench.upscaler_props import (
    Floats,
    Mesh,
    ball,
    box,
    courses,
    hoop,
    join,
    lathe,
    leaves,
    lettering,
    mix,
    noise,
    panel,
    rotate,
    sheet,
    sky,
    tube,
)

Movement = Callable[[Floats, float], Floats]  # (vertices at rest, time) to vertices
X, Y, Z = np.eye(3)


@dataclass(frozen=True)
class Part:
    mesh: Mesh
    color: ArrayLike  # one colour, or a bitmap
    roughness: float | None = None  # None: matte
    metallic: float = 0
    mirror: ArrayLike = 0  # the share of the mirrored ray's colour that is added
    glow: ArrayLike = 0
    move: Movement | None = None


@dataclass(frozen=True)
class Set:
    parts: list[Part]
    lights: list[dict[str, Any]]  # Mitsuba's delta emitters
    ambient: tuple[float, float, float]  # on what faces up; what faces down gets half
    sky: Floats
    camera: Callable[[float], tuple[ArrayLike, ArrayLike]]  # time to (eye, target)
    fov: float = 60  # degrees, across


def _light(kind: str, where: tuple[float, ...], *color: float) -> dict[str, Any]:
    place, power = ("position", "intensity") if kind == "point" else ("direction", "irradiance")
    return {"type": kind, place: list(where), power: {"type": "rgb", "value": list(color)}}


def _spin(centre: ArrayLike, rate: float, axis: ArrayLike = Y) -> Movement:
    return lambda vertices, t: rotate(vertices, rate * t, axis) + np.asarray(centre)


def _drive(velocity: Floats) -> Movement:
    return lambda vertices, t: vertices + t * velocity


def _wood(rng: np.random.Generator) -> Floats:
    return mix((0.16, 0.07, 0.03), (0.5, 0.3, 0.13), noise(rng, 128, 1.1, 8))


def _table(width: float, depth: float, height: float, leg: float) -> Mesh:
    x, z = width / 2 - leg, depth / 2 - leg
    legs = [tube([(a, 0, b), (a, height, b)], leg) for a in (-x, x) for b in (-z, z)]
    return join([box((-width / 2, height, -depth / 2), (width, 0.04, depth), 1), *legs])


def _vase(height: float) -> Mesh:
    s = np.linspace(0, 1, 24)
    return lathe(height * (0.19 + 0.1 * np.sin(6.6 * s - 0.4)), height * s, 48)


def room(rng: np.random.Generator) -> Set:
    """A study with a ceiling fan and a rolling ball, lit by a lamp and the sun through a blind."""
    stripes = np.indices((64, 64))[1] % 32 < 5
    paper = mix((0.62, 0.58, 0.48), (0.35, 0.42, 0.36), stripes + 0.3 * noise(rng, 64))
    around_window = [(-3, 2.8, 1.2), (-0.2, 2.8, 4.2), (-1.8, 0.9, 1.6)]
    walls = [panel((-3, y, z), width * Z, -y * Y, 0.7) for z, y, width in around_window]
    walls += [panel((-3, 2.8, -1.8), 1.6 * Z, -0.5 * Y, 0.7)]
    walls += [panel((x, 2.8, -3), 6 * X if x < 0 else 7 * Z, -2.8 * Y, 0.7) for x in (-3, 3)]
    blind = [box((-3, y, -1.8), (0.05, 0.015, 1.6)) for y in np.arange(0.9, 2.3, 0.11)]
    shelves = [box((-2.4, y, -3), (2.2, 0.04, 0.35), 1) for y in np.arange(0.05, 2.2, 0.42)]
    shelves += [box((x, 0, -3), (0.04, 2.19, 0.35), 1) for x in (-2.44, -0.2)]
    books = []
    for y in np.arange(0.09, 1.9, 0.42):
        edges = -2.38 + np.cumsum(rng.uniform(0.04, 0.09, rng.integers(18, 31)))
        for x, width in zip(edges, np.diff(edges), strict=False):
            book = box((x, y, -2.95), (0.9 * width, rng.uniform(0.2, 0.34), rng.uniform(0.2, 0.28)))
            books.append(Mesh(book.vertices, book.faces, 0 * book.uv + rng.random(2)))
    rails = [tube([(x, 0.45, 0.2), (x, 0.95, 0.25)], 0.011) for x in np.linspace(-0.2, 0.2, 6)]
    chair = join([_table(0.44, 0.44, 0.43, 0.018), box((-0.22, 0.92, 0.23), (0.44, 0.07, 0.03))])
    seats = [((0.2, 0, 0), 0.2), ((1.4, 0, -0.8), 1.4), ((0.3, 0, -1.5), 3.1)]
    furniture = [join([chair, *rails]).at(*seat) for seat in seats]
    furniture += [_table(1.5, 0.9, 0.72, 0.03).at((0.3, 0, -0.75)), *shelves]
    blades = [box((0.05, 0, -0.07), (0.65, 0.01, 0.14)).at(0, k * np.pi / 2.5) for k in range(5)]
    fan = join([*blades, tube([0 * Y, 0.6 * Y], 0.02), ball(0.09)])
    rings = np.abs(np.indices((128, 128)) % 64 - 32).sum(axis=0) // 5 % 3
    rug = np.array([(0.3, 0.04, 0.04), (0.5, 0.4, 0.25), (0.04, 0.07, 0.18)])[rings]
    floor = courses(rng, _wood(rng), 0.04, (128, 16))
    poster = lettering(rng, 9, 7, (0.8, 0.78, 0.7), 0.03)
    painting = np.stack([noise(rng, 64, 2) for _ in range(3)], axis=-1) ** 2
    segments = mix((0.8, 0.8, 0.75), (0.05, 0.2, 0.7), np.indices((4, 64))[1] // 8 % 2)

    def roll(vertices: Floats, t: float) -> Floats:
        return _spin((-1.7 + 0.025 * t, 0.2, -0.1), -0.025 / 0.2, Z)(vertices, t)

    parts = [
        Part(panel((-3, 0, -3), 6 * X, 7 * Z, 1.6), floor, 0.3),
        Part(panel((-0.9, 0.01, -1.7), 2.6 * X, 2 * Z, 1.3), rug),
        Part(join(walls), paper),
        Part(join([panel((-3, 2.8, -3), 6 * X, 7 * Z), *blind]), 0.75),
        Part(join(furniture), _wood(rng), 0.35),
        Part(join(books), 0.6 * rng.random((8, 8, 3)) ** 2),
        Part(panel((0.2, 2.2, -2.98), X, -1.3 * Y), poster),
        Part(box((1.6, 1.2, -3), (1.1, 0.8, 0.04)), painting),
        Part(_vase(0.4).at((0.5, 0.76, -0.7)), (0.05, 0.25, 0.3), 0.2),
        Part(ball(0.12).at((2.3, 1.5, -2.2)), 0, glow=(9, 7, 4)),
        Part(tube([(2.3, 0, -2.2), (2.3, 1.4, -2.2)], 0.015), 0.03),
        Part(fan, (0.12, 0.06, 0.03), 0.4, move=_spin((-0.2, 2.25, -1.2), 0.07)),
        Part(ball(0.2), segments, 0.25, move=roll),
    ]
    lights = [
        _light("directional", (1, -0.6, -0.15), 6, 5.4, 4.4),
        _light("point", (0.8, 2.6, 0.6), 9, 7.8, 6),
    ]

    def camera(t: float) -> tuple[ArrayLike, ArrayLike]:
        return (1.6 - 0.03 * t, 1.5, 2.4 - 0.008 * t), (-1.3 + 0.03 * t, 1.1, -2)

    return Set(parts, lights, (0.25, 0.24, 0.24), sky(rng), camera, 65)


def _car(place: tuple[float, float, float], paint: ArrayLike, speed: float) -> list[Part]:
    outline = np.array([(0.25, -2), (0.75, -2), (0.9, -1), (0.9, 1.2), (0.7, 2), (0.25, 2)])
    shell = [[(x, y, z) for y, z in outline] for x in (-0.8, 0.8)]
    body = [sheet(shell), box((-0.82, 0.25, -1.95), (1.64, 0.5, 3.9))]
    body += [box((-0.72, 1.33, -1), (1.44, 0.05, 1.8))]
    wheel = lathe((0.01, 0.32, 0.32, 0.01), (0.1, 0.1, -0.1, -0.1), 16)
    wheels = [wheel.at((x, 0.32, z), np.pi / 2, Z) for x in (-0.76, 0.76) for z in (-1.3, 1.3)]
    lamps = [box((x, 0.55, -2.02), (0.3, 0.1, 4.04)) for x in (-0.72, 0.42)]
    move = _drive(speed * Z)
    return [
        Part(join(body).at(place), paint, 0.25, 0.3, move=move),
        Part(box((-0.7, 0.75, -1), (1.4, 0.58, 1.8)).at(place), 0.01, mirror=0.25, move=move),
        Part(join(wheels).at(place), 0.02, move=move),
        Part(join(lamps).at(place), 0, glow=(8, 7, 5) if speed > 0 else (4, 0.1, 0.1), move=move),
    ]


def street(rng: np.random.Generator) -> Set:
    """A walk along railings, under signs and wires, as two cars pass."""
    parts, glass, frames, iron = [], [], [], []
    for side in (-1, 1):
        houses = []
        for z in np.arange(-46, 6, 8.0):
            height = rng.uniform(6.5, 11)
            houses.append(box((side * 10 - 3, 0, z), (6, height, 7.8), 2.5))
            for y in np.arange(1, height - 2, 2.7):
                for at in z + np.array([0.9, 3.3, 5.7]):
                    glass.append(panel((side * 6.98, y, at), 1.2 * Z, 1.5 * Y))
                    x = side * 6.96 - 0.05
                    frames += [box((x, y, at + k), (0.1, 1.5, 0.06)) for k in (0, 0.57, 1.14)]
                    frames += [box((x, y + k, at), (0.1, 0.07, 1.2)) for k in (-0.07, 1.5)]
            x = side * 4.3
            iron += [tube([(x, 0, z), (x, 4.6, z), (0.85 * x, 5, z)], 0.05)]
            s = np.linspace(-1, 1, 13)
            iron += [tube(np.stack([7 * s, 5.4 + 0.7 * s * s, z + 2 * side * s], axis=1), 0.015)]
        tint = (0.42, 0.15, 0.09) if side > 0 else (0.55, 0.45, 0.3)
        bricks = courses(rng, mix(0.15, tint, 0.4 + noise(rng, 128)), 0.45, (16, 8))
        parts.append(Part(join(houses), bricks))
        x = side * 4.1
        iron += [tube([(x, 0, z), (x, 1.1, z)], 0.014, 4) for z in np.arange(-24, 4, 0.22)]
        iron += [tube([(x, y, -24), (x, y, 4)], 0.025) for y in (0.3, 1.1)]
    for corner, width, paper, ink in (
        ((4.4, 3.2, -6), 1.9, (0.02, 0.2, 0.08), 0.85),
        ((5.4, 4.3, -10), 1.6, (0.8, 0.6, 0.05), 0.02),
        ((-6.9, 4.4, -13), 2.5, (0.5, 0.03, 0.03), 0.85),
    ):
        board = panel(corner, width * X, -0.55 * width * Y)
        parts.append(Part(board, lettering(rng, 8, 3, paper, ink), 0.5))
    marks = [panel((-0.07, 0.01, z), 0.14 * X, 2 * Z) for z in range(-46, 6, 4)]
    marks += [panel((x, 0.012, -9), 0.45 * X, 2.5 * Z) for x in np.arange(-3.5, 3.5, 0.9)]
    slabs = courses(rng, mix(0.25, (0.45, 0.43, 0.4), noise(rng, 128)), 0.1, (32, 32))
    parts += [
        Part(panel((-60, 0, -90), 120 * X, 100 * Z, 5), mix(0.04, 0.16, noise(rng, 256, 0.8)), 0.6),
        Part(join(box((x, 0, -46), (3.1, 0.12, 54), 2.4) for x in (-7, 3.9)), slabs),
        Part(join(glass), (0.02, 0.03, 0.04), mirror=0.3),
        Part(join(frames + marks), 0.75),
        Part(join(iron), (0.03, 0.05, 0.05), 0.35),
        *_car((-1.8, 0, -19), (0.6, 0.04, 0.03), 0.2),
        *_car((2, 0, -1.5), (0.05, 0.15, 0.5), -0.17),
    ]

    def camera(t: float) -> tuple[ArrayLike, ArrayLike]:
        eye = np.array([5.3, 1.7 + 0.02 * np.sin(0.35 * t), 3 - 0.06 * t])
        return eye, eye + rotate(-Z, 0.25 + 0.18 * np.sin(0.05 * t - 1))

    sun = _light("directional", (0.35, -0.8, -0.5), 4.5, 4.1, 3.5)
    return Set(parts, [sun], (0.3, 0.35, 0.45), sky(rng), camera, 65)


def still_life(rng: np.random.Generator) -> Set:
    """A slow orbit of polished metal, fruit in a wire basket, a book and a turning armillary."""
    y, x = np.indices((128, 128))
    plaid = (x % 32 < 10) / 2 + (y % 32 < 10) / 2
    cloth = mix((0.7, 0.66, 0.58), (0.08, 0.14, 0.35), plaid + 0.5 * noise(rng, 128, 0.4) - 0.2)
    u, v = np.meshgrid(np.linspace(-1.6, 1.6, 120), np.linspace(1.2, 0, 4))
    curtain = sheet(np.stack([u, v, -0.65 + 0.03 * np.sin(23 * u + np.sin(7 * u) + v)], axis=-1), 4)
    s = np.linspace(0.3, 1.5, 8)
    rib = tube(0.17 * np.stack([np.sin(s), 0.8 - 0.8 * np.cos(s), 0 * s], axis=1), 0.0016)
    basket = [rib.at(0, k * np.pi / 14) for k in range(28)]
    basket += [hoop(0.17, 0.004).at(0.126 * Y, np.pi / 2, X)]
    fruit = [(-0.33, 0.075, 0.1), (-0.22, 0.075, 0.08), (-0.28, 0.1, -0.02), (0.02, 0.05, 0.3)]
    peel = mix((0.6, 0.03, 0.02), (0.7, 0.5, 0.05), 2 * noise(rng, 64, 1.3, 0.3) - 0.7)
    u, v = np.meshgrid(np.linspace(-0.16, 0.16, 17), (-0.11, 0.11))
    pages = sheet(np.stack([u, 0.03 + 0.02 * np.abs(np.sin(16 * u)) - 0.2 * v, v], axis=-1), (2, 1))
    rings = [hoop(0.13 - 0.015 * k, 0.004).at(0, 0.9 * k, (1, k % 2, 0)) for k in range(4)]
    globe = mix((0.03, 0.15, 0.4), (0.5, 0.45, 0.2), 20 * noise(rng, 128, 1.6) - 10.5)
    turning, brass = _spin((0.3, 0.23, -0.15), 0.04), (0.9, 0.62, 0.25)
    stand = lathe((0.07, 0.06, 0.012, 0.008), (0, 0.012, 0.03, 0.1)).at((0.3, 0, -0.15))
    parts = [
        Part(panel((-1.6, 0, -0.7), 3.2 * X, 2 * Z, 0.6), _wood(rng), 0.3),
        Part(panel((-0.4, 0.002, -0.3), 0.6 * X, 0.65 * Z, 0.3).at(-0.1 * X, 0.3), cloth),
        Part(curtain, mix((0.12, 0.02, 0.03), (0.3, 0.06, 0.06), noise(rng, 64, 0.7))),
        Part(_vase(0.42).at((-0.03, 0, -0.2)), 0.5, 0.2, 1, mirror=0.6),
        Part(ball(0.055).at((0.47, 0.055, 0.03)), brass, 0.15, 1, mirror=(0.7, 0.5, 0.2)),
        Part(join(basket).at((-0.28, 0, 0.05)), 0.8, 0.35, 0.8),
        Part(join(ball(0.052, 0.92).at(place) for place in fruit), peel, 0.25),
        Part(pages.at((0.25, 0, 0.2), -0.3), lettering(rng, 12, 10, (0.8, 0.75, 0.62), 0.03)),
        Part(stand, brass, 0.3, 0.8),
        Part(join(rings), brass, 0.3, 0.8, move=turning),
        Part(ball(0.06), globe, 0.3, move=turning),
    ]
    lights = [
        _light("point", (-0.9, 1.1, 0.7), 7, 6.2, 5),
        _light("point", (1.1, 0.7, 0.3), 0.9, 1.1, 1.5),
    ]

    def camera(t: float) -> tuple[ArrayLike, ArrayLike]:
        return rotate(np.array([0, 0.52, 1.1 - 0.002 * t]), 0.012 * t - 0.4), (0.02, 0.12, 0)

    return Set(parts, lights, (0.2, 0.19, 0.18), 0.6 * sky(rng), camera, 50)


def garden(rng: np.random.Generator) -> Set:
    """A sideways glide past trees and grass in the wind, a fence and a wind wheel."""

    def sway(bend: float) -> Movement:
        def move(vertices: Floats, t: float) -> Floats:
            x, height, z = vertices.T[..., None]
            gust = np.sin(0.13 * t + 1.1 * x + 0.7 * z) + 0.4 * np.sin(0.29 * t + 4 * x)
            return np.asarray(vertices + bend * height**2 * gust * (X + 0.4 * Z))

        return move

    wood, twigs = [], []
    for x, z in ((-2.4, -1.5), (1.2, -3.5), (3.6, -0.5), (-5, -6), (5.5, -7)):
        fork = np.array([x + 0.1, 1.3, z])
        wood.append(tube([(x, 0, z), (x + 0.02, 0.7, z), tuple(fork)], 0.09, 8))
        for reach in rng.normal((0, 1, 0), (0.7, 0.4, 0.7), (9, 3)):
            wood.append(tube([fork, fork + reach * (0.6, 0.45, 0.6), fork + reach], 0.02, 4))
            twigs.append(fork + reach + rng.normal(0, 0.22, (60, 3)))
    twigs += [rng.normal((x, 0.5, -5.2), (0.4, 0.3, 0.3), (260, 3)) for x in range(-7, 8, 2)]
    stalks = np.concatenate(twigs)
    away = rng.normal(size=stalks.shape)
    away *= 0.22 / np.linalg.norm(away, axis=1, keepdims=True)
    tufts = rng.uniform((-4, 0, -3), (4, 0, 2.5), (130, 3))
    roots = tufts.repeat(12, axis=0) + rng.normal(0, (0.05, 0, 0.05), (12 * len(tufts), 3))
    tips = roots + rng.normal((0, 0.27, 0), 0.07, roots.shape)
    blooms = tips[::24].repeat(5, axis=0)
    petals = leaves(rng, blooms, blooms + rng.normal(0, 0.04, blooms.shape), 0.05)
    fence = [box((x, 0, -4.2), (0.09, 1, 0.02)) for x in np.arange(-9, 9, 0.2)]
    fence += [box((-9, y, -4.24), (18, 0.07, 0.04)) for y in (0.25, 0.75)]
    fence += [tube([(0, 0, -0.56), (0, 1.4, -0.56)], 0.018)]
    vane = panel((0.06, 0, 0), 0.36 * X, (0, 0.1, 0.04))
    wheel = join([hoop(0.42, 0.006), *(vane.at(0, k * np.pi / 4, Z) for k in range(8))])
    green = mix((0.03, 0.11, 0.015), (0.25, 0.38, 0.05), rng.random((8, 8)))
    lawn = mix((0.04, 0.09, 0.015), (0.2, 0.26, 0.06), noise(rng, 256, 0.9))
    paving = courses(rng, mix(0.2, (0.55, 0.48, 0.4), noise(rng, 128)), 0.06, (32, 16))
    parts = [
        Part(panel((-80, 0, -80), 160 * X, 90 * Z, 6), lawn),
        Part(panel((-0.2, 0.01, -4), 1.1 * X, (-1.5, 0, 9), 1.8), paving),
        Part(join(wood), 0.5 * _wood(rng), move=sway(0.008)),
        Part(leaves(rng, stalks, stalks + away, 0.12), green, 0.4, move=sway(0.008)),
        Part(leaves(rng, roots, tips, 0.022), green, move=sway(0.4)),
        Part(petals, mix((0.8, 0.1, 0.3), (0.9, 0.8, 0.2), rng.random((4, 4))), move=sway(0.4)),
        Part(join(fence), (0.75, 0.73, 0.68)),
        Part(wheel, (0.7, 0.1, 0.05), 0.3, 0.3, move=_spin((0, 1.4, -0.5), 0.09, Z)),
    ]

    def camera(t: float) -> tuple[ArrayLike, ArrayLike]:
        x = -1.8 * np.cos(0.04 * t + 0.2)
        return (x, 1.25, 4), (0.9 * x, 1.05, -2)

    sun = _light("directional", (-0.6, -0.7, -0.45), 4.6, 4.2, 3.4)
    return Set(parts, [sun], (0.35, 0.42, 0.5), sky(rng), camera)


SETS = {build.__name__: build for build in (room, street, still_life, garden)}
