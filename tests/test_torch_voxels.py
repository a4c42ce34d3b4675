import copy
import io
import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lightkiln as lk
from lightkiln.bench.results import relative_error
from lightkiln.camera import Camera, orbit
from lightkiln.reference import voxels as reference
from lightkiln.tensors import to_numpy
from lightkiln.voxels import Grid, Options, Rendering

SHAPE, CENTER, RADIUS = (9, 12, 10), (0.1, -0.2, 0.05), (0.9, 1.1, 1.0)
SIZE, NDC = (13, 9), (1.6, 2.1)
OPTIONS = Options(step_size=0.7, near_clip=0.05, background=(0.2, 0.9, 0.5))
EXACT_OPTIONS = reference.Options(step_size=0.7, near_clip=0.05, background=(0.2, 0.9, 0.5))
INTRINSICS = ("fx", "fy", "cx", "cy")
ROUNDING = 2e-4  # float32 against float64, through some thirty samples and their cancellations
REORDERING = 5e-5  # float32 on both sides, with rays rounded or terms summed in another order


def arrays(seed=0, shape=SHAPE):
    """Links with holes and an empty slab, and values of which some are below their clamps."""
    random = np.random.default_rng(seed)
    occupied = random.random(shape) < 0.8
    occupied[:, : 6 * (seed % 2)] = False
    links, rows = np.full(shape, -1, np.int32), occupied.sum()
    links[occupied] = random.permutation(rows)
    density, sh = random.uniform(-0.5, 3, (rows, 1)), random.normal(0, 0.5, (rows, 12))
    return links, density.astype(np.float32), sh.astype(np.float32)


EXACT = reference.Grid(*arrays(), CENTER, RADIUS)


def random_rays(count=60, seed=1):
    random = np.random.default_rng(seed)
    origins = random.normal(0, 1.5, (count, 3))
    directions = random.normal(0, 0.5, (count, 3)) - origins
    return origins.astype(np.float32), directions.astype(np.float32)


def camera_of(kind="pinhole"):
    """With the NDC that goes with it."""
    if kind == "ndc":
        pose = Camera.look_at((0.1, 0.05, -0.1), (0.3, -0.2, 4), (0.1, -1, 0), size=SIZE)
        return Camera(pose.camera_to_world, 15, 13, 6.1, 4.8, *SIZE), NDC
    pose = Camera.look_at((2.3, 1.4, 1.1), (0, 0.1, 0), size=SIZE).camera_to_world
    if kind == "orthographic":
        return Camera(pose, 6, 5, 6.1, 4.8, *SIZE, orthographic=True), None
    return Camera(pose, 15, 13, 6.1, 4.8, *SIZE), None


def exact_rays(camera, ndc):
    parts = (getattr(camera, name) for name in ("camera_to_world", *INTRINSICS))
    return reference.camera_rays(reference.View(*parts, *SIZE, camera.orthographic, ndc))


@pytest.fixture
def make(torch, device):
    def build(seed=0, shape=SHAPE, center=CENTER, options=OPTIONS):
        held = Grid(*arrays(seed, shape), center, RADIUS, options)
        return lk.torch.VoxelGrid.from_grid(held, device)

    return build


@pytest.fixture
def grid(make):
    return make()


@pytest.fixture
def tensor(torch, device):
    return lambda value: torch.tensor(np.array(value, np.float32), device=device)


@pytest.fixture
def leaf(tensor):
    return lambda value: tensor(value).requires_grad_()


@pytest.fixture
def deterministic(torch):
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def loss(results):
    return sum(result.square().sum() for result in results if result is not None)


def assert_close(found, expected, tolerance):
    for index, (values, truth) in enumerate(zip(found, expected, strict=True)):
        assert tuple(values.shape) == tuple(truth.shape), index
        assert to_numpy(truth).any(), index
        assert relative_error(to_numpy(values), to_numpy(truth)) < tolerance, index


def assert_same(found, expected):
    assert (found.center, found.radius) == (expected.center, expected.radius)
    assert found.options == expected.options
    for name in ("links", "density", "sh"):
        assert_array_equal(to_numpy(getattr(found, name)), to_numpy(getattr(expected, name)))
    camera = camera_of()[0]
    assert_array_equal(to_numpy(found(camera).color), to_numpy(expected(camera).color))


@pytest.mark.parametrize("output", Rendering._fields)
def test_rays_and_their_gradients_match_reference(grid, tensor, leaf, output):
    rays = random_rays()
    origins, directions = map(leaf, rays)
    found = getattr(grid.render_rays(origins, directions, sparsity=True), output)
    expected = getattr(reference.render_rays(EXACT, *rays, EXACT_OPTIONS), output)
    assert_close([found], [expected], ROUNDING)

    incoming = np.random.default_rng(2).normal(size=expected.shape)
    found.backward(tensor(incoming))
    exact = reference.render_rays_backward(EXACT, *rays, EXACT_OPTIONS, **{output: incoming})
    gradients = [grid.density.grad, origins.grad, directions.grad]
    assert_close(gradients, [exact.density, exact.origins, exact.directions], ROUNDING)
    if output == "color":
        assert_close([grid.sh.grad], [exact.sh], ROUNDING)
    else:
        assert grid.sh.grad is None


@pytest.mark.parametrize("learned", range(4), ids=["density", "sh", "origins", "directions"])
def test_one_gradient_alone_allocates_no_other(torch, grid, leaf, monkeypatch, learned):
    inputs = [grid.density, grid.sh, *map(leaf, random_rays())]
    expected = torch.autograd.grad(loss(grid.render_rays(*inputs[2:])), inputs)[learned]
    for index, each in enumerate(inputs):
        each.requires_grad_(index == learned)
    backward, asked = lk.voxels.render_rays_backward, []

    def spy(*arguments, out, **keywords):
        asked.extend(name for name, value in out._asdict().items() if value is not None)
        return backward(*arguments, out=out, **keywords)

    monkeypatch.setattr(lk.voxels, "render_rays_backward", spy)
    loss(grid.render_rays(*inputs[2:])).backward()
    assert asked == [["density"], ["sh"], *[["origins", "directions"]] * 2][learned]
    assert_close([inputs[learned].grad], [expected], REORDERING)


def test_rays_take_any_shape_and_strides(torch, grid, leaf):
    origin, directions = leaf([2, 1, 0.5]), leaf(random_rays()[1].T * 0.1 - [[2], [1], [0.5]])
    flat = grid.render_rays(origin.repeat(60, 1), directions.T.contiguous(), sparsity=True)
    shaped = grid.render_rays(origin, directions.T.view(5, 12, 3), sparsity=True)
    assert_close(shaped, [each.unflatten(0, (5, 12)) for each in flat], REORDERING)
    # A sum's gradient has strides of zero.
    found, expected = (
        torch.autograd.grad(r.color.sum(), [origin, directions]) for r in (shaped, flat)
    )
    assert_close(found, expected, REORDERING)
    one = grid.render_rays(origin, directions[:, 7])
    assert one.sparsity is None
    assert_close(one[:3], [each[7] for each in flat[:3]], REORDERING)


def test_no_rays_and_no_rows_give_zero_gradients(torch, grid, leaf):
    nothing = leaf(np.zeros((4, 0, 3)))
    seen, samples = grid.render_rays(nothing, nothing, sparsity=True), grid.sample(nothing)
    assert (seen.color.shape, samples.sh.shape) == ((4, 0, 3), (4, 0, 12))
    loss((*seen, *samples)).backward()
    assert not grid.density.grad.any()
    assert not grid.sh.grad.any()

    empty, (origins, directions) = grid.prune(threshold=100), map(leaf, random_rays())
    seen = empty.render_rays(origins, directions)
    assert_allclose(to_numpy(seen.color), np.tile(OPTIONS.background, (60, 1)), rtol=1e-6)
    loss(seen).backward()
    assert empty.sh.grad.shape == (0, 12)
    assert not origins.grad.any()


@pytest.mark.parametrize("kind", ["pinhole", "orthographic", "ndc"])
def test_camera_rays_match_reference(torch, device, make, kind):
    camera, ndc = camera_of(kind)
    expected = [each.reshape(*SIZE[::-1], 3) for each in exact_rays(camera, ndc)]
    assert_close(lk.torch.voxels.camera_rays(camera, ndc=ndc, device=device), expected, 1e-6)
    pixels = np.array([[[0, 0], [12, 3]], [[2, 8], [5, 5]]])
    rays = make(options=Options(ndc=ndc)).camera_rays(camera, torch.tensor(pixels))
    assert {each.device.type for each in rays} == {device}
    assert_close(rays, [each[pixels[..., 1], pixels[..., 0]] for each in expected], 1e-6)


@pytest.mark.parametrize("kind", ["pinhole", "orthographic", "ndc"])
def test_images_and_camera_gradients_match_reference(torch, grid, tensor, leaf, kind):
    camera, ndc = camera_of(kind)

    def exact(values):
        parts = reference.View(values[:12].reshape(3, 4), *values[12:], *SIZE, camera.orthographic)
        rays = reference.camera_rays(replace(parts, ndc=ndc))
        seen = reference.render_rays(EXACT, *rays, EXACT_OPTIONS)
        return [a.reshape(9, 13, *a.shape[1:]) for a in (seen.color, seen.depth, seen.alpha)]

    packed, values = np.array(camera.packed), leaf(camera.packed)
    seen = grid(Camera(values[:12].view(3, 4), *values[12:], *SIZE, camera.orthographic), ndc=ndc)
    with torch.no_grad():
        frame = grid(camera, ndc=ndc)
    for images in (seen, frame, grid(camera, ndc=ndc)):
        assert_close(images[:3], exact(packed), ROUNDING)

    loss(seen).backward()
    step = 1e-8  # too short to carry a sample across a face or a threshold
    sums = [sum(np.sum(a**2) for a in exact(v)) for v in (packed, *(packed + step * np.eye(16)))]
    slopes = (np.array(sums[1:]) - sums[0]) / step
    assert_close(values.grad.split(12), np.split(slopes, [12]), 10 * ROUNDING)  # it cancels more


def test_a_batch_mixes_cameras_of_every_kind(torch, grid, leaf):
    pinhole, flat = camera_of()[0], camera_of("orthographic")[0]
    pose = torch.tensor(pinhole.camera_to_world, requires_grad=True)  # float64, on the CPU
    focal = leaf([flat.fx])
    seen = grid([replace(pinhole, camera_to_world=pose), replace(flat, fx=focal)])
    with torch.no_grad():
        assert_close(seen[:3], grid([pinhole, flat])[:3], REORDERING)
    assert all(each.any() for each in torch.autograd.grad(loss(seen), [pose, focal]))


def test_the_frame_kernel_runs_when_nothing_learns(torch, grid, leaf, monkeypatch):
    render, frames = lk.voxels.render, []
    monkeypatch.setattr(lk.voxels, "render", lambda *given: frames.append(1) or render(*given))
    camera = camera_of()[0]
    assert grid(camera).color.requires_grad
    assert grid.requires_grad_(False)(replace(camera, fx=leaf(15))).color.requires_grad
    assert not frames
    grid(camera)
    with torch.no_grad():
        grid.requires_grad_()(camera)
    assert len(frames) == 2


def test_a_distant_scene_keeps_its_precision(grid, make):
    camera, shift = camera_of()[0], np.array([4e6, -3e5, 7e4])
    pose = camera.camera_to_world.copy()
    pose[:3, 3] += shift
    seen = make(center=CENTER + shift)(replace(camera, camera_to_world=pose))
    assert_close(seen[:3], grid(camera)[:3], REORDERING)


@pytest.mark.parametrize("output", ["density", "sh"])
def test_samples_and_their_gradients_match_reference(grid, tensor, leaf, output):
    random, index = np.random.default_rng(3), ["density", "sh"].index(output)
    host = random.uniform(-1.3, 1.3, (40, 3)).astype(np.float32)
    points = leaf(host.T)
    found, expected = (
        grid.sample(points.T.view(5, 8, 3))[index],
        reference.sample(EXACT, host)[index],
    )
    assert_close([found], [expected.reshape(5, 8, -1)], ROUNDING)

    incoming = random.normal(size=expected.shape)
    found.backward(tensor(incoming).view_as(found))
    moved = [reference.sample(EXACT, host + step)[index] for step in 1e-8 * np.eye(3)]
    slopes = ((np.array(moved) - expected) * incoming).sum(axis=2) / 1e-8
    exact = reference.sample_backward(EXACT, host, **{output: incoming})[index]
    assert_close([getattr(grid, output).grad, points.grad], [exact, slopes], ROUNDING)
    assert (grid.sh, grid.density)[index].grad is None


def exact_variation(voxels, density_weight, sh_weight):
    return [
        reference.tv_gradient(EXACT.links, table, voxels, weight=weight, ignore_empty=is_sh)[0]
        for table, weight, is_sh in (
            (EXACT.density, density_weight, False),
            (EXACT.sh, sh_weight, True),
        )
    ]


def test_total_variation_adds_to_the_gradients(torch, device, grid):
    voxels = torch.arange(1000, device=device)[::7]
    grid.total_variation_backward(voxels, density_weight=2)
    assert grid.sh.grad is None
    grid.total_variation_backward(voxels, density_weight=1, sh_weight=0.5)
    grid.sh.requires_grad_(False)
    grid.total_variation_backward(voxels, sh_weight=9)
    expected = exact_variation(to_numpy(voxels), 3, 0.5)
    assert_close([grid.density.grad, grid.sh.grad], expected, ROUNDING)


def test_total_variation_draws_a_run_that_wraps(torch, device, grid):
    def gradient(fraction, seed):
        grid.zero_grad()
        generator = torch.Generator(device).manual_seed(seed)
        grid.total_variation_backward(density_weight=1, fraction=fraction, generator=generator)
        return grid.density.grad

    assert_close([gradient(1, 0)], exact_variation(np.arange(np.prod(SHAPE)), 1, 0)[:1], ROUNDING)
    first = gradient(0.05, 0)
    assert 0 < first.count_nonzero() <= 4 * 54  # a voxel and three neighbours
    assert_close([gradient(0.05, 0)], [first], REORDERING)
    assert any(not torch.equal(gradient(0.05, seed) != 0, first != 0) for seed in (1, 2))


def test_beta_loss_matches_reference_and_is_finite(grid, tensor, leaf):
    rays = random_rays()
    lk.torch.voxels.beta_loss(grid.render_rays(*map(tensor, rays)).alpha).backward()
    exact = reference.render_rays_backward(EXACT, *rays, EXACT_OPTIONS, beta=1 / 60)
    assert_close([grid.density.grad], [exact.density], ROUNDING)
    alpha = leaf([0, 1])
    value = lk.torch.voxels.beta_loss(alpha.half())
    value.backward()
    assert value.item() == pytest.approx(np.log(1e-3 * 2.0**-24 * 1.001) / 2)
    assert alpha.grad.isfinite().all()


def test_rmsprop_updates_only_rows_with_a_gradient(torch, tensor, leaf):
    random = np.random.default_rng(4)
    expected, moments = random.normal(size=(50, 3)), np.zeros((50, 3))
    values, unused = leaf(expected), leaf([[1]])
    optimizer = lk.torch.voxels.RMSProp([values, unused], lr=0.1, alpha=0.8)
    for step in range(6):
        gradient = random.normal(size=(50, 3)) * (random.random((50, 3)) < 0.3)
        optimizer.step(lambda given=gradient: (values * tensor(given)).sum().backward())
        assert not values.grad.any()
        blended = np.where(moments == 0, gradient**2, 0.8 * moments + 0.2 * gradient**2)
        moments = np.where(gradient.any(axis=1, keepdims=True), blended, moments)
        expected -= 0.1 * gradient / (np.sqrt(moments) + 1e-8)
        if step == 2:
            state, optimizer = optimizer.state_dict(), lk.torch.voxels.RMSProp([values, unused])
            optimizer.load_state_dict(state)
    assert_close([values, optimizer.state[values]["square_avg"]], [expected, moments], ROUNDING)

    stale = values.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.fixture
def ball(torch, device):
    """A soft ball whose colour varies smoothly."""
    grid = lk.torch.VoxelGrid(16, harmonics=1, device=device)
    axis = (torch.arange(16, device=device) + 0.5) / 8 - 1
    points = torch.cartesian_prod(axis, axis, axis)
    with torch.no_grad():
        grid.density.copy_(30 * (0.7 - points.norm(dim=1, keepdim=True)))
        grid.sh.copy_(1.5 * torch.sin(4 * points))
    return grid.requires_grad_(False)


def test_a_loss_on_depth_and_alpha_trains_the_shape(device, ball):
    cameras = orbit((0, 0, 0), 3, 6, size=(16, 16))
    target, grid = ball(cameras), lk.torch.VoxelGrid(12, harmonics=1, device=device)
    optimizer, errors = lk.torch.voxels.RMSProp(grid.parameters(), lr=0.1), []
    for _ in range(80):
        seen = grid(cameras)
        errors.append(loss([seen.depth - target.depth, seen.alpha - target.alpha]))
        errors[-1].backward()
        optimizer.step()
    assert errors[-1] < 0.05 * errors[0]


def test_a_perturbed_pose_is_recovered(torch, ball, tensor, leaf):
    camera = Camera.look_at((2, 1, 0.8), (0, 0, 0), size=(24, 24))
    target, truth = ball(camera), tensor(camera.camera_to_world)
    twist = leaf([0.05, -0.04, 0.06, 0.08, -0.06, 0.1])
    optimizer = torch.optim.Adam([twist], lr=0.02, betas=(0.8, 0.99))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
    for _ in range(150):
        turn = torch.linalg.cross(tensor(np.eye(3)), twist[:3].expand(3, 3))
        rotation = torch.linalg.matrix_exp(turn)
        pose = torch.cat([rotation @ truth[:3, :3], rotation @ truth[:3, 3:] + twist[3:, None]], 1)
        optimizer.zero_grad()
        loss([ball(replace(camera, camera_to_world=pose)).color - target.color]).backward()
        optimizer.step()
        schedule.step()
    assert twist.abs().max() < 2e-3  # a fiftieth of where it began


def test_deterministic_gradients_repeat_bit_for_bit(torch, device, grid, leaf, deterministic):
    origins, directions = map(leaf, random_rays(3000))
    voxels = torch.arange(3000, device=device) % 1000

    def gradients():
        grid.zero_grad()
        loss((*grid.render_rays(origins, directions), *grid.sample(origins))).backward()
        grid.total_variation_backward(voxels, density_weight=1e5, sh_weight=1e5)
        return grid.density.grad, grid.sh.grad

    first = gradients()
    for _ in range(3):
        assert all(map(torch.equal, gradients(), first))


def test_a_new_grid_is_a_fog(torch, device, tensor):
    grid = lk.torch.VoxelGrid((40, 4, 5), 3, (2, 1, 1), harmonics=4, density=0.3, device=device)
    assert {name: tuple(p.shape) for name, p in grid.named_parameters()} == {
        "density": (800, 1),
        "sh": (800, 12),
    }
    seen = grid.render_rays(tensor([0, 3, 3]), tensor([1, 0, 0]), background=0)
    alpha = 1 - np.exp(-0.3 * 4)
    assert_allclose(to_numpy(seen.color), [alpha / 2] * 3, rtol=0.01)  # within one sample of 80


@pytest.mark.parametrize("source", ["numpy", "lightkiln", "torch"])
def test_grids_are_copied_in_and_out(torch, device, make, source):
    held = Grid(*arrays(), CENTER, RADIUS, OPTIONS)
    held = {"numpy": held, "lightkiln": held.to(device), "torch": make().to_grid()}[source]
    grid = lk.torch.VoxelGrid.from_grid(held)
    assert grid.links.device.type == ("cpu" if source == "numpy" else device)
    assert_same(grid.to(device), make())
    exported = grid.to_grid()
    with torch.no_grad():
        grid.density.zero_()
    assert_array_equal(to_numpy(held.density), EXACT.density)
    assert_array_equal(to_numpy(exported.density), EXACT.density)


def test_a_file_holds_the_grid(device, grid, tmp_path):
    grid.save(tmp_path / "grid.lkv", precision=0)
    loaded, camera = lk.torch.VoxelGrid.load(tmp_path / "grid.lkv", device), camera_of()[0]
    assert loaded.links.device.type == device
    assert loaded.options == OPTIONS
    assert_close(loaded(camera)[:3], grid(camera)[:3], REORDERING)


def test_copies_render_the_same(make, device):
    grid = make(1)
    for other in (copy.deepcopy(grid), pickle.loads(pickle.dumps(grid)), make(1).cpu().to(device)):
        assert other.occupancy.data_ptr() != grid.occupancy.data_ptr()
        assert_same(other, grid)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("shape", [SHAPE, (14, 9, 5)], ids=["other rows", "other shape"])
def test_a_state_replaces_any_grid(torch, make, shape, assign):
    source = make(0, shape, (0.3, 0, 0), Options(0.4, 0.1, 0.01, 0.2, 0.5, True, NDC))
    file, grid = io.BytesIO(), make(1)
    torch.save(torch.nn.ModuleDict({"field": source}).state_dict(), file)
    file.seek(0)
    optimizer = torch.optim.SGD(grid.parameters(), lr=1)
    earlier = loss(grid(camera_of()[0]))  # its graph is still alive when the state is loaded
    earlier.backward()

    state = torch.load(file, weights_only=True, map_location=None if assign else "cpu")
    torch.nn.ModuleDict({"field": grid}).load_state_dict(state, assign=assign)
    assert_same(grid, source)
    loss(grid(camera_of("ndc")[0])).backward()
    optimizer.step()
    assert torch.equal(grid.density, source.density) == assign


def test_a_state_of_the_same_shapes_renews_the_occupancy(make):
    grid, source = make(1), make(1)
    state = source.state_dict() | {"links": source.links.flip(1)}
    grid.load_state_dict(state)
    links, density, sh = arrays(1)
    flipped = Grid(links[:, ::-1].copy(), density, sh, CENTER, RADIUS, OPTIONS)
    assert_same(grid, lk.torch.VoxelGrid.from_grid(flipped, grid.links.device))


def test_a_state_that_is_no_grid_changes_nothing(grid, make):
    state = make(1).state_dict()
    with pytest.raises(RuntimeError, match=r"links must be below the \d+ rows"):
        grid.load_state_dict(state | {"links": grid.links})
    with pytest.raises(RuntimeError, match="sh must be float32"):
        grid.load_state_dict({"density": state["density"]}, strict=False)
    for settings in (None, state["_extra_state"][:3], 0 * state["_extra_state"]):
        with pytest.raises(RuntimeError, match="does not hold a box and options"):
            grid.load_state_dict(state | {"_extra_state": settings})
    assert_same(grid, make())


def test_resampling_gives_a_new_module(grid):
    grid.eval().sh.requires_grad_(False)
    finer = grid.resample((12, 14, 11), threshold=1.5, dilations=0)
    exact = reference.resample(EXACT, (12, 14, 11), threshold=1.5, dilations=0)
    assert_array_equal(to_numpy(finer.links).clip(-1), exact.links.clip(-1))
    assert_close([finer.density, finer.sh], [exact.density, exact.sh], ROUNDING)
    assert (finer.options, finer.training, finer.sh.requires_grad) == (OPTIONS, False, False)
    loss(finer(camera_of()[0])).backward()
    assert finer.density.grad.any()
    assert len(grid.prune(threshold=2, dilations=0).sh) == (EXACT.density >= 2).sum()


def test_autocast_changes_nothing(torch, device, grid, leaf):
    camera, _ = camera_of()
    pose = leaf(camera.camera_to_world)
    origins, directions = (leaf(each).bfloat16() for each in random_rays())

    def results(origins, directions):
        image = grid(replace(camera, camera_to_world=pose))[:3]
        found = (*image, *grid.render_rays(origins, directions)[:3], *grid.sample(origins))
        return *found, *torch.autograd.grad(loss(found), [pose, *grid.parameters()])

    with torch.autocast(device, torch.bfloat16):
        found = results(origins, directions)
    assert {each.dtype for each in found} == {torch.float32}
    assert_close(found, results(origins.float(), directions.float()), REORDERING)


def test_mistakes_are_named(torch, grid, tensor, leaf):
    voxels, camera, rays = lk.torch.voxels, camera_of()[0], tensor(np.ones((4, 3)))
    for error, message, call in [
        (TypeError, "origins must be a torch.Tensor", lambda: grid.render_rays(np.ones(3), rays)),
        (ValueError, "directions must be float32", lambda: grid.render_rays(rays, rays.double())),
        (ValueError, "origins must be float32", lambda: grid.render_rays(rays.half(), rays)),
        (ValueError, "origins must be on .*meta", lambda: grid.render_rays(rays.to("meta"), rays)),
        (ValueError, "must broadcast", lambda: grid.render_rays(rays, rays[:2])),
        (ValueError, r"points must be .*\[3, 4\]", lambda: grid.sample(rays.T)),
        (ValueError, "density must be float32", lambda: copy.deepcopy(grid).half()(camera)),
        (TypeError, "camera must be a Camera", lambda: grid(rays)),
        (ValueError, "same size", lambda: grid([camera, camera.resized((4, 4))])),
        (ValueError, "step_size must be", lambda: grid(camera, step_size=0)),
        (ValueError, "background cannot receive", lambda: grid(camera, background=leaf([0] * 3))),
        (ValueError, "pixels must be", lambda: voxels.camera_rays(camera, rays)),
        (ValueError, "voxels must be int", lambda: grid.total_variation_backward(rays)),
        (ValueError, "fraction must be", lambda: grid.total_variation_backward(fraction=2)),
        (ValueError, "shape must be at least 2", lambda: voxels.VoxelGrid((4, 1, 4))),
        (ValueError, "harmonics must be 1, 4 or 9", lambda: voxels.VoxelGrid(4, harmonics=3)),
        (TypeError, "grid must be a Grid", lambda: voxels.VoxelGrid.from_grid(grid)),
        (ValueError, "lr must be", lambda: voxels.RMSProp(grid.parameters(), lr=-1)),
        (ValueError, r"must be float32 \[M, C\]", lambda: voxels.RMSProp([leaf([1])])),
    ]:
        with pytest.raises(error, match=message):
            call()


# opcheck compares two backward passes more closely than unordered atomic sums agree.
@pytest.mark.parametrize("full", [False, True], ids=["least", "everything"])
def test_operators_pass_opcheck(torch, grid, tensor, leaf, deterministic, full):
    def check(operator, *arguments):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}

    operators, camera = torch.ops.lightkiln, camera_of()[0]
    grid.sh.requires_grad_(full)
    rays = [(leaf if full else tensor)(each.T).T for each in random_rays(20)]
    rays = [each.detach().requires_grad_(full) for each in rays]
    settings = lk.torch.voxel_settings.flatten(CENTER, RADIUS, OPTIONS)
    field = (grid.links, grid.density, grid.sh, grid.occupancy)
    plain = (None, None, False)  # no background, and not anchored
    check(operators.voxels_render_rays, *field, settings, *plain, *rays, full)
    check(operators.voxels_sample, *field, settings, rays[0])

    field, rays = [*(each.detach() for each in field), settings], [each.detach() for each in rays]
    seen, samples = (
        operators.voxels_render_rays(*field, *plain, *rays, True),
        operators.voxels_sample(*field, rays[0]),
    )
    incoming = seen if full else (None, seen[1], None, None)
    backward, wanted = operators.voxels_render_rays_backward, (True, full, full, False)
    check(backward, *field, *plain, *rays, seen[:3], *incoming, *wanted)
    incoming = samples if full else (samples[0], None)
    check(operators.voxels_sample_backward, *field, rays[0], *incoming, True, full, full)
    cameras = torch.tensor([camera.packed] * (1 + full), dtype=torch.float64)
    lenses = cameras.new_zeros(1 + full, 7)
    check(operators.voxels_render, *field, None, None, cameras, lenses, [False] * (1 + full), *SIZE)


def test_it_compiles_to_one_graph(torch, grid, leaf):
    torch.compiler.reset()
    beta_loss = lk.torch.voxels.beta_loss

    def results(pose, origins, directions):
        image = grid(Camera(pose, 15.0, 13.0, 6.1, 4.8, *SIZE), background=0.5)
        seen = grid.render_rays(origins, directions, sparsity=True)
        return *image[:3], *seen, beta_loss(seen.alpha), *grid.sample(origins)

    compiled = torch.compile(results, fullgraph=True)
    for seed, kind in enumerate(["pinhole", "ndc"]):
        inputs = [leaf(a) for a in (camera_of(kind)[0].camera_to_world, *random_rays(seed=seed))]
        found, expected = compiled(*inputs), results(*inputs)
        assert_close(found, expected, REORDERING)
        learned = [*inputs, *grid.parameters()]
        gradients = [torch.autograd.grad(loss(each), learned) for each in (found, expected)]
        assert_close(*gradients, ROUNDING)


@pytest.mark.parametrize("learning", [False, True], ids=["frames", "rays"])
def test_new_cameras_are_not_compiled_one_by_one(torch, grid, learning):
    torch.compiler.reset()
    grid.requires_grad_(learning)
    compiled = torch.compile(grid, fullgraph=True, backend="aot_eager")
    # The first call takes the camera's numbers for constants, and the second makes them inputs.
    for index in range(5):
        eye = (2.3 - 0.3 * index, 1.4 + 0.1 * index, 1.1 + 0.2 * index)
        camera = Camera.look_at(eye, (0, 0.1, 0), size=SIZE, fov_degrees=50 + index)
        with torch.compiler.set_stance("default" if index < 2 else "fail_on_recompile"):
            found = compiled(camera)
        assert_close(found[:3], grid(camera)[:3], REORDERING)


def test_options_may_vary_between_compiled_calls(torch, grid, tensor):
    torch.compiler.reset()
    rays = [tensor(each) for each in random_rays()]
    compiled = torch.compile(grid.render_rays, fullgraph=True, backend="aot_eager")
    for step in (0.3, 0.9):
        found, expected = (f(*rays, step_size=step) for f in (compiled, grid.render_rays))
        assert_close(found[:3], expected[:3], REORDERING)


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_a_cuda_graph_replays_training_steps(torch, device, make, leaf):
    camera = camera_of()[0]

    def trainer():
        grid, pose = make(), leaf(camera.camera_to_world)
        # With so large an eps, the update is smooth where a gradient is only rounding.
        optimizer = lk.torch.voxels.RMSProp(grid.parameters(), lr=0.01, eps=1)

        def step():
            seen = grid([camera, replace(camera, camera_to_world=pose)])
            pose.grad = None
            loss((*seen, *grid.sample(pose[:3, :3]))).backward()
            grid.total_variation_backward(density_weight=100, sh_weight=100, fraction=1)
            optimizer.step()
            with torch.no_grad():
                return grid(camera).color, seen.depth.detach(), pose.grad, *grid.parameters()

        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        torch.cuda.synchronize()
        return pose, step

    (pose, step), (other_pose, other_step) = trainer(), trainer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(2):
        for each in (pose, other_pose):
            each.detach()[:3, 3] += 0.1
        graph.replay()
        expected = other_step()
    assert_close(replayed, expected, ROUNDING)
