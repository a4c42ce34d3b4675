"""The viewer's pictures, cameras and pacing, none of which needs viser."""

import threading
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from lightkiln import spheres, voxels
from lightkiln.camera import Camera, orbit
from lightkiln.devices import CPU, device_number
from lightkiln.metrics import psnr
from lightkiln.upscaler import motion_from_depth
from lightkiln.viewer.home import Home
from lightkiln.viewer.pacing import REST_SECONDS, SETTLING_FRAMES, Pacer
from lightkiln.viewer.painter import Painter
from lightkiln.viewer.subjects import subject_of
from viewed import ball_cloud, ball_grid, first_picture, home_camera
from voxel_fits import KINDS, TURN, assert_same_grid, capture, in_other_units
from voxel_scene import balls

SIZE = (64, 48)
CAMERA = Camera.look_at((3, -2, 1.5), (0, 0, 0), size=SIZE)
MODELS = pytest.mark.parametrize("make", [ball_grid, ball_cloud])
MODES = pytest.mark.parametrize("mode", ["color", "depth", "alpha"])
LEVEL = 0.51 / 255  # what rounding to bytes may change


def painting(model, device):
    """A function of a camera, a mode and the upscaler's switch."""
    subject, painter = subject_of(model, device_number(device)), Painter(device_number(device))
    return lambda *arguments: painter.paint(subject, *arguments) / 255


def quality(picture, truth):
    return psnr(float(np.mean((picture - truth) ** 2)))


def smooth(paint, camera, mode):
    width, height = camera.size
    fine = paint(camera.resized((4 * width, 4 * height)), mode)
    return fine.reshape(height, 4, width, 4, 3).mean(axis=(1, 3))


@cache
def fitted(kind):
    """In a world that is turned, scaled and moved."""
    scene = in_other_units(capture(kind), 30, (500, -200, 40), TURN)
    return voxels.fit(scene, 16, 40, "cpu"), scene


def test_a_grid_is_painted_as_it_renders(device):
    grid, paint = ball_grid(), painting(ball_grid(), device)
    seen = grid.to(device).render(CAMERA)
    np.testing.assert_allclose(paint(CAMERA), seen.color.numpy().clip(0, 1), atol=LEVEL)
    np.testing.assert_allclose(paint(CAMERA, "alpha")[..., 1], seen.alpha.numpy(), atol=LEVEL)


def test_a_translucent_cloud_is_painted_as_it_is_drawn(device):
    cloud = replace(ball_cloud(), opacity=np.linspace(0.3, 1, 4), gamma=0.05, near=1.0, far=9.0)
    [drawn] = spheres.draw(cloud, [CAMERA], device, samples=1)
    off = abs(painting(cloud, device)(CAMERA) - drawn).max(axis=2) > 2 * LEVEL
    assert off.sum() <= 2  # a ray that grazes a rim may round the other way


def test_no_sphere_is_culled_from_afar_or_from_close_by(device):
    centers = np.random.default_rng(0).uniform(-1, 1, (5000, 3))
    ones = np.ones(len(centers))
    cloud = spheres.Cloud(centers, ones / 40, ones[:, None], ones, 1e-4, 3.0, 5.0, (0.0,))
    paint = painting(cloud, device)
    for distance, fov in ((2, 70), (40, 4)):
        camera = Camera.look_at((distance, 0, 0), (0, 0, 0), size=SIZE, fov_degrees=fov)
        [drawn] = spheres.draw(replace(cloud, near=0.01, far=50.0), [camera], device, samples=1)
        assert drawn.mean() > 0.3
        assert np.mean(abs(paint(camera) - drawn) > 0.1) < 0.005


@MODELS
def test_depth_is_brighter_nearer_and_black_where_there_is_nothing(make, device):
    subject = subject_of(make(), device_number(device))
    seen = subject.render(subject.placed(CAMERA))
    alpha, depth = seen.alpha.numpy(), seen.depth.numpy()
    grey = painting(make(), device)(CAMERA, "depth")[..., 0]
    assert (alpha == 0).any()
    assert not grey[alpha == 0].any()
    solid = alpha > 0.999
    assert np.corrcoef(grey[solid], depth[solid])[0, 1] < -0.95
    np.testing.assert_allclose([grey[solid].min(), grey.max()], [0.2, 1], atol=0.05)


@MODELS
@MODES
def test_at_rest_the_upscaler_converges_on_the_smooth_picture(make, mode, device):
    paint = painting(make(), device)
    truth = smooth(paint, CAMERA, mode)
    enlarged = paint(CAMERA.resized((32, 24)), mode).repeat(2, axis=0).repeat(2, axis=1)
    scores = [quality(paint(CAMERA, mode, True), truth) for _ in range(SETTLING_FRAMES)]
    assert scores[-1] > max(scores[0], quality(enlarged, truth)) + 3


@pytest.mark.parametrize("family", [voxels, spheres])
def test_the_upscalers_history_follows_an_orbit(family, device):
    """Of a speckled block, on which wrong motion would smear."""
    colors = np.random.default_rng(0).random((16**3, 3), np.float32)
    ones = np.ones(len(colors), np.float32)
    if family is voxels:
        links = np.arange(len(colors), dtype=np.int32).reshape(16, 16, 16)
        model = voxels.Grid(links, 1e3 * ones[:, None], 3 * (colors - 0.5), 0, 8)
    else:
        centers = np.indices((16, 16, 16)).reshape(3, -1).T - 7.5
        model = spheres.Cloud(centers, 0.7 * ones, colors, ones, 1e-3, None, None, (1, 1, 1))
    paint, cameras = painting(model, device), orbit((0, 0, 0), 24, 180, size=SIZE)[:16]
    followed = [paint(camera, "color", True) for camera in cameras][-1]
    truth = smooth(paint, cameras[-1], "color")
    alone = paint(cameras[-1], "color", True)
    assert quality(followed, truth) > quality(alone, truth) + 2


def test_motion_is_right_on_a_grid_whose_rays_stop_early(device, monkeypatch):
    """As those of a fit do. Their depths would be short, and the history would smear."""
    camera, previous = orbit((0, 0, 0), 3, 60, size=SIZE)[:2]
    hard = ball_grid()
    soft = voxels.Grid(hard.links, np.full((4, 1), 30, np.float32), hard.sh)
    motions = []

    def noted(*arguments, **keywords):
        motions.append(motion_from_depth(*arguments, **keywords))
        return motions[-1]

    monkeypatch.setattr("lightkiln.viewer.painter.motion_from_depth", noted)
    for stop in (0, 0.02):
        paint = painting(soft.with_options(stop_threshold=stop), device)
        paint(previous, "color", True)
        paint(camera, "color", True)
    exact, stopped = (each.numpy() for each in motions[1::2])
    assert abs(exact).max() > 1
    np.testing.assert_allclose(stopped, exact, atol=0.01)


@MODES
@pytest.mark.parametrize("upscale", [False, True])
def test_any_window_and_an_empty_view_can_be_painted(mode, upscale, device):
    nothing = spheres.Cloud(np.zeros((0, 3)), [], np.zeros((0, 3)), [], 0.1, None, None, (1, 1, 1))
    away = Camera.look_at((3, 0, 0), (6, 0, 0), size=SIZE)
    for model in (ball_grid(), ball_cloud(), nothing):
        paint = painting(model, device)
        for width, height in ((1, 1), (3, 1), (33, 17)):
            picture = paint(away.resized((width, height)), mode, upscale)
            assert picture.shape == (height, width, 3)
            np.testing.assert_allclose(picture, float(mode == "color"), atol=0.02)


@MODELS
def test_the_first_view_shows_all_of_a_model_in_any_units(make, device):
    for size in (SIZE, SIZE[::-1]):
        alpha = first_picture(make(), size, "alpha", device)
        assert alpha.mean() > 0.05
        assert alpha[1:-1, 1:-1].sum() == pytest.approx(alpha.sum())
    usual = first_picture(make(), SIZE, "depth", device)
    for scale, shift in ((1e-4, 0.0), (1e3, 1e6)):
        assert quality(first_picture(make(scale, shift), SIZE, "depth", device), usual) > 35


def test_up_chooses_the_axis_that_points_up():
    def height_of_yellow(up):  # the ball that is highest in z
        red, green, blue = np.moveaxis(first_picture(ball_cloud(), SIZE, up=up), 2, 0)
        return SIZE[1] / 2 - np.nonzero((red > 0.7) & (green > 0.7) & (blue < 0.3))[0].mean()

    assert height_of_yellow(None) == height_of_yellow("z") > 3
    assert height_of_yellow("-z") < -3


@pytest.mark.parametrize("kind", KINDS)
def test_a_fit_opens_upright_among_its_cameras(kind, device):
    grid, scene = fitted(kind)
    subject = subject_of(grid, device_number(device))
    poses = np.array([camera.camera_to_world[:3] for camera in scene.cameras])
    for given in (scene,) if kind == "bounded" else (scene, None):
        camera = home_camera(Home.of(subject, None, given), SIZE)
        pose = camera.camera_to_world[:3]
        nearest = poses[np.argmax(poses[:, :, 2] @ pose[:, 2])]
        assert np.diag(nearest[:, :3].T @ pose[:, :3]).min() > 0.9
        assert np.linalg.norm(nearest[:, 3] - pose[:, 3]) < np.ptp(poses[:, :, 3], axis=0).max() / 2
        paint = painting(grid, device)
        plain = paint(camera)
        assert plain.std() > 0.03
        assert quality([paint(camera, "color", True) for _ in range(4)][-1], plain) > 25


def test_a_forward_facing_grid_without_a_frame_is_painted_as_it_renders(device):
    grid = ball_grid().with_options(ndc=(2.0, 2.5))
    camera = home_camera(Home.of(subject_of(grid, CPU), None, None), SIZE)
    rendered = grid.to(device).render(camera).color.numpy().clip(0, 1)
    assert rendered.std() > 0.1
    assert quality(painting(grid, device)(camera), rendered) > 45


def test_files_are_known_by_their_contents(tmp_path, device):
    for model, name in ((ball_grid(), "a.lkv"), (ball_grid(), "b.NPZ"), (ball_cloud(), "c.lks")):
        model.save(tmp_path / name)
        for path in (tmp_path / name, tmp_path / "renamed.bin"):
            (tmp_path / name).replace(path)
            assert (
                quality(
                    first_picture(path, SIZE, device=device),
                    first_picture(model, SIZE, device=device),
                )
                > 35
            )
    ball_cloud().save(tmp_path / "d.PLY")
    from_ply = first_picture(str(tmp_path / "d.PLY"), SIZE, device=device)
    assert quality(from_ply, first_picture(ball_cloud(), SIZE, device=device)) > 35
    checkpoint = Path(__file__).parent / "data" / "voxel-fit-v2.checkpoint"
    shown = subject_of(checkpoint, device_number(device)).grid
    assert_same_grid(shown, voxels.load(checkpoint, device))


def test_a_cloud_with_no_colours_is_refused():
    with pytest.raises(ValueError, match="2 features"):
        subject_of(replace(ball_cloud(), features=np.ones((4, 2)), background=(0, 0)), CPU)


@pytest.mark.parametrize("family", [voxels, spheres])
def test_painting_snapshots_on_another_thread_leaves_a_fit_as_it_was(family, device):
    def fit(progress):
        sizes = {"resolution": 12, "steps": 24} if family is voxels else {"steps": 150}
        return family.fit(balls(), device=device, deterministic=True, progress=progress, **sizes)

    number, shown, threads = device_number(device), [], []

    def paint(subject):
        painter = Painter(number)
        pictures = [painter.paint(subject, CAMERA, "color", at == 1) for at in range(3)]
        shown.append((subject, pictures[-1] / 255))

    def watch(progress):
        threads.append(
            threading.Thread(target=paint, args=[subject_of(progress.snapshot(), number)])
        )
        threads[-1].start()

    watched, plain = fit(watch), fit(None)
    for thread in threads:
        thread.join()
    assert len(shown) == len(threads) > 1
    for subject, picture in shown:  # later steps did not reach the copies
        np.testing.assert_allclose(
            Painter(number).paint(subject, CAMERA) / 255, picture, atol=2 * LEVEL
        )
    final = painting(plain, device)(CAMERA)
    assert {np.allclose(picture, final, atol=2 * LEVEL) for _, picture in shown} == {False, True}
    if family is voxels:
        assert_same_grid(watched, plain)
    else:
        np.testing.assert_equal(vars(watched), vars(plain))


class Clock:
    """A window of 1200×900 on a device that takes `seconds` for a frame of that size."""

    def __init__(self, seconds, upscale=False, training=False):
        self.pacer, self.now, self.seconds = Pacer(), 0.0, seconds
        self.settings = (1200, 900), upscale, training

    def frame(self, view, subject=None):
        if size := self.pacer.next_size(self.now, view, subject, *self.settings):
            spent = self.seconds * size[0] / 1200 * size[1] / 900
            self.now += spent
            self.pacer.drew(self.now, spent)
        return size

    def rest(self, view, subject=None):
        self.now += 2 * REST_SECONDS
        return [size for _ in range(100) if (size := self.frame(view, subject))]


def test_a_slow_device_draws_small_frames_in_motion_and_one_large_one_at_rest():
    clock = Clock(0.8)
    assert [clock.frame(view) for view in range(5)][-1] == (300, 225)
    assert clock.frame(4) is None
    assert not clock.pacer.settled
    assert clock.rest(4) == [(1200, 900)]
    assert clock.pacer.settled


def test_a_fast_device_keeps_one_size_for_the_upscaler_to_converge_in():
    clock = Clock(0.005, upscale=True)
    assert [clock.frame(view) for view in range(5)][1:] == [(1200, 900)] * 4
    assert clock.rest(4) == [(1200, 900)] * (SETTLING_FRAMES - 1)


def test_each_snapshot_of_a_fit_gets_one_modest_frame():
    clock, first, second = Clock(0.7, training=True), object(), object()
    clock.frame(0, first)
    assert clock.rest(0, first) == clock.rest(0, second) == [(600, 450)]
    assert clock.rest(0, second) == []
