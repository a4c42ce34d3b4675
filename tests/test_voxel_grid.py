"""`Grid`, and how the voxel functions take tensors: frameworks, outputs, streams and bad input."""

import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lightkiln as lk
from deviations import assert_same, failures
from lightkiln import voxels
from lightkiln.bench import voxel_accuracy as accuracy
from lightkiln.bench.placement import uploader
from lightkiln.bench.voxel_cases import PLAIN, Volume
from lightkiln.reference import voxels as reference
from lightkiln.tensors import to_numpy

CAMERA = PLAIN.cameras()[0]
LINKS, DENSITY, SH = PLAIN.arrays()
STALL_CYCLES = 400_000_000  # about 0.2 s


def inputs_from(put):
    """The grid, then other tensors."""
    arrays = (*PLAIN.rays(), LINKS >= 690, np.arange(99, dtype=np.int32))
    return PLAIN.grid(put), *map(put, (*arrays, SH[:24].reshape(6, 2, 2, 27)))


def results_of(grid, origins, directions, mask, listed, cubemap, **stream):
    """Of every function that allocates its results and does not wait for the GPU."""
    repeatable = {"deterministic": True, **stream}
    seen = grid.render_rays(origins, directions, sparsity=True, **stream)
    samples, dense = grid.sample(origins, **stream), voxels.dense_density(grid, **stream)
    results = (
        *grid.render(CAMERA, **stream),
        *seen,
        *voxels.render_rays_backward(
            grid, origins, directions, seen, target=origins, to_rays=True, **repeatable
        ),
        *samples,
        *voxels.sample_backward(grid, origins, sh=samples.sh, to_points=True, **repeatable),
        *voxels.total_variation_backward(grid, listed, density_weight=1, **repeatable),
        dense,
        voxels.max_weights(dense, CAMERA, **stream),
        voxels.dilate(mask, **stream),
        voxels.skip_codes(grid.links, **stream),
        voxels.distance_codes(grid.links, **stream),
        voxels.sample_cubemap(cubemap, directions, **stream),
    )
    return [tensor for tensor in results if tensor is not None]


def assert_framework(put, kind, device):
    def run(put):
        inputs = inputs_from(put)
        finer = voxels.resample(inputs[0], 15, threshold=0.1, cameras=CAMERA, max_voxels=50)
        return [*results_of(*inputs), *finer.tensors[:3]]

    found = run(put)
    assert {type(tensor) for tensor in found} == {kind}
    assert_same(found, run(uploader(device)))


def test_numpy_in_numpy_out():
    assert_framework(np.array, np.ndarray, "cpu")


def test_torch_in_torch_out(device, torch):
    assert_framework(lambda array: torch.tensor(array, device=device), torch.Tensor, device)


@pytest.mark.cuda
def test_cupy_in_cupy_out(cupy):
    assert_framework(cupy.asarray, cupy.ndarray, "cuda")


def test_jax_in_arrays_out(device, jax):
    assert_framework(lambda array: jax.device_put(array, jax.devices(device)[0]), lk.Array, device)


class Shifted:
    """Makes tensors that start `offset` elements past an aligned address, between sentinels."""

    def __init__(self, align):
        self.align, self.offset, self.made = align, 1, []

    def __call__(self, array):
        fence = np.ones(64 + self.offset, array.dtype)
        buffer = self.align(np.concatenate([fence, array.ravel(), fence]))
        self.made.append((buffer, len(fence)))
        return buffer[len(fence) : -len(fence)].reshape(array.shape)

    def assert_untouched(self):
        for buffer, length in self.made:
            assert (to_numpy(buffer)[np.r_[:length, -length:0]] == 1).all()


@pytest.fixture
def shifted(device, request):
    if device == "cpu":
        return Shifted(lambda array: uploader("cpu")(array).numpy())
    torch = request.getfixturevalue("torch")
    return Shifted(lambda array: torch.tensor(array, device=device))


@pytest.mark.parametrize("offsets", [(0, 0), (1, 0), (0, 1), (4, 4), (2, 3)], ids=str)
@pytest.mark.parametrize("shape", [(5, 7, 32), (17, 3, 5)], ids=str)
def test_volumes_at_any_alignment(shifted, shape, offsets):
    links = Volume(shape, 9).links()
    for name, volume in {
        "dilate": links >= 0,
        "skip_codes": links,
        "distance_codes": links,
    }.items():
        shifted.offset = offsets[0]
        source = shifted(volume)
        shifted.offset = offsets[1]
        out = shifted(np.ones_like(volume))
        assert getattr(voxels, name)(source, out=out) is out
        assert_array_equal(to_numpy(out), getattr(reference, name)(volume), name)
    shifted.assert_untouched()


@pytest.mark.parametrize(("harmonics", "offset"), [(9, 1), (9, 2), (4, 3), (1, 1)])
def test_grids_at_any_alignment(shifted, harmonics, offset):
    case, shifted.offset = replace(PLAIN, harmonics=harmonics, shape=(7, 9, 12)), offset
    for compare in (accuracy.images, accuracy.rays, accuracy.weights, accuracy.sampling):
        assert failures(compare(case, shifted)) == []
    shifted.assert_untouched()


def test_out_is_overwritten_and_returned_and_nothing_beside_it_changes(shifted):
    grid, origins, directions, _, _, cubemap = inputs_from(shifted)

    def stale(tensor):
        return shifted(np.full(tuple(tensor.shape), np.nan, np.float32))

    for call in (
        lambda **out: grid.render(CAMERA, **out),
        lambda **out: grid.render(PLAIN.cameras(), **out),
        lambda **out: grid.render_rays(origins, directions, sparsity=True, **out),
        lambda **out: grid.sample(origins, **out),
    ):
        expected = call()
        parts = [tensor for tensor in expected if tensor is not None]
        out = type(expected)(*map(stale, parts))
        assert call(out=out) is out
        assert_same(out[: len(parts)], parts)
    for call in (
        lambda **out: grid.render(CAMERA, **out).color,
        lambda **out: grid.render_rays(origins, directions, **out).color,
        lambda **out: voxels.dense_density(grid, (5, 6, 7), **out),
        lambda **out: voxels.sample_cubemap(cubemap, directions, **out),
    ):
        out = stale(call())
        assert call(out=out) is out
        assert_same([out], [call()])

    arguments = (grid, origins, directions, grid.render_rays(origins, directions))
    settings = {"target": origins, "to_rays": True, "deterministic": True}
    cleared = (shifted(to_numpy(tensor)) for tensor in voxels.zero_gradients(grid)[:3])
    out = voxels.Gradients(*cleared, stale(origins), stale(origins))
    voxels.render_rays_backward(*arguments, out=out, **settings)
    assert_same(out[:5], voxels.render_rays_backward(*arguments, **settings)[:5])
    shifted.assert_untouched()


@pytest.fixture
def pending(torch):
    """Inputs whose density is blank, the real density, and the results that it gives. Finding
    those also loads the kernels, which would otherwise wait for the whole GPU."""
    inputs = inputs_from(lambda array: torch.tensor(array, device="cuda"))
    expected, real = results_of(*inputs), inputs[0].density.clone()
    inputs[0].density.copy_(real).zero_()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    return inputs, real, expected


@pytest.mark.cuda
def test_torchs_busy_stream_is_used_without_waiting(pending, torch):
    inputs, real, expected = pending
    with torch.cuda.stream(torch.cuda.Stream()):
        results_of(*inputs)  # fills this stream's memory pool
        torch.cuda._sleep(STALL_CYCLES)
        inputs[0].density.copy_(real)
        found = results_of(*inputs)
        assert not torch.cuda.current_stream().query()
        assert_same(found, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("busy", ["owner", "explicit"])
def test_an_explicit_stream_is_joined_both_ways(pending, torch, busy):
    inputs, real, expected = pending
    streams = {"owner": torch.cuda.Stream(), "explicit": torch.cuda.Stream()}
    with torch.cuda.stream(streams[busy]):
        torch.cuda._sleep(STALL_CYCLES)
    with torch.cuda.stream(streams["owner"]):
        inputs[0].density.copy_(real)
        found = results_of(*inputs, stream=streams["explicit"].cuda_stream)
        inputs[0].density.zero_()
        assert_same(found, expected)


@pytest.mark.cuda
def test_a_torch_graph_replays_with_new_values(pending, torch):
    inputs, real, expected = pending
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = results_of(*inputs)
    inputs[0].density.copy_(real)
    for _ in range(2):  # gradients that were not cleared inside the graph would double
        graph.replay()
    assert_same(found, expected)


@pytest.mark.cuda
def test_tensors_on_another_device_are_named():
    with pytest.raises(ValueError, match="Grid: sh must be on cuda:0, as links is, got cpu"):
        voxels.Grid(*map(uploader("cuda:0"), (LINKS, DENSITY)), SH)
    with pytest.raises(ValueError, match="render_rays: origins must be on cuda:0"):
        PLAIN.grid(uploader("cuda:0")).render_rays(*PLAIN.rays())


def test_a_grid_describes_itself(device):
    grid = PLAIN.grid(uploader(device))
    assert grid.device == grid.links.device
    assert repr(grid) == f"<Grid: 12x9x14, 700 rows of 9 harmonics, on {grid.device}>"


def test_values_may_change_in_place():
    density = np.zeros_like(DENSITY)
    grid = voxels.Grid(LINKS, density, SH, PLAIN.center, PLAIN.radius, PLAIN.options)
    density[:] = DENSITY
    assert_same(grid.render(CAMERA)[:3], PLAIN.grid(np.array).render(CAMERA)[:3])


def test_a_grid_moves_as_a_copy(device):
    grid = PLAIN.grid(np.array)
    moved = grid.to(device)
    grid.density[:] = 0
    assert moved.device.startswith(device)
    assert_same(moved.to("cpu").render(CAMERA)[:3], PLAIN.grid(np.array).render(CAMERA)[:3])


def test_a_camera_may_hold_torch_tensors(device, torch):
    grid, pose = PLAIN.grid(uploader(device)), torch.tensor(CAMERA.camera_to_world, device=device)
    camera = replace(CAMERA, camera_to_world=pose.requires_grad_(), fx=pose.new_tensor(CAMERA.fx))
    assert_same(grid.render(camera)[:3], grid.render(CAMERA)[:3])


@pytest.mark.parametrize("harmonics", [1, 4, 9])
def test_an_exact_file_gives_the_same_image(device, tmp_path, harmonics):
    case = replace(PLAIN, harmonics=harmonics).with_options(step_size=0.7, near_clip=0.2)
    grid = case.grid(uploader(device))
    grid.save(tmp_path / "grid.lkv", precision=0)
    loaded = voxels.load(tmp_path / "grid.lkv", device)
    assert (loaded.device, loaded.box, loaded.options) == (grid.device, grid.box, grid.options)
    assert_same(loaded.render(CAMERA)[:3], grid.render(CAMERA)[:3])
    assert_array_equal(grid.links.numpy(), LINKS)


def test_a_rounded_file_gives_nearly_the_same_image(device, tmp_path):
    grid = PLAIN.grid(uploader(device))
    grid.save(tmp_path / "grid.lkv", precision=0.01)
    found = voxels.load(tmp_path / "grid.lkv", device).render(CAMERA).color
    # Roundings of either sign average out over corners and samples, to less than one step.
    assert 0 < abs(found.numpy() - grid.render(CAMERA).color.numpy()).max() < 0.01


def test_a_checkpoint_for_svox2_has_its_skip_codes(device, tmp_path):
    PLAIN.grid(uploader(device)).save(tmp_path / "grid.npz")
    with np.load(tmp_path / "grid.npz") as file:
        assert_array_equal(file["links"], reference.skip_codes(LINKS))
    loaded = voxels.load(tmp_path / "grid.npz", device)
    assert_same(loaded.tensors[1:3], (DENSITY, SH.astype(np.float16).astype(np.float32)))


@pytest.mark.parametrize("link", [700, 2**31 - 1])
def test_a_link_past_the_rows_is_refused(device, link):
    links = LINKS.copy()
    links[-1, -1, -1] = link
    with pytest.raises(ValueError, match=f"Grid: links must be below the 700 rows, got {link}$"):
        voxels.Grid(*map(uploader(device), (links, DENSITY, SH)))


def test_a_link_spoiled_afterwards_reads_as_empty():
    grid, emptied = PLAIN.grid(np.array), PLAIN.grid(np.array)
    grid.links[5], emptied.links[5] = 2**31 - 1, -1
    assert_same(grid.render(CAMERA)[:3], emptied.render(CAMERA)[:3])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"links": LINKS.tolist()}, TypeError, "Grid: links must be an array"),
        ({"links": LINKS.astype(np.int64)}, ValueError, "links must be int32 [X, Y, Z], got int64"),
        ({"links": LINKS[0]}, ValueError, "got int32 [9, 14]"),
        ({"links": LINKS[:1]}, ValueError, "links must have sides of 2 to 16384"),
        ({"links": np.zeros((2, 2, 16385), np.int32)}, ValueError, "got [2, 2, 16385]"),
        ({"links": LINKS.T}, ValueError, "Grid: links must be contiguous"),
        ({"density": None}, TypeError, "Grid: density must be an array"),
        ({"density": DENSITY[:, 0]}, ValueError, "density must be float32 [M, 1], got float32"),
        ({"sh": SH[1:]}, ValueError, "with M=700 (from density), got float32 [699, 27]"),
        ({"sh": SH[:, :6].copy()}, ValueError, "sh must have 3, 12 or 27 columns, got 6"),
        ({"center": (0, 0)}, ValueError, "center must be 3 numbers"),
        ({"center": np.nan}, ValueError, "center must be finite"),
        ({"radius": (1, 0, 1)}, ValueError, "radius must be from"),
        ({"options": {}}, TypeError, "Grid: options must be an Options"),
    ],
)
def test_a_bad_grid_is_named(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        voxels.Grid(**{"links": LINKS, "density": DENSITY, "sh": SH} | changes)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


RAYS, MASK = (zeros(4, 3), zeros(4, 3)), LINKS >= 0
SEEN = voxels.Rendering(zeros(4, 3), zeros(4), zeros(4))
HUGE = np.broadcast_to(np.int32(0), (2048, 1024, 1024))
BAD_VALUES = {
    "dilate: mask must be": lambda _: voxels.dilate(LINKS),
    "dilate: out must not overlap": lambda _: voxels.dilate(MASK, out=MASK),
    "skip_codes: links must be int32 [X, Y, Z]": lambda _: voxels.skip_codes(LINKS[0]),
    "skip_codes: out must not overlap": lambda _: voxels.skip_codes(LINKS[1:], out=LINKS[:-1]),
    "distance_codes: out must be": lambda _: voxels.distance_codes(LINKS, out=LINKS[1:].copy()),
    "distance_codes: links must have sides": lambda _: voxels.distance_codes(HUGE),
    "max_weights: density must be float32": lambda _: voxels.max_weights(LINKS, CAMERA),
    "max_weights: density must have sides of 2": (
        lambda _: voxels.max_weights(zeros(4, 1, 4), CAMERA)
    ),
    "sample_cubemap: cubemap must be": lambda _: voxels.sample_cubemap(zeros(6, 2, 3, 1), RAYS[0]),
    "cubemap must have a side of 1": lambda _: voxels.sample_cubemap(zeros(6, 0, 0, 1), RAYS[0]),
    "sample: points must be float32 [P, 3]": lambda grid: grid.sample(zeros(4, 2)),
    "sample_backward: the gradient of sh must be": (
        lambda grid: voxels.sample_backward(grid, RAYS[0], sh=zeros(4, 12))
    ),
    "dense_density: out must be [12, 9, 14]": (
        lambda grid: voxels.dense_density(grid, out=zeros(2, 2, 2))
    ),
    "render: out must be": lambda grid: grid.render(CAMERA, out=zeros(19, 13, 3)),
    "render: out needs a first axis": lambda grid: grid.render([CAMERA] * 2, out=zeros(13, 19, 3)),
    "must have the same size": lambda grid: grid.render([CAMERA, CAMERA.resized((4, 4))]),
    "render: stream must be None on the CPU": lambda grid: grid.render(CAMERA, stream=1),
    "step_size must be from": lambda grid: grid.render(CAMERA, step_size=0),
    "render_rays: directions must be float32 [Q, 3] with Q=4 (from origins)": (
        lambda grid: grid.render_rays(RAYS[0], zeros(5, 3))
    ),
    "render_rays: out.color must not overlap": lambda grid: grid.render_rays(*RAYS, out=RAYS[0]),
    "render_rays_backward: target must be": (
        lambda grid: voxels.render_rays_backward(grid, *RAYS, SEEN, target=zeros(4))
    ),
    "beta must be finite": lambda grid: voxels.render_rays_backward(grid, *RAYS, SEEN, beta=np.nan),
    "out.origins and out.directions must be given together": (
        lambda grid: voxels.render_rays_backward(
            grid, *RAYS, SEEN, out=voxels.Gradients(origins=zeros(4, 3))
        )
    ),
    "total_variation_backward: voxels must be": (
        lambda grid: voxels.total_variation_backward(grid, zeros(4))
    ),
    "rmsprop: touched must be": (
        lambda _: voxels.rmsprop(*zeros(3, 4, 2), zeros(5, dtype=bool), rate=1)
    ),
    "three sides from 2": lambda grid: voxels.resample(grid, 1, threshold=1),
    "threshold must be finite": lambda grid: voxels.prune(grid, threshold=np.nan),
    "max_rows must be at least 1": lambda grid: voxels.prune(grid, threshold=1, max_rows=0),
}
BAD_TYPES = {
    "dilate: mask must be an array": lambda _: voxels.dilate([[[1]]]),
    "render: grid must be a Grid": lambda _: voxels.render(LINKS, CAMERA),
    "render: camera must be a Camera": lambda grid: grid.render([]),
    "argument 'step'": lambda grid: grid.render(CAMERA, step=1),
    "render_rays: origins must be an array": lambda grid: grid.render_rays([[0, 0, 0]], RAYS[1]),
    "rendering must be a Rendering": lambda grid: voxels.render_rays_backward(grid, *RAYS, SEEN[0]),
    "out must be a Gradients": lambda grid: voxels.sample_backward(grid, RAYS[0], out=DENSITY),
    "sample: out must be a Samples": lambda grid: grid.sample(RAYS[0], out=DENSITY),
    "shape must be an integer or three": lambda grid: voxels.resample(grid, 2.5, threshold=1),
}


@pytest.mark.parametrize("message", BAD_VALUES | BAD_TYPES)
def test_a_bad_argument_is_named(message):
    with pytest.raises(TypeError if message in BAD_TYPES else ValueError, match=re.escape(message)):
        (BAD_VALUES | BAD_TYPES)[message](PLAIN.grid(np.array))


@pytest.mark.parametrize(
    "call",
    [
        lambda grid, many: grid.render_rays(many, many),
        lambda grid, many: grid.sample(many),
        lambda grid, many: voxels.sample_backward(grid, many, to_points=True),
        lambda _, many: voxels.sample_cubemap(SH[:24].reshape(6, 2, 2, 27), many),
        lambda grid, many: voxels.render_rays_backward(
            grid, many, many, voxels.Rendering(many, None, None), to_rays=True
        ),
    ],
)
def test_too_many_items_are_refused_before_results_are_allocated(call):
    with pytest.raises(ValueError, match=r"at most 2\^30 rows, got 1099511627776"):
        call(PLAIN.grid(uploader("cpu")), np.broadcast_to(np.float32(1), (2**40, 3)))
