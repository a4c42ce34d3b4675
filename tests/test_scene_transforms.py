"""The transforms.json of instant-ngp and nerfstudio, read and written."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

from lightkiln import Distortion, Scene, load_scene
from lightkiln.layouts import save_cameras
from lightkiln.scene import Points
from scene_files import CAMERAS, KEPT, assert_same_cameras, picture, put_image, write_transforms

TERMS = {"k1": 0.1, "k2": 0.02, "k3": 0.003, "k4": 0.0004, "p1": 0.005, "p2": 0.006}
PLY = "ply\nformat ascii 1.0\nelement vertex 2\n{}end_header\n1 2 3 4 5 6\n7 8 9 10 11 12\n".format(
    "".join(f"property float {name}\n" for name in "xyz")
    + "".join(f"property uchar {name}\n" for name in ("red", "green", "blue"))
)


def test_cameras_and_images_come_back(tmp_path):
    file = write_transforms(tmp_path)
    for scene in (load_scene(tmp_path), load_scene(file)):
        assert_same_cameras(scene.cameras, CAMERAS)
        np.testing.assert_array_equal(scene.images[3][..., :3], picture(3))
        assert scene.test.files == (tmp_path / "images/0.png", tmp_path / "images/8.png")


def test_portrait_and_landscape_frames_keep_their_own_intrinsics(tmp_path):
    write_transforms(tmp_path, [{}, {"w": 16, "h": 24, "camera_angle_x": math.pi / 2, "cx": 7}])
    put_image(tmp_path / "images/1.png", picture(1, (16, 24)))
    portrait = replace(CAMERAS[1], width=16, height=24, fx=8, cx=7)
    assert_same_cameras(load_scene(tmp_path).cameras, [CAMERAS[0], portrait])


def test_a_vertical_angle_is_enough(tmp_path):
    write_transforms(tmp_path, [{}], fl_x=None, fl_y=None, camera_angle_y=math.pi / 2)
    assert load_scene(tmp_path).cameras[0].packed[12:14] == pytest.approx((8, 8))


@pytest.mark.parametrize(
    ("fields", "lens"),
    [
        (TERMS, Distortion(**TERMS)),
        ({"distortion_params": list(TERMS.values())}, Distortion(**TERMS)),
        ({"camera_model": "OPENCV_FISHEYE", "k4": 0.1}, Distortion(k4=0.1, fisheye=True)),
        ({"camera_model": "OPENCV_FISHEYE"}, Distortion(fisheye=True)),
        ({"is_fisheye": True}, Distortion(fisheye=True)),
        ({"is_fisheye": False, "k1": 0}, None),
    ],
)
def test_lenses(fields, lens, tmp_path):
    write_transforms(tmp_path, [{}], **fields)
    assert load_scene(tmp_path).cameras[0].distortion == lens


def test_scaled_axes_and_three_rows_load(tmp_path):
    pose = CAMERAS[0].camera_to_world[:3] * (0.01, -0.01, -0.01, 1)
    write_transforms(tmp_path, [{"transform_matrix": pose.tolist()}])
    assert_same_cameras(load_scene(tmp_path).cameras, CAMERAS[:1])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"camera_model": "EQUIRECTANGULAR"}, "EQUIRECTANGULAR is not supported"),
        ({"camera_model": "FULL_OPENCV", "k4": 0.1}, r"denominator \(k4\)"),
        ({"latlong": True}, "latlong is not supported"),
        ({"is_fisheye": "no"}, "is_fisheye must be true or false"),
        ({"k1": "0.1"}, "k1 must be a number"),
        ({"fl_x": None, "fl_y": None}, "no focal length"),
        ({"w": None, "h": None, "cx": 24}, "principal point .* resized"),
        ({"w": 16, "h": 24}, "24x16 but its camera is 16x24; one was rotated"),
        ({"h": 24}, "cropped or stretched"),
        ({"test_filenames": ["images/x.png"]}, "x.png.* no frame's"),
        ({"test_filenames": "images/0.png"}, "list of paths"),
        ({"ply_file_path": "images/0.png"}, "PLY"),
        ({"frames": [{"mask_path": "absent.png"}]}, "no mask at .*absent"),
    ],
)
def test_bad_fields_are_named(fields, cause, tmp_path):
    write_transforms(tmp_path, **fields)
    with pytest.raises((OSError, ValueError), match=cause):
        load_scene(tmp_path)


def test_missing_images_are_skipped_with_one_warning(tmp_path):
    write_transforms(tmp_path, [{"file_path": "a"}, {}, {"file_path": "b"}])
    with pytest.warns(UserWarning, match="skipped 2 of 3 images.*: a, b") as notices:
        assert load_scene(tmp_path).names == ("images/1",)
    assert [notice.filename for notice in notices] == [__file__]
    (tmp_path / "images/1.png").unlink()
    with pytest.raises(FileNotFoundError, match="all of its 3 images are missing"):
        load_scene(tmp_path)


@pytest.mark.parametrize(
    ("count", "every", "held"), [(7, None, ""), (8, None, "0"), (9, 0, ""), (7, 3, "036")]
)
def test_the_split_goes_by_name(count, every, held, tmp_path):
    write_transforms(tmp_path, [{"file_path": f"images/{at}"} for at in range(count)][::-1])
    assert (
        "".join(sorted(name[-1] for name in load_scene(tmp_path, test_every=every).test.names))
        == held
    )


@pytest.mark.parametrize(
    ("lists", "train", "test"),
    [
        ({"train": "01", "val": "2", "test": "3"}, "01", "3"),
        ({"train": "01", "val": "2"}, "01", "2"),
        ({"train": "01", "test": "12"}, "01", "2"),
        ({"test": "1"}, "023", "1"),
    ],
)
def test_lists_give_the_split(lists, train, test, tmp_path):
    fields = {f"{key}_filenames": [f"./images/{at}.png" for at in lists[key]] for key in lists}
    write_transforms(tmp_path, [{}] * 4, **fields)
    scene = load_scene(tmp_path)
    assert ["".join(n[-1] for n in part.names) for part in (scene.train, scene.test)] == [
        train,
        test,
    ]
    assert not load_scene(tmp_path, test_every=0).test


@pytest.mark.parametrize(
    "stored",
    [KEPT, KEPT.astype(np.uint8), KEPT * np.uint16(9), np.dstack([KEPT & False] * 3 + [KEPT])],
    ids=["white", "ones", "16 bits", "alpha"],
)
def test_masks_and_dynamic_masks(stored, tmp_path):
    write_transforms(tmp_path, [{"mask_path": "masks\\0.png"}, {}, {}])
    put_image(tmp_path / "masks/0.png", stored)
    put_image(tmp_path / "images/dynamic_mask_1.png", stored)
    masks = load_scene(tmp_path).masks
    np.testing.assert_array_equal(masks[:2], [KEPT, ~KEPT])
    assert masks[2] is None


def test_points(tmp_path):
    write_transforms(tmp_path, ply_file_path="cloud.ply")
    with pytest.warns(UserWarning, match="without points"):
        assert load_scene(tmp_path).points is None
    (tmp_path / "cloud.ply").write_text(PLY)
    assert np.hstack(load_scene(tmp_path).train.points).ravel().tolist() == list(range(1, 13))


@pytest.mark.parametrize("name", ["source/saved.json", "elsewhere/saved.json", "link/saved.json"])
def test_saved_cameras_come_back_at_full_size(name, tmp_path):
    source = tmp_path / "source"
    write_transforms(source, [{"mask_path": "m.png"}, {"is_fisheye": True}, TERMS, {"fl_x": 30}])
    put_image(source / "m.png", KEPT)
    put_image(source / "images/dynamic_mask_1.png", KEPT)
    (tmp_path / "elsewhere/deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere/deep")
    full, small = load_scene(source), load_scene(source, downscale=2.5, test_every=3)
    small.points = Points(np.array([[1e7 + 0.01, 2, 3]]), np.array([[1, 0, 1]], np.uint8))
    small.near, small.box = 0.5, np.arange(6.0).reshape(2, 3)

    def moved(scene):
        return [replace(c, camera_to_world=CAMERAS[8].camera_to_world) for c in scene.cameras]

    save_cameras(small, tmp_path / name, moved(small))
    saved = load_scene(tmp_path / name)
    assert_same_cameras(saved.cameras, moved(full))
    np.testing.assert_equal((saved.images, saved.masks), (full.images, full.masks))
    for attribute in ("is_test", "points", "near", "box"):
        np.testing.assert_equal(getattr(saved, attribute), getattr(small, attribute))


def test_a_scene_saved_without_test_views_keeps_none(tmp_path):
    file = write_transforms(tmp_path)
    save_cameras(load_scene(file, test_every=0), file)
    assert not load_scene(file).test
    assert json.loads(file.read_text())["fl_x"] == 25


def test_a_refused_save_changes_nothing(tmp_path):
    file = write_transforms(tmp_path)
    scene, before = load_scene(file), (file.read_bytes(), set(tmp_path.iterdir()))
    for arguments, cause in [
        ((scene, file, CAMERAS[1:]), "one entry per view"),
        ((scene, file, [c.resized((16, 24)) for c in CAMERAS]), "not the shape"),
        ((scene, file, [replace(c, orthographic=True) for c in CAMERAS]), "orthographic"),
        ((Scene(scene.cameras, scene.images), file), "view 0 has no file"),
        ((scene, tmp_path / "cameras.txt"), "must end in .json"),
    ]:
        with pytest.raises(ValueError, match=cause):
            save_cameras(*arguments)
    assert (file.read_bytes(), set(tmp_path.iterdir())) == before


def test_fox(shared_data):
    with pytest.warns(UserWarning, match="skipped 17 of 67"):
        scene = load_scene(shared_data / "data/fox")
    assert [int(name[-4:]) for name in scene.test.names] == [1, 12, 27, 42, 73, 89, 110]
    assert (len(scene), scene.cameras[0].size) == (50, (540, 960))
    assert scene.cameras[0].distortion.k1 == 0.0578421
