"""What real captures need of `VoxelGrid`: lenses, backgrounds and a frame for NDC.

The framework-free functions, which have their own references, say what is right.
"""

import copy
import io
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lightkiln as lk
from lightkiln.bench.results import relative_error
from lightkiln.camera import Camera, orbit
from lightkiln.lens import Distortion
from lightkiln.projection import rays_through
from lightkiln.tensors import to_numpy
from lightkiln.voxels import Background, Frame, Gradients, Grid, Options, Rendering

SIZE, CENTER, RADIUS = (13, 9), (0.1, -0.2, 0.05), (0.9, 1.1, 1.0)
COLOR = (0.2, 0.9, 0.5)
EYE = np.array([0.9, 0.5, 0.4])
POSE = Camera.look_at(EYE, (0, 0.1, 0), size=SIZE).camera_to_world
LENSES = {
    "plain": None,
    "radial": Distortion(0.12, -0.03, 0.01, -0.02, 0.004),
    "fisheye": Distortion(0.03, -0.002, fisheye=True),
    "folded": Distortion(-0.45),  # admits no ray beyond 0.574 focal lengths from the axis
}
KINDS = ["bounded", "unbounded", "framed", "forward"]
ROUNDING = 5e-4  # of rays in float32, through a lens or NDC and then some thirty samples
REORDERING = 5e-5  # the same float32 terms, summed in another order


def camera_of(lens="plain", shift=0):
    """One pixel's centre is on the axis, where a fisheye's formula is 0 / 0."""
    pose = POSE.copy()
    pose[:3, 3] += shift
    return Camera(pose, 9, 8, 6.5, 4.5, *SIZE, distortion=LENSES[lens])


def held(kind, seed=0, shift=0):
    """A `Grid` of NumPy arrays, in a world that has moved by `shift`."""
    random = np.random.default_rng(seed)

    def links_of(*shape):
        occupied = random.random(shape) < 0.8
        links = np.full(shape, -1, np.int32)
        links[occupied] = random.permutation(occupied.sum())
        return links, occupied.sum()

    links, rows = links_of(9, 12, 10)
    density, sh = random.uniform(-0.5, 1.5, (rows, 1)), random.normal(0, 0.5, (rows, 12))
    values, options = (links, np.float32(density), np.float32(sh)), Options(background=COLOR)
    if kind == "forward":
        frame = Frame(EYE + shift + 0.05, 0.7 * POSE[:3, :3].T)
        return Grid(*values, 0, RADIUS, replace(options, ndc=(1.1, 1.4), ndc_frame=frame))
    background = None
    if kind != "bounded":
        links, rows = links_of(2 * (5 + seed), 5 + seed)
        data = random.normal((0, 0, 0, 0.8), 0.7, (rows, 4 + seed, 4))
        frame = Frame(np.add(shift, (0.3, 0, 0.1)), ((0, 1.5, 0.2), (1.4, 0, 0), (0, -0.3, 1.7)))
        background = Background(links, np.float32(data), frame if kind == "framed" else None)
    return Grid(*values, np.add(CENTER, shift), RADIUS, options, background)


def pixel_rays(camera):
    centers = np.stack(np.meshgrid(np.arange(13), np.arange(9)), -1) + 0.5
    origins, directions = rays_through(camera, centers)
    return origins, np.nan_to_num(directions)


def flat_rays():
    return [np.float32(each).reshape(-1, 3).copy() for each in pixel_rays(camera_of())]


@pytest.fixture
def make(torch, device):
    return lambda *given, **named: lk.torch.VoxelGrid.from_grid(held(*given, **named), device)


@pytest.fixture
def tensor(torch, device):
    return lambda value: torch.tensor(np.array(value, np.float32), device=device)


@pytest.fixture
def leaf(tensor):
    return lambda value: tensor(value).requires_grad_()


def learned(camera, values):
    fx, fy, cx, cy = values[12:]
    return replace(camera, camera_to_world=values[:12].reshape(3, 4), fx=fx, fy=fy, cx=cx, cy=cy)


def loss(results):
    return sum(result.square().sum() for result in results if result is not None)


def assert_close(found, expected, tolerance):
    for index, (values, truth) in enumerate(zip(found, expected, strict=True)):
        assert tuple(values.shape) == tuple(truth.shape), index
        assert to_numpy(truth).any(), index
        assert relative_error(to_numpy(values), to_numpy(truth)) < tolerance, index


def assert_same(found, expected):
    found, expected = found.state_dict(), expected.state_dict()
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert_array_equal(to_numpy(found[name]), to_numpy(values), name)


@pytest.mark.parametrize("lens", LENSES)
def test_rays_follow_the_lens_with_gradients(torch, device, tensor, leaf, lens):
    camera = camera_of(lens)
    expected, values = pixel_rays(camera), leaf(camera.packed)
    assert expected[1].any(axis=-1).all() == (lens != "folded")
    assert_close(lk.torch.voxels.camera_rays(camera, device=device), expected, 1e-5)
    found = lk.torch.voxels.camera_rays(learned(camera, values))
    assert_close(found, expected, 1e-5)
    pixels = torch.tensor([[0, 0], [6, 4], [9, 2]], device=device)
    some = lk.torch.voxels.camera_rays(camera, pixels)
    assert_close(some, [each[[0, 4, 2], [0, 6, 9]] for each in expected], 1e-5)

    weights, packed = np.random.default_rng(1).normal(size=(2, 9, 13, 3)), np.array(camera.packed)
    (torch.stack(found) * tensor(weights)).sum().backward()
    slopes = [
        np.sum(weights * np.subtract(*(pixel_rays(learned(camera, packed + s)) for s in (d, -d))))
        for d in 1e-5 * np.eye(16)
    ]
    assert_close(values.grad.split(12), np.split(np.array(slopes) / 2e-5, [12]), ROUNDING)


@pytest.mark.parametrize("lens", LENSES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_route_draws_the_same_image(torch, make, leaf, kind, lens):
    grid, camera = make(kind), camera_of(lens)
    expected, values = held(kind).render(camera)[:3], leaf(camera.packed)
    with torch.no_grad():
        frames = grid([camera_of(), camera])
    seen = grid(learned(camera, values))
    by_rays = grid.render_rays(*grid.camera_rays(camera))
    for images in ([each[1] for each in frames[:3]], grid(camera)[:3], seen[:3], by_rays[:3]):
        assert_close(images, expected, ROUNDING)
    gradients = torch.autograd.grad(loss(seen), [values, *grid.parameters()])
    assert all(each.isfinite().all() and each.any() for each in gradients)
    assert gradients[0].all()
    # The two differ in where the world's origin is.
    others = torch.autograd.grad(loss(by_rays), list(grid.parameters()))
    assert_close(gradients[1:], others, ROUNDING)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pixel_without_a_ray_sees_the_plain_color(torch, make, leaf, kind):
    camera, grid = camera_of("folded"), make(kind)
    values = leaf(camera.packed)
    corner = [each[0, 0] for each in grid(learned(camera, values))[:3]]
    assert_allclose(to_numpy(corner[0]), COLOR, rtol=1e-6)
    assert corner[1] == corner[2] == 0
    gradients = torch.autograd.grad(sum(map(torch.sum, corner)), [values, *grid.parameters()])
    assert not any(each.any() for each in gradients)


@pytest.mark.parametrize("output", Rendering._fields)
@pytest.mark.parametrize("kind", KINDS[1:])
def test_gradients_are_those_of_the_kernels(make, tensor, leaf, kind, output):
    source, grid, rays = held(kind), make(kind), flat_rays()
    expected, leaves = source.render_rays(*rays, sparsity=True), [leaf(each) for each in rays]
    found = grid.render_rays(*leaves, sparsity=True)
    assert_close(found, expected, REORDERING)

    incoming = np.float32(np.random.default_rng(2).normal(size=getattr(found, output).shape))
    getattr(found, output).backward(tensor(incoming))
    inputs = dict(grid.named_parameters()) | {"origins": leaves[0], "directions": leaves[1]}
    out = Gradients(**{name: np.zeros(each.shape, np.float32) for name, each in inputs.items()})
    gradient = Rendering(None, None, None)._replace(**{output: incoming})
    lk.voxels.render_rays_backward(source, *rays, expected, gradient, out=out)
    for name, each in inputs.items():
        if getattr(out, name).any():
            assert_close([each.grad], [getattr(out, name)], ROUNDING)
        else:
            assert output != "color"
            assert each.grad is None, name


def test_a_background_learns_alone(torch, make):
    grid = make("framed")
    (expected,) = torch.autograd.grad(loss(grid(camera_of())), grid.background)
    grid.requires_grad_(False).background.requires_grad_()
    loss(grid(camera_of())).backward()
    assert_close([grid.background.grad], [expected], REORDERING)


def test_an_ndc_frame_takes_world_points(make, leaf):
    source, grid = held("forward"), make("forward")
    origins, directions = flat_rays()
    host = origins + 2 * directions
    points = leaf(host)
    found, expected = grid.sample(points), source.sample(host)
    assert_close(found, expected, REORDERING)
    found.density.sum().backward()
    ones = np.ones((len(host), 1), np.float32)
    exact = lk.voxels.sample_backward(source, host, density=ones, to_points=True)
    assert_close([points.grad, grid.density.grad], [exact.points, exact.density], ROUNDING)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_distant_capture_keeps_its_precision(make, kind):
    shift = np.array([4e6, -3e5, 7e4])
    seen = make(kind, shift=shift)(camera_of("radial", shift))
    assert_close(seen[:3], make(kind)(camera_of("radial"))[:3], ROUNDING)


def test_background_variation_adds_to_the_gradient(torch, device, make):
    source, grid = held("unbounded"), make("unbounded")

    def exact(cells, **weights):
        out = Gradients(background=np.zeros_like(source.background.data))
        return lk.voxels.background_variation_backward(source, cells, out=out, **weights).background

    cells = torch.arange(200, device=device)[::3]
    grid.background_variation_backward(cells, color_weight=2)
    grid.background_variation_backward(cells, color_weight=1, density_weight=0.5)
    expected = exact(np.arange(0, 200, 3), color_weight=3, density_weight=0.5)
    assert_close([grid.background.grad], [expected], ROUNDING)
    assert grid.density.grad is None

    grid.zero_grad()
    grid.background_variation_backward(density_weight=1, fraction=1)
    assert_close([grid.background.grad], [exact(np.arange(200), density_weight=1)], ROUNDING)
    grid.requires_grad_(False).zero_grad()
    grid.background_variation_backward(density_weight=1)
    assert grid.background.grad is None


@pytest.mark.parametrize("scale", [1, 30])
def test_rmsprop_updates_only_layers_with_a_gradient(tensor, leaf, scale):
    random = np.random.default_rng(4)
    expected, moments = random.normal(size=(9, 5, 4)), np.zeros((9, 5, 4))
    values, rates = leaf(expected), 0.1 * np.array([1, 1, 1, scale])
    optimizer = lk.torch.voxels.RMSProp([values], lr=0.1, alpha=0.8, density_scale=scale)
    for _ in range(6):
        gradient = random.normal(size=(9, 5, 4)) * (random.random((9, 5, 4)) < 0.3)
        optimizer.step(lambda given=gradient: (values * tensor(given)).sum().backward())
        assert not values.grad.any()
        blended = np.where(moments == 0, gradient**2, 0.8 * moments + 0.2 * gradient**2)
        moments = np.where(gradient.any(axis=2, keepdims=True), blended, moments)
        expected -= rates * gradient / (np.sqrt(moments) + 1e-8)
    assert_close([values, optimizer.state[values]["square_avg"]], [expected, moments], REORDERING)

    stale = values.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_fresh_background_learns_a_panorama(torch, device):
    cameras = orbit((0, 0, 0), 0.5, 6, size=(12, 12), fov_degrees=70)
    grid = lk.torch.VoxelGrid(2, harmonics=1, density=0, device=device).requires_grad_(False)
    grid.add_background(8, 3, density=0.5)
    assert (grid.background.shape, grid.background_links.shape) == ((128, 3, 4), (16, 8))
    assert grid.background.flatten(0, 1).unique(dim=0).tolist() == [[0, 0, 0, 0.5]]
    target = torch.stack([0.5 + 0.4 * grid.camera_rays(each)[1] for each in cameras])
    optimizer, errors = lk.torch.voxels.RMSProp(grid.parameters(), lr=0.05, density_scale=4), []
    for _ in range(60):
        errors.append(loss([grid(cameras).color - target]))
        errors[-1].backward()
        optimizer.step()
    assert errors[-1] < 0.02 * errors[0]


@pytest.mark.parametrize("kind", KINDS[1:])
def test_copies_and_files_lose_nothing(torch, device, make, kind, tmp_path):
    grid, camera = make(kind), camera_of()
    grid.save(tmp_path / "grid.lkv", precision=0)
    loaded = lk.torch.VoxelGrid.load(tmp_path / "grid.lkv", device)
    assert (loaded.options, loaded.background_frame) == (grid.options, grid.background_frame)
    assert_close(loaded(camera)[:3], grid(camera)[:3], REORDERING)
    exported, copied = grid.to_grid(), copy.deepcopy(grid)
    with torch.no_grad():
        for each in grid.parameters():
            each.zero_()
    assert_same(lk.torch.VoxelGrid.from_grid(exported), make(kind))
    assert_same(copied, make(kind))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("before", KINDS)
@pytest.mark.parametrize("after", KINDS)
def test_a_state_replaces_any_kind_of_grid(torch, make, before, after, assign):
    source, grid, file = make(after), make(before, seed=1), io.BytesIO()
    parameter, camera = grid.background, camera_of()
    torch.save(torch.nn.ModuleDict({"field": source}).state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True, map_location=None if assign else "cpu")
    torch.nn.ModuleDict({"field": grid}).load_state_dict(state, assign=assign)
    assert_same(grid, source)
    assert (grid.options, grid.background_frame) == (source.options, source.background_frame)
    gradients = [torch.autograd.grad(loss(g(camera)), [*g.parameters()]) for g in (grid, source)]
    assert_close(*gradients, REORDERING)
    if not assign and parameter is not None and source.background is not None:
        assert grid.background is parameter


def test_states_from_before_frames_and_backgrounds_load(torch, make, leaf):
    grid, source = make("framed"), make("bounded", seed=1)
    settings = [1, 2, 3, 4, 5, 6, 0.4, 0.1, 0.01, 0.2, *COLOR, 1, 1.6, 2.1]
    state = {name: getattr(source, name).detach() for name in ("density", "sh", "links")}
    grid.load_state_dict(state | {"_extra_state": torch.tensor(settings, dtype=torch.float64)})
    assert (grid.center, grid.radius) == ((1, 2, 3), (4, 5, 6))
    assert grid.options == Options(0.4, 0.1, 0.01, 0.2, COLOR, True, (1.6, 2.1))
    assert grid.background is grid.background_links is grid.background_frame is None

    values = leaf([[1]])
    optimizer = lk.torch.voxels.RMSProp([values])
    group = {"lr": 0.5, "alpha": 0.95, "eps": 1e-8, "params": [0]}
    optimizer.load_state_dict({"state": {}, "param_groups": [group]})
    optimizer.step(lambda: values.sum().backward())
    assert values.item() == pytest.approx(0.5)


def test_part_of_a_state_keeps_the_background(make):
    grid = make("framed")
    grid.load_state_dict({"density": grid.density.detach().clone()}, strict=False)
    assert_same(grid, make("framed"))


def test_a_state_with_a_bad_background_changes_nothing(make):
    grid, state = make("bounded"), make("framed", seed=1).state_dict()
    for changes, message in [
        ({"background": state["background"][:3]}, "below the 3 rows"),
        ({"background": state["background"][..., :3]}, "background"),
        ({"background_links": None}, "background_links must be a tensor"),
        ({"_extra_state": make("forward").get_extra_state()}, "NDC"),
        ({"_extra_state": state["_extra_state"][:28]}, "16 or 40 numbers"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            grid.load_state_dict(state | changes)
        assert_same(grid, make("bounded"))


@pytest.mark.parametrize(
    ("kind", "operation", "keywords"),
    [
        ("forward", "prune", {"threshold": 1}),
        ("framed", "prune", {"threshold": 1}),
        ("unbounded", "resample", {"shape": 7, "threshold": 0.5, "radius": 0.5}),
        ("framed", "resample_background", {"threshold": 2.2}),
        ("unbounded", "resample_background", {"resolution": 8}),
    ],
)
def test_resampling_gives_a_module_that_shares_nothing(torch, make, kind, operation, keywords):
    grid = make(kind).eval().requires_grad_(False)
    grid.sh.requires_grad_()
    found = getattr(grid, operation)(**keywords)
    expected = getattr(lk.voxels, operation)(held(kind), **keywords)
    assert_close(found(camera_of())[:3], expected.render(camera_of())[:3], ROUNDING)
    assert found.background_frame == (expected.background and expected.background.frame)
    assert [name for name, each in found.named_parameters() if each.requires_grad] == ["sh"]
    assert not found.training
    with torch.no_grad():
        for each in (*found.parameters(), *found.buffers()):
            each.zero_()
    assert_same(grid, make(kind))


def test_mistakes_are_named(make, leaf):
    grid, rmsprop = make("bounded"), lk.torch.voxels.RMSProp
    for error, message, call in [
        (ValueError, "resolution must be from 1 to 8192", lambda: grid.add_background(0)),
        (ValueError, "layers must be from 2 to 1024", lambda: grid.add_background(4, 1)),
        (ValueError, r"2\^31", lambda: grid.add_background(8192, 16)),
        (ValueError, "density must be finite", lambda: grid.add_background(4, density=np.nan)),
        (TypeError, "frame must be a Frame", lambda: grid.add_background(4, frame=np.eye(4))),
        (ValueError, "NDC", lambda: make("forward").add_background(4)),
        (ValueError, "no background", lambda: grid.background_variation_backward()),
        (ValueError, "background", lambda: grid.resample_background()),
        (TypeError, "cells must be", lambda: make("framed").background_variation_backward([1])),
        (ValueError, "density_scale", lambda: rmsprop(grid.parameters(), density_scale=-1)),
        (ValueError, r"\[rows, layers, 4\]", lambda: rmsprop([leaf(np.ones((2, 2, 3)))])),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert grid.background is None


@pytest.mark.parametrize("kind", ["framed", "forward"])
def test_operators_pass_opcheck(torch, make, leaf, kind, request):
    def check(operator, *arguments):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}

    # opcheck compares two backward passes more closely than unordered atomic sums agree.
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    operators, grid, cameras = torch.ops.lightkiln, make(kind), [camera_of("radial")]
    settings, rays = grid.get_extra_state().tolist(), [leaf(each[::6]) for each in flat_rays()]
    field = [grid.links, grid.density, grid.sh, grid.occupancy, settings]
    field += [grid.background_links, grid.background]
    check(operators.voxels_render_rays, *field, True, *rays, True)

    grid.requires_grad_(False)
    rays = [each.detach() for each in rays]
    seen, wanted = operators.voxels_render_rays(*field, False, *rays, True), [True] * 3
    backward = operators.voxels_render_rays_backward
    check(backward, *field, False, *rays, seen[:3], *seen, *wanted, kind == "framed")
    views = lk.torch.rays.host_cameras(cameras), lk.torch.rays.host_lenses(cameras)
    check(operators.voxels_render, *field, *views, [False], *SIZE)
    check(operators.undistort, leaf(flat_rays()[1][:, :2].T), views[1][0])


@pytest.mark.parametrize(
    ("kind", "lens", "backend"),
    [("framed", "folded", "inductor"), ("forward", "fisheye", "aot_eager")],
)
def test_it_compiles_to_one_graph(torch, make, leaf, kind, lens, backend):
    torch.compiler.reset()
    grid, distortion = make(kind), LENSES[lens]

    def results(values):
        camera = Camera(values[:12].view(3, 4), *values[12:], *SIZE, distortion=distortion)
        origins, directions = grid.camera_rays(camera)
        seen = grid.render_rays(origins, directions, step_size=0.8)
        return *grid(camera, background=0.5)[:3], *seen[:3], *grid.sample(origins + directions)

    values = leaf(camera_of().packed)
    found, expected = (
        torch.compile(results, fullgraph=True, backend=backend)(values),
        results(values),
    )
    assert_close(found, expected, ROUNDING)
    inputs = [values, *grid.parameters()]
    gradients = [torch.autograd.grad(loss(each), inputs) for each in (found, expected)]
    assert_close(*gradients, 10 * ROUNDING)  # A camera's gradient cancels more.


@pytest.mark.parametrize("learning", [False, True], ids=["frames", "rays"])
def test_new_lenses_are_not_compiled_one_by_one(torch, make, learning):
    torch.compiler.reset()
    grid = make("framed").requires_grad_(learning)
    compiled = torch.compile(grid, fullgraph=True, backend="aot_eager")
    for index in range(4):
        camera = replace(camera_of(), distortion=Distortion(0.1 + 0.02 * index, p1=0.01))
        with torch.compiler.set_stance("default" if index < 2 else "fail_on_recompile"):
            found = compiled(camera)
        assert_close(found[:3], grid(camera)[:3], ROUNDING)


def test_one_compiled_function_serves_grids_of_other_frames(torch, make):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda grid, camera: grid(camera, near_clip=0.1), fullgraph=True, backend="aot_eager"
    )
    for kind, shift in [("forward", 0), ("forward", 2.5), ("framed", 0), ("framed", 1.5)]:
        grid, camera = make(kind, shift=shift), camera_of(shift=shift)
        assert_close(compiled(grid, camera)[:3], grid(camera, near_clip=0.1)[:3], ROUNDING)
