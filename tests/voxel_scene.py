"""A small scene for the tests of voxel fitting: four matt balls, traced in NumPy."""

import json
from functools import cache

import numpy as np
from PIL import Image

import lightkiln as lk
from lightkiln.camera import orbit
from lightkiln.reference import voxels as reference
from lightkiln.testing.voxels import as_view
from lightkiln.voxels import Stage

CENTERS = np.array([[0.5, 0, -0.2], [-0.4, 0.4, -0.2], [-0.3, -0.5, -0.1], [0, 0, 0.5]])
RADII = np.array([0.5, 0.45, 0.4, 0.4])
COLORS = np.array([[9, 1, 1], [1, 8, 1], [1, 2, 9], [9, 8, 1]]) / 10
SUBPIXELS = 3  # along a pixel's side
STAGE = Stage(12, 4, 333, (0.5, 0.2), (0.05, 0.01), 2e-2, 1e-2)


def photograph(camera):
    """[H, W, 4], with straight alpha."""
    width, height = camera.size
    fine = camera.resized((SUBPIXELS * width, SUBPIXELS * height))
    origins, directions = reference.camera_rays(as_view(fine))
    offsets = CENTERS - origins[:, None]
    along = np.vecdot(offsets, directions[:, None])
    inside = RADII**2 + along**2 - np.vecdot(offsets, offsets)
    distances = np.where(inside > 0, along - np.sqrt(abs(inside)), np.inf)
    hit = (inside > 0).any(axis=1, keepdims=True)
    rgba = np.hstack([COLORS[distances.argmin(axis=1)] * hit, hit])
    rgba = rgba.reshape(height, SUBPIXELS, width, SUBPIXELS, 4).mean(axis=(1, 3))
    rgba[..., :3] /= np.maximum(rgba[..., 3:], 1e-6)
    return rgba.clip(0, 1)


def seen_by(cameras):
    """The last four views are held out."""
    is_test = [at >= len(cameras) - 4 for at in range(len(cameras))]
    return lk.Scene(cameras, map(photograph, cameras), is_test=is_test)


@cache
def balls():
    """20 training views and 4 test views, of 32 by 32 pixels."""
    return seen_by(
        [
            camera
            for count, elevation in ((10, 45), (10, -15), (4, 20))
            for camera in orbit(
                (0, 0, 0), 4, count, size=(32, 32), elevation_degrees=elevation, fov_degrees=36
            )
        ]
    )


def write_scene(scene, folder):
    """In the Blender layout."""
    for split, views in (("train", scene.train), ("test", scene.test)):
        (folder / split).mkdir(parents=True)
        frames = []
        for at, (camera, mask) in enumerate(zip(views.cameras, views.masks, strict=True)):
            Image.fromarray(views.images[at]).save(folder / split / f"{at:04}.png")
            pose = camera.camera_to_world * (1, -1, -1, 1)
            frames.append({"file_path": f"{split}/{at:04}", "transform_matrix": pose.tolist()})
            if mask is not None:
                frames[-1]["mask_path"] = f"{split}/mask{at}.png"
                Image.fromarray(mask).save(folder / frames[-1]["mask_path"])
        document = {"fl_x": views.cameras[0].fx, "frames": frames}
        (folder / f"transforms_{split}.json").write_text(json.dumps(document))
