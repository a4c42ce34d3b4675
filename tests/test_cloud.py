"""Sphere clouds, their .lks and PLY files, and radii for bare points."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import plyfile
import pytest

from lightkiln.camera import Camera, orbit
from lightkiln.spheres.cloud import Cloud, load
from lightkiln.spheres.spacing import estimate_radii

STORED = Path(__file__).parent / "data"
XYZ = {"x": np.array([0.0, 1]), "y": np.zeros(2, "f4"), "z": np.array([2, 2], "i4")}


def make_cloud(count=50, channels=3):
    values = np.random.default_rng(0).random((count, 5 + channels))
    centers, radii, opacity, features = np.split(values, [3, 4, 5], axis=1)
    return Cloud(centers, radii[:, 0] / 10, features, opacity[:, 0], 0.01, 1, 9, (0.1,) * channels)


def write_points(path, columns, **options):
    rows = np.rec.fromarrays(list(columns.values()), names=list(columns))
    plyfile.PlyData([plyfile.PlyElement.describe(rows, "vertex")], **options).write(str(path))
    return path


@pytest.mark.parametrize(
    "cloud", [make_cloud(), make_cloud(0), replace(make_cloud(1, 7), near=None, far=None)]
)
def test_a_file_round_trips(cloud, tmp_path):
    cloud.save(tmp_path / "nuée.lks")
    loaded = load(str(tmp_path / "nuée.lks"))
    np.testing.assert_equal(vars(loaded), vars(cloud))
    assert loaded.centers.dtype == np.float32


def test_version_1_still_opens():
    expected = Cloud(
        [[1, 2, 3], [4, 5, 6]], [0.5, 0.25], [[0, 1], [2, 3]], [1, 0.5], 0.01, 1, 9, (0, 1)
    )
    np.testing.assert_equal(vars(load(STORED / "spheres-v1.lks")), vars(expected))


@pytest.mark.parametrize(("count", "channels"), [(50, 3), (1, 1), (0, 3)])
def test_ply_keeps_the_spheres_and_8_bit_colour(count, channels, tmp_path):
    cloud = make_cloud(count, channels)
    cloud.save(tmp_path / "cloud.PLY")
    loaded = load(tmp_path / "cloud.PLY")
    for name in ("centers", "radii", "opacity"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(cloud, name))
    assert (abs(loaded.features - cloud.features) < 0.501 / 255).all()
    assert (loaded.gamma, loaded.background) == (1e-3, (1, 1, 1))
    assert loaded.near is loaded.far is None


def test_ply_refuses_features_that_are_not_a_colour(tmp_path):
    with pytest.raises(ValueError, match=r"cloud\.ply: PLY holds 1 or 3 features, got 5"):
        make_cloud(channels=5).save(tmp_path / "cloud.ply")


@pytest.mark.parametrize("options", [{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}])
@pytest.mark.parametrize(
    ("names", "dtype", "full"),
    [
        ("red green blue alpha", "u1", 255),
        ("r g b opacity", "u2", 65535),
        ("diffuse_red diffuse_green diffuse_blue opacity", "f4", 1),
        ("Red Green Blue Alpha", "f8", 255),
        ("red green blue alpha", "i4", 255),
    ],
)
def test_ply_colours_are_scaled(names, dtype, full, options, tmp_path):
    values = np.array([[0, 0.2, 1, 1], [1, 0.4, 0, 0.2]])
    columns = dict(zip(names.split(), (values * full).astype(dtype).T, strict=True))
    cloud = load(write_points(tmp_path / "points.ply", XYZ | columns, **options))
    np.testing.assert_allclose(np.column_stack([cloud.features, cloud.opacity]), values, 1e-6)


def test_bare_points_are_grey_opaque_and_reach_their_neighbours(tmp_path):
    path = write_points(tmp_path / "points", XYZ, text=True)
    path.write_text(path.read_text(), newline="\r\n")
    cloud = load(path)
    assert cloud.centers.tolist() == [[0, 0, 2], [1, 0, 2]]
    assert cloud.features.tolist() == [[0.5] * 3] * 2
    assert cloud.opacity.tolist() == cloud.radii.tolist() == [1, 1]


@pytest.mark.parametrize("name", ["cloud.lks", "cloud.ply"])
def test_every_truncation_is_refused(name, tmp_path):
    path = tmp_path / name
    make_cloud(2).save(path)
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=rf"\Acannot load .*{name}: .*\Z"):
            load(path)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (XYZ | {"x": np.array([0, np.nan])}, "x of vertex 1 is not finite"),
        (XYZ | {"x": np.array([0, 1e300])}, "x of vertex 1 is not finite"),
        (XYZ | {"radius": np.array([1.0, -1])}, "radii must be at least 0"),
        (XYZ | {"f_dc_0": np.zeros(2), "opacity": np.zeros(2)}, "Gaussian splats"),
        ({"x": np.zeros(2)}, "need x, y and z"),
    ],
)
def test_bad_points_are_named(columns, cause, tmp_path):
    with pytest.raises(ValueError, match=rf"points\.ply: .*{cause}"):
        load(write_points(tmp_path / "points.ply", columns))


def test_foreign_and_missing_files_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"v1\.lkt: it is not a lightkiln sphere cloud"):
        load(STORED / "texture-v1.lkt")
    with pytest.raises(FileNotFoundError, match=r"image\.ply"):
        load(tmp_path / "image.ply")
    (tmp_path / "image.ply").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(64))
    with pytest.raises(ValueError, match=r"image\.ply: it is not a valid PLY file"):
        load(tmp_path / "image.ply")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("centers", np.zeros((2, 2))),
        ("centers", np.full((2, 3), np.inf)),
        ("radii", np.ones(3)),
        ("features", np.ones((2, 0))),
        ("opacity", [0.5, 1.5]),
        ("gamma", 0),
        ("near", 9),
        ("near", None),
        ("background", (1, 1)),
    ],
)
def test_a_bad_field_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        replace(make_cloud(2), **{name: value})


def test_the_stored_depth_range_is_kept_while_it_holds():
    cameras = orbit((0, 0, 0), 4, 3, size=(8, 8))
    assert make_cloud().depth_range(cameras) == make_cloud(0).depth_range(cameras) == (1, 9)
    near, far = replace(make_cloud(0), near=None, far=None).depth_range(cameras)
    assert 0 < near < far


@pytest.mark.parametrize("orthographic", [False, True])
@pytest.mark.parametrize("height", [-20, -0.5, 0.5])
def test_another_depth_range_holds_all_that_is_ahead(height, orthographic):
    cloud, pose = make_cloud(), np.eye(4)
    pose[:3, 3] = 0.5, 0.5, height
    near, far = cloud.depth_range(Camera(pose, 8, 8, 4, 4, 8, 8, orthographic))
    offsets = cloud.centers - pose[:3, 3]
    fronts = (offsets[:, 2] if orthographic else np.linalg.norm(offsets, axis=1)) - cloud.radii
    assert 0 < near < fronts[fronts > 0].min()
    assert fronts.max() < far < 1.1 * fronts.max() + 0.2


def test_radii_follow_the_distance_to_the_fourth_neighbour():
    points = np.random.default_rng(0).normal(size=(1000, 3)).astype(np.float32)
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    exact = np.sort(np.linalg.norm(points[:, None] - points, axis=2))[:, 4]
    # The search is approximate, and errs toward larger spheres.
    low, median, high = np.quantile(estimate_radii(points) / exact, [0, 0.5, 0.95])
    assert 0.999 < low <= median < 1.01
    assert high < 1.4


def test_repeats_and_strays_do_not_disturb_radii():
    grid = np.indices((100, 100, 1)).reshape(3, -1).T
    radii = estimate_radii(np.vstack([grid] * 6 + [[1e9, 0, 0]]).astype(np.float32))
    assert radii.min() == 1
    assert np.median(radii) < 1.5
    assert radii.max() < 3


@pytest.mark.parametrize("count", [0, 1, 20])
def test_points_with_no_spacing_get_radius_1(count):
    assert estimate_radii(np.ones((count, 3), np.float32)).tolist() == [1] * count
