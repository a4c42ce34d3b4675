"""Tensors past 2³¹ elements: each result's far end must be what a small call gives there."""

import mmap
import sys
from dataclasses import replace

import numpy as np
import pytest

import lightkiln as lk
from guards import view_of
from lightkiln import pixels, spheres, textures, upscaler, voxels
from lightkiln.bench import texture_cases, voxel_cases
from lightkiln.bench.upscaler_cases import feature_keywords, make_frame
from operations import assert_same, flattened, outcome, where

PAST = 2**31 + 4099
WIDE = (16384, 8224)  # past 2³¹ with 16 values a pixel
large = pytest.mark.large


def untouched(shape, dtype):
    """Zeros that take no memory until they are written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    no_reserve = 0x4000
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | no_reserve)
    return np.frombuffer(memory, dtype).reshape(shape)


def far_apart(tensor):
    """A copy whose first axis spans 2³² elements."""
    view = view_of(tensor)
    pitch = 2**32 // (len(view) - 1) // 64 * 64 + 64
    size = (len(view) - 1) * pitch + view[0].size
    strides = (pitch * view.itemsize, *view.strides[1:])
    if isinstance(view, np.ndarray):
        copy = np.ndarray(view.shape, view.dtype, untouched(size, view.dtype), strides=strides)
    else:
        cupy = sys.modules["cupy"]
        copy = cupy.ndarray(view.shape, view.dtype, cupy.empty(size, view.dtype).data, strides)
    copy[...] = view
    return copy


@pytest.fixture(autouse=True)
def give_memory_back():
    yield
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


@where(lambda operation: operation.has_inputs)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, large])])
def test_rows_may_be_far_apart(operation, device, put):
    for seed in range(1 if operation.slow else 2):
        call = operation.draw(seed, device, largest=20)
        expected = call.run(put)
        for name in call.arrays:
            if len(call.inputs[name]) > 1 and call.inputs[name].size:
                found = outcome(call, put, {name: far_apart(put(call.inputs[name]))})
                if isinstance(found, str):
                    assert "contiguous" in found
                else:
                    assert_same(found, expected)


def sphere_tensors(count, channels=3):
    return [untouched(shape, "f") for shape in ((count, 3), (count,), (count, channels))]


def small_grid():
    return voxel_cases.PLAIN.grid(np.asarray)


CAMERA = lk.Camera.look_at((0, -3, 1), (0, 0, 0), size=(48, 32))
VOLUME, TALL = (1291,) * 3, (2**16, 2**15)
REFUSED = {
    "rows": lambda: pixels.encode(untouched((PAST, 1), "f"), "r32f"),
    "texels": lambda: textures.compress(untouched((*TALL, 2), "B"), device="cpu"),
    "mips": lambda: textures.generate_mips(untouched((*TALL, 2), "B")),
    "samples": lambda: textures.Texture(texture_cases.CASES[0].model(), "cpu").sample(
        untouched((PAST, 2), "f")
    ),
    "spheres": lambda: spheres.render(*sphere_tensors(PAST), CAMERA),
    "views": lambda: spheres.render(*sphere_tensors(1), [CAMERA.resized((16384, 16384))] * 9),
    "dilate": lambda: voxels.dilate(untouched(VOLUME, bool)),
    "skip": lambda: voxels.skip_codes(untouched(VOLUME, "i")),
    "distance": lambda: voxels.distance_codes(untouched(VOLUME, "i")),
    "weights": lambda: voxels.max_weights(untouched(VOLUME, "f"), CAMERA),
    "grid": lambda: voxels.Grid(untouched(VOLUME, "i"), *voxel_cases.PLAIN.arrays()[1:]),
    "resample": lambda: voxels.resample(small_grid(), VOLUME, threshold=1),
    "dense": lambda: voxels.dense_density(small_grid(), VOLUME),
    "rays": lambda: small_grid().render_rays(*untouched((2, PAST, 3), "f")),
    "points": lambda: small_grid().sample(untouched((PAST, 3), "f")),
    "directions": lambda: voxels.sample_cubemap(
        np.zeros((6, 2, 2, 1), "f"), untouched((PAST, 3), "f")
    ),
    "exposure": lambda: upscaler.auto_exposure(untouched((*TALL, 3), "e")),
    "motion": lambda: upscaler.convert_motion(untouched((*TALL, 2), "e")),
    "frame": lambda: upscaler.Upscaler(TALL, TALL, device="cpu"),
}


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_what_is_past_a_limit_is_refused(call):
    with pytest.raises(ValueError, match=r"16384|2\^3[01]|2³|16777216|2000000000"):
        call()


@pytest.fixture
def place(torch, device):
    return lambda array: torch.as_tensor(array, device=device)


def tiled(tensor, length):
    """Repeated along its first axis to `length` or a little more."""
    return tensor.repeat(-(-length // len(tensor)), *[1] * (tensor.ndim - 1))


def assert_ends_with(found, expected):
    found, expected = (each if isinstance(each, tuple) else (each,) for each in (found, expected))
    pairs = [pair for pair in zip(found, expected, strict=True) if pair[1] is not None]
    assert_same(
        flattened([long[-len(short) :] for long, short in pairs]),
        flattened([short for _, short in pairs]),
    )


@large
def test_pixels(place):
    color = place(np.random.default_rng(0).random((3, 4099, 4)).astype("e"))
    color[-1, -1, -1] = np.nan
    frame = tiled(color, PAST // (4 * 4099))
    assert pixels.count_nonfinite(frame).tolist() == [len(frame) // 3, 0]
    packed, expected = pixels.encode(frame, "rgba8"), pixels.encode(color, "rgba8")
    assert_ends_with(packed, expected)
    assert_ends_with(pixels.decode(packed, "rgba8"), pixels.decode(expected, "rgba8"))
    assert_ends_with(pixels.from_fp8(pixels.to_fp8(frame)), pixels.from_fp8(pixels.to_fp8(color)))


@large
def test_textures(place, torch, device):
    texture = textures.Texture(texture_cases.Case(WIDE, 16, (2, 2)).model(), device)
    image = torch.from_dlpack(texture.decode())
    assert_ends_with(image, torch.from_dlpack(texture.decode(region=(0, WIDE[1] - 8, WIDE[0], 8))))
    image[-1, -1, -1] ^= 128
    expected = [0] * 15 + [(128 / 255) ** 2 / np.prod(WIDE)]
    np.testing.assert_allclose(texture.compare(image).mse.tolist(), expected, rtol=1e-3)
    assert_ends_with(textures.generate_mips(image)[0], textures.generate_mips(image[-8:])[0])
    uv = place(np.random.default_rng(0).random((999, 2), "f"))
    found = texture.sample(tiled(uv, PAST // 16), dtype="uint8")
    assert_ends_with(found, texture.sample(uv, dtype="uint8"))


@large
@pytest.mark.cuda
def test_a_texture_learns_its_last_rows(torch):
    image = torch.zeros((*WIDE[::-1], 16), dtype=torch.uint8, device="cuda")
    image[-2048:], image[-16:] = 100, 200
    decoded = torch.from_dlpack(textures.compress(image, 1.0, 20_000, progress=False).decode())
    assert decoded[-8:].float().mean() > 150
    assert abs(decoded[-100].float().mean() - 100) < 20


@large
@pytest.mark.parametrize(
    ("count", "channels", "size"), [(30, 16, WIDE), (2**19 + 64, 4096, (48, 32))], ids=str
)
def test_spheres(place, torch, count, channels, size):
    """The last channel is what it would be alone, and so are its gradients."""
    random = np.random.default_rng(0)
    centers = place(random.uniform(-1, 1, (count, 3)).astype("f"))
    centers[:-30] += 100  # out of sight
    centers[-1] = place([0, 0, -0.6])  # on the last rows
    radii, camera = centers.new_full((count,), 0.1), CAMERA.resized(size)
    camera = replace(camera, cy=size[1] - 0.2 * camera.fy)
    last = place(random.random(count, "f"))

    def last_channel(channels):
        features = centers.new_zeros((count, channels))
        features[:, -1] = last
        leaves = [tensor.detach().requires_grad_() for tensor in (centers, features)]
        color = lk.torch.spheres.render(leaves[0], radii, leaves[1], camera, 0.1, 1, 6).color
        to_centers, to_features = torch.autograd.grad(color[-8:, :, -1].square().sum(), leaves)
        return flattened([color[-8:, :, -1], to_centers, to_features[:, -1]])

    expected = last_channel(1)
    assert all(each.any() for each in expected)
    assert_same(last_channel(channels), expected)


@large
def test_the_last_rows_of_a_grid(place, torch):
    case = voxel_cases.PLAIN
    small, rays = case.grid(place), [*map(place, case.rays())]
    first = PAST // 27
    tables = [torch.nn.functional.pad(rows, (0, 0, first, 0)) for rows in (small.density, small.sh)]
    links = small.links.where(small.links < 0, small.links + first)
    grid = voxels.Grid(links, *tables, case.center, case.radius, case.options)

    def trained(grid):
        rendering, points = grid.render_rays(*rays), place(case.points())
        found = voxels.render_rays_backward(grid, *rays, rendering, target=rays[0])
        voxels.sample_backward(grid, points, sh=grid.sample(points).sh, out=found)
        voxels.total_variation_backward(grid, place(np.arange(999)), sh_weight=1, out=found)
        seen = flattened([rendering, grid.render(case.cameras()[0]), found.sh[-case.rows :]])
        moments = grid.sh.new_zeros(grid.sh.shape)
        voxels.rmsprop(grid.sh, moments, found.sh, found.touched, rate=0.1, epsilon=1)
        return [*seen, *flattened(grid.sh[-case.rows :])]

    assert_same(trained(grid), trained(small))


@large
def test_many_points_and_directions(place):
    grid, points = voxel_cases.PLAIN.grid(place), place(voxel_cases.PLAIN.points())
    many = tiled(points, PAST // 27)
    assert_ends_with(grid.sample(many), grid.sample(points))
    cubemap = place(np.random.default_rng(0).random((6, 3, 3, 27), "f"))
    assert_ends_with(voxels.sample_cubemap(cubemap, many), voxels.sample_cubemap(cubemap, points))


@large
@pytest.mark.cuda
def test_many_rays(torch):
    def place(array):
        return torch.tensor(array, device="cuda")

    grid, rays = voxel_cases.PLAIN.grid(place), [*map(place, voxel_cases.PLAIN.rays())]
    found = grid.render_rays(*(tiled(each, PAST // 3) for each in rays))
    assert_ends_with(found, grid.render_rays(*rays))


@large
def test_the_largest_volume(place, torch, device):
    """Just under 2³¹ voxels, and so past 2³² bytes."""
    corner = place(voxel_cases.Volume((8, 8, 8), 40).links())
    links = torch.full((1288, 1288, 1288), -1, dtype=torch.int32, device=device)
    links[-8:, -8:, -8:] = corner
    end = np.s_[-8:, -8:, -8:]
    assert voxels.dilate(links >= 0)[end].equal(voxels.dilate(corner >= 0))
    assert voxels.skip_codes(links, out=links)[end].equal(voxels.skip_codes(corner))
    assert voxels.distance_codes(links, out=links)[end].equal(voxels.distance_codes(corner))
    assert links[0, 0, 0] == -(1280 + (corner >= 0).nonzero().amax(1).min())


@large
def test_upscaler_tokens(place):
    frame = make_frame((WIDE[0], 32), output_size=(WIDE[0], 32), reset=True)
    frame["motion"] *= 0
    short = {name: place(a) if isinstance(a, np.ndarray) else a for name, a in frame.items()}
    planes = ("color", "depth", "motion", "history", "state", "previous_motion")
    tall = short | {name: tiled(short[name], WIDE[1]) for name in planes} | {"output_size": WIDE}
    found, expected = upscaler.embed(**tall), upscaler.embed(**short)
    assert_ends_with(found.tokens, expected.tokens[-8:])

    def to_state(frame):
        gradient = frame["depth"].new_ones((*frame["depth"].shape, 32))
        return upscaler.features_backward(gradient, **feature_keywords(frame | {"reset": False}))

    half = {name: tall[name][:4128] for name in planes} | {"output_size": (WIDE[0], 4128)}
    assert_ends_with(to_state(tall | half)[1], to_state(short)[1][-8:])


@large
@pytest.mark.cuda
def test_an_upscaled_frame(torch):
    color = torch.rand((WIDE[0], 4), device="cuda", generator=torch.Generator("cuda")).half()

    def last_rows(height):
        size = WIDE[0], height
        upscale, plane = upscaler.Upscaler(size, size), color.repeat(height, 1, 1)
        for _ in range(2):
            image = upscale(plane, plane[..., 0], torch.zeros_like(plane[..., :2]))
        return image[-8:]

    torch.testing.assert_close(last_rows(WIDE[1]), last_rows(256), rtol=0, atol=0.01)
