"""Tiny scenes, written as other programs write them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from lightkiln.camera import orbit
from lightkiln.images import resize_image, write_image
from lightkiln.projection import rays_through

SIZE = (24, 16)
CENTERED = orbit((1, 2, 3), 4, 9, size=SIZE)
CAMERAS = [replace(camera, fx=25.0, fy=26.0, cx=11.5, cy=8.25) for camera in CENTERED]
KEPT = np.random.default_rng(0).random(SIZE[::-1]) < 0.9


def picture(seed, size=SIZE):
    return np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)


def put_image(file, pixels, orientation=None):
    file.parent.mkdir(parents=True, exist_ok=True)
    if orientation is None:
        write_image(file, pixels * np.uint8(255) if pixels.dtype == bool else pixels)
    else:
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(pixels).save(file, exif=exif)


def put_images(folder, count=9, size=SIZE):
    for at in range(count):
        put_image(folder / f"{at}.png", picture(at, size))


def write_transforms(folder, frames=None, **fields):
    """The first of CAMERAS, with one entry of `frames` laid over each. None removes a field."""
    frames = [{}] * len(CAMERAS) if frames is None else frames
    put_images(folder / "images", len(frames))
    document = {"fl_x": 25, "fl_y": 26, "cx": 11.5, "cy": 8.25, "w": 24.0, "h": 16.0} | fields
    document["frames"] = [
        {
            "file_path": f"images/{at}.png",
            "transform_matrix": (CAMERAS[at].camera_to_world @ np.diag([1, -1, -1, 1])).tolist(),
        }
        | frame
        for at, frame in enumerate(frames)
    ]
    file = folder / "transforms.json"
    file.write_text(
        json.dumps({key: value for key, value in document.items() if value is not None})
    )
    return file


def assert_same_cameras(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one.size, one.distortion) == (other.size, other.distortion)
        assert one.packed == pytest.approx(other.packed, abs=1e-9)


def photograph_corner(camera):
    """The mottled planes x = 0, y = 0 and z = 0, from where all three are positive."""
    origins, directions = rays_through(camera, np.dstack(np.indices(camera.size[::-1])[::-1]) + 0.5)
    distances = np.where(directions < 0, -origins / directions, np.inf)
    hits = origins + directions * distances.min(axis=2, keepdims=True)
    texels = (hits * 256).astype(int) % 1024
    wall = distances.argmin(axis=2)
    u, v = (np.take_along_axis(texels, (wall[..., None] + by) % 3, 2)[..., 0] for by in (1, 2))
    textures = np.stack([resize_image(picture(at, (64, 64)), (1024, 1024)) for at in range(3)])
    return textures[wall, u, v]
