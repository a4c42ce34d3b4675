"""Fitting spheres to a small scene, from Python and from the command line."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import lightkiln as lk
from lightkiln import spheres
from lightkiln.camera import orbit
from lightkiln.layouts.points import write_points
from lightkiln.scene import Points
from lightkiln.spheres import Cloud
from lightkiln.spheres.recipe import Recipe
from lightkiln.spheres.views import mean_score, score
from voxel_scene import write_scene

SIZE, STEPS, WHITE = (32, 32), 600, (1.0, 1.0, 1.0)
CENTERS = np.array([[0.5, 0, -0.2], [-0.4, 0.4, -0.2], [-0.3, -0.5, -0.1], [0, 0, 0.5]], np.float32)
RADII = np.array([0.5, 0.45, 0.4, 0.4], np.float32)
COLORS = np.array([[9, 1, 1], [1, 8, 1], [1, 2, 9], [9, 8, 1]], np.float32) / 10


def cloud_of(centers, radii, colors=0.5):
    count = len(centers)
    features = np.broadcast_to(colors, (count, 3))
    return Cloud(
        centers, np.broadcast_to(radii, count), features, np.ones(count), 1e-3, None, None, WHITE
    )


def surface_points(count):
    """Points just under the balls' surfaces, and the ball of each."""
    directions = np.random.default_rng(0).normal(size=(count, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    ball = np.arange(count) % len(RADII)
    return CENTERS[ball] + 0.75 * RADII[ball, None] * directions, ball


def quality(cloud, scene, device):
    return mean_score(cloud, scene.test, device)


@pytest.fixture(scope="module")
def scene():
    """Four coloured balls in 20 training views and 4 test views."""
    cameras = [
        camera
        for count, elevation in ((10, 45), (10, -15), (4, 20))
        for camera in orbit(
            (0, 0, 0), 4, count, size=SIZE, elevation_degrees=elevation, fov_degrees=36
        )
    ]
    images = []
    for camera in cameras:
        fine = spheres.render(CENTERS, RADII, COLORS, camera.resized((128, 128)), 1e-3, 1, 8)
        rgba = np.dstack([fine.color, fine.alpha]).reshape(32, 4, 32, 4, 4).mean(axis=(1, 3))
        rgba[..., :3] /= np.maximum(rgba[..., 3:], 1e-6)
        images.append(rgba.clip(0, 1))
    return lk.Scene(cameras, images, is_test=[at >= 20 for at in range(24)])


@pytest.fixture
def folder(scene, tmp_path):
    """The scene in the Blender layout."""
    folder = tmp_path / "balls"
    write_scene(scene, folder)
    return folder


@pytest.fixture
def command(python):
    return lambda *arguments: python("-m", "lightkiln", "spheres", *arguments)


@pytest.fixture
def frames_of(command, tmp_path):
    """Saves a cloud as a PLY and gives the frames of its orbit."""

    def run(cloud, *options):
        file, output = tmp_path / "cloud.ply", tmp_path / "orbit"
        cloud.save(file)
        result = command("render", file, "-o", output, "--frames", 3, *options)
        assert result.returncode == 0, result.stderr
        return np.array([Image.open(line) for line in result.stdout.splitlines()], int)

    return run


@pytest.mark.parametrize(
    "start", [None, cloud_of(surface_points(200)[0], 0.12)], ids=["random", "cloud"]
)
def test_a_fit_beats_its_start_on_held_out_views(scene, start, device):
    before, after = (
        quality(spheres.fit(scene, start, steps, device), scene, device) for steps in (1, STEPS)
    )
    assert after > max(before + 4, 20)


def test_it_splits_and_keeps_to_max_spheres(scene, device):
    points, _ = surface_points(300)
    grown = spheres.fit(scene, cloud_of(points[:40], 0.15), STEPS, device, max_spheres=150)
    assert 80 < len(grown.radii) <= 150
    thinned = spheres.fit(scene, cloud_of(points, 0.15), 100, device, max_spheres=50)
    assert 0 < len(thinned.radii) <= 50


def test_it_prunes_spheres_that_no_view_shows(scene, device):
    points, _ = surface_points(200)
    start = cloud_of(np.concatenate([points, points[:20] + np.array([0, 0, 12])]), 0.12)
    assert (spheres.fit(scene, start, 1, device).centers[:, 2] > 6).sum() == 20
    assert spheres.fit(scene, start, 200, device).centers[:, 2].max() < 6


def test_the_units_of_a_scene_do_not_matter(scene, device):
    def moved(camera):
        pose = camera.camera_to_world.copy()
        pose[:3, 3] = 100 * pose[:3, 3] + (700, -300, 2000)
        return replace(camera, camera_to_world=pose)

    large = lk.Scene(map(moved, scene.cameras), scene.images, is_test=scene.is_test)
    first, second = (
        quality(spheres.fit(one, None, STEPS, device), one, device) for one in (scene, large)
    )
    assert second == pytest.approx(first, abs=2)


@pytest.mark.parametrize("samples", [1, 2, 3])
def test_a_drawn_pixel_is_the_mean_of_its_samples(scene, device, samples):
    cloud, camera = cloud_of(CENTERS, RADII, COLORS), scene.cameras[0].resized((21, 14))
    [fine] = spheres.draw(cloud, [camera.resized((21 * samples, 14 * samples))], device, 1)
    [found] = spheres.draw(cloud, [camera], device, samples)
    expected = fine.reshape(14, samples, 21, samples, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(found, expected, atol=1e-6)  # sums in another order


@pytest.mark.parametrize("samples", [0, 9, 1.5])
def test_bad_samples_are_named(scene, samples):
    with pytest.raises(ValueError, match="draw: samples must be"):
        next(spheres.draw(cloud_of(CENTERS, RADII), scene.cameras, "cpu", samples))
    with pytest.raises(ValueError, match="Recipe: samples must be"):
        Recipe(samples=samples)


@pytest.mark.parametrize("samples", [1, 2, 3])
def test_a_fit_judges_the_picture_that_is_drawn(scene, device, samples):
    cameras = [scene.cameras[0].resized((21, 14))]
    one, reports = lk.Scene(cameras, [scene.images[0][9:23, 5:26]]), []
    start = cloud_of(CENTERS, RADII, COLORS)
    still = dict.fromkeys(("center_rate", "radius_rate", "color_rate", "opacity_rate"), (1e-9,) * 2)
    recipe = Recipe(samples=samples, carve=(1e-9,) * 2, **still)
    cloud = spheres.fit(one, start, 1, device, recipe=recipe, progress=reports.append)
    [drawn] = spheres.draw(cloud, cameras, device, samples)
    assert reports[0].psnr == pytest.approx(score(drawn, one, 0, WHITE), abs=0.01)


def test_a_seed_repeats(scene, device):
    first, again, other = (
        spheres.fit(scene, None, 130, device, seed=seed, deterministic=deterministic)
        for seed, deterministic in ((5, False), (5, True), (6, False))
    )
    for name in ("centers", "radii", "features", "opacity"):
        np.testing.assert_array_equal(getattr(first, name), getattr(again, name))
    assert not np.array_equal(first.centers, other.centers)


def test_progress_counts_up_to_the_last_step(scene, device):
    reports = []
    spheres.fit(scene, None, 300, device, progress=reports.append)
    steps = [report.step for report in reports]
    assert steps == sorted(set(steps))
    assert steps[-1] == reports[0].steps == 300
    assert reports[-1].psnr > reports[0].psnr + 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("steps", 0),
        ("steps", 2.5),
        ("max_spheres", 0),
        ("seed", -1),
        ("background", (1, 1)),
        ("background", (0, np.nan, 0)),
        ("start", CENTERS),
        ("start", cloud_of(CENTERS[:0], 1)),
    ],
)
def test_a_bad_argument_is_named(scene, device, name, value):
    with pytest.raises(ValueError, match=f"fit: {name} must be"):
        spheres.fit(scene, device=device, **{name: value})


def test_a_bad_scene_is_named(scene, device):
    cameras, images = scene.cameras, scene.images
    mixed = lk.Scene([cameras[0], replace(cameras[1], orthographic=True)], images[:2])
    for bad, cause in (
        (scene.test, "no training views"),
        (mixed, "all orthographic, or none"),
        (lk.Scene(cameras, images, masks=np.zeros((24, *SIZE), bool)), "masks leave no pixel"),
        (lk.Scene(cameras[:1], images[:1]), "stand at one point"),
        (lk.Scene(cameras, np.zeros_like(images)), "no point is opaque"),
    ):
        with pytest.raises(ValueError, match=cause):
            spheres.fit(bad, device=device)
    with pytest.raises(TypeError, match="scene must be a Scene"):
        spheres.fit("lego", device=device)


@pytest.mark.cuda
def test_lego_passes_26_db(shared_data):
    lego = lk.load_scene(shared_data / "data/lego")
    assert quality(spheres.fit(lego, None, 4000, "cuda"), lego, "cuda") > 26


def test_fit_then_render(command, scene, folder, tmp_path, device):
    file, common = tmp_path / "balls.lks", ("--device", device, "--json")
    options = ("--steps", STEPS, "--max-spheres", 500, "--background", "0,0,1")
    result = command("fit", folder, "-o", file, *options, *common)
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert " dB" in result.stderr
    assert summary["spheres"] == len(spheres.load(file).radii) <= 500
    assert summary["psnr"] > 19

    drawn = json.loads(
        command("render", file, "-o", tmp_path / "a/b", "--scene", folder, *common).stdout
    )
    assert drawn["files"] == [str(tmp_path / f"a/b/000{at}.png") for at in range(4)]
    assert drawn["psnr"] == pytest.approx(summary["psnr"], abs=0.01)
    last = np.asarray(Image.open(drawn["files"][3])) / 255
    assert score(last, scene.test, 3, (0, 0, 1)) == pytest.approx(drawn["psnr_by_file"][3], abs=0.2)


def test_a_ply_starts_a_fit_of_a_scene_with_no_test_views(command, folder, tmp_path, device):
    start, file = tmp_path / "start.ply", tmp_path / "fit.ply"
    cloud_of(surface_points(77)[0], 0.15).save(start)
    shutil.rmtree(folder / "test")
    (folder / "transforms_test.json").unlink()
    result = command("fit", folder, "-o", file, "--start", start, "--steps", 20, "--device", device)
    assert "77 spheres" in result.stdout
    assert "dB" not in result.stdout

    render = ("render", file, "-o", tmp_path / "frames", "--scene", folder, "--device", device)
    lines = command(*render).stdout.splitlines()
    assert [line.endswith(" dB") for line in lines] == [False] + [True] * 21
    lines = command(*render, "--frames", 2, "--size", "24x16").stdout.splitlines()
    assert [np.asarray(Image.open(line)).shape for line in lines] == [(16, 24, 3)] * 2


def test_an_orbit_frames_the_cloud_in_spite_of_strays(frames_of, device):
    points, ball = surface_points(400)
    options = ("--size", "96x48", "--device", device)
    clean = frames_of(cloud_of(points, 0.1, COLORS[ball]), *options)
    covered = (clean < 250).any(axis=3)
    assert covered.mean() > 0.08
    assert covered.sum() == covered[:, 1:-1, 1:-1].sum()
    assert abs(clean[0] - clean[1]).mean() > 2

    strays = np.concatenate([points, [[0, 0, 50], [1e7, 1e7, 0]]])
    with_strays = frames_of(cloud_of(strays, 0.1, COLORS[[*ball, 0, 0]]), *options)
    assert abs(with_strays - clean).mean() < 0.5


@pytest.mark.parametrize("count", [0, 1])
def test_an_orbit_of_almost_nothing(frames_of, device, count):
    frames = frames_of(
        cloud_of(CENTERS[:count] + 9, 0.01, 0), "--size", "16x24", "--device", device
    )
    assert frames.shape == (3, 24, 16, 3)
    assert (frames[:, 0, 0] == 255).all()
    assert (abs(frames[:, 12, 8] - (0 if count else 255)) < 10).all()


def test_up_radius_and_gamma_change_the_picture(frames_of):
    pair = cloud_of(np.array([[0, 1, 0], [0, -1, 0]]), 0.2, np.eye(3)[:2])
    options = ("--size", "48x48", "--up", "-y", "--device", "cpu")
    small, large = frames_of(pair, *options), frames_of(pair, *options, "--radius", 2)
    assert (small[:, :24, :, 1] == 255).all()  # only the green one is in the upper half
    assert 0 < 4 * (small[..., 2] < 128).sum() < (large[..., 2] < 128).sum()
    assert abs(frames_of(pair, *options, "--radius", 2, "--gamma", 1) - large).mean() > 5


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fit {f}/absent -o {f}/out.lks", "absent: no such file"),
        ("fit {f}/absent -o {f}/absent/out.lks", "does not exist"),
        ("fit {f} -o {f}/train/0000.png", "must end in .lks or .ply"),
        ("fit {f} -o {f}/transforms_test.json", "must end in .lks or .ply"),
        ("fit {f} -o {f}/points.ply", "may hold a scene's points"),
        ("fit {f} -o {f}/out.lks --background 255,0,0", "--background must be"),
        ("fit {f} -o {f}/out.lks --steps 0", "steps must be"),
        ("render {f}/train/0000.png -o {f}/out", "0000.png: "),
        ("render {f}/wide.lks -o {f}/out", "5 features"),
        ("render {f}/a.ply -o {f}/a.ply", "not a folder"),
        ("render {f}/a.ply -o {f}/test --scene {f}", "holds the scene's images"),
        ("render {f}/a.ply -o {f}/out --scene {f} --up y", "--up"),
        ("render {f}/a.ply -o {f}/out --size 800", "--size must be"),
        ("render {f}/a.ply -o {f}/out --frames 0", "--frames"),
        ("render {f}/a.ply -o {f}/out --gamma 2", "--gamma"),
        ("render {f}/a.ply -o {f}/out --radius -1", "--radius must be"),
    ],
)
def test_bad_input_ends_with_one_line(command, folder, words, cause):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    cloud = cloud_of(CENTERS, RADII)
    cloud.save(folder / "a.ply")
    write_points(folder / "points.ply", Points(CENTERS, np.zeros((4, 3), np.uint8)))
    replace(cloud, features=np.ones((4, 5)), background=(0,) * 5).save(folder / "wide.lks")
    before = contents()
    result = command(*(word.format(f=folder) for word in words.split()))
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert cause in line
    assert contents() == before
