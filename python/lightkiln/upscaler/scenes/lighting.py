"""A scene's sun, lamp, haze and sampling noise."""

import math

import numpy as np

from lightkiln.upscaler.scenes.animation import Clock, rotate
from lightkiln.upscaler.scenes.camera import CameraPath, Layout
from lightkiln.upscaler.scenes.materials import Style
from lightkiln.upscaler.scenes.tables import Fields, Floats


def draw_lighting(
    clock: Clock, style: Style, layout: Layout, camera: CameraPath, *, changing: bool, noisy: bool
) -> Fields:
    """Fields of the stage. Those that vary have a first axis of T + 1."""
    dice, span = clock.dice, layout.span
    to_camera = camera.turns.swapaxes(1, 2)
    up = -layout.ground_turn[:, 2]
    to_sun = _unit(0.7 * up + (0, -0.2, -0.5) + 0.7 * dice.direction())
    ambient = dice.log_uniform(0.1, 0.7)
    fields: Fields = {
        "up": rotate(to_camera, _unit(up + np.array([0, -1, 0]))),
        "to_sun": rotate(to_camera, to_sun),
        "sun": style.brightness * 1.8 * (1 - ambient) * (0.65 + 0.45 * style.color(1, 1)),
        "ambient": style.brightness * ambient * (0.6 + 0.5 * style.color(1, 1)),
        "mirrored_tile": style.tile(),
        "shoulder": dice.choice((0, 0.5, 1)),
    }
    if noisy or dice.chance(0.6):
        # Shadows fall nearer to the view's axis than the light does, or a narrow view would miss
        # them all.
        gap = layout.ground_depth * (1 - 1 / layout.depth_ratio)
        narrowing = min(span / gap, 1)
        to_caster = to_sun * (narrowing, narrowing, 1) + np.zeros((len(clock.times), 3))
        if changing and dice.chance(0.5):
            to_caster[:, :2] += narrowing * clock.path(dice.log_uniform(0.1, 3) / span, 0.3)
        fields["to_caster"] = rotate(to_camera, to_caster)
        fields["penumbra"] = narrowing * dice.log_uniform(0.05, 0.5) * noisy
    if noisy and (layout.flat or dice.chance(0.7)):
        fields["noise"] = dice.log_uniform(0.04, 0.5)
    if changing and dice.chance(0.5):
        pixel = layout.ground_depth / layout.focal
        center = np.full((len(clock.times), 3), layout.ground_depth)
        center[:, :2] = pixel * span * 0.4 * dice.direction()[:2]
        moves, flickers = dice.choice(((True, False), (False, True), (True, True)))
        center[:, :2] += moves * pixel * clock.path(dice.log_uniform(0.2, 5), 0.5 * span)
        lamp = style.color(1, 1) * style.brightness * dice.log_uniform(0.7, 6)
        fields["lamp"] = lamp * clock.flicker()[:, None] if flickers else lamp
        fields["lamp_center"] = rotate(to_camera, center - camera.eyes)
        fields["lamp_falloff"] = math.pow(pixel * span * dice.uniform(0.2, 0.55), -2)
    if not layout.flat and dice.chance(0.25):
        fields["haze"] = style.brightness * style.color(0.4, 0.8)
        fields["haze_density"] = dice.log_uniform(0.02, 0.3) / layout.ground_depth
    return fields


def _unit(vector: Floats) -> Floats:
    return vector / math.hypot(*vector)
