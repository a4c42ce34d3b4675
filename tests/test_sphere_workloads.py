"""The benchmarks' scenes are those that Pulsar was timed on."""

from pathlib import Path

import numpy as np
import pytest

from lightkiln.bench.sphere_workloads import ORIGINAL, neighbor_distances, shells, workload

NO_DATA = Path("unused")


def radius_sum(scene):
    """Matches a recorded sum, which has two decimals."""
    return pytest.approx(scene.radii.sum(dtype=np.float64), abs=0.005)


def project(view, points):
    local = (points - view.camera_to_world[:3, 3]) @ view.camera_to_world[:3, :3]
    return local[:, :2] / local[:, 2:] * [view.fx, view.fy] + [view.cx, view.cy], local[:, 2]


@pytest.mark.parametrize(
    ("name", "count", "views", "total"),
    [
        ("s10k", 10_000, 1, 350.50),
        ("s100k", 100_000, 1, 1107.81),
        ("s100k_b8", 100_000, 8, 1107.81),
        ("large", 100_000, 1, 5004.56),
        ("s1m", 1_000_000, 1, 3499.59),
    ],
)
def test_shells_have_the_recorded_radii(name, count, views, total):
    scene = workload(name, NO_DATA)
    assert scene.name == name in ORIGINAL
    assert radius_sum(scene) == total
    arrays = scene.centers, scene.radii, scene.colors, scene.cameras
    assert [array.shape for array in arrays] == [(count, 3), (count,), (count, 3), (views, 11)]
    assert all(array.dtype == np.float32 for array in arrays)


def test_opacity_changes_nothing_else():
    solid, clear = shells(100), shells(100, opacity=True)
    assert solid.opacity is None
    assert 0.5 <= clear.opacity.min() < clear.opacity.max() <= 1
    np.testing.assert_array_equal(solid.colors, clear.colors)


def test_views_of_the_shells_face_the_origin_with_y_up():
    views = shells(1, size=(200, 100), views=8).views()
    assert len(views) == 8
    for view in views:
        pixels, depths = project(view, np.array([[0, 0, 0], [0, 0.3, 0]]))
        np.testing.assert_allclose(pixels, [[100, 50], [100, 50 - 28]], atol=1e-3)
        np.testing.assert_allclose(depths, 3, rtol=1e-6)


def test_the_garden_has_the_recorded_radii_and_its_own_poses(shared_data):
    scene = workload("garden_x3", shared_data)
    assert radius_sum(scene) == 2159.57
    assert scene.size == (1944, 1260)
    poses = np.linalg.inv(np.load(shared_data / "data/garden/test_garden.npz")["viewmats"])
    for view, pose in zip(scene.views(), poses, strict=True):
        np.testing.assert_allclose(view.camera_to_world, pose, atol=1e-5)
        assert view.fx == view.fy == pytest.approx(3 * 481.078, abs=0.01)


@pytest.mark.parametrize("count", [4, 128, 129, 1500])
def test_neighbors_are_exact_among_outliers_and_duplicates(count):
    points = np.random.default_rng(0).standard_cauchy((count, 3))
    points[1::7] = points[0]
    expected = np.sort(np.linalg.norm(points[:, None] - points, axis=2))[:, 1:4]
    np.testing.assert_allclose(neighbor_distances(points, 3), expected, rtol=1e-12)


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ValueError, match=r"one of s10k, .* got 's2m'"):
        workload("s2m", NO_DATA)
