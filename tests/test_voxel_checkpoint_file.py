"""The stored checkpoint of version 1 opens whole, and resumes.

It is the state after 12 steps of `fit(scene(), **SETTINGS)`, and is never written again.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import lightkiln as lk
from lightkiln import voxels
from lightkiln.metrics import over_background
from lightkiln.voxels import Recipe, Stage, checkpoint

STORED = Path(__file__).parent / "data/voxel-fit-v1.checkpoint"
RECIPE = Recipe(
    (
        Stage(4, 8, 128, (1, 0.5), (0.1, 0.05), 1e-5, 1e-3),
        Stage(6, 8, 192, (1, 0.5), (0.1, 0.05), 1e-5, keep_weight=1, dilations=0),
        Stage(8, 24, 256, (1, 0.2), (0.1, 0.02), dilations=1, crop=True),
    ),
    stop_threshold=1e-3,
    stratified=True,
    alpha_weight=0.25,
    shared_moments=True,
    slices=4,
    round_steps=4,
    records=2**15,
)
SETTINGS = {
    "recipe": RECIPE,
    "background": (0.25, 0.5, 1),
    "center": (0.125, 0, 0),
    "radius": (1.5, 1, 1.5),
    "seed": 7,
}


def scene():
    """An orange cube from six sides. A checkpoint holds a checksum of its cameras and pixels, so
    they are made of integers, which are the same on every machine."""
    cameras = []
    for axis in range(3):
        for sign in (1, -1):
            right, down, forward = np.roll(np.diag([sign, 1, sign]), axis, axis=1)
            pose = np.column_stack([right, down, forward, -4 * forward])
            cameras.append(lk.Camera(pose, 12, 12, 4, 4, 8, 8))
    image = np.zeros((8, 8, 4), np.uint8)
    image[2:6, 2:6] = 230, 120, 20, 255
    return lk.Scene(cameras, [image] * len(cameras))


def error_of(grid):
    views = scene()
    truths = over_background(np.stack(views.images), SETTINGS["background"])
    return np.square(grid.render(views.cameras).color.numpy() - truths).mean()


def test_it_opens_whole():
    saved, tensors = checkpoint.read(STORED), load_file(STORED)
    grid = saved.grid
    assert saved.recipe == RECIPE
    assert saved.position._asdict() == {"stage": 1, "step": 12, "rays": 192, "rays_drawn": 1792}
    assert (grid.center, grid.radius) == ((0.125, 0, 0), (1.5, 1.25, 1.5))
    assert grid.options == voxels.Options(stop_threshold=1e-3, background=SETTINGS["background"])
    assert grid.links.shape == (6, 5, 6)
    np.testing.assert_array_equal(grid.links[grid.links >= 0], np.arange(42))
    assert np.flatnonzero(grid.links >= 0).sum() == 4046
    for name, found in (("density", grid.density), ("sh", grid.sh), ("moments", saved.moments)):
        np.testing.assert_array_equal(found, tensors[name], strict=True)


def test_it_loads_as_a_grid(device):
    assert error_of(voxels.load(STORED, device)) == pytest.approx(0.01603, rel=1e-3)


def test_it_resumes(device, tmp_path):
    file, errors = shutil.copy(STORED, tmp_path), {}

    def note(now):
        errors[now.step] = error_of(now.snapshot())

    grid = voxels.fit(
        scene(), device=device, checkpoint=file, resume=True, progress=note, **SETTINGS
    )
    # A run from the start would report step 8, the end of its first stage.
    assert (min(errors), max(errors)) == (16, 40)
    assert error_of(grid) < errors[16] < error_of(voxels.load(STORED, device))
    assert max(grid.shape) == 8
