"""Tiny captures for whole voxel fits, and ways to change them and to judge the results."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import lightkiln as lk
from lightkiln import voxels
from lightkiln.bench import voxel_scenes
from lightkiln.metrics import score_view
from lightkiln.voxels.training import Run
from voxel_scene import balls

FORWARD, SURROUNDED = ((40, 30), 24), ((32, 24), 40)  # the size of the views, and their number
KINDS = ("bounded", "unbounded", "forward")
TURN = np.array([[2, -1, 2], [-2, -2, 1], [1, -2, -2]]) / 3  # it leaves z pointing down


@cache
def capture(kind):
    if kind == "forward":
        return voxel_scenes.forward_facing(*FORWARD, "cpu")
    return voxel_scenes.surrounded(*SURROUNDED, "cpu") if kind == "unbounded" else balls()


def changed(scene, **changes):
    names = ("cameras", "images", "is_test", "masks", "points", "near", "box")
    return lk.Scene(**{name: getattr(scene, name) for name in names} | changes)


def in_other_units(scene, scale, shift, turn=None):
    def moved(camera):
        pose = camera.camera_to_world[:3].copy()
        pose = pose if turn is None else turn @ pose
        pose[:, 3] = scale * pose[:, 3] + shift
        return replace(camera, camera_to_world=pose)

    return changed(scene, cameras=map(moved, scene.cameras))


def with_axes_mixed_up(scene):
    """OpenGL's read as OpenCV's, so that each camera faces away."""
    poses = (camera.camera_to_world * (1, -1, -1, 1) for camera in scene.cameras)
    pairs = zip(scene.cameras, poses, strict=True)
    return changed(scene, cameras=[replace(c, camera_to_world=pose) for c, pose in pairs])


def with_blots(scene, seed=0):
    """A ninth of every view, somewhere else each time, is noise and is masked."""
    random, images, masks = np.random.default_rng(seed), [], []
    for at, image in enumerate(scene.images):
        height, width = np.array(image.shape[:2]) // 3
        top, left = at % 3 * height, at // 3 % 3 * width
        masks.append(np.ones(image.shape[:2], bool))
        masks[-1][top : top + height, left : left + width] = False
        images.append(image.copy())
        images[-1][~masks[-1], :3] = random.integers(0, 256, (height * width, 3))
    return changed(scene, images=images, masks=masks)


def quality(grid, scene, background=1.0):
    """The mean PSNR of the test views."""
    views = zip(scene.test.cameras, scene.test.images, strict=True)
    pairs = ((grid.render(camera).color.numpy(), image) for camera, image in views)
    return np.mean([score_view(*pair, background, with_ssim=False)["psnr"] for pair in pairs])


def degrees_between(cameras, others):
    """For each pair, the angle of the turn from one to the other."""
    first, second = (
        np.array([c.camera_to_world[:3, :3] for c in each]) for each in (cameras, others)
    )
    return np.degrees(2 * np.arcsin(np.linalg.norm(first - second, axis=(1, 2)) / 8**0.5))


def assert_same_grid(found, expected):
    def contents(grid):
        behind, refined = grid.background, grid.calibration
        return (
            (grid.box, grid.options, behind and behind.frame),
            grid.links.numpy().clip(-1),
            [table.numpy().view(np.int32) for table in (grid.density, grid.sh)],
            behind and (behind.links.numpy().clip(-1), behind.data.numpy().view(np.int32)),
            refined and (refined.poses, refined.gains),
        )

    np.testing.assert_equal(contents(found), contents(expected))


def fit_until(step, scene, **settings):
    """Interrupts the first round that starts at that step or later."""

    def interrupting(run, train_round=Run.train_round):
        if run.position.step >= step:
            raise KeyboardInterrupt
        return train_round(run)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "train_round", interrupting)
        voxels.fit(scene, **settings)
