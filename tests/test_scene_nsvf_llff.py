"""The layouts of NSVF and LLFF."""

import shutil

import numpy as np
import pytest

from lightkiln import load_scene
from scene_files import (
    CAMERAS,
    CENTERED,
    assert_same_cameras,
    picture,
    put_image,
    put_images,
    write_transforms,
)

MATRIX = "25 0 11.5 0\n0 26 8.25 0\n0 0 1 0\n0 0 0 1\n"


def write_nsvf(folder, names, intrinsics=MATRIX):
    (folder / "pose").mkdir()
    for at, name in enumerate(names):
        put_image(folder / f"rgb/{name}.png", picture(at))
        np.savetxt(folder / f"pose/{name}.txt", CAMERAS[at % 9].camera_to_world)
    (folder / "intrinsics.txt").write_text(intrinsics, "utf-8-sig", newline="\r\n")


def write_llff(folder):
    put_images(folder / "images")
    rows = []
    for at, camera in enumerate(CENTERED):
        right, down, forward, position = camera.camera_to_world[:3].T
        matrix = np.column_stack([down, right, -forward, position, (16, 24, camera.fx)])
        rows.append([*matrix.ravel(), 10 - at, 50])
    np.save(folder / "poses_bounds.npy", rows)


def test_nsvf_cameras_and_box_come_back(tmp_path):
    write_nsvf(tmp_path, [f"{at:02}" for at in range(18)])
    (tmp_path / "bbox.txt").write_text("-1 -2 -3 1 2 3 0.4\n")
    scene = load_scene(tmp_path)
    assert_same_cameras(scene.cameras, CAMERAS * 2)
    assert scene.test.names == ("rgb/00", "rgb/16")
    assert scene.box.tolist() == [[-1, -2, -3], [1, 2, 3]]


@pytest.mark.parametrize(
    ("names", "held"), [(["0_a", "1_b", "2_c"], "rgb/2_c"), (["0_a", "1_b"], "rgb/1_b")]
)
def test_nsvf_prefixes_give_the_split(names, held, tmp_path):
    write_nsvf(tmp_path, names)
    scene = load_scene(tmp_path)
    assert (scene.train.names, scene.test.names) == (("rgb/0_a",), (held,))


@pytest.mark.parametrize(
    "text",
    [
        "25 0 11\n0 25 8\n0 0 1",
        "25 0 11 0 0 25 8 0 0 0 1 0 0 0 0 1",
        "25 11 8",
        "25. 11. 8. 0.\n0. 0. 0.\n0.\n1.\n16 24\n",
        "50 22 16 0\n0 0 0\n1\n32 48\n\n",
    ],
)
def test_nsvf_intrinsics_have_several_forms(text, tmp_path):
    write_nsvf(tmp_path, "a", text)
    assert load_scene(tmp_path).cameras[0].packed[12:] == (25, 25, 11, 8)


def test_an_nsvf_view_may_have_its_own_intrinsics(tmp_path):
    write_nsvf(tmp_path, "ab")
    (tmp_path / "intrinsics").mkdir()
    (tmp_path / "intrinsics/b.txt").write_text("30 12 8 0")
    assert [camera.fx for camera in load_scene(tmp_path).cameras] == [25, 30]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("intrinsics.txt", "", "3x3 or 4x4"),
        ("intrinsics.txt", MATRIX[:24], "3x3 or 4x4"),
        ("intrinsics.txt", "25 0 0\n0 25 0\n11 8 1", "must be .*fx, 0, cx"),
        ("intrinsics.txt", "50 24 16 0", "resized"),
        ("pose/a.txt", "1 0 0", "rows of 4"),
        ("pose/a.txt", "1,5", "1,5"),
        ("bbox.txt", "1 2 3", "6 or 7"),
    ],
)
def test_a_bad_nsvf_file_is_named(name, text, cause, tmp_path):
    write_nsvf(tmp_path, "a")
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        load_scene(tmp_path)


def test_llff_cameras_and_near_come_back(tmp_path):
    write_llff(tmp_path)
    scene = load_scene(tmp_path)
    assert_same_cameras(scene.cameras, CENTERED)
    assert (scene.near, scene.test.names) == (2, ("images/0", "images/8"))


@pytest.mark.parametrize("has_originals", [True, False])
def test_llff_copies_are_paired_in_order(has_originals, tmp_path):
    write_llff(tmp_path)
    for at in range(9):
        put_image(tmp_path / f"images_2/image{at:03}.png", picture(at, (12, 8)))
    if not has_originals:
        shutil.rmtree(tmp_path / "images")
    scene = load_scene(tmp_path, downscale=2)
    assert_same_cameras(scene.cameras, [camera.resized((12, 8)) for camera in CENTERED])
    np.testing.assert_array_equal(scene.images[5][..., :3], picture(5, (12, 8)))


def test_bad_llff_files_are_named(tmp_path):
    write_llff(tmp_path)
    file = tmp_path / "poses_bounds.npy"
    (tmp_path / "images/4.png").unlink()
    with pytest.raises(ValueError, match=r"9 poses and .* 8 images"):
        load_scene(tmp_path)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="not a whole NumPy array"):
        load_scene(tmp_path)
    np.save(file, np.zeros((8, 15)))
    with pytest.raises(ValueError, match=r"\[N, 17\]"):
        load_scene(tmp_path)


def test_transforms_take_precedence_unless_another_file_is_named(tmp_path):
    write_llff(tmp_path)
    write_transforms(tmp_path)
    assert_same_cameras(load_scene(tmp_path).cameras, CAMERAS)
    assert_same_cameras(load_scene(tmp_path / "poses_bounds.npy").cameras, CENTERED)
