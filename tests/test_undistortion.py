"""Resampling between lenses and pinholes, on pictures whose colours are their rays."""

from dataclasses import replace

import numpy as np
import pytest

import lightkiln as lk
from lightkiln.projection import rays_through
from lightkiln.undistortion import covered, pinhole, through_lens, undistorted

PLAIN = replace(lk.Camera.look_at((1, -4, 2), (0, 0, 0), size=(60, 44), fov_degrees=60), cx=27.3)
LENSES = [lk.Distortion(-0.15, 0.02, 0.01), lk.Distortion(0.3), lk.Distortion(0.05, fisheye=True)]


def rays_of(camera):
    centers = np.indices(camera.size).T + 0.5
    return (0.5 + 0.5 * rays_through(camera, centers)[1]).astype(np.float32)


@pytest.mark.parametrize("lens", LENSES)
def test_pixels_keep_their_rays_both_ways(lens):
    camera = replace(PLAIN, distortion=lens)
    flat = undistorted(lk.Scene([camera], [rays_of(camera)]))
    [ideal], [image], [mask] = flat.cameras, flat.images, flat.masks
    assert ideal.distortion is None
    assert 0.7 < mask.mean() < 1
    # Half a code of rounding twice, and half a pixel at the border, which is 1.2 codes.
    assert abs(image[..., :3] - 255 * rays_of(ideal))[mask].max() < 2.5
    assert covered(camera).all()
    assert abs(through_lens(rays_of(ideal), camera) - rays_of(camera)).mean() < 1e-4


def test_neither_masked_nor_transparent_colours_leak():
    image = np.full((44, 60, 4), (0, 200, 0, 255), np.uint8)
    image[10:20, 5:15], image[25:35, 40:55] = (255, 0, 0, 255), (0, 0, 255, 0)
    scene = lk.Scene([replace(PLAIN, distortion=LENSES[0])], [image], masks=[image[..., 0] == 0])
    flat = undistorted(scene)
    shown = flat.images[0][flat.masks[0] & (flat.images[0][..., 3] > 0)]
    assert len(shown) > 2000
    assert (shown[:, :3] == (0, 200, 0)).all()


def test_a_fisheye_is_cut_where_a_pinhole_cannot_follow():
    camera = replace(PLAIN, fx=15, fy=15, distortion=lk.Distortion(fisheye=True))
    assert max(pinhole(camera).size) < 70
    assert covered(camera)[22].tolist() == [10 <= x <= 43 for x in range(60)]


def test_a_view_with_no_distortion_is_untouched():
    scene = lk.Scene([PLAIN], [rays_of(PLAIN)], near=2)
    flat = undistorted(scene)
    assert (flat.cameras, flat.masks, flat.near) == ((PLAIN,), (None,), 2)
    assert flat.images[0] is scene.images[0]


def test_a_scene_may_have_no_views():
    assert len(undistorted(lk.Scene([PLAIN], [rays_of(PLAIN)]).test)) == 0
