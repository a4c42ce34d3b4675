"""A scene's lens, its ground, and the path of its camera.

The world's axes are those of the camera at rest. Its unit is a render pixel at the distance
`focal`, which is the middle of the scene.
"""

import math
from dataclasses import dataclass

import numpy as np

from lightkiln.upscaler.scenes.animation import Clock, rotation
from lightkiln.upscaler.scenes.dice import Dice
from lightkiln.upscaler.scenes.tables import Floats

FORWARD = np.array([0.0, 0.0, 1.0])


@dataclass(frozen=True)
class Layout:
    size: tuple[float, float]  # of the viewport, in render pixels
    ratio: float  # output pixels a render pixel
    flat: bool  # layers that face the camera
    focal: float
    depth_ratio: float  # of the ground, at the image's centre, to the nearest objects
    ground_turn: Floats  # [3, 3]; its last column is the normal that points away from the camera

    @property
    def span(self) -> float:
        return math.sqrt(self.size[0] * self.size[1])

    @property
    def ground_depth(self) -> float:
        return self.focal * math.sqrt(self.depth_ratio)

    @property
    def eye_height(self) -> float:
        return self.ground_depth * float(self.ground_turn[2, 2])


@dataclass(frozen=True)
class CameraPath:
    turns: Floats  # [T + 1, 3, 3], from the camera to the world
    eyes: Floats  # [T + 1, 3]
    focals: Floats  # [T + 1]


def draw_layout(dice: Dice, size: tuple[float, float], ratio: float, validation: bool) -> Layout:
    span = math.sqrt(size[0] * size[1])
    flat = dice.chance(0.2)
    wide = validation or dice.chance(0.25)
    focal = max(size) * (dice.log_uniform(0.8, 2) if wide else dice.log_uniform(2.5, 14))
    if flat:
        turn: Floats = np.eye(3)
    elif dice.chance(0.3):  # the horizon is in view, or just above it
        tilt = -math.atan2(focal, size[1] * dice.uniform(0.1, 0.65))
        roll = dice.choice((0, dice.gauss(0, 0.05), dice.gauss(0, 0.4)))
        turn = rotation(roll * FORWARD) @ rotation(np.array([tilt, 0, 0]))
    else:
        tilt, heading = dice.uniform(0, 0.7 if wide else 1.1), dice.angle()
        turn = rotation(tilt * np.array([math.cos(heading), math.sin(heading), 0]))
    depth_ratio = 1 + dice.log_uniform(min(span / focal, 0.5), 4)
    return Layout(size, ratio, flat, focal, depth_ratio, turn)


def draw_speed(dice: Dice) -> float:
    """Render pixels a frame."""
    return dice.log_uniform(0.2, 4) if dice.chance(0.55) else dice.log_uniform(0.02, 12)


def draw_camera(clock: Clock, layout: Layout, speed: float) -> CameraPath:
    """A mixture of moves that shifts the image by about `speed`, which may be 0."""
    dice, focal, span = clock.dice, layout.focal, layout.span
    count = len(clock.times)
    angles, eyes, zoom = np.zeros((count, 3)), np.zeros((count, 3)), np.zeros(count)
    moves = {"truck": 4.0, "dolly": 1.2, "roll": 0.8, "zoom": 0.7}
    moves |= {} if layout.flat else {"pan": 4, "orbit": 1.5}
    for index in range(dice.randint(1, 3) if speed else 0):
        move = dice.pick(moves)
        del moves[move]
        pace = speed * (dice.uniform(0.1, 0.7) if index else 1)
        growth = pace / (0.4 * span)  # relative; a typical pixel is that far from the centre
        if move == "pan":
            angles[:, :2] += clock.path(pace, 0.45 * span) / focal
        elif move == "roll":
            angles[:, 2] += clock.swing(growth, 0.7)
        elif move == "zoom":
            zoom += clock.swing(growth, 0.35)
        elif move == "dolly":
            eyes[:, 2] += focal * clock.swing(growth, 0.25)
        else:
            # Distant things move less than the camera does, and an orbit's centre not at all.
            gain = 2.5 if move == "orbit" else layout.depth_ratio**0.3
            shift = clock.path(gain * pace, 0.5 * span)
            eyes[:, :2] += shift
            if move == "orbit":
                angles[:, :2] += shift[:, ::-1] * (1, -1) / focal
    # The camera stays above the ground. The bound is soft, so that its path has no kink.
    down, room = layout.ground_turn[:, 2], 0.5 * layout.eye_height
    descent = eyes @ down
    eyes += (room * np.tanh(descent / room) - descent)[:, None] * down
    return CameraPath(rotation(angles), eyes, focal * np.exp(zoom))
