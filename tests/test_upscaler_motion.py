"""Motion from depth, and from other conventions."""

from dataclasses import replace

import numpy as np
import pytest

import lightkiln as lk
from lightkiln.tensors import to_numpy
from lightkiln.upscaler import Convention, convert_motion, motion_from_depth, rank_conventions

SIZE = WIDTH, HEIGHT = 37, 23  # 851 pixels: three blocks of a GPU and part of a fourth
JITTER = 0.25, -0.375
NOW = lk.Camera.look_at((0.3, -4, 1), (0, 0, 0), size=SIZE)
BEFORE = lk.Camera.look_at((0.1, -4.2, 0.9), (0.1, 0, 0.1), size=SIZE, fov_degrees=53)
Z = np.random.default_rng(0).uniform(2, 9, (HEIGHT, WIDTH))
CLOSE = 1e-4  # pixels: some roundings of float32 at the size of the frame


def flat(camera):
    return replace(camera, fx=8, fy=9, orthographic=True)


def moved(camera, offset):
    pose = camera.camera_to_world.copy()
    pose[:3, 3] += offset
    return replace(camera, camera_to_world=pose)


def samples():
    return np.stack(np.mgrid[:HEIGHT, :WIDTH][::-1], axis=-1) + 0.5 - JITTER


def points(z, camera):
    across = (samples() - (camera.cx, camera.cy)) / (camera.fx, camera.fy)
    return np.dstack([across if camera.orthographic else across * z[..., None], z])


def expected(z, camera=NOW, previous=BEFORE):
    change = np.linalg.inv(previous.camera_to_world) @ camera.camera_to_world
    seen = points(z, camera) @ change[:3, :3].T + change[:3, 3]
    across = seen[..., :2] / (1 if previous.orthographic else seen[..., 2:])
    return across * (previous.fx, previous.fy) + (previous.cx, previous.cy) - samples()


@pytest.fixture
def motion(put):
    def compute(depth, camera=NOW, previous=BEFORE, **options):
        out = put(np.full((HEIGHT, WIDTH, 2), np.nan, np.float32))
        depth = put(np.full((HEIGHT, WIDTH), depth, np.float32))
        return motion_from_depth(depth, camera, previous, jitter=JITTER, out=out, **options).numpy()

    return compute


def test_a_camera_that_steps_right_by_a_pixel(put):
    """At a depth of 5 and a focal length of 100, a pixel is 0.05 wide. The scene slides left, so
    each point was one pixel further right."""
    before = lk.Camera(np.eye(4), 100, 100, 18.5, 11.5, *SIZE)
    depth = put(np.full((HEIGHT, WIDTH), 5, np.float16))
    for step, wanted in (((0.05, 0, 0), (1, 0)), ((0, 0.05, 0), (0, 1)), (0, (0, 0))):
        result = motion_from_depth(depth, moved(before, step), before, jitter=JITTER).numpy()
        assert (result.dtype, result.shape) == (np.float16, (HEIGHT, WIDTH, 2))
        assert (result == wanted).all()


@pytest.mark.parametrize("previous", [BEFORE, flat(BEFORE)], ids=["perspective", "orthographic"])
@pytest.mark.parametrize("camera", [NOW, flat(NOW)], ids=["perspective", "orthographic"])
def test_every_kind_of_depth(motion, camera, previous):
    distance = Z if camera.orthographic else np.linalg.norm(points(Z, camera), axis=-1)
    buffer = (Z - 1) / 19 if camera.orthographic else 20 / 19 * (1 - 1 / Z)
    planes = {"kind": "buffer", "near": 1, "far": 20}
    cases = [(Z, {}), (distance, {"kind": "distance"}), (buffer, planes)]
    cases.append((1 - buffer, planes | {"reversed_depth": True}))
    if not camera.orthographic:
        endless = planes | {"near": 0.5, "far": np.inf}
        cases += [(1 - 0.5 / Z, endless), (0.5 / Z, endless | {"reversed_depth": True})]
    for depth, options in cases:
        result = motion(depth, camera, previous, **options)
        np.testing.assert_allclose(result, expected(Z, camera, previous), atol=CLOSE)


def test_the_sky_follows_rotation_alone(motion):
    planes = {"kind": "buffer", "near": 1, "far": 20}
    skies = [motion(depth) for depth in (np.inf, 0, -1, np.nan)]
    skies += [motion(1, **planes), motion(0, **planes, reversed_depth=True)]
    for sky in skies:
        np.testing.assert_allclose(sky, expected(np.full_like(Z, 1e12)), atol=CLOSE)
    assert not motion(np.inf, flat(NOW), flat(BEFORE)).any()


@pytest.mark.parametrize("project", [lambda camera: camera, flat])
def test_points_behind_the_previous_camera_lead_off_screen(motion, project):
    ahead = project(moved(NOW, 5 * NOW.camera_to_world[:3, 2]))
    result = motion(Z, NOW, ahead)
    assert np.isfinite(result).all()
    assert ((samples() + result)[Z < 5] < 0).all()
    np.testing.assert_allclose(result[Z > 7], expected(Z, NOW, ahead)[Z > 7], atol=10 * CLOSE)


def test_cameras_far_from_the_origin(motion):
    result = motion(Z, moved(NOW, 1e8), moved(BEFORE, 1e8))
    np.testing.assert_allclose(result, expected(Z), atol=CLOSE)


def test_a_previous_camera_of_another_size(motion):
    np.testing.assert_allclose(motion(Z, NOW, BEFORE.resized((50, 60))), expected(Z), atol=CLOSE)


def test_frames_of_the_sphere_renderer(put):
    random = np.random.default_rng(2)
    centers, radii = random.uniform(-1, 1, (60, 3)), random.uniform(0.1, 0.3, 60)
    cloud = [put(a.astype(np.float32)) for a in (centers, radii, random.random((60, 3)))]
    before, now = BEFORE.resized((111, 69)), NOW.resized((111, 69))
    jitters = [(-0.4, 0.3), JITTER]
    first = lk.spheres.render(*cloud, before.jittered(jitters[0]), track=1)
    second = lk.spheres.render(*cloud, now.jittered(JITTER), track=1, gamma=1e-5)
    result = motion_from_depth(second, now, before, jitter=JITTER).numpy()

    # The ray through each pixel meets the sphere that it shows, and `before` projects that point.
    ids = second.ids.numpy()[..., 0]
    at = np.stack(np.mgrid[:69, :111][::-1], axis=-1) + 0.5 - JITTER
    rays = np.dstack([(at - (now.cx, now.cy)) / (now.fx, now.fy), np.ones((69, 111))])
    rays = rays / np.linalg.norm(rays, axis=-1, keepdims=True) @ now.camera_to_world[:3, :3].T
    eye = now.camera_to_world[:3, 3]
    along = ((centers[ids] - eye) * rays).sum(axis=-1)
    chord = radii[ids] ** 2 + along**2 - np.square(centers[ids] - eye).sum(axis=-1)
    reach = np.where(ids < 0, 1e12, along - np.sqrt(chord.clip(0)))
    pose = before.camera_to_world
    seen = (eye + rays * reach[..., None] - pose[:3, 3]) @ pose[:3, :3]
    wanted = seen[..., :2] / seen[..., 2:] * (before.fx, before.fy) + (before.cx, before.cy) - at
    assert 0.2 < (ids < 0).mean() < 0.8
    # float16 has steps of 1/128 below 16 pixels; spheres blend where they cut each other.
    assert (abs(result - wanted).max(axis=-1) < 0.01).mean() > 0.995
    ranking = rank_conventions([first.color, second.color], [result, result], jitters)
    assert ranking.plausible == (Convention(),)


def test_frames_of_the_voxel_renderer(put):
    """A solid cube whose face is 5 away, as in the step of one pixel."""
    links = np.arange(16**3, dtype=np.int32).reshape(16, 16, 16)
    density, sh = np.full((16**3, 1), 1e4, np.float32), np.zeros((16**3, 3), np.float32)
    grid = lk.voxels.Grid(put(links), put(density), put(sh), (0, 0, 5.4), (0.4, 0.4, 0.4))
    camera = lk.Camera(np.eye(4), 100, 100, 18.5, 11.5, *SIZE)
    image = grid.render(camera.jittered(JITTER))
    result = motion_from_depth(image, camera, moved(camera, (-0.05, 0, 0)), jitter=JITTER).numpy()
    np.testing.assert_allclose(result[5:18, 12:25, 0], 1, atol=0.01)  # a voxel is 1% of the depth
    assert not result[:, :8].any()


def test_a_rendering_is_divided_by_its_alpha(put):
    alpha = np.random.default_rng(3).choice([0, 1e-6, 0.3, 1], Z.shape)
    depth = alpha * np.linalg.norm(points(Z, NOW), axis=-1)
    image = lk.voxels.Rendering(None, put(depth.astype(np.float32)), put(alpha.astype(np.float32)))
    result = motion_from_depth(image, NOW, BEFORE, jitter=JITTER).numpy()
    np.testing.assert_allclose(result, expected(np.where(alpha > 0.1, Z, 1e12)), 1e-3, CLOSE)


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        ((1, 2), {}),
        ((-1, -2), {"forward": True}),
        ((1, -2), {"y_up": True}),
        ((1 / 8, 2 / 4), {"space": "uv"}),
        ((-2 / 8, 4 / 4), {"space": "clip", "y_up": True, "forward": True}),
    ],
)
def test_one_pixel_right_and_two_down_in_each_convention(put, stored, options):
    result = convert_motion(put(np.full((4, 8, 2), stored, np.float32)), **options).numpy()
    assert result.dtype == np.float16
    assert (result == (1, 2)).all()


def test_jitter_is_removed_from_motion_between_jittered_cameras(put):
    earlier = -0.125, 0.5
    baked = expected(Z, NOW, BEFORE.jittered(earlier)) - JITTER
    out = put(np.zeros(baked.shape, np.float32))
    convert_motion(put(baked.astype(np.float32)), jitter=JITTER, previous_jitter=earlier, out=out)
    np.testing.assert_allclose(out.numpy(), expected(Z), atol=CLOSE)


def test_overflow_saturates_and_nan_stays(put):
    result = convert_motion(put(np.float32([[[-1e9, np.nan]]]))).numpy()
    np.testing.assert_array_equal(result, [[[-65504, np.nan]]])
    assert convert_motion(put(np.zeros((0, 3, 2), np.float16))).shape == (0, 3, 2)


def test_strided_numpy_arrays(every_instruction_set):
    planes = np.random.default_rng(4).uniform(2, 9, (3, HEIGHT, WIDTH)).astype(np.float16)
    view = planes.transpose(1, 2, 0)[::-1]
    np.testing.assert_array_equal(convert_motion(view[..., ::2], forward=True), -view[..., ::2])
    result = motion_from_depth(view[..., 1], NOW, BEFORE, jitter=JITTER)
    np.testing.assert_allclose(result, expected(view[..., 1].astype(float)), 1e-3, CLOSE)


def test_pytorch_tensors_and_cameras(torch, device):
    camera = replace(NOW, camera_to_world=torch.tensor(NOW.camera_to_world, device=device))
    depth = torch.tensor(Z.T.copy(), dtype=torch.float32, device=device).T
    result = convert_motion(motion_from_depth(depth, camera, BEFORE, jitter=JITTER))
    assert (result.dtype, result.device) == (torch.float16, depth.device)
    np.testing.assert_allclose(to_numpy(result), expected(Z), 1e-3, CLOSE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": np.ones((WIDTH, HEIGHT), np.float32)}, r"H=23, W=37 \(from camera\)"),
        ({"previous_camera": np.eye(4)}, "previous_camera must be a Camera"),
        ({"camera": replace(NOW, distortion=lk.Distortion(fisheye=True))}, "no distortion"),
        ({"previous_camera": replace(NOW, distortion=lk.Distortion(0.1))}, "no distortion"),
        ({"jitter": (np.nan, 0)}, "jitter must be finite"),
        ({"kind": "linear"}, "kind must be one of"),
        ({"near": 1, "far": 2}, "go with kind='buffer'"),
        ({"kind": "buffer", "near": 1}, "needs near and far"),
        ({"kind": "buffer", "near": 0, "far": 1}, "near must be from"),
        ({"kind": "buffer", "near": 2, "far": 1}, "far must be beyond near"),
        ({"kind": "buffer", "near": 0, "far": np.inf, "camera": flat(NOW)}, "far must be finite"),
    ],
)
def test_bad_depth_arguments(options, message):
    usual = {"depth": Z.astype(np.float32), "camera": NOW, "previous_camera": BEFORE}
    with pytest.raises((TypeError, ValueError), match=message):
        motion_from_depth(**usual | options)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 4, 3), {}, r"motion must be float16 or float32 \[H, W, 2\]"),
        ((4, 4, 2), {"space": "ndc"}, "space must be one of"),
        ((4, 4, 2), {"jitter": (0, 0)}, "both jitter and previous_jitter"),
    ],
)
def test_bad_conversions(shape, options, message):
    with pytest.raises(ValueError, match=message):
        convert_motion(np.zeros(shape, np.float32), **options)
