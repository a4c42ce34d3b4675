"""The stored checkpoints open whole, and resume. They are never written again.

Version 1's is the state after 12 steps of `fit(scene(), **SETTINGS)`, and version 2's that after 12
steps of `fit(capture(), **SETTINGS_2)`.
"""

import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import lightkiln as lk
from lightkiln import voxels
from lightkiln.lens import Distortion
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
STORED_2 = STORED.with_name("voxel-fit-v2.checkpoint")
RECIPE_2 = replace(
    RECIPE,
    stages=[
        replace(stage, spread=1e-3, background_resolution=side, background_variation=(1e-3, 2e-3))
        for stage, side in zip(RECIPE.stages, (2, 3, 4), strict=True)
    ],
    alpha_weight=0,
    layers=2,
)
SETTINGS_2 = SETTINGS | {
    "recipe": RECIPE_2,
    "kind": "unbounded",
    "refine_poses": True,
    "refine_exposure": True,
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


def capture():
    """The cube before a green sky. The first view is darker, the second has a lens and a mask."""
    cameras, mask = list(scene().cameras), np.tri(8, k=5, dtype=bool)
    image = np.where(
        scene().images[0][..., 3:], scene().images[0][..., :3], np.uint8([40, 160, 80])
    )
    cameras[1] = replace(cameras[1], distortion=Distortion(k1=0.125, p2=0.03125))
    return lk.Scene(cameras, [image // 4 * 3] + [image] * 5, masks=[None, mask] + [None] * 4)


def error_of(grid, views=None):
    views = views or scene()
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


def test_version_2_opens_whole():
    saved, tensors = checkpoint.read(STORED_2), load_file(STORED_2)
    grid, behind = saved.grid, saved.grid.background
    assert saved.recipe == replace(RECIPE_2, refine_poses=True, refine_exposure=True)
    assert saved.position._asdict() == {"stage": 1, "step": 12, "rays": 192, "rays_drawn": 1792}
    assert (grid.center, grid.radius) == ((0.125, 0, 0), (1.5, 1.25, 1.5))
    assert grid.options == voxels.Options(stop_threshold=1e-3, background=SETTINGS["background"])
    assert grid.links.shape == (6, 5, 6)
    assert np.flatnonzero(grid.links >= 0).sum() == 1176
    assert behind.frame.origin == (0.125, 0, 0)
    np.testing.assert_allclose(
        behind.frame.axes,
        [[-0.866, -0.317, 1.183], [0.866, 0.866, 0.866], [-0.866, 1.183, -0.317]],
        atol=1e-4,
    )
    found = {
        "density": grid.density,
        "sh": grid.sh,
        "background_links": behind.links,
        "background_data": behind.data,
        **{
            name: getattr(saved, name)
            for name in ("moments", "background_moments", "poses", "gains")
        },
    }
    assert set(tensors) == {*found, "occupied", "crc32"}
    for name, tensor in found.items():
        np.testing.assert_array_equal(tensor, tensors[name], strict=True)
    assert (behind.links.shape, behind.data.shape[1:]) == ((6, 3), (2, 4))
    assert 0 < abs(saved.poses - voxels.Calibration.of(capture()).poses).max() < 0.1
    assert saved.gains.mean(axis=1).argmin() == 0


def test_the_checksum_of_a_scene_is_as_documented():
    views = capture()
    parts = [
        np.array([camera.packed for camera in views.cameras]),
        *views.images,
        np.array([0.125, 0, 0, 0.03125, 0, 0, 0]),
        np.packbits(views.masks[1]),
    ]
    expected = zlib.crc32(b"".join(part.tobytes() for part in parts))
    assert checkpoint.read(STORED_2).request["scene"] == expected


def test_version_2_loads_as_a_grid(device):
    assert error_of(voxels.load(STORED_2, device), capture()) == pytest.approx(0.02673, rel=1e-3)


def test_version_2_resumes(device, tmp_path):
    file, steps = shutil.copy(STORED_2, tmp_path), []
    grid = voxels.fit(
        capture(),
        device=device,
        checkpoint=file,
        resume=True,
        progress=lambda now: steps.append(now.step),
        **SETTINGS_2,
    )
    assert (steps[0], steps[-1]) == (16, 40)
    assert error_of(grid, capture()) < 0.8 * error_of(voxels.load(STORED_2, device), capture())
    assert (max(grid.shape), grid.background.links.shape) == (8, (8, 4))
    assert grid.calibration.gains.mean(axis=1).argmin() == 0


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda saved: {"background_moments": saved.background_moments[1:]}, "its texels"),
        (lambda saved: {"background_moments": -saved.background_moments}, "its texels"),
        (lambda saved: {"recipe": replace(saved.recipe, layers=3)}, "its texels"),
        (lambda _: {"background_moments": None}, "background_moments"),
        (lambda saved: {"gains": saved.gains[1:]}, "its gains"),
        (lambda saved: {"gains": np.inf * saved.gains}, "its gains"),
        (lambda _: {"poses": None}, "its gains"),
    ],
)
def test_parts_of_version_2_that_do_not_agree_are_named(tmp_path, spoil, cause):
    saved, file = checkpoint.read(STORED_2), tmp_path / "run.checkpoint"
    checkpoint.write(file, replace(saved, **spoil(saved)))
    with pytest.raises(ValueError, match=rf"run\.checkpoint: .*{cause}"):
        checkpoint.read(file)


def test_cameras_inside_dense_voxels_can_be_refined():
    settings = SETTINGS_2 | {"radius": 1500, "recipe": replace(RECIPE_2, first_density=1000)}
    grid = voxels.fit(capture(), device="cpu", **settings)
    assert np.isfinite(grid.calibration.poses).all()


def resumed_with(file, name, value):
    """The result of version 2's run, after every other value of a tensor has become ±`value`."""
    saved = checkpoint.read(STORED_2)
    tensor = {
        "density": saved.grid.density,
        "sh": saved.grid.sh,
        "background_data": saved.grid.background.data,
        "poses": saved.poses[..., 3],
    }[name]
    tensor.flat[::2] = value
    tensor.flat[::4] = -value
    checkpoint.write(file, saved)
    return voxels.fit(capture(), device="cpu", checkpoint=file, resume=True, **SETTINGS_2)


@pytest.mark.parametrize("name", ["density", "sh", "background_data"])
def test_values_near_the_largest_float_are_named(tmp_path, name):
    with pytest.raises(ValueError, match=rf"run\.checkpoint: its {name} reaches 3e\+38"):
        resumed_with(tmp_path / "run.checkpoint", name, 3e38)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ["density", "sh", "background_data", "poses"])
def test_the_largest_values_that_are_allowed_resume_to_finite_ones(tmp_path, name):
    grid = resumed_with(tmp_path / "run.checkpoint", name, 9e29)
    for values in (grid.density, grid.sh, grid.background.data):
        assert np.isfinite(values.numpy()).all()
    assert np.isfinite(grid.calibration.poses).all()
    assert np.isfinite(grid.calibration.gains).all()
