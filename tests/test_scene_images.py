"""The size and the orientation in which a scene's images load."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from lightkiln import load_scene
from lightkiln.layouts import save_cameras
from lightkiln.projection import rays_through
from scene_files import (
    CAMERAS,
    KEPT,
    assert_same_cameras,
    picture,
    put_image,
    put_images,
    write_transforms,
)


def area_means(values, size):
    """By repeating pixels until the new ones cover whole numbers of them."""
    height, width = values.shape[:2]
    fine = values.astype(float).repeat(size[1], 0).repeat(size[0], 1)
    return fine.reshape(size[1], height, size[0], width, -1).mean((1, 3))


def pixel_rays(camera):
    return rays_through(camera, np.dstack(np.indices(camera.size[::-1])[::-1]) + 0.5)[1]


@pytest.mark.parametrize(("factor", "size"), [(2, (12, 8)), (1.7, (14, 9)), (100, (1, 1))])
def test_downscaling_averages_areas_by_alpha(factor, size, tmp_path):
    write_transforms(tmp_path, [{"mask_path": "mask.png"}, {}])
    colors, alpha = picture(0), picture(1)[..., :1]
    put_image(tmp_path / "images/0.png", np.dstack([colors, alpha]))
    put_image(tmp_path / "mask.png", KEPT)
    scene = load_scene(tmp_path, downscale=factor)
    assert_same_cameras(scene.cameras, [camera.resized(size) for camera in CAMERAS[:2]])
    cover = area_means(alpha, size)
    expected = np.dstack([area_means(colors * (alpha * 1.0), size) / cover, cover])
    rounding = 0.501
    np.testing.assert_allclose(scene.images[0], expected, atol=rounding)
    np.testing.assert_allclose(
        scene.images[1][..., :3], area_means(picture(1), size), atol=rounding
    )
    np.testing.assert_array_equal(scene.masks[0], area_means(KEPT, size)[..., 0] == 1)


@pytest.mark.parametrize(
    ("width", "loaded"), [(1600, 1600), (1602, 801), (3200, 1600), (3204, 801)]
)
def test_large_images_are_reduced_by_default(width, loaded, tmp_path, recwarn):
    write_transforms(tmp_path, [{}], w=width, h=8)
    put_images(tmp_path / "images", 1, (width, 8))
    assert load_scene(tmp_path, downscale=1).cameras[0].width == width
    assert load_scene(tmp_path).cameras[0].width == loaded
    assert [f"reduced by {width // loaded}" in str(n.message) for n in recwarn] == [True] * (
        width > 1600
    )


def test_ready_copies_are_used_if_they_have_the_right_size(tmp_path):
    write_transforms(tmp_path, [{}])
    for factor in (2, 4):
        put_image(tmp_path / f"images_{factor}/0.png", picture(7, (12, 8)))
    np.testing.assert_array_equal(
        load_scene(tmp_path, downscale=2).images[0][..., :3], picture(7, (12, 8))
    )
    assert load_scene(tmp_path, downscale=4).cameras[0].size == (6, 4)


def test_ready_copies_stand_in_for_absent_images(tmp_path):
    write_transforms(tmp_path, [{}])
    put_images(tmp_path / "images_2", 1, (12, 8))
    shutil.rmtree(tmp_path / "images")
    with pytest.warns(UserWarning, match="reduced by 2"):
        assert_same_cameras(load_scene(tmp_path).cameras, [CAMERAS[0].resized((12, 8))])
    assert load_scene(tmp_path, downscale=4).cameras[0].size == (6, 4)


@pytest.mark.parametrize(("orientation", "turns"), [(8, 1), (3, 2), (6, 3)])
def test_exif_turns_the_image_the_mask_and_the_rays_together(orientation, turns, tmp_path):
    frame = {"file_path": "a.jpg", "mask_path": "mask.png"}
    write_transforms(tmp_path, [frame], k1=0.1, p1=0.02, p2=-0.01)
    put_image(tmp_path / "mask.png", KEPT)
    put_image(tmp_path / "a.jpg", picture(0), 1)
    stored = load_scene(tmp_path)
    put_image(tmp_path / "a.jpg", picture(0), orientation)
    scene = load_scene(tmp_path)
    shown = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")))
    np.testing.assert_allclose(scene.images[0][..., :3], shown, atol=2)  # two JPEG decoders
    np.testing.assert_array_equal(scene.masks[0], np.rot90(KEPT, turns))
    expected = np.rot90(pixel_rays(stored.cameras[0]), turns)
    np.testing.assert_allclose(pixel_rays(scene.cameras[0]), expected, atol=1e-9)
    save_cameras(scene, tmp_path / "saved.json")
    assert json.loads((tmp_path / "saved.json").read_text())["w"] == 24
    assert_same_cameras(load_scene(tmp_path / "saved.json").cameras, scene.cameras)


def test_a_camera_may_describe_the_upright_image(tmp_path):
    write_transforms(tmp_path, [{"file_path": "a.jpg"}])
    put_image(tmp_path / "a.jpg", picture(0, (16, 24)), 6)
    assert_same_cameras(load_scene(tmp_path).cameras, CAMERAS[:1])


@pytest.mark.parametrize(
    "option",
    [{"downscale": 0.5}, {"downscale": np.nan}, {"test_every": -1}, {"test_every": 1}],
)
def test_bad_options_are_named(option, tmp_path):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        load_scene(tmp_path, **option)
