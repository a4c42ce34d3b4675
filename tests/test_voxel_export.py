"""Meshes, density arrays and spheres from grids whose surfaces are known."""

import base64
import json
import struct
import sys

import numpy as np
import plyfile
import pytest

from lightkiln import spheres, voxels
from lightkiln.camera import orbit
from lightkiln.metrics import psnr
from lightkiln.voxels import Frame, Grid, Options, dense, meshing
from lightkiln.voxels.host_grid import numbered

pytest.importorskip("skimage")

HARMONIC = 0.28209479
LOWER, UPPER = (0.8, 0.2, 0.1), (0.1, 0.3, 0.9)
FAR = (4e6, -3e6, 1000.1)
FRAME = Frame((5, -7, 100), ((0, 3, 0), (0, 0, 3), (3, 0, 0)))
MIRRORED = Frame((5, -7, 100), ((0, -3, 0), (0, 0, 3), (3, 0, 0)))


def centers_of(shape):
    """[X, Y, Z, 3], in a box from -1 to 1."""
    return (np.stack(np.indices(shape), axis=-1) + 0.5) * 2 / shape - 1


def grid_of(density, center=0.0, scale=1.0, options=None):
    """`density` is for a box of radius 1. The colour changes at the middle of z."""
    kept = density != 0
    colors = np.where(centers_of(kept.shape)[kept][:, 2:] < 0, LOWER, UPPER)
    rows = (density[kept][:, None] / scale, (colors - 0.5) / HARMONIC)
    return Grid(numbered(kept), *(each.astype(np.float32) for each in rows), center, scale, options)


def ball(shape=(32, 32, 32), middle=(0, 0, 0), radius=0.6):
    depth = radius - np.linalg.norm(centers_of(shape) - middle, axis=-1)
    return np.where(
        depth > -0.25, np.maximum(300 * (depth * max(shape) / 4 + 0.1).clip(0, 1), 1e-9), 0
    )


def volume_of(vertices, triangles):
    """Positive if the triangles face outward."""
    return np.linalg.det((vertices - vertices.mean(axis=0))[triangles]).sum() / 6


def is_closed(triangles):
    edges = np.stack([triangles, np.roll(triangles, 1, axis=1)], axis=-1).reshape(-1, 2)
    return sorted(map(tuple, edges.tolist())) == sorted(map(tuple, edges[:, ::-1].tolist()))


def read_gltf(path):
    """World positions, normals, colours and triangles, by the specification."""
    data = path.read_bytes()
    if data[:4] == b"glTF":
        version, total, length, kind = struct.unpack_from("<III4s", data, 4)
        assert (version, total, length % 4, kind) == (2, len(data), 0, b"JSON")
        document, buffer = json.loads(data[20 : 20 + length]), data[28 + length :]
        assert struct.unpack_from("<I4s", data, 20 + length) == (len(buffer), b"BIN\0")
    else:
        document = json.loads(data)
        buffer = base64.b64decode(document["buffers"][0]["uri"].partition(",")[2])

    def read(index):
        accessor = document["accessors"][index]
        count = accessor["count"] * {"VEC3": 3, "SCALAR": 1}[accessor["type"]]
        dtype = {5126: "<f4", 5125: "<u4"}[accessor["componentType"]]
        offset = document["bufferViews"][accessor["bufferView"]]["byteOffset"]
        return np.frombuffer(buffer, dtype, count, offset).reshape(-1, 3)

    [primitive] = document["meshes"][0]["primitives"]
    points, normals, colors = (
        read(primitive["attributes"][name]) for name in ("POSITION", "NORMAL", "COLOR_0")
    )
    matrix = np.reshape(document["nodes"][0]["matrix"], (4, 4))
    placed = points @ matrix[:3, :3] + matrix[3, :3]
    return placed, normals @ matrix[:3, :3], colors, read(primitive["indices"])


@pytest.fixture
def command(python):
    return lambda *arguments: python("-m", "lightkiln", "voxels", *arguments)


@pytest.mark.parametrize(
    ("shape", "center", "scale"),
    [((32,) * 3, 0, 1), ((64, 48, 56), 1000, 100), ((32,) * 3, FAR, 1e-3), ((32,) * 3, 0, 1e9)],
)
def test_a_ball_becomes_a_closed_outward_mesh_in_any_units(device, shape, center, scale):
    mesh = voxels.extract_mesh(grid_of(ball(shape), center, scale).to(device))
    offsets = (mesh.vertices - center) / scale
    assert np.linalg.norm(offsets, axis=1) == pytest.approx(0.6, abs=1 / 32)  # half a voxel
    assert volume_of(offsets, mesh.triangles) == pytest.approx(4.19 * 0.6**3, rel=0.1)
    assert is_closed(mesh.triangles)
    assert (np.vecdot(mesh.normals, offsets) > 0.5).all()
    assert abs(mesh.colors[offsets[:, 2] < -0.2] - LOWER).max() < 0.01
    assert abs(mesh.colors[offsets[:, 2] > 0.2] - UPPER).max() < 0.01


def test_colours_are_those_seen_from_outside(device):
    plain = grid_of(ball())
    sh = np.zeros((len(plain.sh), 3, 4), np.float32)
    sh[:, 0, 2] = -0.4 / 0.48860251  # red is 0.9 for a ray that points down, and 0.1 up
    mesh = voxels.extract_mesh(Grid(plain.links, plain.density, sh.reshape(-1, 12)).to(device))
    assert mesh.colors[:, 0] == pytest.approx(0.5 + 0.4 * mesh.normals[:, 2], abs=0.01)


def test_a_level_is_a_density():
    cone = 100 * (1 - np.linalg.norm(centers_of((32,) * 3), axis=-1))
    mesh = voxels.extract_mesh(grid_of(cone), level=25)
    assert mesh.level == 25
    assert np.linalg.norm(mesh.vertices, axis=1) == pytest.approx(0.75, abs=0.002)


def test_a_full_box_is_closed_at_its_faces():
    mesh = voxels.extract_mesh(grid_of(np.full((4, 5, 6), 50.0), 3))
    assert abs(mesh.vertices - 3).max(axis=1) == pytest.approx(1)
    assert is_closed(mesh.triangles)


def test_small_pieces_go_on_request():
    grid = grid_of(ball() + ball(middle=(0.8, 0.8, 0.8), radius=0.12))
    whole, few, main = (voxels.extract_mesh(grid, min_piece=share) for share in (0, 0.01, 0.1))
    assert len(whole.triangles) == len(few.triangles) > len(main.triangles)
    assert np.linalg.norm(main.vertices, axis=1).max() < 0.7
    assert is_closed(main.triangles)
    assert len(np.unique(main.triangles)) == len(main.vertices)


def test_a_lower_resolution_keeps_a_thin_wall(device, monkeypatch):
    monkeypatch.setattr(dense, "_SLAB_SAMPLES", 3 * 32 * 32 * 4)
    wall = np.zeros((32, 32, 32))
    wall[:, :, 12] = 400
    grid = grid_of(wall).to(device)
    density = voxels.density_volume(grid, 8).density
    assert density == pytest.approx(wall.reshape(8, 4, 8, 4, 8, 4).mean(axis=(1, 3, 5)), abs=0.01)
    assert np.ptp(voxels.extract_mesh(grid, 8).vertices[:, :2], axis=0) == pytest.approx(2)


def test_the_density_array_is_the_grid_with_its_place(device, monkeypatch):
    monkeypatch.setattr(dense, "_SLAB_SAMPLES", 100)
    values = np.random.default_rng(0).normal(size=(7, 5, 9))
    density, matrix = voxels.density_volume(grid_of(values, FAR, 0.5).to(device))
    assert density == pytest.approx(2 * np.maximum(values, 0), abs=1e-4)
    place = np.add(FAR, 0.5 * centers_of(values.shape)[6, 1, 2])
    assert matrix @ (6, 1, 2, 1) == pytest.approx([*place, 1], abs=1e-8, rel=0)


@pytest.mark.parametrize("frame", [FRAME, MIRRORED])
def test_a_forward_facing_grid_is_put_back_in_the_world(device, frame):
    density = ball(middle=(0.1, 0, -0.2), radius=0.5)
    density[:, :, -1] = 300  # the sky
    grid = grid_of(density, options=Options(ndc=(1.5, 2), ndc_frame=frame)).to(device)

    def in_ndc(points):
        x, y, z = np.linalg.solve(np.transpose(frame.axes), (points - frame.origin).T)
        return np.column_stack([1.5 * x / z, 2 * y / z, 1 - 2 / z])

    mesh, cover = voxels.extract_mesh(grid), voxels.extract_spheres(grid)
    for points, radius in ((mesh.vertices, 0.5), (cover.centers, 0.5 - 1 / 32)):
        distances = np.linalg.norm(in_ndc(points) - (0.1, 0, -0.2), axis=1)
        assert distances == pytest.approx(radius, abs=1 / 32)
    assert volume_of(mesh.vertices, mesh.triangles) > 0
    a, b, c = mesh.vertices[mesh.triangles.T]
    areas = np.cross(b - a, c - a)
    agreement = np.vecdot(mesh.normals[mesh.triangles[:, 0]], areas)
    assert agreement.sum() > 0.97 * np.linalg.norm(areas, axis=1).sum()

    volume = voxels.density_volume(grid)
    assert volume.density.shape == (32, 32, 31)
    place = volume.index_to_world @ (3, 20, 30, 1)
    assert in_ndc(place[None, :3] / place[3])[0] == pytest.approx(centers_of((32,) * 3)[3, 20, 30])


def test_what_is_left_out_is_said():
    with pytest.warns(UserWarning, match="export is in NDC"):
        mesh = voxels.extract_mesh(grid_of(ball(), options=Options(ndc=(1.5, 2))))
    assert abs(mesh.vertices).max() < 0.7
    plain = grid_of(ball())
    sky = voxels.Background(np.zeros((4, 2), np.int32), np.ones((1, 2, 4), np.float32))
    with pytest.warns(UserWarning, match="background .* is left out"):
        mesh = voxels.extract_mesh(Grid(plain.links, plain.density, plain.sh, background=sky))
    np.testing.assert_array_equal(mesh.colors, voxels.extract_mesh(plain).colors)


@pytest.mark.parametrize("extract", [voxels.extract_mesh, voxels.extract_spheres])
def test_no_surface_is_an_error(extract):
    for density, level, cause in (
        (np.zeros((4, 4, 4)), None, "grid is transparent$"),
        (np.full((4, 4, 4), 0.1), None, "give a level below 0.1"),
        (ball(), 400, "highest density is 300"),
    ):
        with pytest.raises(ValueError, match=f"no surface.*{cause}"):
            extract(grid_of(density), level=level)


def test_what_cannot_be_made_is_refused(monkeypatch):
    grid = grid_of(ball())
    monkeypatch.setattr(meshing, "_VERTEX_BYTES", 10**12)
    with pytest.raises(MemoryError, match=r"vertices can take .* lower the resolution"):
        voxels.extract_mesh(grid)
    monkeypatch.setitem(sys.modules, "skimage.measure", None)
    with pytest.raises(ModuleNotFoundError, match=r"lightkiln\[mesh\]"):
        voxels.extract_mesh(grid)
    assert len(voxels.extract_spheres(grid).radii) > 1000


@pytest.fixture(scope="module")
def distant():
    return voxels.extract_mesh(grid_of(ball(), FAR))


def test_a_ply_keeps_every_digit(distant, tmp_path):
    distant.save(tmp_path / "a.PLY")
    data = plyfile.PlyData.read(tmp_path / "a.PLY")
    for names, values in (
        ("x y z", distant.vertices),
        ("nx ny nz", distant.normals),
        ("red green blue", np.rint(255 * distant.colors)),
    ):
        np.testing.assert_array_equal([data["vertex"][name] for name in names.split()], values.T)
    np.testing.assert_array_equal(np.stack(data["face"]["vertex_indices"]), distant.triangles)


@pytest.mark.parametrize("suffix", [".glb", ".gltf"])
@pytest.mark.parametrize("up", ["x", "y", "z", "-x", "-y", "-z"])
def test_gltf_is_upright_precise_and_linear(distant, tmp_path, suffix, up):
    distant.save(path := tmp_path / f"a{suffix}", up=up)
    points, normals, colors, triangles = read_gltf(path)
    axis = np.eye(3)["xyz".index(up[-1])] * (-1 if "-" in up else 1)
    assert abs(points[:, 1] - distant.vertices @ axis).max() < 1e-6
    assert abs(normals[:, 1] - distant.normals @ axis).max() < 1e-6
    assert volume_of(points, triangles) == pytest.approx(
        volume_of(distant.vertices, distant.triangles)
    )
    assert colors[distant.vertices[:, 2].argmin()] == pytest.approx((0.604, 0.033, 0.01), abs=0.002)


def test_the_command_writes_each_product(command, tmp_path, device):
    file, grid = tmp_path / "ball.lkv", grid_of(ball(), 1000, 100).with_options(background=0.25)
    grid.save(file)

    def export(name, *options):
        result = command(
            "export", file, "-o", tmp_path / name, "--device", device, "--json", *options
        )
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)

    summary = export("a.glb", "--level", 1, "--min-piece", 0.1, "--up", "y")
    points, _, _, triangles = read_gltf(tmp_path / "a.glb")
    assert (summary["level"], summary["triangles"]) == (1, len(triangles))
    assert points.mean(axis=0) == pytest.approx(1000, abs=0.1)

    export("a.npz")
    summary = export("a.npz", "--resolution", 16)  # an earlier export may be replaced
    with np.load(tmp_path / "a.npz") as arrays:
        assert arrays["density"].shape == (16, 16, 16)
        assert arrays["index_to_world"].tolist() == summary["index_to_world"]

    count = export("a.ply", "--spheres")["spheres"]
    assert len(spheres.load(tmp_path / "a.ply").radii) == export("a.lks")["spheres"] == count
    cameras = orbit((1000,) * 3, 250, 2, size=(64, 64))
    pictures = spheres.draw(spheres.load(tmp_path / "a.lks"), cameras, device)
    for camera, color in zip(cameras, pictures, strict=True):
        assert psnr(np.square(color - grid.render(camera).color).mean()) > 22


def test_spheres_too_far_for_float32_are_centered(command, tmp_path):
    grid_of(ball(), FAR).save(file := tmp_path / "far.lkv")
    words = ("export", file, "-o", tmp_path / "a.lks", "--json")
    assert "pass --centered" in command(*words).stderr
    origin = json.loads(command(*words, "--centered").stdout)["origin"]
    offsets = spheres.load(tmp_path / "a.lks").centers + np.subtract(origin, FAR)
    assert np.linalg.norm(offsets, axis=1) == pytest.approx(0.57, abs=1 / 32)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("grid.npz -o {f}/a.obj", "must end in one of"),
        ("grid.npz -o {f}/grid.npz", "it is the grid to export"),
        ("empty.lkv -o {f}/grid.npz", "may be a grid"),
        ("dense.npz -o {f}/a.ply", "exported density array"),
        ("absent.lkv -o {f}/a.ply", "absent.lkv"),
        ("empty.lkv -o {f}/a.ply", "no surface"),
        ("grid.npz -o {f}/a.ply --resolution 33", "from 2 to 32"),
        ("grid.npz -o {f}/a.ply --level nan", "--level must be"),
        ("grid.npz -o {f}/a.ply --min-piece 5", "--min-piece must be"),
        ("grid.npz -o {f}/a.ply --up y", "--up is for"),
        ("grid.npz -o {f}/a.glb --spheres", "--spheres is for"),
    ],
)
def test_bad_input_ends_with_one_line(command, tmp_path, words, cause):
    grid_of(ball()).save(tmp_path / "grid.npz")
    grid_of(np.full((4, 4, 4), -1.0)).save(tmp_path / "empty.lkv")
    voxels.density_volume(grid_of(ball())).save(tmp_path / "dense.npz")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = command("export", *(word.format(f=tmp_path) for word in f"{{f}}/{words}".split()))
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    assert cause in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
