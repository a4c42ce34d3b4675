"""Lenses and projection, against COLMAP's camera models and against themselves."""

from dataclasses import replace

import numpy as np
import pytest

from lightkiln import Camera, Distortion
from lightkiln.projection import project, rays_through

PINHOLE = replace(Camera.look_at((1, -4, 2), (0, 0, 0), size=(64, 48)), fy=70, cx=30, cy=25)
POSITIONS = np.random.default_rng(0).uniform((0, 0), (64, 48), (200, 2))
FULL = Distortion(0.1, -0.05, 0.01, -0.02, 0.03, 0.02)


@pytest.mark.parametrize(
    ("model", "terms", "lens"),
    [
        ("PINHOLE", [], None),
        ("OPENCV", [-0.2, 0.05, 0.01, -0.02], Distortion(-0.2, 0.05, 0.01, -0.02)),
        ("FULL_OPENCV", [0.1, -0.05, 0.01, -0.02, 0.03, 0, 0, 0], replace(FULL, k4=0)),
        ("FISHEYE", [], Distortion(fisheye=True)),
        ("OPENCV_FISHEYE", [0.1, -0.05, 0.03, 0.02], replace(FULL, p1=0, p2=0, fisheye=True)),
        ("THIN_PRISM_FISHEYE", [*FULL.packed[:6], 0, 0], replace(FULL, fisheye=True)),
    ],
)
def test_rays_and_positions_agree_with_colmap(model, terms, lens):
    pycolmap = pytest.importorskip("pycolmap")
    theirs = pycolmap.Camera(
        model=model, width=64, height=48, params=[*PINHOLE.packed[12:], *terms]
    )
    camera = replace(PINHOLE, distortion=lens)
    origins, directions = rays_through(camera, POSITIONS)
    local = directions @ camera.camera_to_world[:3, :3]
    # Both invert the lens by iteration.
    np.testing.assert_allclose(
        local[:, :2] / local[:, 2:], theirs.cam_from_img(POSITIONS), atol=1e-7
    )
    positions, seen = project(camera, origins + 3 * directions)
    np.testing.assert_allclose(positions, theirs.img_from_cam(local), atol=1e-9)
    assert seen.all()


@pytest.mark.parametrize("changes", [{"orthographic": True}, {"distortion": FULL}])
def test_points_on_a_ray_project_to_its_pixel_only_in_front(changes):
    camera = replace(PINHOLE, **changes)
    origins, directions = rays_through(camera, POSITIONS)
    np.testing.assert_allclose(np.linalg.norm(directions, axis=1), 1)
    np.testing.assert_allclose(project(camera, origins + directions)[0], POSITIONS, atol=1e-8)
    assert not project(camera, origins - directions)[1].any()


def test_a_fisheye_sees_behind_itself():
    camera = Camera(np.eye(4), 10, 10, 32, 24, 64, 48, distortion=Distortion(fisheye=True))
    direction = [np.sin(2), 0, np.cos(2)]
    np.testing.assert_allclose(rays_through(camera, (52, 24))[1], direction, atol=1e-12)
    positions, seen = project(camera, [direction, (0, 0, 1), (0, 0, -1)])
    np.testing.assert_allclose(positions[:2], [(52, 24), (32, 24)])
    assert seen.tolist() == [True, True, False]


def test_nothing_is_seen_beyond_a_fold():
    # x - x³/3 rises to 2/3 at x = 1, and is back at 0.06 by x = 1.7.
    camera = Camera(np.eye(4), 30, 30, 32, 24, 64, 48, distortion=Distortion(k1=-1 / 3))
    assert project(camera, [(0.9, 0, 1), (1.7, 0, 1)])[1].tolist() == [True, False]
    beyond = np.column_stack([32 + 30 * np.linspace(0.67, 3, 500), np.full(500, 24)])
    assert np.isnan(rays_through(camera, beyond)[1]).all()


def test_slopes_are_the_derivatives():
    (x, y), step = (POSITIONS / 64 - 0.4).T, 1e-6
    by_x = np.subtract(FULL.apply(x + step, y), FULL.apply(x - step, y)) / (2 * step)
    by_y = np.subtract(FULL.apply(x, y + step), FULL.apply(x, y - step)) / (2 * step)
    xx, xy, yy = FULL.slopes(x, y)
    np.testing.assert_allclose([*by_x, *by_y], [xx, xy, xy, yy], atol=1e-8)


def test_lenses_are_checked():
    assert replace(PINHOLE, distortion=Distortion()).distortion is None
    with pytest.raises(ValueError, match="k2 must be finite"):
        Distortion(k2=np.nan)
    with pytest.raises(ValueError, match="orthographic"):
        replace(PINHOLE, distortion=FULL, orthographic=True)
