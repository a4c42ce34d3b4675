"""Small models for the viewer to show, and what it should make of them."""

import numpy as np

from lightkiln import voxels
from lightkiln.camera import Camera
from lightkiln.devices import device_number
from lightkiln.spheres import Cloud
from lightkiln.viewer.home import Home
from lightkiln.viewer.painter import Painter
from lightkiln.viewer.subjects import subject_of
from voxel_scene import CENTERS, COLORS, RADII


def ball_cloud(scale=1.0, shift=0.0):
    centers, radii = scale * CENTERS + shift, scale * RADII
    return Cloud(centers, radii, COLORS, np.ones(4), 1e-3, None, None, (1.0, 1.0, 1.0))


def ball_grid(scale=1.0, shift=0.0):
    """The same four balls."""
    points = (np.stack(np.indices((32, 32, 32)), axis=-1) + 0.5) / 16 - 1
    gaps = np.linalg.norm(points[..., None, :] - CENTERS, axis=-1) - RADII
    links = np.where(gaps.min(axis=-1) < 0, gaps.argmin(axis=-1), -1).astype(np.int32)
    density = np.full((4, 1), 200 / scale, np.float32)
    sh = ((COLORS - 0.5) * np.sqrt(4 * np.pi)).astype(np.float32)
    return voxels.Grid(links, density, sh, shift, scale)


def home_camera(home, size):
    """The world's camera, for a browser that has not been touched."""
    pose = Camera.look_at(home.position, (0, 0, 0), size=size).camera_to_world[:3]
    return home.camera_at(pose, size)


def first_picture(model, size, mode="color", device="cpu", up=None, scene=None):
    """[H, W, 3] from 0 to 1."""
    subject = subject_of(model, device_number(device))
    camera = home_camera(Home.of(subject, up, scene), size)
    return Painter(device_number(device)).paint(subject, camera, mode) / 255
