from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lightkiln as lk
from lightkiln.bench.results import relative_error
from lightkiln.bench.sphere_accuracy import FAR, NEAR, Case
from lightkiln.camera import Camera, orbit
from lightkiln.reference import spheres as reference
from lightkiln.tensors import to_numpy
from lightkiln.testing.spheres import RIM, as_view

CASE = Case(60, (33, 19), (0.05, 0.5), 0.1)
OUTPUTS = ("color", "depth", "alpha")
INTRINSICS = ("fx", "fy", "cx", "cy")
ROUNDING = 2e-3  # the kernels' own bound on a gradient's distance from float64
REORDERING = 1e-4  # the same float32 terms, of both signs, summed in another order


@pytest.fixture
def leaf(torch, device):
    return lambda value: torch.tensor(
        np.array(value, np.float32), device=device, requires_grad=True
    )


def render(spheres, camera, **options):
    centers, radii, features, opacity, background = spheres
    return lk.torch.spheres.render(
        centers, radii, features, camera, CASE.gamma, NEAR, FAR, opacity, background, **options
    )


def loss(images):
    return sum(image.square().sum() for image in images[:3])


def assert_close(found, expected, tolerance):
    for index, (tensor, truth) in enumerate(zip(found, expected, strict=True)):
        assert tuple(tensor.shape) == np.shape(truth), index
        assert relative_error(to_numpy(tensor), to_numpy(truth)) < tolerance, index


def exact_gradients(host, camera, outputs):
    """Random gradients for the outputs, zero beside rims, and what the reference makes of them."""
    spheres, view = reference.Spheres(*host), as_view(camera, CASE.gamma, NEAR, FAR)
    image, random = reference.render(spheres, view), np.random.default_rng(1)
    incoming = {
        name: (random.normal(size=getattr(image, name).shape).T * (image.margin > RIM).T).T
        for name in outputs
    }
    return incoming, reference.backward(spheres, view, **incoming)


def backpropagate(images, incoming):
    pairs = ((getattr(images, name), gradient) for name, gradient in incoming.items())
    sum((image * image.new_tensor(gradient)).sum() for image, gradient in pairs).backward()


def gradient_of(tensor):
    return tensor.new_zeros(tensor.shape) if tensor.grad is None else tensor.grad


@pytest.mark.parametrize("orthographic", [False, True])
@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("learned", ["spheres", "4x4", "3x4", "intrinsics", "4x4 intrinsics"])
def test_gradients_match_reference(leaf, learned, output, orthographic):
    host, camera = CASE.spheres(), replace(CASE, orthographic=orthographic).camera()
    if orthographic:
        host = host._replace(background=host.background[0, 0])
    incoming, exact = exact_gradients(host, camera, [output])
    spheres, parts = [leaf(array) for array in host], {}
    expected = [getattr(exact, name) for name in host._fields]
    if "x4" in learned:
        rows = int(learned[0])
        parts["camera_to_world"] = leaf(camera.camera_to_world[:rows])
        expected.append(exact.camera_to_world[:rows])
    if "intrinsics" in learned:
        parts |= {name: leaf(getattr(camera, name)) for name in INTRINSICS}
        expected.extend(exact.intrinsics)
    backpropagate(render(spheres, replace(camera, **parts)), incoming)
    assert_close(map(gradient_of, (*spheres, *parts.values())), expected, ROUNDING)


@pytest.mark.parametrize("orthographic", [False, True])
def test_gradients_of_opaque_spheres_of_every_size(leaf, orthographic):
    """With only a colour's gradient and no opacity, the GPU takes its leanest kernels."""
    case = Case(40, (200, 141), (0.004, 1.2), orthographic=orthographic)
    host, camera = case.spheres()._replace(opacity=None, background=None), case.camera()
    incoming, exact = exact_gradients(host, camera, ["color"])
    tensors = [leaf(array) for array in (*host[:3], camera.camera_to_world)]
    posed = replace(camera, camera_to_world=tensors[3])
    backpropagate(render((*tensors[:3], None, None), posed), incoming)
    expected = (exact.centers, exact.radii, exact.features, exact.camera_to_world)
    assert_close([tensor.grad for tensor in tensors], expected, ROUNDING)


@pytest.mark.parametrize("per_view", [False, True])
@pytest.mark.parametrize(("views", "rows"), [(1, 4), (3, 3), (34, 4)])
def test_gradients_of_a_batch(leaf, views, rows, per_view):
    host, cameras = replace(CASE, count=12).spheres(), orbit((0, 0, 0), 3.5, views, size=CASE.size)
    incoming, exact = zip(*(exact_gradients(host, view, OUTPUTS) for view in cameras), strict=True)
    spheres = [leaf([array] * views if per_view else array) for array in host]
    poses = leaf([camera.camera_to_world[:rows] for camera in cameras])
    posed = [replace(c, camera_to_world=pose) for c, pose in zip(cameras, poses, strict=True)]
    stacked = {name: np.stack([one[name] for one in incoming]) for name in OUTPUTS}
    backpropagate(render(spheres, posed), stacked)
    expected = [np.stack([getattr(one, name) for one in exact]) for name in host._fields]
    expected = [gradient if per_view else gradient.sum(0) for gradient in expected]
    expected.append(np.stack([one.camera_to_world[:rows] for one in exact]))
    assert_close([tensor.grad for tensor in (*spheres, poses)], expected, ROUNDING)


def test_gradients_match_finite_differences(torch, leaf):
    # Both spheres cover the whole image, so no step changes the hits.
    spheres = [[0.3, 0.2, 3], [-0.4, -0.3, 3.2]], [1.5, 1.7], [[1, 0], [0.2, 0.7]], [0.3, 0.35]
    inputs = [leaf(value) for value in (*spheres, [0.9, 0.4], np.eye(4)[:3], 30)]

    def images(*inputs):
        return render(inputs[:5], Camera(*inputs[5:], 28, 2.2, 1.4, 4, 3), deterministic=True)[:3]

    # Outputs round by about 1e-6, which the step of 2e-3 turns into 5e-4.
    with pytest.warns(UserWarning, match="double precision"):
        assert torch.autograd.gradcheck(images, inputs, eps=2e-3, atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("rows", [3, 4])
@pytest.mark.parametrize(("count", "shift"), [(0, 0), (5, 100), (5, np.nan)])
def test_nothing_visible_gives_zero_gradients(leaf, count, shift, rows, deterministic):
    host = replace(CASE, count=count).spheres()
    spheres = [leaf(array) for array in host._replace(centers=host.centers + shift)]
    pose = leaf(CASE.camera().camera_to_world[:rows])
    camera = replace(CASE.camera(), camera_to_world=pose)
    sum(i.sum() for i in render(spheres, camera, deterministic=deterministic)[:3]).backward()
    for tensor in (*spheres[:4], pose):
        assert_array_equal(to_numpy(tensor.grad), np.zeros(tensor.shape))
    assert_array_equal(to_numpy(spheres[4].grad), 1)


def test_deterministic_gradients_repeat_bit_for_bit(torch, leaf):
    case = Case(1500, (160, 120), (0.003, 0.3))
    host, cameras = case.spheres(), orbit((0, 0, 0), 3.5, 3, size=case.size)
    host.centers[0], host.radii[0], host.opacity[0] = 0, 2.5, 0.5
    spheres, poses = [leaf(array) for array in host], [leaf(c.camera_to_world) for c in cameras]
    posed = [replace(c, camera_to_world=pose) for c, pose in zip(cameras, poses, strict=True)]

    def gradients():
        images = render(spheres, posed, deterministic=True, count_hits=True)
        assert images.hits.all()
        return torch.autograd.grad(loss(images), spheres + poses)

    first = gradients()
    assert all(gradient.any() for gradient in first)
    for _ in range(3):
        assert all(map(torch.equal, gradients(), first))


@pytest.mark.parametrize("full", [False, True], ids=["least", "everything"])
def test_operators_pass_opcheck(torch, leaf, full):
    spheres, views = [leaf(array) for array in CASE.spheres()], 2 if full else 1
    assert render(spheres, CASE.camera()).alpha.any()  # also registers the operators
    cameras = leaf([CASE.camera().packed] * views)
    if not full:
        spheres[3:], cameras = (None, None), cameras.detach().cpu()
    settings = [*CASE.size, 0, 0, 2 if full else 0], [CASE.gamma, NEAR, FAR, 1e-6, 0.0]
    forward = (*spheres, cameras, *settings, full, full, True)
    operators = torch.ops.lightkiln
    assert set(torch.library.opcheck(operators.spheres_render, forward).values()) == {"SUCCESS"}

    *images, _, _, _, trace = (tensor.detach() for tensor in operators.spheres_render(*forward))
    incoming = [torch.ones_like(i) if full or i is images[0] else None for i in images]
    constants = [None if tensor is None else tensor.detach() for tensor in spheres[:4]]
    backward = (*constants, [*images, trace], *incoming, views, *settings, full, True)
    results = torch.library.opcheck(operators.spheres_render_backward, backward)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("posed", [False, True], ids=["host camera", "tensor pose"])
def test_it_compiles_to_one_graph(torch, leaf, posed):
    torch.compiler.reset()
    spheres, draw = [leaf(array) for array in CASE.spheres()], lk.torch.spheres.render

    def images(spheres, view):
        camera = Camera(view, 36.0, 32.0, 14.5, 10.5, *CASE.size) if posed else view
        return draw(*spheres[:3], camera, CASE.gamma, NEAR, FAR, *spheres[3:])[:3]

    compiled = torch.compile(images, fullgraph=True)
    for camera in orbit((0, 0, 0), 3.5, 2, size=CASE.size):
        view = leaf(camera.camera_to_world) if posed else camera
        inputs = [*spheres, view] if posed else spheres
        found, expected = compiled(spheres, view), images(spheres, view)
        assert all(map(torch.equal, found, expected))
        gradients = [torch.autograd.grad(loss(result), inputs) for result in (found, expected)]
        assert_close(*gradients, REORDERING)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_trace_without_gradients_still_draws(torch, device):
    spheres = [torch.tensor(array, device=device) for array in CASE.spheres()]

    def color(centers):
        return render((centers, *spheres[1:]), CASE.camera()).color

    with pytest.warns(torch.jit.TracerWarning):  # of the sizes, which become constants
        traced = torch.jit.trace(color, spheres[0], check_trace=False)
    assert torch.equal(traced(-spheres[0]), color(-spheres[0]))


def test_a_graph_made_from_real_tensors_still_draws(torch, device):
    from torch.fx.experimental.proxy_tensor import make_fx

    spheres = [torch.tensor(array, device=device) for array in CASE.spheres()]

    def color(centers):
        return render((centers, *spheres[1:]), CASE.camera()).color

    assert torch.equal(make_fx(color)(spheres[0])(-spheres[0]), color(-spheres[0]))


@pytest.mark.parametrize("views", [1, 2])
def test_new_cameras_are_not_compiled_one_by_one(torch, leaf, views):
    torch.compiler.reset()
    spheres = [leaf(array) for array in CASE.spheres()]
    compiled = torch.compile(render, fullgraph=True, backend="aot_eager")
    # The first call takes the camera's numbers for constants, and the second makes them inputs.
    for index in range(5):
        eyes = [(2.3 - 0.3 * index, 1.4 + 0.1 * index, at + 0.2 * index + 1) for at in range(views)]
        cameras = [
            Camera.look_at(eye, (0, 0.1, 0), size=CASE.size, fov_degrees=50 + index) for eye in eyes
        ]
        with torch.compiler.set_stance("default" if index < 2 else "fail_on_recompile"):
            found = compiled(spheres, cameras)
        assert all(map(torch.equal, found[:3], render(spheres, cameras)[:3]))


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("rows", [0, 3, 4], ids=["host camera", "3x4", "4x4"])
def test_a_cuda_graph_replays_forward_and_backward(torch, leaf, rows, deterministic):
    def values(seed):
        pose = orbit((0, 0, 0), 3.5, 2, size=CASE.size)[seed].camera_to_world[:rows]
        return [leaf(array) for array in (*replace(CASE, seed=seed).spheres(), pose) if array.size]

    def step(inputs):
        camera = replace(host, camera_to_world=inputs[5]) if rows else host
        images = render(inputs[:5], camera, deterministic=deterministic)
        return images.color.detach(), *torch.autograd.grad(loss(images), inputs)

    host, inputs, changed = CASE.camera(), values(0), values(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        step(values(0))
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(inputs)
    graph.replay()
    with torch.no_grad():
        for tensor, value in zip(inputs, changed, strict=True):
            tensor.copy_(value)
    graph.replay()
    assert_close(replayed, step(changed), REORDERING)
