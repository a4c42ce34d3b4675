"""Posed photographs of generated still scenes, for the kinds of capture that have no data set here.

The upscaler's ray tracer takes them. Lengths are metres, with z up and the ground at z = 0. A seed
names one world and one set of poses, whatever the size of the pictures.
"""

import colorsys
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightkiln import _native
from lightkiln.arguments import image_size, integer
from lightkiln.camera import Camera
from lightkiln.devices import device_number
from lightkiln.scene import Scene
from lightkiln.tensors import FLOAT, HALF, empty, to_numpy, upload
from lightkiln.upscaler.scenes import Atlas, texture_atlas
from lightkiln.upscaler.scenes.animation import rotation
from lightkiln.upscaler.scenes.dice import Dice
from lightkiln.upscaler.scenes.tables import (
    OBJECT,
    POSE,
    STAGE,
    TILE_SIDE,
    Fields,
    Filter,
    Floats,
    Pattern,
    Shape,
    fill,
)

SKY_DEPTH = 1e5  # what `photograph` reports where a ray meets nothing

_HELD_OUT_EVERY = 8
_MOST_VIEWS = 4096
_SAMPLES = 32  # a pixel
_FOV_DEGREES = 62  # across the width, as on a phone
_TEXEL_ANGLE = 0.003  # radians, from where the cameras stand: 2.5 pixels of a picture 1008 wide
_GROUND_DISTANCE = 5  # the ground is painted to be seen from this far
_UNBOUNDED = 1e18  # float32 holds its square
_UP = np.array([0.0, 0.0, 1.0])
_STANDING = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])  # a shape's own y points down
_SOLIDS = (Shape.ELLIPSOID, Shape.BOX, Shape.CYLINDER)
_PATTERNS = (Pattern.STRIPES, Pattern.BRICKS, Pattern.CELLS, Pattern.DOTS, Pattern.GLYPHS)


@dataclass(frozen=True)
class Thing:
    fields: Fields  # of the tracer's table of objects
    center: Floats  # [3]
    half_sizes: Floats  # [3], along its own axes
    turn: Floats  # [3, 3], from its own axes to the world's


@dataclass(frozen=True)
class World:
    atlas: Atlas
    things: list[Thing]  # the sky, the ground, then solids
    to_sun: Floats  # [3]


def forward_facing(
    size: tuple[int, int], views: int = 32, device: object = None, seed: int = 0
) -> Scene:
    """A hand-held patch of nearly parallel views of things from 2 m away to a wall at 30 m.

    `size` is (width, height). Every eighth view is held out, starting with the first.
    """
    return _capture(*forward_facing_setup(size, views, seed), device)


def surrounded(
    size: tuple[int, int], views: int = 96, device: object = None, seed: int = 0
) -> Scene:
    """Views from all around a laden table, on a plain with hills and buildings, under a sky.

    `size` is (width, height). Every eighth view is held out, starting with the first.
    """
    return _capture(*surrounded_setup(size, views, seed), device)


def forward_facing_setup(
    size: tuple[int, int], views: int, seed: int = 0
) -> tuple[World, list[Camera]]:
    """What `forward_facing` photographs, and from where. The cameras look along y."""
    size, views, builder = _start(size, views, seed, "forward facing")
    dice = builder.dice
    builder.sky_and_ground()
    builder.solid(Shape.BOX, (0, 31, 0), (120, 2, 80), distance=40, pattern=Pattern.BRICKS)
    # Bearings take turns, so that the near things leave the far ones in view.
    count, first_bearing = 13, dice.random()
    for index, distance in enumerate(np.geomspace(2.6, 20, count).tolist()):
        x = distance * ((first_bearing + 0.382 * index) % 1 - 0.5)
        width = distance * dice.uniform(0.13, 0.19)
        shape, heading = _SOLIDS[index % 3], dice.angle()
        height = width * dice.uniform(0.9, 1.3) if index < 6 else distance * dice.uniform(0.2, 0.4)
        lift = dice.uniform(0.45, 1.3) if index < 6 else 0
        builder.solid(shape, (x, distance, lift), (width, width, height), distance, heading)
        if lift:
            post = (0.2 * width, 0.2 * width, lift + height / 2)
            builder.solid(Shape.CYLINDER, (x, distance, 0), post, distance)

    # Rows are swept back and forth. The first view, which is held out, is not at a corner.
    rows = max(round(math.sqrt(views / 1.5)), 1)
    cameras = []
    for index in range(views):
        progress = ((index + 0.5) / views + 0.5 / rows) % 1
        row, along = divmod(progress * rows, 1)
        x, z = (along - 0.5) * (-1) ** int(row), (row + 0.5) / rows - 0.5
        eye = np.array([0.9 * x, 0, 1.4 + 0.6 * z]) + 0.03 * dice.direction()
        target = np.array([0, 7, 0.9]) + 0.15 * dice.direction()
        cameras.append(_hand_held(dice, eye, target, size))
    return builder.world(to_sun=(-0.5, -0.55, 0.67)), cameras


def surrounded_setup(
    size: tuple[int, int], views: int, seed: int = 0
) -> tuple[World, list[Camera]]:
    """What `surrounded` photographs, and from where. The table stands at the origin."""
    size, views, builder = _start(size, views, seed, "surrounded")
    dice = builder.dice
    builder.sky_and_ground()
    builder.solid(Shape.CYLINDER, (0, 0, 0), (0.4, 0.4, 0.5), 3, pattern=Pattern.BRICKS)
    builder.solid(Shape.CYLINDER, (0, 0, 0.5), (1.6, 1.6, 0.08), 3)
    builder.solid(Shape.ELLIPSOID, (0, 0, 0.56), (0.45, 0.45, 0.8), 2.5)
    for index in range(5):
        x, y = _around(0.52, (index + dice.uniform(-0.1, 0.1)) / 5)
        width, height = dice.uniform(0.2, 0.28), dice.uniform(0.22, 0.45)
        builder.solid(_SOLIDS[index % 3], (x, y, 0.58), (width, width, height), 2.2, dice.angle())
    count = 13
    for index, distance in enumerate(np.geomspace(6, 60, count).tolist()):
        x, y = _around(distance, (5 * index + dice.uniform(-0.3, 0.3)) / count)
        width, height = distance * dice.uniform(0.2, 0.35), distance * dice.uniform(0.14, 0.28)
        shape = _SOLIDS[index % 3]
        sunk = height if shape == Shape.ELLIPSOID else 0  # it becomes a bush or a hill
        builder.solid(shape, (x, y, -sunk), (width, width, height + sunk), distance, dice.angle())

    # Two laps, whose heights rise and fall out of step.
    cameras = []
    for index in range(views):
        turns = 2 * (index + dice.uniform(-0.2, 0.2)) / views + (2 * index >= views) / views
        height = 1.4 + 0.55 * math.sin(2.5 * math.tau * turns) + dice.uniform(-0.05, 0.05)
        eye = np.array([*_around(dice.uniform(2.4, 2.8), turns), height])
        target = np.array([0, 0, 0.7]) + 0.08 * dice.direction()
        cameras.append(_hand_held(dice, eye, target, size))
    return builder.world(to_sun=(-0.4, -0.4, 0.82)), cameras


def photograph(
    world: World, camera: Camera, device: object = None
) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """The antialiased sRGB picture [H, W, 3], and the camera's z [H, W] at each pixel's centre.

    The camera has square pixels, a central principal point and no distortion.
    """
    number, things = device_number(device), world.things
    to_camera, eye = camera.camera_to_world[:3, :3].T, camera.camera_to_world[:3, 3]
    objects, poses = np.zeros((1, len(things)), OBJECT), np.zeros((1, 1, len(things)), POSE)
    for index, thing in enumerate(things):
        shape = thing.fields["shape"]
        pose = {
            "center": 0 if shape == Shape.SKY else to_camera @ (thing.center - eye),
            "radius": _UNBOUNDED if shape == Shape.PLANE else 1.001 * math.hypot(*thing.half_sizes),
            "to_local": (to_camera @ thing.turn).T / thing.half_sizes[:, None],
        }
        fill(objects[:, index], thing.fields)
        fill(poses[:, :, index], pose)
    stage = np.zeros((1, 1), STAGE)
    fill(stage, {"solids": len(things), "objects": len(things), "sky_depth": SKY_DEPTH})
    fill(stage, {"focal": camera.fx, "up": to_camera @ _UP, "shoulder": 1})
    fill(stage, {"to_sun": to_camera @ world.to_sun, "sun": (1.9, 1.75, 1.5)})
    fill(stage, {"to_caster": to_camera @ world.to_sun, "ambient": (0.4, 0.45, 0.55)})

    inputs = [upload(table[..., None].view(np.uint8), number) for table in (stage, objects, poses)]
    inputs += [world.atlas.on(number), upload(np.zeros((1, 2), np.float32), number)]
    layouts = (((3,), HALF), ((), FLOAT), ((2,), HALF), ((3,), HALF))
    planes = [
        empty((1, camera.height, camera.width, *channels), dtype, device=number)
        for channels, dtype in layouts
    ]
    _native.upscaler_trace((*inputs, *planes), None, 1, _SAMPLES, True, 0)
    _, depth, _, picture = planes
    levels = np.rint(255 * to_numpy(picture)[0].astype(np.float32).clip(0, 1))
    return levels.astype(np.uint8), to_numpy(depth)[0]


class _Builder:
    """Collects a world's things, and paints each as finely as it will be seen."""

    def __init__(self, dice: Dice) -> None:
        self.dice, self.atlas = dice, texture_atlas()
        self.things: list[Thing] = []

    def world(self, to_sun: tuple[float, float, float]) -> World:
        return World(self.atlas, self.things, np.divide(to_sun, math.hypot(*to_sun)))

    def sky_and_ground(self) -> None:
        # The smoothest tile makes clouds. It goes round a whole number of times, leaving no seam.
        finest = self.atlas.texels[:, : TILE_SIDE**2, 0].astype(np.float32)
        tile = int((np.abs(np.diff(finest)).mean(axis=1) / finest.std(axis=1))[::2].argmin()) * 2
        blue, cloud = np.array([0.45, 0.75, 1.5]), np.array([0.9, 0.6, 0.15])
        sky: Fields = {
            "shape": Shape.SKY,
            "extent": 1,
            "paper": blue,
            "tint": blue,
            "filter": Filter.TRILINEAR,
            "tile": tile,
            "tile_mapping": self._mapping(math.tau / (6 * TILE_SIDE), math.pi / 2, TILE_SIDE),
            "tile_gain": cloud / self.atlas.means[tile],
            "tile_floor": 0.6,
        }
        self.things.append(Thing(sky, np.zeros(3), np.ones(3), _STANDING))
        ground = self._paint(np.array([0.36, 0.38, 0.2]), _GROUND_DISTANCE, Pattern.CELLS)
        ground |= {"shape": Shape.PLANE, "extent": 1}
        self.things.append(Thing(ground, np.zeros(3), np.ones(3), np.diag([1.0, -1, -1])))

    def solid(
        self,
        shape: Shape,
        foot: ArrayLike,
        sizes: tuple[float, float, float],
        distance: float,
        heading: float = 0.0,
        *,
        pattern: Pattern | None = None,
    ) -> None:
        """`foot` is the middle of its underside, and `sizes` its width, depth and height."""
        dice = self.dice
        if pattern is None and dice.chance(0.4):
            pattern = dice.choice(_PATTERNS)
        hue, saturation = dice.gauss(0.08, 0.25) % 1, dice.uniform(0.15, 0.6)
        color = np.square(colorsys.hsv_to_rgb(hue, saturation, dice.uniform(0.65, 0.95)))
        half_sizes = np.array(sizes)[[0, 2, 1]] / 2
        fields = self._paint(color, distance, pattern) | {"shape": shape, "extent": half_sizes}
        if shape != Shape.BOX and dice.chance(0.5):
            fields |= {"shininess": 20, "specular": 0.3}
        center = np.asarray(foot) + half_sizes[1] * _UP
        self.things.append(Thing(fields, center, half_sizes, rotation(heading * _UP) @ _STANDING))

    def _paint(self, color: Floats, distance: float, pattern: Pattern | None) -> Fields:
        dice, texel = self.dice, distance * _TEXEL_ANGLE
        tile, strength = dice.randrange(self.atlas.generated), 0.55 if pattern else 0.8
        fields: Fields = {
            "lit": 1,
            "paper": color,
            "tint": 0.7 * color,
            "ink": 0.3 * color,
            "filter": Filter.TRILINEAR,
            "tile": tile,
            "tile_mapping": self._mapping(texel, dice.angle(), TILE_SIDE),
            "tile_gain": strength / (self.atlas.means[tile] + 0.02),
            "tile_floor": 1 - strength,
        }
        if pattern is None:
            return fields | {"tint": color}
        width = {Pattern.STRIPES: 0.2, Pattern.DOTS: 0.25, Pattern.GLYPHS: 0.1}.get(pattern, 0.05)
        return fields | {"pattern": self._pattern(pattern, texel * dice.uniform(14, 20), width)}

    def _pattern(self, kind: Pattern, period: float, width: float) -> Fields:
        fields: Fields = {"kind": kind, "seed": self.dice.getrandbits(31), "width": width}
        return fields | {"sharpness": 20, "mapping": self._mapping(period, 0, 8)}

    def _mapping(self, unit: float, angle: float, shift: float) -> list[list[float]]:
        cos, sin = math.cos(angle) / unit, math.sin(angle) / unit
        return [[cos, sin, self.dice.uniform(0, shift)], [-sin, cos, self.dice.uniform(0, shift)]]


def _start(
    size: tuple[int, int], views: int, seed: int, kind: str
) -> tuple[tuple[int, int], int, _Builder]:
    size = image_size(size, "size", 1, _native.MAX_RENDER_SIDE)
    views, seed = integer(views, "views", 1, _MOST_VIEWS), integer(seed, "seed", 0, 2**64 - 1)
    return size, views, _Builder(Dice(f"{kind} {seed}"))


def _around(radius: float, turns: float) -> tuple[float, float]:
    return radius * math.cos(math.tau * turns), radius * math.sin(math.tau * turns)


def _hand_held(dice: Dice, eye: Floats, target: Floats, size: tuple[int, int]) -> Camera:
    up = _UP + 0.025 * dice.direction()
    return Camera.look_at(eye, target, up, size=size, fov_degrees=_FOV_DEGREES)


def _capture(world: World, cameras: list[Camera], device: object) -> Scene:
    return Scene(
        cameras,
        [photograph(world, camera, device)[0] for camera in cameras],
        [f"{index:03}" for index in range(len(cameras))],
        [index % _HELD_OUT_EVERY == 0 for index in range(len(cameras))],
    )
