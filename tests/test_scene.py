"""Scenes, from arrays and from the Blender layout."""

import json
import math

import numpy as np
import pytest
from PIL import Image

from lightkiln.camera import orbit
from lightkiln.images import write_image
from lightkiln.layouts import load_scene
from lightkiln.scene import Points, Scene

POSE = [[1, 0, 0, 1], [0, 1, 0, 2], [0, 0, 1, 3], [0, 0, 0, 1]]
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 4), np.uint8)
OPAQUE = np.full((6, 8), 255)
CAMERAS = orbit((0, 0, 0), 2, 2, size=(8, 6))


def write_split(folder, split, *changes, **fields):
    """One frame for each entry of `changes`."""
    (folder / split).mkdir(exist_ok=True)
    frames = []
    for at, change in enumerate(changes):
        write_image(folder / split / f"r_{at}.png", PIXELS)
        frames.append({"file_path": f"./{split}/r_{at}", "transform_matrix": POSE} | change)
    file = folder / f"transforms_{split}.json"
    file.write_text(
        json.dumps({"camera_angle_x": math.pi / 2, "frames": frames} | fields, indent=1)
    )
    return file


def test_a_folder_gives_training_and_test_views(tmp_path):
    for split, count in [("train", 2), ("val", 1), ("test", 1)]:
        write_split(tmp_path, split, *[{}] * count)
    scene = load_scene(str(tmp_path))
    assert scene.names == ("train/r_0", "train/r_1", "test/r_0")
    assert (len(scene), len(scene.train), scene.test.names) == (3, 2, ("test/r_0",))
    assert scene.test.images[0] is scene.images[2]
    np.testing.assert_array_equal(scene.images[0], PIXELS, strict=True)
    assert scene.cameras[0].packed == pytest.approx(
        (1, 0, 0, 1, 0, -1, 0, 2, 0, 0, -1, 3, 4, 4, 4, 3)
    )


def test_a_file_gives_its_own_views(tmp_path):
    train, test = write_split(tmp_path, "train", {}, {}), write_split(tmp_path, "test", {})
    assert (load_scene(train).is_test, load_scene(test).is_test) == ((False, False), (True,))
    test.unlink()
    assert len(load_scene(tmp_path).test) == 0


@pytest.mark.parametrize("written", ["train/r_0.png", ".\\train\\r_0", "TRAIN/R_0.PNG"])
def test_files_from_windows_load(written, tmp_path):
    file = write_split(tmp_path, "train", {"file_path": written})
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_scene(tmp_path).names == ("train/r_0",)


def test_intrinsics_in_pixels_follow_a_resized_image(tmp_path):
    write_split(tmp_path, "train", {"cy": 4}, fl_x=20, fl_y=22, cx=7, cy=5, w=16, h=12, k1=0)
    assert load_scene(tmp_path).cameras[0].packed[12:] == (10, 11, 3.5, 2)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "I;16"])
def test_every_image_becomes_rgba(mode, tmp_path):
    write_split(tmp_path, "train", {})
    if mode == "I;16":
        image = Image.fromarray(PIXELS[..., 0] * np.uint16(257))
        expected = np.dstack([PIXELS[..., 0]] * 3 + [OPAQUE])
    else:
        image = Image.fromarray(PIXELS).convert(mode)
        expected = np.asarray(image.convert("RGBA"))
    image.save(tmp_path / "train/r_0.png")
    np.testing.assert_array_equal(load_scene(tmp_path).images[0], expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"file_path": "transforms_train.json"}, "cannot read"),
        ({"file_path": None}, "no file_path"),
        ({"transform_matrix": [[1, 2], [3]]}, "transform_matrix"),
        ({"transform_matrix": np.diag([2, 1, 2, 1]).tolist()}, "orthonormal"),
        ({"transform_matrix": [[math.nan] * 4] * 4}, "finite"),
        ({"camera_angle_x": 50}, "radians"),
        ({"camera_angle_x": 5e-324}, "division by zero"),
        ({"fl_x": 10**400}, "too large"),
        ({"transform_matrix": [[10**400] * 4] * 4}, "too large"),
    ],
)
def test_a_bad_frame_is_named(change, cause, tmp_path):
    write_split(tmp_path, "train", {}, change)
    with pytest.raises((OSError, ValueError), match=rf"transforms_train\.json: frame 1.*{cause}"):
        load_scene(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "empty"), ("{", "not valid JSON"), ("[]", "frames"), ('{"frames": []}', "no frames")],
)
def test_a_bad_file_is_named(text, cause, tmp_path):
    file = tmp_path / "transforms_train.json"
    file.write_text(text)
    with pytest.raises(ValueError, match=rf"transforms_train\.json: .*{cause}"):
        load_scene(file)


def test_an_unknown_layout_says_what_was_looked_for(tmp_path):
    layouts = r"transforms_train\.json.*nerfstudio.*COLMAP.*NSVF.*LLFF.*photos"
    with pytest.raises(ValueError, match=f"looked for {layouts}"):
        load_scene(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        load_scene(tmp_path / "absent")


def test_a_scene_is_built_from_arrays():
    scene = Scene(CAMERAS, np.stack([PIXELS[..., :3] / 255] * 2), is_test=np.arange(2) == 1)
    assert (scene.train.names, scene.test.cameras) == (("0",), (CAMERAS[1],))
    np.testing.assert_array_equal(scene.images[1], np.dstack([PIXELS[..., :3], OPAQUE]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": [PIXELS]}, "images must have one entry per camera"),
        ({"names": ["a"]}, "names must have one entry per camera"),
        ({"images": [PIXELS, PIXELS[:5]]}, r"images\[1\] must be 8x6 .* got 8x5"),
        ({"images": [PIXELS, PIXELS.T]}, r"images\[1\] must be \[H, W\]"),
        ({"images": [PIXELS, PIXELS * 1.0]}, r"images\[1\] must lie in \[0, 1\]"),
        ({"images": [PIXELS, PIXELS.astype(int)]}, r"images\[1\] must be uint8"),
        ({"cameras": [CAMERAS[0], POSE]}, r"cameras\[1\] must be a Camera"),
        ({"masks": [None]}, "masks must have one entry per camera"),
        ({"masks": [None, OPAQUE]}, r"masks\[1\] must be bool"),
        ({"masks": [None, OPAQUE.T > 0]}, r"masks\[1\] must be \[6, 8\] .* got \[8, 6\]"),
        ({"points": np.zeros((2, 3))}, "points must be Points"),
        ({"points": Points(np.zeros(3), PIXELS[0, 0, :3])}, r"positions must be \[N, 3\]"),
        ({"points": Points([[0, 0, math.nan]], PIXELS[0, :1, :3])}, "positions must be finite"),
        ({"points": Points(np.zeros((2, 3)), np.ones((2, 3)))}, r"colors must be uint8 \[2, 3\]"),
        ({"near": 0}, "near must be positive"),
        ({"near": math.nan}, "near must be finite"),
        ({"box": [0, 1]}, r"box must be \[2, 3\]"),
        ({"box": [[0, 0, 0], [1, 0, 1]]}, "box must be a lower and a higher"),
        ({"files": ["a.png"]}, "files must have one entry per camera"),
    ],
)
def test_bad_arrays_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Scene(**{"cameras": CAMERAS, "images": [PIXELS] * 2} | changes)


@pytest.mark.parametrize(
    ("name", "side", "count"), [("lego_100", 100, 100), ("lego/transforms_test.json", 800, 0)]
)
def test_lego_cameras_face_the_model_upright(name, side, count, shared_data):
    scene = load_scene(shared_data / "data" / name)
    assert len(scene.train) == count < len(scene)
    assert {image.shape for image in scene.images} == {(side, side, 4)}
    poses = np.array([camera.camera_to_world for camera in scene.cameras])
    # The views were rendered from a sphere of this radius about the origin.
    np.testing.assert_allclose(poses[:, :3, 3], -4.0311 * poses[:, :3, 2], atol=1e-3)
    assert (poses[:, 2, 1] <= 0).all()
    assert scene.cameras[0].fx == pytest.approx(1111.111 * side / 800)
