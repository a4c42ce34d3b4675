import io
import json
import pickle
import re
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors

from lightkiln.container import Format
from lightkiln.voxels.background import Background
from lightkiln.voxels.host_grid import HostGrid
from lightkiln.voxels.json_values import options_from_json, options_to_json
from lightkiln.voxels.options import Frame, Options
from lightkiln.voxels.packing import pack_mask, unpack_mask
from lightkiln.voxels.storage import DEFAULT_PRECISION, read, write

STORED = Path(__file__).parent / "data"
OPTIONS = Options(0.7, 1e-3, 1e-4, 0.1, (0.1, 0.2, 0.3), True, (1.5, 2.1))
FRAME = Frame((0.1, 1e6 + 0.1, -3), ((0, 3, 4), (2, 0, 0), (0, -0.4, 0.3)))


def make_grid(shape=(5, 6, 7), rows=90, functions=9):
    """Its rows are shuffled, and some are shared or unused."""
    rng = np.random.default_rng(0)
    links = rng.integers(-rows // 2 - 1, rows, shape, np.int32)
    density = rng.normal(size=(rows, 1)) * 10 ** rng.uniform(-4, 4, (rows, 1))
    sh = rng.normal(0, 0.3, (rows, 3 * functions))
    return HostGrid(links, density, sh, (0.1, -2, 1e6 + 0.1), (1, 0.7, 1.3), OPTIONS)


def make_unbounded(resolution=4, rows=20, layers=5, frame=FRAME):
    """Its background's rows are shuffled, shared or unused, and most densities are negative."""
    rng = np.random.default_rng(1)
    links = rng.integers(-rows // 2 - 1, rows, (2 * resolution, resolution), np.int32)
    data = rng.normal(0, 1, (rows, layers, 4))
    data[..., 3] = (data[..., 3] - 1) * 10 ** rng.uniform(-4, 4, (rows, layers))
    return replace(make_grid(), options=Options(), background=Background(links, data, frame))


def texels(grid):
    """The background's occupancy, and the data of occupied texels in C order."""
    links = grid.background.links
    return links >= 0, grid.background.data[links[links >= 0]]


def manual_decoders():
    manual = (Path(__file__).parents[1] / "docs" / "file-formats.md").read_text("utf-8")
    names = {}
    exec(re.search(r"## Voxels: \.lkv.*?```python\n(.*?)```", manual, re.DOTALL)[1], names)
    return names


def voxels(grid):
    """Occupancy, and the density and sh of occupied voxels in C order."""
    occupied = grid.links >= 0
    return occupied, grid.density[grid.links[occupied]], grid.sh[grid.links[occupied]]


def reloaded(grid, path, **keywords):
    write(path, grid, **keywords)
    return read(path)


def contents(path):
    with safetensors.safe_open(path, "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys() if name != "crc32"}  # noqa: SIM118
        return json.loads(file.metadata()["lightkiln"]), tensors


def checkpoint(path, save=np.savez, **changes):
    """As svox2 writes it. A change of None leaves an array out."""
    grid = make_grid()
    arrays = {
        "radius": np.float32([1, 2, 3]),
        "center": np.float32([4, 5, 6]),
        "links": grid.links,
        "density_data": grid.density,
        "sh_data": grid.sh.astype(np.float16),
        "basis_type": 1,
    }
    save(path, **{name: array for name, array in (arrays | changes).items() if array is not None})
    return path


def peak_memory_of_refusal(path, cause):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            read(path)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("precision", [0, None])
@pytest.mark.parametrize("functions", [1, 4, 9])
def test_exact_files_keep_every_bit(precision, functions, tmp_path):
    grid = make_grid(functions=functions)
    grid.sh[::2, :3] = -0.0, 1e-45, -3.4e38
    loaded = reloaded(grid, tmp_path / "grid.lkv", precision=precision)
    assert [a.tobytes() for a in voxels(loaded)] == [a.tobytes() for a in voxels(grid)]
    assert (loaded.center, loaded.radius, loaded.options) == (grid.center, grid.radius, OPTIONS)
    assert loaded.links[grid.links >= 0].tolist() == list(range(len(loaded.sh)))
    assert (loaded.links[grid.links < 0] == -1).all()


@pytest.mark.parametrize("precision", [1e-4, DEFAULT_PRECISION, 0.1])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_errors_are_as_documented_in_any_units(precision, scale, tmp_path):
    grid = make_grid()
    grid = replace(grid, density=grid.density / scale, radius=np.multiply(grid.radius, scale))
    grid.sh[::9, 5] = 100
    grid.sh[1::9], grid.density[1::9] = 0, 0
    occupied, density, sh = voxels(grid)
    loaded = reloaded(grid, tmp_path / "grid.lkv", precision=precision)
    np.testing.assert_array_equal(loaded.links >= 0, occupied)
    assert abs(loaded.sh - sh).max() <= 0.86 * precision
    assert np.std(loaded.sh - sh) < 0.3 * precision
    knee = 0.01 / (2 * scale / 5)
    # The allowance is for the curvature of sinh across half a step.
    assert (abs(loaded.density - density) <= 1.1 * precision * np.hypot(density, knee)).all()
    assert not loaded.density[density == 0].any()
    assert not loaded.sh[density[:, 0] == 0].any()


@pytest.mark.parametrize("precision", [1e-6, DEFAULT_PRECISION, 1])
def test_the_largest_densities_stay_finite(precision, tmp_path):
    grid = make_grid()
    grid.density[::2], grid.density[1::2] = np.finfo(np.float32).max, np.finfo(np.float32).min
    loaded = reloaded(grid, tmp_path / "grid.lkv", precision=precision)
    np.testing.assert_allclose(loaded.density / voxels(grid)[1], 1, rtol=2.1 * precision)


@pytest.mark.parametrize("make", [make_grid, make_unbounded])
def test_saving_again_loses_nothing(make, tmp_path):
    once = reloaded(make(), tmp_path / "once.lkv")
    write(tmp_path / "twice.lkv", once)
    assert (tmp_path / "twice.lkv").read_bytes() == (tmp_path / "once.lkv").read_bytes()


@pytest.mark.parametrize("name", ["grid.lkv", "grid.npz"])
@pytest.mark.parametrize("precision", [0, DEFAULT_PRECISION])
def test_empty_grids_work(name, precision, tmp_path):
    loaded = reloaded(make_grid(rows=0, functions=4), tmp_path / name, precision=precision)
    assert (loaded.density.shape, loaded.sh.shape) == ((0, 1), (0, 12))
    np.testing.assert_array_equal(loaded.links, np.full((5, 6, 7), -1))


@pytest.mark.parametrize(
    ("precision", "rows"),
    [
        *((0, rows) for rows in (0, 1, 65535, 65536, 65537)),
        *((precision, rows) for precision in (1e-6, DEFAULT_PRECISION) for rows in (0, 1, 3000)),
    ],
)
def test_the_manual_decodes_a_file(precision, rows, tmp_path):
    grid = make_grid((41, 41, 41), rows, 1)
    grid.links.flat = np.arange(41**3) - (41**3 - rows)
    grid.density.sort(axis=0)  # smooth, so that differences are stored
    loaded = reloaded(grid, tmp_path / "grid.lkv", precision=precision)
    np.testing.assert_allclose(loaded.sh, grid.sh, rtol=0, atol=precision)
    assert_manual_decodes(tmp_path / "grid.lkv", loaded)


def assert_manual_decodes(path, loaded):
    decoded = manual_decoders()["decode"](*contents(path))
    for ours, theirs in zip(voxels(loaded), decoded, strict=True):
        # A matrix product may sum in any order.
        np.testing.assert_allclose(ours, theirs, rtol=2e-7, atol=1e-15)


def test_the_widest_codes_are_kept(tmp_path):
    grid = make_grid(functions=4)
    grid.sh[...] = np.random.default_rng(0).choice([-1239, 1239], (90, 1))  # codes of 0.999 * 2^31
    loaded = reloaded(grid, tmp_path / "grid.lkv", precision=1e-6)
    np.testing.assert_array_equal(loaded.sh, voxels(grid)[2])
    assert_manual_decodes(tmp_path / "grid.lkv", loaded)


@pytest.mark.parametrize(("rows", "chunks"), [(2**18, 1), (2**18 + 1, 2)])
def test_a_smooth_grid_is_predicted_along_every_axis(rows, chunks, tmp_path):
    grid = make_grid((65, 64, 64), rows, 1)
    grid.links.flat = np.arange(grid.links.size) - (grid.links.size - rows)
    grid.density[:] = 0
    grid.sh[:] = np.sin(np.argwhere(grid.links >= 0) / 20)
    loaded = reloaded(grid, tmp_path / "grid.lkv")
    assert abs(loaded.sh - grid.sh).max() <= 0.86 * DEFAULT_PRECISION
    lengths = contents(tmp_path / "grid.lkv")[1]["lengths"]
    assert len(lengths) == chunks
    assert 8 * lengths.sum() < 3 * rows


def test_the_smallest_streams_are_not_taken_for_false_ones(tmp_path):
    grid = replace(make_grid(), links=np.zeros((64, 64, 64), np.int32), sh=np.zeros((90, 3)))
    assert len(reloaded(grid, tmp_path / "grid.lkv").sh) == 64**3
    assert 4 * 64**3 / contents(tmp_path / "grid.lkv")[1]["streams"].size > 2000


@pytest.mark.parametrize("change", [-300, -1, 1])
def test_a_stream_of_another_length_is_named(change, tmp_path):
    write(path := tmp_path / "grid.lkv", make_grid())
    header, tensors = contents(path)
    streams = np.resize(tensors["streams"], len(tensors["streams"]) + change)
    tensors |= {"streams": streams, "lengths": np.uint32([len(streams)])}
    Format("lightkiln.voxels", 3, "").write(path, header, tensors)
    with pytest.raises(ValueError, match=r"grid\.lkv: .*does not hold"):
        read(path)


def test_streams_of_noise_are_named(tmp_path):
    write(path := tmp_path / "grid.lkv", make_grid())
    header, tensors = contents(path)
    rng = np.random.default_rng(0)
    for byte in (0, 255, *[None] * 30):
        noise = rng.integers(0, 256, 500, np.uint8) if byte is None else np.full(500, byte, "u1")
        tensors |= {"streams": noise, "lengths": np.uint32([500])}
        Format("lightkiln.voxels", 3, "").write(path, header, tensors)
        with pytest.raises(ValueError, match=r"grid\.lkv: .*does not hold"):
            read(path)


def test_version_1_still_opens():
    grid = read(STORED / "voxels-v1.lkv")
    assert grid.links.ravel().tolist() == [-1, 0, 1, -1, 2, 3, -1, 4, 5, -1, 6, 7]
    assert (grid.links.shape, grid.center, grid.radius) == ((2, 3, 2), (1, 2, 3), (0.5, 1, 2))
    assert (grid.options, grid.background) == (OPTIONS, None)
    # The file has a precision of 0.001.
    np.testing.assert_allclose(grid.density[:, 0], [-50, 0, 0.5, 1, 2, 30, 400, 5e6], rtol=1.1e-3)
    np.testing.assert_allclose(grid.sh, np.sin(np.arange(96).reshape(8, 12) ** 2), atol=1e-3)


@pytest.mark.parametrize("version", [2, 3])
def test_later_versions_still_open(version):
    grid = read(STORED / f"voxels-v{version}.lkv")
    assert grid.links.ravel().tolist() == [-1, 0, 1, -1, 2, 3, -1, 4]
    assert (grid.center, grid.radius) == ((1, 2, 3), (0.5, 1, 2))
    assert (grid.options, grid.background.frame) == (replace(OPTIONS, ndc=None), FRAME)
    assert grid.background.links.tolist() == [[0, -1], [1, 2], [-1, -1], [3, 4]]
    # The file has a precision of 0.001.
    np.testing.assert_allclose(grid.density[:, 0], [-50, 0, 2, 30, 5e6], rtol=1.1e-3)
    np.testing.assert_allclose(grid.sh, np.sin(np.arange(15).reshape(5, 3) ** 2), atol=1e-3)
    data = np.cos(np.arange(60).reshape(5, 3, 4) ** 2)
    np.testing.assert_allclose(grid.background.data, data, atol=1.1e-3)


@pytest.mark.parametrize("options", [Options(), OPTIONS, replace(OPTIONS, ndc_frame=FRAME)])
def test_options_are_kept_exactly(options, tmp_path):
    assert options_from_json(json.loads(json.dumps(options_to_json(options)))) == options
    assert reloaded(replace(make_grid(), options=options), tmp_path / "a.lkv").options == options


@pytest.mark.parametrize(("name", "frame"), [("a.lkv", None), ("a.lkv", FRAME), ("a.npz", None)])
@pytest.mark.parametrize(("resolution", "rows", "layers"), [(1, 0, 2), (4, 20, 5), (9, 70, 1024)])
def test_exact_backgrounds_keep_every_bit(name, frame, resolution, rows, layers, tmp_path):
    grid = make_unbounded(resolution, rows, layers, frame)
    grid.background.data[::2, 1] = -0.0, 1e-45, 3.4e38, -3.4e38
    loaded = reloaded(grid, tmp_path / name, precision=0)
    assert [(a.shape, a.tobytes()) for a in texels(loaded)] == [
        (a.shape, a.tobytes()) for a in texels(grid)
    ]
    assert loaded.background.frame == frame
    np.testing.assert_array_equal(voxels(loaded)[1], voxels(grid)[1])


@pytest.mark.parametrize("precision", [1e-4, DEFAULT_PRECISION])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
@pytest.mark.parametrize("framed", [False, True])
def test_background_errors_are_as_documented_in_any_units(precision, scale, framed, tmp_path):
    frame = Frame(0, scale * np.array(FRAME.axes)) if framed else None
    grid = make_unbounded(8, 100, frame=frame)
    grid = grid if framed else replace(grid, radius=(scale, 5 * scale, scale))
    grid.background.data[..., 3] /= scale
    grid.background.data[::9] = 0
    data = texels(grid)[1]
    error = abs(reloaded(grid, tmp_path / "a.lkv", precision=precision).background.data - data)
    assert error[..., :3].max() <= 0.86 * precision
    knee = 0.01 * 5 / (5 * scale)
    share = error[..., 3] / (precision * np.hypot(data[..., 3], knee))
    assert share.max() <= 1.1  # for the curvature of sinh across half a step
    assert share[abs(data[..., 3]) < knee].max() > 0.9  # Finer steps would waste bytes.
    assert not error[data == 0].any()


@pytest.mark.parametrize(  # A chunk has 65 rows of 1000 layers.
    ("precision", "rows"),
    [*((0, rows) for rows in (0, 1, 65, 66, 131)), *((DEFAULT_PRECISION, n) for n in (0, 1, 66))],
)
def test_the_manual_decodes_a_background(precision, rows, tmp_path):
    grid = make_unbounded(9, rows, 1000)
    grid.background.links.flat = np.arange(162) - (162 - rows)
    grid.background.data[..., 3].sort(axis=0)
    grid.background.data[:, 20:-20] = 0  # which the manual decodes quickly
    loaded = reloaded(grid, tmp_path / "grid.lkv", precision=precision)
    np.testing.assert_allclose(texels(loaded)[1][..., :3], texels(grid)[1][..., :3], 0, precision)
    decoded = manual_decoders()["decode_background"](*contents(tmp_path / "grid.lkv"))
    for ours, theirs in zip(texels(loaded), decoded, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-7, atol=1e-15)


def test_a_background_is_not_copied_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    links = np.arange(2 * 192**2, dtype=np.int32).reshape(384, 192)
    data = np.full((links.size, 32, 4), -1, np.float32)
    grid = replace(make_unbounded(), background=Background(links, data))
    tracemalloc.start()
    try:
        write(tmp_path / "grid.lkv", grid)
        writing = tracemalloc.get_traced_memory()[1]
        read(tmp_path / "grid.lkv")
        reading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert writing < 0.25 * data.nbytes
    assert reading < 1.25 * data.nbytes


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"links": np.zeros((8, 4), np.int64)}, "links must be int32.*int64"),
        ({"links": np.zeros((4, 8), np.int32)}, r"\[2R, R\].*\[4, 8\]"),
        ({"links": np.zeros((0, 0), np.int32)}, "from 1 to 8192"),
        ({"links": np.broadcast_to(np.int32(0), (16386, 8193))}, "from 1 to 8192"),
        ({"links": np.full((2, 1), 20, np.int32)}, "below the 20 rows, got 20"),
        ({"data": np.zeros((20, 5, 3))}, r"\[rows, layers, 4\]"),
        ({"data": np.zeros((20, 5, 4), np.int32)}, "must be floats"),
        ({"data": np.zeros((20, 1, 4))}, "2 to 1024 layers"),
        ({"data": np.zeros((20, 1025, 4))}, "2 to 1024 layers"),
        ({"data": np.broadcast_to(np.float32(0), (2**21, 1024, 4))}, r"2\^31"),
        ({"data": np.full((20, 5, 4), np.nan)}, "data must be finite"),
        ({"data": np.full((20, 5, 4), -1e300)}, "data must be finite"),
        ({"frame": np.eye(4)}, "must be a Frame"),
    ],
)
def test_bad_backgrounds_are_named(changes, cause):
    grid = make_unbounded()
    with pytest.raises((ValueError, TypeError), match=f"background.*{cause}"):
        replace(grid, background=replace(grid.background, **changes))


def test_a_box_with_no_thickness_needs_a_frame_for_its_background(tmp_path):
    path, radius = tmp_path / "grid.lkv", (1, 1, 1e-7)
    assert reloaded(replace(make_unbounded(), radius=radius), path).radius == radius
    header, tensors = contents(path)
    header["background"]["frame"] = None
    Format("lightkiln.voxels", 3, "").write(path, header, tensors)
    with pytest.raises(ValueError, match=r"grid\.lkv: .*span three"):
        read(path)


def test_a_grid_in_ndc_has_no_background():
    with pytest.raises(ValueError, match=r"NDC.*background"):
        replace(make_unbounded(), options=OPTIONS)


@pytest.mark.parametrize(
    ("fields", "occupied", "cause"),
    [
        ({"shape": [16384, 8192]}, 0, "mask has 4 bytes"),
        ({"shape": [2**21, 2**20]}, 0, "from 1 to 8192"),
        ({"shape": [8.0, 4.0]}, 0, r"\[2R, R\]"),
        ({"layers": 10**9}, 0, "2 to 1024 layers"),
        ({"layers": 0}, 0, "2 to 1024 layers"),
        ({"layers": 6}, 0, "does not hold"),
        ({"shape": [512, 256], "layers": 1024}, 2**17, "131072 rows.*background_occupancy"),
        ({"shape": [2048, 1024], "layers": 1024}, 2**21, r"2\^31"),
        ({"frame": {"origin": [0, 0, 0], "axes": [[1, 0, 0]] * 3}}, 0, "span three"),
        ({"quantization": {}}, 0, "header is damaged"),
    ],
)
def test_inconsistent_backgrounds_are_named(fields, occupied, cause, tmp_path):
    path = tmp_path / "grid.lkv"
    write(path, make_unbounded())
    header, tensors = contents(path)
    header["background"] |= fields
    if occupied:
        tensors["background_occupancy"] = pack_mask(np.ones(occupied, bool))
        # As many streams as those rows need, so that only their length gives them away.
        lengths = tensors["background_lengths"]
        tensors["background_lengths"] = np.pad(lengths, (0, occupied // 64 - len(lengths)))
    Format("lightkiln.voxels", 2, "").write(path, header, tensors)
    assert peak_memory_of_refusal(path, rf"grid\.lkv: .*{cause}") < 5e6


def test_shared_rows_cannot_make_a_file_that_is_too_large_to_read(tmp_path):
    background = Background(np.zeros((2048, 1024), np.int32), np.zeros((1, 1024, 4)))
    with pytest.raises(ValueError, match=r"2\^31"):
        write(tmp_path / "grid.lkv", replace(make_unbounded(), background=background))


def test_checkpoints_hold_backgrounds_as_svox2_does(tmp_path):
    grid = make_unbounded(frame=None)
    write(tmp_path / "grid.npz", grid)
    with np.load(tmp_path / "grid.npz") as stored:
        np.testing.assert_array_equal(stored["background_links"], grid.background.links)
        np.testing.assert_array_equal(stored["background_data"], grid.background.data)
        assert (stored["background_links"].dtype, stored["background_data"].dtype) == ("i4", "f4")


@pytest.mark.parametrize("frame", ["ndc_frame", "background's frame"])
def test_checkpoints_refuse_frames(frame, tmp_path):
    forward = replace(make_grid(), options=replace(OPTIONS, ndc_frame=FRAME))
    (tmp_path / "grid.npz").write_text("old")
    with pytest.raises(ValueError, match=rf"{frame}.*\.lkv"):
        write(tmp_path / "grid.npz", forward if frame == "ndc_frame" else make_unbounded())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_real_checkpoint_opens_and_shrinks(shared_data, tmp_path):
    grid = read(shared_data / "golden" / "voxels" / "lego_64.npz")
    assert (grid.links.shape, grid.sh.shape, grid.radius) == ((64,) * 3, (27649, 27), (1, 1, 1))
    write(tmp_path / "lego.lkv", grid, precision=0.02)
    assert (tmp_path / "lego.lkv").stat().st_size < 10 * 27649


@pytest.mark.parametrize("name", ["grid.npz", "grid.NPZ"])
def test_checkpoints_have_the_layout_of_svox2(name, tmp_path):
    grid = make_grid()
    write(tmp_path / name, grid)
    expected = {
        "radius": np.float32(grid.radius),
        "center": np.float32(grid.center),
        "links": grid.links,
        "density_data": grid.density,
        "sh_data": grid.sh.astype(np.float16),
        "basis_type": np.array(1),
    }
    assert [path.name for path in tmp_path.iterdir()] == [name]
    with np.load(tmp_path / name) as stored:
        assert stored.files == list(expected)
        for key, array in expected.items():
            np.testing.assert_array_equal(stored[key], array, strict=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_checkpoints_open(save, tmp_path):
    grid = make_grid()
    loaded = read(checkpoint(tmp_path / "grid.npz", save, links=np.asfortranarray(grid.links)))
    np.testing.assert_array_equal(loaded.links, grid.links, strict=True)
    np.testing.assert_array_equal(loaded.density, grid.density, strict=True)
    np.testing.assert_array_equal(loaded.sh, np.float32(np.float16(grid.sh)), strict=True)
    assert (loaded.center, loaded.radius, loaded.options) == ((4, 5, 6), (1, 2, 3), Options())
    assert loaded.links.flags.c_contiguous


def test_old_checkpoints_open_with_defaults(tmp_path):
    grid = make_grid()
    np.savez(tmp_path / "old.npz", links=grid.links, data=np.hstack([grid.density, grid.sh]))
    loaded = read(tmp_path / "old.npz")
    np.testing.assert_equal(voxels(loaded), voxels(grid))
    assert (loaded.center, loaded.radius) == ((0, 0, 0), (1, 1, 1))


@pytest.mark.parametrize(("written", "renamed"), [("a.npz", "b.lkv"), ("a", "b.npz")])
def test_reading_goes_by_content(written, renamed, tmp_path):
    write(tmp_path / written, make_grid())
    assert read((tmp_path / written).rename(tmp_path / renamed)).links.shape == (5, 6, 7)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"basis_type": 4}, "learned basis"),
        ({"basis_type": 255}, "learned basis"),
        ({"background_data": np.zeros((1, 2, 4), np.float32)}, "no background_links"),
        ({"background_links": np.zeros((2, 1), np.int32)}, "no background_data"),
        ({"background_links": np.zeros((2, 2), np.int32)}, r"links must be \[2R, R\]"),
        ({"links": None}, "not an svox2 checkpoint: it has no links"),
        ({"sh_data": None}, "no sh_data"),
        ({"links": np.full((2, 2, 2), 90, np.int32)}, "below the 90 rows, got 90"),
        ({"links": np.zeros((2, 2, 2), np.int64)}, "links must be int32.*int64"),
        ({"links": np.zeros((2, 2), np.int32)}, "three sides"),
        ({"links": np.zeros((2, 1, 2), np.int32)}, "from 2 to 16384"),
        ({"links": np.zeros((2, 16385, 2), np.int32)}, "from 2 to 16384"),
        ({"links": np.array([{}])}, "links is a pickle"),
        ({"density_data": np.full((90, 1), np.nan)}, "density must be finite"),
        ({"density_data": np.full((90, 1), 1e300)}, "density must be finite"),
        ({"density_data": np.zeros(90)}, r"density must be floats \[M, 1\]"),
        ({"sh_data": np.full((90, 3), -np.inf)}, "sh must be finite"),
        ({"sh_data": np.zeros((90, 48))}, r"sh must be floats.*\[90, 48\]"),
        ({"sh_data": np.zeros((90, 3), np.int8)}, "sh must be floats.*int8"),
        ({"sh_data": np.zeros((89, 3))}, "90 rows of density"),
        ({"data": np.zeros(4)}, "data must be"),
        ({"radius": np.zeros(3)}, "radius must be"),
        ({"radius": np.ones((3, 1))}, "radius must be"),
        ({"radius": "big"}, "radius must hold numbers"),
        ({"center": np.full(3, np.nan)}, "center must be"),
    ],
)
def test_bad_checkpoints_are_named(changes, cause, tmp_path):
    with pytest.raises(ValueError, match=rf"grid\.npz: .*{cause}"):
        read(checkpoint(tmp_path / "grid.npz", **changes))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(
    ("side", "zip_agrees", "cause"),
    [(1000, False, "links claims"), (1000, True, "links claims"), (2048, False, r"2\^31")],
)
def test_false_sizes_allocate_nothing(compression, side, zip_agrees, cause, tmp_path):
    header = io.BytesIO()
    fields = {"descr": "<i4", "fortran_order": False, "shape": (side,) * 3}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(tmp_path / "grid.npz", "w", compression) as archive:
        archive.writestr("links.npy", header.getvalue())
        if zip_agrees:
            archive.getinfo("links.npy").file_size += 4 * side**3
    assert peak_memory_of_refusal(tmp_path / "grid.npz", cause) < 1e6


@pytest.mark.parametrize(
    ("fields", "arrays", "cause"),
    [
        ({"shape": [1000] * 3}, {}, "mask has 27 bytes"),
        ({"shape": [2048] * 3}, {}, r"2\^31"),
        ({"shape": [2, 2, 2]}, {}, "holds more"),
        ({"shape": [99] * 3}, {"occupancy": pack_mask(np.ones(99**3, bool))}, "970299 rows"),
        ({}, {"occupancy": pack_mask(np.ones(210, bool))}, "does not hold 210 values"),
        ({}, {"streams": np.zeros(3, np.uint8)}, "does not hold"),
        ({}, {"lengths": np.zeros(28, np.float32)}, "lengths must be uint32"),
        ({}, {"basis": np.full((27, 27), np.inf)}, "sh must be finite"),
        ({}, {"basis": np.eye(3)}, "basis must be"),
        ({"basis_functions": 16}, {}, "1, 4 or 9"),
        ({"quantization": {}}, {}, "header is damaged"),
        ({"version": 4}, {}, "upgrade"),
        ({"options": {"fog": 1}}, {}, "fog.*upgrade"),
        ({}, {"background_streams": np.zeros(4, np.uint8)}, "background_streams.*upgrade"),
        ({"options": {"ndc_frame": [1, 2]}}, {}, "header is damaged"),
        ({"options": []}, {}, "header is damaged"),
    ],
)
def test_inconsistent_and_newer_files_are_named(fields, arrays, cause, tmp_path):
    path = tmp_path / "grid.lkv"
    write(path, make_grid())
    header, tensors = contents(path)
    Format("lightkiln.voxels", 1, "").write(path, header | fields, tensors | arrays)
    assert peak_memory_of_refusal(path, rf"grid\.lkv: .*{cause}") < 5e6


@pytest.mark.parametrize("kind", ["compact", "stored", "deflated"])
def test_damage_is_named_or_harmless(kind, tmp_path):
    path = tmp_path / "grid.npz"
    if kind == "compact":
        write(path := tmp_path / "grid.lkv", make_grid())
    else:
        checkpoint(path, np.savez if kind == "stored" else np.savez_compressed)
    data, expected = path.read_bytes(), voxels(read(path))
    for place in range(0, len(data), 37):
        path.write_bytes(data[:place])
        with pytest.raises(ValueError, match=r"cannot load .*grid"):
            read(path)
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x81]) + data[place + 1 :])
        try:
            outcome = voxels(read(path))
        except ValueError:
            continue
        np.testing.assert_equal(outcome, expected)


def test_a_damaged_name_does_not_become_a_default(tmp_path):
    path = checkpoint(tmp_path / "grid.npz")
    path.write_bytes(b"radiux".join(path.read_bytes().rsplit(b"radius", 1)))
    with pytest.raises(ValueError, match="damaged"):
        read(path)


def test_foreign_and_missing_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"grid\.npz"):
        read(tmp_path / "grid.npz")
    (tmp_path / "grid.npz").write_bytes(pickle.dumps({"links": [1, 2, 3]}))
    for path in (tmp_path / "grid.npz", STORED / "spheres-v1.lks"):
        with pytest.raises(ValueError, match="not a lightkiln voxel grid"):
            read(path)


@pytest.mark.parametrize(
    ("name", "coefficient", "precision", "cause"),
    [
        ("grid.npz", 65520, 0.02, "float16"),
        ("grid.lkv", 1e12, 0.02, "precision of 0"),
        ("grid.lkv", 0, -1, "precision"),
        ("grid.lkv", 0, np.nan, "precision"),
    ],
)
def test_a_refused_write_keeps_the_old_file(name, coefficient, precision, cause, tmp_path):
    grid = make_grid()
    grid.sh[:, 1] = coefficient
    (tmp_path / name).write_text("old")
    with pytest.raises(ValueError, match=cause):
        write(tmp_path / name, grid, precision=precision)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("shape", [(0,), (7,), (8,), (9,), (3, 5, 7)])
def test_masks_unpack_as_they_were(shape):
    mask = np.asfortranarray(np.random.default_rng(0).random(shape) < 0.5)
    np.testing.assert_array_equal(unpack_mask(pack_mask(mask), shape), mask, strict=True)
    with pytest.raises(ValueError, match="cut short"):
        unpack_mask(pack_mask(mask)[:-1], shape)
