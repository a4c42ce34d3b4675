"""COLMAP's models, and photos that COLMAP poses."""

import json
import sys

import numpy as np
import pytest

from lightkiln import Camera, load_scene
from lightkiln.projection import project
from scene_files import (
    CAMERAS,
    KEPT,
    assert_same_cameras,
    photograph_corner,
    picture,
    put_image,
    put_images,
)

pycolmap = pytest.importorskip("pycolmap")

PINHOLE = ("PINHOLE", [25, 26, 11.5, 8.25])
ONE, TWO = [25, 11.5, 8.25], PINHOLE[1]
LENSES = [
    ("SIMPLE_PINHOLE", ONE),
    PINHOLE,
    ("SIMPLE_RADIAL", [*ONE, 0.1]),
    ("RADIAL", [*ONE, 0.1, -0.05]),
    ("OPENCV", [*TWO, 0.1, -0.05, 0.01, -0.02]),
    ("FULL_OPENCV", [*TWO, 0.1, -0.05, 0.01, -0.02, 0.03, 0, 0, 0]),
    ("SIMPLE_FISHEYE", ONE),
    ("FISHEYE", TWO),
    ("SIMPLE_RADIAL_FISHEYE", [*ONE, 0.1]),
    ("RADIAL_FISHEYE", [*ONE, 0.1, -0.05]),
    ("OPENCV_FISHEYE", [*TWO, 0.1, -0.05, 0.03, 0.02]),
]


def write_model(folder, lenses=(PINHOLE,) * 9, form="binary"):
    model = pycolmap.Reconstruction()
    for at, (name, parameters) in enumerate(lenses):
        number = 50 - at  # identifiers need not follow the names
        model.add_camera_with_trivial_rig(
            pycolmap.Camera(camera_id=number, model=name, width=24, height=16, params=parameters)
        )
        model.add_image_with_trivial_frame(
            pycolmap.Image(name=f"{at}.png", camera_id=number, image_id=number),
            pycolmap.Rigid3d(np.linalg.inv(CAMERAS[at % 9].camera_to_world)[:3]),
        )
    model.add_point3D([1, 2, 3], pycolmap.Track(), np.array([4, 5, 6], np.uint8))
    folder.mkdir(parents=True, exist_ok=True)
    getattr(model, f"write_{form}")(folder)
    return model


@pytest.mark.parametrize(
    ("place", "form", "given"),
    [
        ("sparse/0", "binary", "."),
        ("sparse", "text", "."),
        ("colmap/sparse/0", "text", "."),
        ("colmap/sparse/0", "binary", "colmap/sparse/0"),
        (".", "binary", "."),
    ],
)
def test_cameras_points_and_masks_come_back(place, form, given, tmp_path):
    write_model(tmp_path / place, form=form)
    put_images(tmp_path / "images")
    put_image(tmp_path / "masks/1.png.png", KEPT)
    put_image(tmp_path / "masks/2.png", ~KEPT)
    scene = load_scene(tmp_path / given)
    assert_same_cameras(scene.cameras, CAMERAS)
    assert scene.test.names == ("images/0", "images/8")
    assert np.hstack(scene.points).tolist() == [[1, 2, 3, 4, 5, 6]]
    np.testing.assert_equal(scene.masks[:3], (None, KEPT, ~KEPT))


def test_an_old_model_from_windows_loads_without_points_and_with_resized_images(tmp_path):
    write_model(tmp_path / "Sparse", form="text")
    for file in list((tmp_path / "Sparse").iterdir()):
        if file.stem in ("cameras", "images"):
            text = file.read_text().rstrip()
            file.with_name(file.name.upper()).write_text(text, "utf-8-sig", newline="\r\n")
        file.unlink()
    put_images(tmp_path / "images", size=(12, 8))
    scene = load_scene(tmp_path)
    assert_same_cameras(scene.cameras, [camera.resized((12, 8)) for camera in CAMERAS])
    assert scene.points is None


def test_every_supported_lens_projects_as_in_colmap(tmp_path):
    model = write_model(tmp_path / "sparse", LENSES)
    put_images(tmp_path / "images", len(LENSES))
    scene = load_scene(tmp_path)
    points = np.random.default_rng(0).uniform(-1, 1, (20, 3)) + np.array([1, 2, 3])
    assert len(scene) == len(LENSES)
    for camera, file in zip(scene.cameras, scene.files, strict=True):
        image = model.find_image_with_name(file.name)
        expected = [image.project_point(point) for point in points]
        np.testing.assert_allclose(project(camera, points)[0], expected, atol=1e-9)


@pytest.mark.parametrize(
    "lens", [("FOV", [*TWO, 0.5]), ("FULL_OPENCV", [*TWO, 0, 0, 0, 0, 0, 0.1, 0, 0])]
)
def test_other_lenses_are_refused_by_name(lens, tmp_path):
    write_model(tmp_path / "sparse", [lens])
    with pytest.raises(ValueError, match=f"{lens[0]} is not supported"):
        load_scene(tmp_path)


def test_the_largest_model_is_used(tmp_path):
    write_model(tmp_path / "sparse/0", [PINHOLE] * 2)
    write_model(tmp_path / "sparse/1", [PINHOLE] * 3)
    put_images(tmp_path / "images")
    with pytest.warns(UserWarning, match="2 separate models.*sparse/1"):
        assert len(load_scene(tmp_path)) == 3


@pytest.mark.parametrize(
    ("name", "kept"), [("cameras", -3), ("images", 100), ("points3D", 0), ("points3D", -3)]
)
def test_a_truncated_model_is_refused_quietly(name, kept, tmp_path, capfd):
    write_model(tmp_path / "sparse")
    file = tmp_path / f"sparse/{name}.bin"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ValueError, match="truncated or damaged"):
        load_scene(tmp_path)
    assert capfd.readouterr() == ("", "")


def test_a_name_in_a_text_model_may_have_spaces(tmp_path):
    (tmp_path / "cameras.txt").write_text("1 SIMPLE_PINHOLE 24 16 25 12 8\n")
    (tmp_path / "images.txt").write_text("1 0.707 0.707 0 0 1 2 3 1 a b.png\n")
    put_image(tmp_path / "a b.png", picture(0))
    assert load_scene(tmp_path).names == ("a b",)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 0 0 0 0 1 2 3 1 a.png\n\n", "a.png is not a unit quaternion"),
        ("1 1 0 0 0 1 2 3 1 a.png\n2 1 0 0 0 1 2 3 1 b.png\n", "b.png lacks its line of points"),
    ],
)
def test_a_damaged_text_model_is_refused(text, cause, tmp_path):
    (tmp_path / "cameras.txt").write_text("1 SIMPLE_PINHOLE 24 16 25 12 8\n")
    (tmp_path / "images.txt").write_text(text)
    with pytest.raises(ValueError, match=cause):
        load_scene(tmp_path)


def test_the_extra_is_named_if_absent(tmp_path, monkeypatch):
    write_model(tmp_path / "sparse")
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    with pytest.raises(ModuleNotFoundError, match=r"lightkiln\[colmap\]"):
        load_scene(tmp_path)


def test_photos_are_posed_and_the_poses_kept(tmp_path, python):
    eyes = np.array([(3 * np.cos(a), 3 * np.sin(a), 2 + a % 0.3) for a in np.linspace(0.4, 1.2, 6)])
    for at, eye in enumerate(eyes):
        camera = Camera.look_at(eye, (0, 0, 0.3), size=(320, 240))
        put_image(tmp_path / f"{at}.png", photograph_corner(camera))
    put_image(tmp_path / "blank.png", np.zeros((240, 320, 3), np.uint8))
    before = set(tmp_path.iterdir())
    with pytest.warns(UserWarning, match="placed 6 of 7 photos, leaving out blank.png"):
        load_scene(tmp_path)
    assert set(tmp_path.iterdir()) == before

    done = python("-m", "lightkiln", "poses", tmp_path, "--json")
    assert (done.stderr, json.loads(done.stdout)["left_out"]) == ("", ["blank.png"])
    scene = load_scene(tmp_path)
    assert len(scene.points.positions) > 100
    found = np.array([camera.camera_to_world[:3, 3] for camera in scene.cameras])
    gaps = [np.linalg.norm(each[:, None] - each, axis=2) for each in (found, eyes)]
    np.testing.assert_allclose(gaps[0] / gaps[0].max(), gaps[1] / gaps[1].max(), atol=0.02)

    again = python("-m", "lightkiln", "poses", tmp_path)
    assert (again.returncode, "it exists" in again.stderr) == (1, True)


@pytest.mark.parametrize(("count", "cause"), [(2, "at least 3 photos"), (3, "placed 0 of 3")])
def test_too_few_photos_are_an_error(count, cause, tmp_path):
    put_images(tmp_path / "images", count, (64, 48))
    with pytest.raises(ValueError, match=cause):
        load_scene(tmp_path)
