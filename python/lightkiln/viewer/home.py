"""The view that a viewer opens on, and how the browser's camera maps to the world.

The browser's controls suit one scale and one up direction. So it always orbits the origin from
`DISTANCE` away with z up, and the world's place, units and turn are applied here, in float64.
"""

import math
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.framing import look_one_way, poses_of, viewed_cube
from lightkiln.scene import Scene
from lightkiln.viewer import orbits
from lightkiln.viewer.subjects import CloudSubject, Subject

DISTANCE = 3.0
_SHAPE = (400, 300)  # of the orbits' frames, whose height any window shows whole
_CAPTURE_TILT = math.radians(15)  # between a capture from one side and one from all around
_FORWARD_DEPTH = 2  # in near planes: the middle of NDC
_LEVEL = 0.01  # the smaller, the more cameras' level horizons outweigh their mean up
_Vector = NDArray[np.float64]


class Home:
    """Stands where `camera` does, with its field of view, and faces `target`."""

    def __init__(self, camera: Camera, target: _Vector, up: _Vector) -> None:
        self.camera, self.target, self.up = camera, target, up
        offset = camera.camera_to_world[:3, 3] - target
        # QR completes the axes even if the camera looks straight down.
        axes, scales = np.linalg.qr(np.column_stack([up, offset]))
        z, x = (axes * np.where(np.diag(scales) < 0, -1, 1)).T
        self._turn = np.column_stack([x, np.cross(z, x), z])
        self._unit = math.hypot(*offset) / DISTANCE
        self._slope = camera.height / camera.fy / 2

    @classmethod
    def of(cls, subject: Subject, up: orbits.Axis | None, scene: Scene | None) -> Self:
        camera, target, pole = _framing(subject, up)
        if scene is not None:
            pole = _up_of(scene)
            if not any(each.orthographic for each in scene.cameras):
                camera, target = _typical_view(scene, pole, target)
        return cls(camera, target, pole if up is None else orbits.axis_vector(up))

    @property
    def position(self) -> _Vector:
        """Of the browser's camera, when it is home."""
        offset = self.camera.camera_to_world[:3, 3] - self.target
        return np.asarray(offset @ self._turn / self._unit)

    @property
    def fov(self) -> float:
        """In radians, across a window's shorter side."""
        return 2 * math.atan(self._slope)

    def camera_at(self, pose: _Vector, size: tuple[int, int]) -> Camera:
        """The world's camera for the browser's camera-to-world `pose`, [3, 4]."""
        placed = self._turn @ pose
        placed[:, 3] = self.target + self._unit * placed[:, 3]
        focal = min(size) / 2 / self._slope
        return Camera(placed, focal, focal, size[0] / 2, size[1] / 2, *size)


def _framing(subject: Subject, up: orbits.Axis | None) -> tuple[Camera, _Vector, _Vector]:
    """A camera, what it faces and what is up, from the subject alone."""
    if isinstance(subject, CloudSubject):
        ball = subject.ball
    elif frame := subject.grid.options.ndc_frame:
        _, down, forward = np.array(frame.axes)
        (camera,) = orbits.sway(subject.grid, np.zeros(1), _SHAPE)
        return camera, frame.origin + _FORWARD_DEPTH * forward, -down
    elif (behind := subject.grid.background) and (frame := behind.frame):
        (camera,) = orbits.circle(frame, np.zeros(1), _CAPTURE_TILT, _SHAPE, up)
        return camera, np.array(frame.origin), -np.array(frame.axes[1])
    else:
        ball = orbits.grid_ball(subject.grid)
    return orbits.orbit_around(*ball, 1, _SHAPE, up)[0], ball[0], orbits.axis_vector("z")


def _up_of(scene: Scene) -> _Vector:
    """Cameras tilt far more than they roll, so up is across all their right axes."""
    poses = poses_of(scene)
    spread = poses[..., 0].T @ poses[..., 0] / len(poses) + _LEVEL * np.eye(3)
    return np.asarray(np.linalg.solve(spread, -poses[..., 1].mean(axis=0)), np.float64)


def _typical_view(scene: Scene, up: _Vector, middle: _Vector) -> tuple[Camera, _Vector]:
    """The camera of median tilt, and what the cameras face, or else a point as far as `middle`."""
    poses = poses_of(scene)
    at = int(np.argsort(poses[..., 2] @ up)[len(poses) // 2])
    if not look_one_way(scene) and (cube := viewed_cube(scene)):
        return scene.cameras[at], cube[0]
    forward, eye = poses[at, :, 2], poses[at, :, 3]
    return scene.cameras[at], eye + forward * (math.hypot(*middle - eye) or 1.0)
