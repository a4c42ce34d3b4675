"""Fitting spheres to scenes as captures come: with points, masks, lenses and opaque images."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import lightkiln as lk
from lightkiln import spheres
from lightkiln.metrics import over_background
from lightkiln.projection import rays_through
from lightkiln.scene import Points
from lightkiln.spheres import Cloud
from lightkiln.spheres.stereo import match_views
from lightkiln.spheres.views import mean_score
from voxel_fits import in_other_units, with_axes_mixed_up
from voxel_scene import CENTERS, COLORS, RADII, balls, write_scene

STEPS = 400
LENS = lk.Distortion(k1=-0.9, k2=0.8, p1=0.02)


def photograph(camera, wall=False):
    """The balls through any lens, with or without a patterned wall behind them at y = 1.5."""
    fine = camera.resized((2 * camera.width, 2 * camera.height))
    origins, rays = rays_through(fine, np.indices(fine.size).T + 0.5)
    offsets = CENTERS - origins[..., None, :]
    along = np.vecdot(offsets, rays[..., None, :])
    inside = RADII**2 + along**2 - np.vecdot(offsets, offsets)
    distances = np.where(inside > 0, along - np.sqrt(abs(inside)), np.inf)
    hit = (inside > 0).any(axis=-1, keepdims=True)
    rgba = np.dstack([COLORS[distances.argmin(axis=-1)], hit]) * hit
    if wall:
        x, _, z = np.moveaxis(origins + rays * (1.5 - origins[..., 1:2]) / rays[..., 1:2], -1, 0)
        pattern = np.sin(np.dstack([7 * x + 2 * z, 8 * z - x, 5 * x - 4 * z, x * 0 + np.pi / 2]))
        rgba = np.where(hit, rgba, 0.5 + 0.5 * pattern)
    rgba = rgba.reshape(camera.height, 2, camera.width, 2, 4).mean(axis=(1, 3))
    rgba[..., :3] /= np.maximum(rgba[..., 3:], 1e-6)
    return rgba.clip(0, 1)


def scene_of(cameras=None, images=None, **extras):
    cameras = cameras or balls().cameras
    images = map(photograph, cameras) if images is None else images
    return lk.Scene(cameras, images, is_test=balls().is_test, **extras)


def quality(scene, device, judge=None, **options):
    cloud = spheres.fit(scene, None, STEPS, device, deterministic=True, **options)
    return mean_score(cloud, (judge or scene).test, device)


def test_it_starts_from_the_points_and_outgrows_them(device):
    directions = np.random.default_rng(0).normal(size=(60, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    ball = np.arange(60) % 4
    positions = CENTERS[ball] + RADII[ball, None] * directions
    positions[:2] = (0, 0, 1e4), (-40, 0, 0)
    scene = scene_of(points=Points(positions, np.rint(255 * COLORS[ball]).astype(np.uint8)))
    first = spheres.fit(scene, None, 1, device)
    assert abs(first.centers).max() < 2
    assert (np.ptp(first.features, axis=1) > 0.5).all()
    cloud = spheres.fit(scene, None, STEPS, device)
    assert len(cloud.radii) > 600
    assert mean_score(cloud, scene.test, device) > 19


def test_views_may_differ_in_size_and_intrinsics(device):
    def varied(at, camera):
        width, height, zoom = [(44, 30, 1), (28, 46, 0.9), (24, 24, 0.7)][at % 3]
        focal = {"fx": zoom * camera.fx, "fy": 1.1 * zoom * camera.fy}
        return replace(
            camera, **focal, cx=width / 2 + 2, cy=height / 2 - 1, width=width, height=height
        )

    mixed = scene_of([varied(*view) for view in enumerate(balls().cameras)])
    assert quality(mixed, device, scene_of()) > quality(scene_of(), device) - 1


def test_masked_pixels_do_not_pull_on_the_fit(device):
    masks = np.ones((24, 32, 32), bool)
    masks[:20:2, 8:20, 4:18] = masks[1:20:4, 14:, 16:] = False
    clouds = []
    for junk in ((255, 0, 255, 255), (0, 0, 0, 0)):
        images = np.where(masks[..., None], balls().images, junk).astype(np.uint8)
        scene = scene_of(images=images, masks=masks)
        clouds.append(spheres.fit(scene, None, STEPS, device, deterministic=True))
    np.testing.assert_array_equal(clouds[0].features, clouds[1].features)
    assert mean_score(clouds[0], balls().test, device) > quality(balls(), device) - 1


def test_the_colour_of_transparent_pixels_does_not_matter(device):
    images = np.array(balls().images)
    images[images[..., 3] == 0] = (255, 9, 9, 0)
    assert quality(scene_of(images=images), device) == quality(balls(), device)


def test_a_lens_is_taken_into_account(device):
    cameras = [replace(camera, cx=0, width=40) for camera in balls().cameras]
    # Turned aside, so that the balls lie where the lens bends most.
    turn = np.array([[0.95, 0, -0.3122, 0], [0, 1, 0, 0], [0.3122, 0, 0.95, 0], [0, 0, 0, 1]])
    cameras = [replace(c, camera_to_world=c.camera_to_world @ turn) for c in cameras]
    bent = scene_of([replace(camera, distortion=LENS) for camera in cameras])
    start = spheres.fit(balls(), None, 1, device)
    right, wrong = (
        spheres.fit(scene, start, STEPS, device) for scene in (bent, scene_of(cameras, bent.images))
    )
    assert mean_score(right, balls().test, device) > mean_score(wrong, balls().test, device) + 2
    assert mean_score(right, bent.test, device) > 20


def test_an_opaque_forward_facing_capture_needs_no_points_in_any_units(device):
    eyes = np.random.default_rng(0).uniform((-0.7, -4.1, -0.5), (0.7, -3.9, 0.5), (24, 3))
    eyes[20:] = np.add(eyes[20:], (0, -4, 0)) / 2  # the test views lie among the others
    cameras = [lk.Camera.look_at(e, np.add(e, (0, 1, 0)), size=(48, 36)) for e in eyes]
    images = [photograph(camera, wall=True) for camera in cameras]
    moved = [lk.Camera.look_at(e, np.add(e, (0, 1, 0)), size=(48, 36)) for e in 100 * eyes + 1000]
    small, large = (quality(scene_of(each, images), device) for each in (cameras, moved))
    assert small > 21
    assert large == pytest.approx(small, abs=1.5)  # as seeds differ
    near, far = (match_views(scene_of(each, images)).positions for each in (cameras, moved))
    assert np.median(near[:, 1]) == pytest.approx(1.5, abs=0.1)  # the wall
    assert (far.mean(axis=0) - 1000) / 100 == pytest.approx(near.mean(axis=0), abs=1e-3)


def test_an_opaque_capture_from_all_round_needs_no_points(device):
    images = [over_background(image, 0.3).clip(0, 1) for image in balls().images]
    assert quality(scene_of(images=images), device) > 19


def test_an_orbit_that_faces_away_is_named():
    with pytest.raises(ValueError, match=r"nothing in common; check .* the layout's axes"):
        spheres.fit(with_axes_mixed_up(balls()), device="cpu")


def test_a_scene_too_far_out_for_float32_is_refused(device):
    shifted = in_other_units(balls(), 1, (0, 1e5, 0))
    assert quality(shifted, device) > quality(balls(), device) - 1
    with pytest.raises(ValueError, match=r"too far from the origin.*\(-?0, 5000000, -?0\)"):
        spheres.fit(in_other_units(balls(), 1, (0, 5e6, 0)), device=device)


def test_the_renderers_refuse_a_lens(request):
    camera = replace(balls().cameras[0], distortion=LENS)
    arrays = [each.astype(np.float32) for each in (CENTERS, RADII, COLORS)]
    with pytest.raises(ValueError, match=r"distortion.*undistortion\.undistorted"):
        spheres.render(*arrays, [balls().cameras[0], camera])
    torch = request.getfixturevalue("torch")
    with pytest.raises(ValueError, match=r"distortion.*undistortion\.undistorted"):
        lk.torch.spheres.render(*map(torch.from_numpy, arrays), camera)


def test_render_scores_views_with_a_lens_and_masks(python, tmp_path, device):
    cameras = [replace(camera, distortion=LENS) for camera in balls().cameras]
    images = np.array([photograph(camera) for camera in cameras])
    images[:, :, :10] = (0, 0, 0, 1)
    write_scene(scene_of(cameras, images), tmp_path / "scene")
    Image.fromarray(np.tile(np.arange(32) >= 10, (32, 1))).convert("L").save(
        tmp_path / "scene/m.png"
    )
    document = json.loads((tmp_path / "scene/transforms_train.json").read_text())
    document |= {"k1": LENS.k1, "k2": LENS.k2, "p1": LENS.p1}
    document["frames"] = [frame | {"mask_path": "m.png"} for frame in document["frames"]]
    (file := tmp_path / "scene/transforms.json").write_text(json.dumps(document))
    Cloud(CENTERS, RADII, COLORS, np.ones(4), 1e-3, None, None, (1, 1, 1)).save(tmp_path / "a.lks")

    words = ("render", tmp_path / "a.lks", "-o", tmp_path / "out", "--scene", file, "--json")
    options = ("--test-every", 10, "--downscale", 1.6, "--device", device)
    result = python("-m", "lightkiln", "spheres", *words, *options)
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert [Image.open(name).size for name in summary["files"]] == [(20, 20)] * 2
    assert summary["psnr"] > 18
