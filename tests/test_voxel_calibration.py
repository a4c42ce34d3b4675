"""Refining poses and exposures during a voxel fit."""

from dataclasses import replace

import numpy as np
import pytest

from lightkiln import voxels
from lightkiln.bench.voxel_scenes import forward_facing
from lightkiln.bench.voxel_speed_captures import turned
from voxel_fits import capture, changed, degrees_between, in_other_units, quality, with_blots


def recipe(resolution, steps):
    """The default, in short rounds: views are refined once a round, and these runs are short."""
    usual = voxels.default_recipe(resolution, steps, "forward")
    stages = [replace(stage, rays=1024) for stage in usual.stages]
    return replace(usual, stages=stages, round_steps=4)


def test_turned_poses_come_back(device):
    # A degree is about a pixel here, and 28 random turns have a quarter of one in common, which no
    # image can reveal. That leaves 0.47 degrees.
    scene = forward_facing((80, 60), 32, device)
    grid = voxels.fit(turned(scene, 1), device=device, recipe=recipe(96, 160), refine_poses=True)
    errors = degrees_between(grid.calibration.cameras, scene.train.cameras)
    assert errors.mean() < 0.65
    assert errors.max() < 1
    assert quality(grid, scene) > 27.5  # unrefined, it scores 26.5
    np.testing.assert_array_equal(grid.calibration.gains, 1)


def test_refined_poses_are_in_the_scenes_own_world_and_do_not_drift(device):
    scene = turned(capture("forward"), 2)
    given = voxels.Calibration.of(scene.train).poses
    small, large = (
        voxels.fit(views, device=device, recipe=recipe(40, 40), refine_poses=True).calibration.poses
        for views in (scene, in_other_units(scene, 100, 1000))
    )
    large[..., 3] = (large[..., 3] - 1000) / 100
    moves = small - given
    assert abs(large - small).mean() < 0.2 * abs(moves).mean()
    assert abs(moves.mean(axis=0)).max() < 0.2 * abs(moves).mean()
    rotations = small[..., :3]
    np.testing.assert_allclose(rotations @ rotations.transpose(0, 2, 1) - np.eye(3), 0, atol=1e-9)


@pytest.mark.parametrize("blotted", [False, True], ids=["whole", "masked"])
def test_known_gains_are_recovered(device, blotted):
    scene = capture("forward")
    trained = ~np.array(scene.is_test)
    logs = np.random.default_rng(0).normal(0, 0.15, (len(scene), 3))
    logs = (logs - logs[trained].mean(axis=0)) * trained[:, None]
    images = (np.array(scene.images)[..., :3] / 255 * np.exp(logs)[:, None, None]).clip(0, 1)
    exposed = changed(scene, images=images)
    settings = {"device": device, "recipe": recipe(32, 100)}
    exposed = with_blots(exposed) if blotted else exposed
    grid = voxels.fit(exposed, refine_exposure=True, **settings)
    found = np.log(grid.calibration.gains)
    plain = voxels.fit(exposed, **settings)
    assert abs(found - logs[trained]).mean() < 0.4 * abs(logs[trained]).mean()
    np.testing.assert_allclose(found.mean(axis=0), 0, atol=1e-9)
    assert quality(grid, scene) > quality(plain, scene) + 1
    assert plain.calibration is None
    assert not degrees_between(grid.calibration.cameras, scene.train.cameras).any()


def test_a_view_that_is_masked_whole_stays_near_where_it_was(device):
    scene = capture("forward").train
    masks = [np.zeros(scene.images[0].shape[:2], bool)] + [None] * (len(scene) - 1)
    settings = {"recipe": recipe(32, 40), "refine_poses": True, "refine_exposure": True}
    found = voxels.fit(changed(scene, masks=masks), device=device, **settings).calibration
    assert degrees_between(found.cameras, scene.cameras)[0] < 0.5
    assert abs(np.log(found.gains[0])).max() < 0.2
