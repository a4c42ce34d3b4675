"""Whole fits of photographs: forward-facing and unbounded scenes, in any world."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import lightkiln as lk
from lightkiln import _native, voxels
from lightkiln.bench import voxel_scenes
from lightkiln.lens import Distortion
from lightkiln.projection import rays_through
from lightkiln.voxels import checkpoint
from voxel_fits import (
    FORWARD,
    KINDS,
    SURROUNDED,
    TURN,
    assert_same_grid,
    capture,
    changed,
    fit_until,
    in_other_units,
    quality,
    with_blots,
)

SIZES = {"bounded": (20, 100), "unbounded": (20, 80), "forward": (32, 100)}  # resolution and steps
CAPTURES = ("unbounded", "forward")
REFINING = {"refine_poses": True, "refine_exposure": True}


@cache
def fitted(kind, device):
    return voxels.fit(capture(kind), *SIZES[kind], device)


def brief(kind):
    """The default, but for 30 steps of few rays. Its stages end at steps 6, 12, 18, 24 and 30."""
    recipe = voxels.default_recipe(20, kind=kind)
    stages = [replace(stage, steps=6, rays=300) for stage in recipe.stages]
    return replace(recipe, stages=stages, round_steps=3)


@cache
def briefly_fitted(kind, device, **settings):
    return voxels.fit(capture(kind), device=device, recipe=brief(kind), **settings)


def distances(grid, camera):
    """[H, W], along each pixel's ray. It is NaN where the grid is not opaque."""
    seen = grid.render(camera)
    alpha = seen.alpha.numpy()
    return seen.depth.numpy() / np.where(alpha > 0.9, alpha, np.nan)


def depth_errors(grid, world, cameras):
    """Relative to the tracer's, where that is under 10 m. The parallax beyond is under a pixel."""
    errors = []
    for camera in cameras:
        z = voxel_scenes.photograph(world, camera, "cpu")[1]
        centers = np.stack(np.meshgrid(*map(np.arange, camera.size)), axis=-1) + 0.5
        cosines = rays_through(camera, centers)[1] @ camera.camera_to_world[:3, 2]
        errors.append((distances(grid, camera) * cosines / z - 1)[z < 10])
    return np.concatenate(errors)


def test_the_defaults_fit_a_forward_facing_capture_with_depths_in_metres(device):
    scene = capture("forward")
    grid = voxels.fit(scene, steps=400, device=device)
    assert grid.options.ndc_frame is not None
    assert grid.background is None
    assert quality(grid, scene) > 28
    errors = depth_errors(grid, voxel_scenes.forward_facing_setup(*FORWARD)[0], scene.test.cameras)
    assert np.isnan(errors).mean() < 0.1
    assert np.nanmedian(abs(errors)) < 0.2
    assert abs(np.nanmedian(errors)) < 0.12


def test_an_orbit_is_better_with_its_background_and_has_depths_in_metres(device):
    scene, grid = capture("unbounded"), fitted("unbounded", device)
    bare = voxels.fit(scene, *SIZES["unbounded"], device, kind="bounded")
    assert grid.background is not None
    assert bare.background is None
    assert quality(grid, scene) > max(24, quality(bare, scene) + 3)
    errors = depth_errors(grid, voxel_scenes.surrounded_setup(*SURROUNDED)[0], scene.test.cameras)
    assert np.isnan(errors).mean() < 0.8
    assert np.nanmedian(abs(errors)) < 0.2


# A turned world has other voxels, and a world that is only scaled and shifted has the same.
@pytest.mark.parametrize(
    ("turn", "decibels", "share"), [(None, 0.2, 0.02), (TURN, 1, 0.1)], ids=["upright", "turned"]
)
@pytest.mark.parametrize("kind", KINDS)
def test_the_world_does_not_matter(device, kind, turn, decibels, share):
    scene, expected = capture(kind), fitted(kind, device)
    large = in_other_units(scene, 100, 1000, turn)
    grid = voxels.fit(large, *SIZES[kind], device)
    assert quality(grid, large) == pytest.approx(quality(expected, scene), abs=decibels)
    ratios = distances(grid, large.test.cameras[0]) / distances(expected, scene.test.cameras[0])
    assert np.nanmedian(abs(ratios / 100 - 1)) < share


@pytest.mark.parametrize("kind", CAPTURES)
def test_a_saved_capture_keeps_its_picture(device, tmp_path, kind):
    grid, camera = fitted(kind, device), capture(kind).test.cameras[1]
    grid.save(tmp_path / "exact.lkv", precision=0)
    assert_same_grid(voxels.load(tmp_path / "exact.lkv", device), grid)
    grid.save(tmp_path / "rounded.lkv")
    loaded = voxels.load(tmp_path / "rounded.lkv", device)
    assert abs(loaded.render(camera).color.numpy() - grid.render(camera).color.numpy()).max() < 0.03
    assert np.nanmedian(abs(distances(loaded, camera) / distances(grid, camera) - 1)) < 0.01


@pytest.mark.parametrize("kind", CAPTURES)
def test_a_seed_repeats_bit_for_bit_whatever_the_threads(device, kind):
    expected, (level, _, usual) = briefly_fitted(kind, device, **REFINING), _native.cpu_state()
    _native.configure_cpu(level, 5 if usual != 5 else 1)
    try:
        found = voxels.fit(capture(kind), device=device, recipe=brief(kind), **REFINING)
    finally:
        _native.configure_cpu(level, usual)
    assert_same_grid(found, expected)


@pytest.mark.parametrize("step", [3, 12, 21])
@pytest.mark.parametrize("refining", [{}, REFINING], ids=["plain", "refining"])
@pytest.mark.parametrize("kind", CAPTURES)
def test_a_resumed_capture_equals_an_unbroken_one(device, tmp_path, kind, refining, step):
    settings = {"device": device, "recipe": brief(kind), "checkpoint": tmp_path / "run"} | refining
    fit_until(step, capture(kind), **settings)
    assert checkpoint.read(tmp_path / "run").position.step == step
    resumed = voxels.fit(capture(kind), resume=True, **settings)
    assert (resumed.calibration is not None) == bool(refining)
    assert_same_grid(resumed, briefly_fitted(kind, device, **refining))


def test_a_checkpoint_of_other_settings_masks_or_lenses_is_named(tmp_path):
    scene = capture("forward")
    settings = {"device": "cpu", "recipe": brief("forward"), "checkpoint": tmp_path / "run"}
    fit_until(3, scene, **settings)
    bent = [replace(camera, distortion=Distortion(k1=0.01)) for camera in scene.cameras]
    for change, cause in (
        ({"kind": "unbounded", "background": 0.5}, "kind=forward, not unbounded"),
        ({"refine_poses": True}, "refine_poses=False, not True"),
        ({"refine_exposure": True}, "refine_exposure=False, not True"),
        ({"scene": changed(scene, masks=with_blots(scene).masks)}, "other training views"),
        ({"scene": changed(scene, cameras=bent)}, "other training views"),
    ):
        with pytest.raises(ValueError, match=f"it was made with {cause}"):
            voxels.fit(**{"scene": scene, "resume": True} | settings | change)


def test_masked_noise_does_no_harm(device):
    scene, blotted = capture("forward"), with_blots(capture("forward"))
    clean = quality(fitted("forward", device), scene)
    masked, unmasked = (
        quality(voxels.fit(views, *SIZES["forward"], device), scene)
        for views in (blotted, changed(blotted, masks=None))
    )
    assert unmasked + 0.7 < masked > clean - 0.7


@pytest.mark.parametrize("kind", CAPTURES)
def test_what_masks_hide_changes_no_bit_even_of_the_calibration(device, kind):
    scenes = (with_blots(capture(kind), seed) for seed in (0, 1))
    assert_same_grid(
        *(voxels.fit(s, device=device, recipe=brief(kind), **REFINING) for s in scenes)
    )


@pytest.mark.parametrize("kind", CAPTURES)
def test_one_step_of_a_capture_can_be_saved_and_drawn(device, tmp_path, kind):
    voxels.fit(capture(kind), 8, 1, device, **REFINING).save(tmp_path / "one.lkv")
    assert np.isfinite(quality(voxels.load(tmp_path / "one.lkv", device), capture(kind)))


@pytest.mark.filterwarnings("ignore:.*images, which are missing")
def test_the_defaults_learn_fox(shared_data, device):
    fox = lk.load_scene(shared_data / "data/fox", downscale=16)
    grid = voxels.fit(fox, 24, 100, device)
    assert grid.background is not None
    assert quality(grid, fox) > 19  # each image's own mean colour scores 12.3
