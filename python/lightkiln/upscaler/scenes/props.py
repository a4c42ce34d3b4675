"""The objects of a scene: what they look like, where they stand and how they move."""

import math
from dataclasses import dataclass

import numpy as np

from lightkiln.upscaler.scenes.animation import Clock
from lightkiln.upscaler.scenes.camera import FORWARD, Layout
from lightkiln.upscaler.scenes.materials import Style
from lightkiln.upscaler.scenes.tables import Fields, Floats, Shape

_SOLIDS = {Shape.ELLIPSOID: 3.0, Shape.BOX: 4.0, Shape.CYLINDER: 2.0, Shape.QUAD: 1.5}
_FLATS = {Shape.QUAD: 4.0, Shape.DISC: 3.0, Shape.TRIANGLE: 1.5}
_VALIDATION_ONLY = {Shape.OCTAHEDRON: 3.0}


@dataclass
class Prop:
    """Each curve is a constant, or has a first axis of T + 1."""

    fields: Fields
    half_sizes: Floats  # [3]
    center: Floats  # [3]
    facing: Floats  # [3]: a rotation vector
    spin: Floats | float = 0.0  # [3]: a rotation vector, applied after `facing`
    scroll: Floats | float = 0.0  # [2]
    glow: Floats | float = 1.0
    carried: bool = False  # it moves with the camera, as a player or a gauge does


def draw_sky(style: Style, layout: Layout) -> Prop:
    dice = style.dice
    paper = style.color(0.5, 1)
    fields: Fields = {"paper": paper, "tint": paper, "ink": style.color(0.4, 1)}
    fields["pattern"] = style.gradient()
    if dice.chance(0.65):
        fields |= style.image(dice.uniform(0.2, 1))
    fields |= {"shape": Shape.SKY, "extent": layout.focal * layout.ratio}
    return Prop(style.unlit(fields), np.ones(3), np.zeros(3), np.array([0, math.pi, 0]))


def draw_ground(style: Style, layout: Layout) -> Prop:
    # Paint is stretched along a steep slope, or it would all be finer than a pixel.
    stretch = min(2.5 * layout.ground_turn[2, 2], 1) ** -style.dice.uniform(0.7, 1)
    half_sizes = layout.ground_depth / layout.focal * np.array([1, stretch, 1])
    fields = style.surface(busy=True) | {"shape": Shape.PLANE, "extent": layout.ratio}
    return Prop(fields, half_sizes, layout.ground_depth * FORWARD, np.zeros(3))


def draw_prop(style: Style, layout: Layout, spread: float, *, sprite: bool = False) -> Prop:
    """A body, a wire or a cut-out sheet, within `spread` render pixels of the viewport."""
    dice, span = style.dice, layout.span
    role = dice.pick({"body": 6, "wire": 0 if sprite else 2.2, "sheet": 1.4})
    flat = layout.flat or sprite or role == "sheet"
    extra = _VALIDATION_ONLY if style.atlas.validation and role == "body" else {}
    shape = dice.pick(_FLATS if flat else _SOLIDS | extra)
    fields = style.surface()
    radius = span * (dice.log_uniform(0.08, 0.3) if dice.chance(0.8) else dice.uniform(0.015, 0.1))
    half_sizes = np.array([radius * dice.log_uniform(0.55, 1.5) for _ in range(3)])
    if role == "wire":
        shape = Shape.QUAD if flat else Shape.CYLINDER
        thickness = dice.log_uniform(0.2, 4) / layout.ratio
        half_sizes = np.array([thickness / 2, span * dice.uniform(0.2, 0.9), thickness / 2])
    elif role == "sheet":
        half_sizes = np.array([span * dice.log_uniform(0.15, 0.45) for _ in range(3)])
        fields["cutout"] = style.cutout()
    elif dice.chance(0.3):
        half_sizes[:] = radius
    if sprite:
        fields["opacity"] = 1 if dice.chance(0.25) else dice.uniform(0.2, 0.8)
        fields["feather"] = dice.choice((0, 1))
        half_sizes *= 0.7
    fields |= {"shape": shape, "extent": half_sizes * layout.ratio}

    x, y = ((side / 2 + spread) * dice.uniform(-1, 1) for side in layout.size)
    ray = np.array([x / layout.focal, y / layout.focal, 1])
    descent = max(ray @ layout.ground_turn[:, 2], 0.4 * layout.ground_turn[2, 2])
    resting = not flat and role == "body" and dice.chance(0.35)
    lift = 0.01 if resting else dice.uniform(0.6 if sprite else 0.1, 1)
    depth = layout.eye_height / descent / layout.depth_ratio**lift
    facing = style.slant() * FORWARD
    if not (layout.flat or sprite):
        most = 0.9 if shape >= Shape.PLANE or role == "wire" else 2.5
        if not style.upright:
            facing += dice.uniform(0, most) * dice.direction()
        elif not facing.any():
            facing[1] = dice.uniform(-most, most)
    return Prop(fields, half_sizes * depth / layout.focal, depth * ray, facing)


def set_moving(prop: Prop, clock: Clock, layout: Layout, speed: float) -> None:
    """Slides it, turns it or both, so that its image moves by about `speed`."""
    dice = clock.dice
    pixel = float(prop.center[2]) / layout.focal
    slides, turns = dice.choice(((True, False), (True, True), (True, True), (False, True)))
    if slides:
        offsets = np.zeros((len(clock.times), 3))
        offsets[:, :2] = clock.path(speed, 0.5 * layout.span)
        if not layout.flat and dice.chance(0.3):
            offsets[:, 2] = layout.focal * clock.swing(speed / layout.span, 0.15)
        prop.center = prop.center + pixel * offsets
    if turns:
        planar = layout.flat or (prop.fields["shape"] >= Shape.PLANE and dice.chance(0.7))
        rate = min(speed * dice.uniform(0.2, 1) * pixel / float(prop.half_sizes.max()), 0.3)
        prop.spin = clock.spin(rate)[:, None] * (FORWARD if planar else dice.direction())


def set_changing(prop: Prop, clock: Clock, style: Style) -> None:
    """Changes its look in a way that motion does not describe."""
    if clock.dice.chance(0.45):
        prop.scroll = clock.path(clock.dice.log_uniform(0.1, 5), 200)
    else:
        style.set_glowing(prop.fields)
        prop.glow = clock.flicker()
