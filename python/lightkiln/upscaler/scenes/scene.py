"""One viewport's random scene, as the tracer's tables."""

from dataclasses import dataclass

import numpy as np

from lightkiln.upscaler.scenes.animation import Clock, rotate, rotation
from lightkiln.upscaler.scenes.atlas import Atlas
from lightkiln.upscaler.scenes.camera import (
    CameraPath,
    Layout,
    draw_camera,
    draw_layout,
    draw_speed,
)
from lightkiln.upscaler.scenes.lighting import draw_lighting
from lightkiln.upscaler.scenes.materials import Style
from lightkiln.upscaler.scenes.props import (
    Prop,
    draw_ground,
    draw_prop,
    draw_sky,
    set_changing,
    set_moving,
)
from lightkiln.upscaler.scenes.tables import OBJECT, POSE, STAGE, Shape, Table, fill

_MOST_SOLIDS, _MOST_SPRITES = 18, 3
CAPACITY = 2 + _MOST_SOLIDS + _MOST_SPRITES  # with the sky and the ground

_SKY, _GROUND = 0, 1
_SKY_DEPTH = 60  # times the ground's
_UNBOUNDED = 1e18  # float32 holds its square


@dataclass(frozen=True)
class Scene:
    stages: Table  # [T]
    objects: Table  # [CAPACITY]
    poses: Table  # [T, CAPACITY]


def draw_scene(clock: Clock, atlas: Atlas, size: tuple[float, float], ratio: float) -> Scene:
    """`size` is the viewport's, in render pixels. A validation atlas gives a validation scene."""
    dice, validation = clock.dice, atlas.validation
    moving = "all" if validation else dice.pick({"all": 8, "objects": 1, "nothing": 1})
    changing = moving != "nothing" and dice.chance(0.42)
    speed = dice.log_uniform(0.3, 3) if validation else draw_speed(dice)
    layout = draw_layout(dice, size, ratio, validation)
    style = Style(dice, atlas, lit=not layout.flat)
    camera = draw_camera(clock, layout, speed if moving == "all" else 0)

    spread = min(8 * speed, 0.25 * layout.span) if moving == "all" else 0
    count = dice.randint(2, 8) if dice.chance(0.15) else dice.randint(9, _MOST_SOLIDS)
    solids = [draw_prop(style, layout, spread) for _ in range(count)]
    restless = {"all": dice.choice((0, 0.2, 0.5, 0.9)), "objects": dice.uniform(0.2, 0.9)}
    for index, prop in enumerate(solids):
        certain = index < 3 and (validation or moving == "objects")
        if certain or dice.chance(restless.get(moving, 0)):
            pace = speed * dice.log_uniform(0.4, 2) if dice.chance(0.5) else draw_speed(dice)
            set_moving(prop, clock, layout, min(pace, 12))
        prop.carried = not certain and dice.chance(0.03)
    sprites = []
    if changing:
        for prop in solids[-dice.randint(1, 3) :]:
            set_changing(prop, clock, style)
        for _ in range(dice.randint(1, _MOST_SPRITES) if dice.chance(0.5) else 0):
            sprites.append(sprite := draw_prop(style, layout, 0, sprite=True))
            set_moving(sprite, clock, layout, dice.log_uniform(0.2, 5))
            sprite.glow = clock.flicker() if dice.chance(0.25) else 1.0
    props = [draw_sky(style, layout), draw_ground(style, layout), *solids, *sprites]

    objects = np.zeros(CAPACITY, OBJECT)
    for index, prop in enumerate(props):
        fill(objects[index : index + 1], prop.fields)
    noisy = not validation and dice.chance(0.12)
    stages = np.zeros(len(clock.times), STAGE)
    fill(stages, draw_lighting(clock, style, layout, camera, changing=changing, noisy=noisy))
    stages["solids"], stages["objects"] = len(props) - len(sprites), len(props)
    stages["focal"], stages["sky_depth"] = camera.focals, _SKY_DEPTH * layout.ground_depth
    return Scene(stages[1:], objects, _poses(props, layout, camera))


def _poses(props: list[Prop], layout: Layout, camera: CameraPath) -> Table:
    times = len(camera.eyes)
    table = np.zeros((times, CAPACITY), POSE)
    poses = table[:, : len(props)]
    centers, spins = np.zeros((2, times, len(props), 3))
    for index, prop in enumerate(props):
        centers[:, index], spins[:, index] = prop.center, prop.spin
        poses["scroll"][:, index], poses["glow"][:, index] = prop.scroll, prop.glow
    turns = rotation(spins) @ rotation(np.array([prop.facing for prop in props]))
    turns[:, _GROUND] = layout.ground_turn

    placed = [not prop.carried for prop in props]
    to_camera = camera.turns.swapaxes(1, 2)[:, None]
    turns[:, placed] = to_camera @ turns[:, placed]
    centers[:, placed] = rotate(to_camera, centers[:, placed] - camera.eyes[:, None])
    centers[:, _SKY] = 0  # it is infinitely far, so only turning moves it

    half_sizes = np.array([prop.half_sizes for prop in props])
    poses["center"] = centers
    poses["to_local"] = turns.swapaxes(2, 3) / half_sizes[:, :, None]
    poses["radius"] = [_bounding_radius(prop) for prop in props]

    back = turns[:-1] @ turns[1:].swapaxes(2, 3)
    shift = centers[:-1] - rotate(back, centers[1:])
    earlier = np.concatenate([back, shift[..., None]], axis=3)
    earlier[:, :, :2] *= (camera.focals[:-1] / camera.focals[1:])[:, None, None, None]
    poses["change"][1:] = earlier - np.eye(3, 4)
    return table[1:]


def _bounding_radius(prop: Prop) -> float:
    shape, (x, y, z) = prop.fields["shape"], prop.half_sizes
    if shape == Shape.PLANE:
        return _UNBOUNDED
    corners = {
        Shape.BOX: (x, y, z),
        Shape.CYLINDER: (max(x, z), y),
        Shape.QUAD: (x, y),
        Shape.TRIANGLE: (x, y),
    }
    return 1.001 * float(np.linalg.norm(corners.get(shape, max(x, y, z))))
