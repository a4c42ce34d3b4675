"""The camera and its constructors."""

import dataclasses

import numpy as np
import pytest

from lightkiln.camera import Camera, orbit

POSE = [[0, -1, 0, 1], [1, 0, 0, 2], [0, 0, 1, 3], [0, 0, 0, 1]]
FIELDS = {"camera_to_world": POSE, "fx": 9, "fy": 8, "cx": 4, "cy": 3, "width": 8, "height": 6}
PACKED = (0, -1, 0, 1, 1, 0, 0, 2, 0, 0, 1, 3, 9, 8, 4, 3)


def camera(**changes):
    return Camera(**FIELDS | changes)


def project(view, point):
    x, y, z, _ = np.linalg.solve(view.camera_to_world, [*point, 1])
    return view.fx * x / z + view.cx, view.fy * y / z + view.cy


@pytest.mark.parametrize("pose", [POSE, POSE[:3], np.array(POSE, np.float32)])
def test_host_values_are_normalised_and_packed(pose):
    view = camera(camera_to_world=pose, fx=np.float32(9), width=np.int64(8))
    np.testing.assert_array_equal(view.camera_to_world, np.array(POSE, float), strict=True)
    assert (view.packed, view.size) == (PACKED, (8, 6))
    assert {type(value) for value in view.packed} == {float}
    assert type(view.width) is int


def test_jax_arrays_are_read(jax):
    view = camera(camera_to_world=jax.numpy.array(POSE), fx=jax.numpy.array(9.0))
    assert view.packed == PACKED


@pytest.mark.cuda
def test_cupy_arrays_are_read(cupy):
    assert camera(camera_to_world=cupy.array(POSE), fx=cupy.array(9.0)).packed == PACKED


def test_a_camera_cannot_change():
    pose = np.array(POSE, float)
    view = camera(camera_to_world=pose)
    pose[0, 3] = 7
    assert view.camera_to_world[0, 3] == 1
    with pytest.raises(ValueError, match="read-only"):
        view.camera_to_world[0, 3] = 7
    with pytest.raises(dataclasses.FrozenInstanceError):
        view.fx = 1


def test_mirrored_and_rounded_poses_are_accepted():
    pose = orbit((0, 0, 0), 2, 7, size=(8, 6))[1].camera_to_world.round(3) * [-1, 1, 1, 1]
    assert np.linalg.det(camera(camera_to_world=pose).camera_to_world) < 0


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("camera_to_world", np.eye(3), r"got \[3, 3\]"),
        ("camera_to_world", np.diag([1.02, 1, 1, 1]), "orthonormal"),
        ("camera_to_world", np.transpose(POSE), "transposed"),
        ("camera_to_world", np.full((4, 4), np.nan), "finite"),
        ("camera_to_world", [[1, 0], [1]], "numbers"),
        ("fx", 0, "positive"),
        ("fy", -1, "positive"),
        ("fy", [1, 2], "one number"),
        ("cx", np.inf, "finite"),
        ("cy", None, "number"),
        ("width", 0, "1 to 16384"),
        ("width", 8.0, "integer"),
        ("height", 16385, "1 to 16384"),
        ("height", True, "integer"),
    ],
)
def test_a_bad_argument_is_named(name, value, cause):
    with pytest.raises((TypeError, ValueError), match=f"^{name}.*{cause}"):
        camera(**{name: value})


def test_look_at_centres_the_target_with_up_on_top():
    view = Camera.look_at((0, -2, 0), (0, 0, 0), size=(80, 60), fov_degrees=90)
    assert project(view, (0, 0, 0)) == pytest.approx((40, 30))
    assert project(view, (2, 0, 1)) == pytest.approx((80, 10))
    assert np.linalg.det(view.camera_to_world) == pytest.approx(1)


@pytest.mark.parametrize(("eye", "cause"), [((0, 0, 0), "differ"), ((0, 0, 2), "parallel")])
def test_look_at_refuses_an_undefined_view(eye, cause):
    with pytest.raises(ValueError, match=cause):
        Camera.look_at(eye, (0, 0, 0), size=(8, 6))


def test_resizing_keeps_the_view():
    x, y = project(camera(), (0.3, 2.5, 7))
    assert project(camera().resized((16, 3)), (0.3, 2.5, 7)) == pytest.approx((2 * x, y / 2))
    assert camera(orthographic=True).resized((1, 1)).orthographic


@pytest.mark.parametrize("up", [(0, 0, 1), (0, -1, 0), (1, 2, 2)])
def test_an_orbit_circles_its_centre(up):
    center, pole = np.array([1, 2, 3]), np.divide(up, np.linalg.norm(up))
    views = orbit(center, 4, 5, size=(8, 6), elevation_degrees=30, up=up)
    eyes = np.array([view.camera_to_world[:3, 3] for view in views]) - center
    np.testing.assert_allclose(np.linalg.norm(eyes, axis=1), [4] * 5)
    np.testing.assert_allclose(eyes.mean(0), 2 * pole, atol=1e-12)
    np.testing.assert_allclose([project(view, center) for view in views], [(4, 3)] * 5)
    assert np.cross(eyes[0], eyes[1]) @ pole > 0


def test_tensors_are_held_unread(torch):
    # Meta tensors have no values, so any read would raise.
    pose, focal = torch.empty(3, 4, device="meta"), torch.empty((), device="meta")
    assert camera(camera_to_world=pose).camera_to_world is pose
    assert camera(fy=focal).fy is focal
    assert camera(camera_to_world=pose).packed is camera(fy=focal).packed is None
    with pytest.raises(ValueError, match="fx must be positive"):
        camera(camera_to_world=pose, fx=0)


def test_construction_compiles_and_differentiates(torch):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def measure(pose, focal):
        moving = Camera(pose, focal, 8.0, 4, 3, 8, 6).resized((16, 12))
        zooming = Camera(POSE, focal, focal, 4, 3, 8, 6)
        return moving.camera_to_world.sum() + moving.fx + zooming.fy

    pose, focal = torch.eye(4, requires_grad=True), torch.tensor(9.0, requires_grad=True)
    measure(pose, focal).backward()
    assert (pose.grad.sum(), focal.grad) == (16, 3)


def test_pytorch_is_not_imported(python):
    code = "import sys, lightkiln.camera as c; c.orbit((0, 0, 0), 1, 1, size=(1, 1)); "
    assert python("-c", code + "print('torch' in sys.modules)").stdout == "False\n"
