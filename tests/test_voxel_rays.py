"""Images, rays and the rays' gradients."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from deviations import failures
from lightkiln import Camera, voxels
from lightkiln.bench import voxel_accuracy as accuracy
from lightkiln.bench.placement import uploader
from lightkiln.bench.results import relative_error
from lightkiln.bench.voxel_accuracy import largest_error
from lightkiln.bench.voxel_cases import CASES, ISLANDS, PLAIN, Case
from lightkiln.reference import voxels as reference
from lightkiln.testing.voxels import VALUE_TOLERANCE, as_reference, as_view

BACKGROUND = np.float32(PLAIN.options.background)
# Voxels are a quarter across, so rays along the axes meet no rounding, and every tie is exact.
EXACT = Case("exact", shape=(8, 12, 16), center=(0.5, 0, -1), radius=(1, 1.5, 2))


def assert_rendering(found, expected, tolerance=VALUE_TOLERANCE):
    for name in ("color", "depth", "alpha"):
        result = getattr(found, name)
        assert largest_error(result, getattr(expected, name).reshape(result.shape)) <= tolerance


@pytest.mark.parametrize("case", CASES, ids=str)
def test_images_match_reference(put, case):
    assert failures(accuracy.images(case, put)) == []


@pytest.mark.parametrize("case", CASES, ids=str)
def test_rays_and_their_gradients_match_reference(put, case):
    assert failures(accuracy.rays(case, put)) == []


@pytest.mark.parametrize("loss", accuracy.LOSSES)
def test_each_loss_alone(put, loss):
    assert failures(accuracy.rays(PLAIN, put, losses=(loss,))) == []


@pytest.mark.parametrize("step", [0.1, 0.7, 3])
def test_skipping_omits_only_empty_samples(put, step):
    case = replace(ISLANDS, harmonics=1).with_options(step_size=step)
    assert reference.distance_codes(case.arrays()[0]).min() < -20
    assert failures(accuracy.rays(case, put, losses=("color",))) == []


def test_a_wrong_kernel_fails_the_comparison(monkeypatch):
    monkeypatch.setattr(
        accuracy, "as_reference", lambda o: replace(as_reference(o), step_size=0.49)
    )
    put = uploader("cpu")
    failed = failures([*accuracy.images(PLAIN, put), *accuracy.rays(PLAIN, put)])
    kernels = {row.kernel.removeprefix("voxels.") for row in failed}
    assert kernels >= {"render", "render_rays", "render_rays_backward"}


def rays_along_axes(case, distance):
    """Both ways along each axis: on voxels' centres and faces, on the box's, and beside it."""
    origins, directions = [], []
    for axis, sign, a, b in product(range(3), (-1, 1), *[(-1.125, -1, -0.25, 0.375, 1)] * 2):
        across = np.roll([0, a, b], axis) * case.radius
        origins.append(case.center + across - sign * distance * np.eye(3)[axis])
        directions.append(2 * sign * np.eye(3)[axis])
    return np.float32(origins), np.float32(directions)


@pytest.mark.parametrize(
    ("case", "distance"),
    [
        (EXACT, 4),
        (EXACT, 0.125),
        (EXACT, 65536),
        (EXACT.with_options(last_sample_opaque=True), 4),
        (replace(EXACT, shape=(32, 48, 64), fill="islands", density=(1, 9)), 4),
    ],
    ids=["outside", "inside", "far", "opaque", "islands"],
)
def test_rays_along_the_axes_break_ties_as_the_reference_does(put, case, distance):
    grid, twin, options = case.grid(put), case.twin(), as_reference(case.options)
    rays = rays_along_axes(case, distance)
    found = grid.render_rays(*map(put, rays))
    expected = reference.render_rays(twin, *rays, options)
    assert 0.1 < (expected.alpha > 0).mean() < 0.7
    assert_rendering(found, expected)

    target = np.zeros_like(rays[0])
    gradients = voxels.render_rays_backward(
        grid, *map(put, rays), found, target=put(target), to_rays=True
    )
    exact = reference.loss_gradients(twin, *rays, target, options)
    assert_array_equal(gradients.touched.numpy(), exact.touched)
    for name in ("density", "sh", "origins", "directions"):
        error = relative_error(getattr(gradients, name).numpy(), getattr(exact, name))
        assert error <= VALUE_TOLERANCE, name


def test_an_orthographic_view_along_an_axis_ends_at_the_box(put):
    pose = [[1, 0, 0, 0.5], [0, 1, 0, 0], [0, 0, 1, -8]]
    camera = Camera(pose, 8, 4, 10.5, 8.5, 21, 17, orthographic=True)
    rays = reference.camera_rays(as_view(camera))
    expected = reference.render_rays(EXACT.twin(), *rays, as_reference(EXACT.options))
    found = EXACT.grid(put).render(camera)
    assert found.color.shape == (17, 21, 3)
    assert_rendering(found, expected)
    assert np.flatnonzero(found.alpha.numpy().any(axis=0)).tolist() == list(range(2, 19))


def test_a_far_eye_loses_only_the_precision_of_its_rays(put):
    """The border is empty, so nothing jumps where a ray leaves."""
    links, density, sh = PLAIN.arrays()
    arrays = (np.pad(links[1:-1, 1:-1, 1:-1], 1, constant_values=-1), density, sh)
    camera = Camera.look_at((700, -500, 400), (0, 0, 0), size=(16, 16), fov_degrees=0.15)
    rays = reference.camera_rays(as_view(camera))
    expected = reference.render_rays(reference.Grid(*arrays), *rays)
    assert (expected.alpha > 0.2).mean() > 0.3
    # The eye is 6,000 voxels away, where float32's numbers are 5e-4 apart.
    assert_rendering(voxels.Grid(*map(put, arrays)).render(camera), expected, 5e-3)


def test_what_is_not_a_ray_sees_the_background_and_moves_nothing(put):
    nan, inf, inside, ahead = np.nan, np.inf, (0, 0, 0), (0.1, 0.2, 1)
    pairs = [
        *((origin, ahead) for origin in [(nan, 0, 0), (0, inf, 0), (0, 0, -inf), (3e38, 0, 0)]),
        *((inside, direction) for direction in [(0, 0, 0), (0, nan, 1), (inf, 0, 0), (inf,) * 3]),
        ((0, 0, 3), ahead),
    ]
    grid = replace(PLAIN, fill="full", density=(1, 2)).grid(put)
    rays = [put(np.float32(vectors)) for vectors in zip(*pairs, strict=True)]
    found = grid.render_rays(*rays, sparsity=True)
    assert_array_equal(found.color.numpy(), [BACKGROUND] * len(pairs))
    assert not any(tensor.numpy().any() for tensor in found[1:])
    ones = voxels.Rendering._make(put(np.ones(tensor.shape, np.float32)) for tensor in found)
    gradients = voxels.render_rays_backward(grid, *rays, found, ones, beta=1, to_rays=True)
    assert not any(tensor.numpy().any() for tensor in gradients[:5])


@pytest.mark.parametrize("power", [-100, -50, 50, 100])
def test_a_direction_may_have_any_length(put, power):
    """A power of two changes no digit of it."""
    grid, (origins, directions) = PLAIN.grid(put), PLAIN.rays()
    expected = grid.render_rays(put(origins), put(directions))
    found = grid.render_rays(put(origins), put(np.ldexp(directions, power)))
    assert largest_error(found.color, expected.color.numpy()) <= VALUE_TOLERANCE


@pytest.mark.parametrize("rows", [0, 5])
def test_an_empty_grid_shows_its_background(put, rows):
    links = put(np.full((40, 9, 21), -1, np.int32))
    tables = (put(np.ones((rows, width), np.float32)) for width in (1, 27))
    grid, rays = voxels.Grid(links, *tables, options=PLAIN.options), [*map(put, PLAIN.rays())]
    seen = grid.render_rays(*rays)
    for found in (seen, grid.render(PLAIN.cameras())):
        assert (found.color.numpy() == BACKGROUND).all()
        assert not found.alpha.numpy().any()
    gradients = voxels.render_rays_backward(grid, *rays, seen, target=rays[0], to_rays=True)
    assert not any(tensor.numpy().any() for tensor in gradients[:5])


@pytest.mark.parametrize("count", [0, 1, 63, 65, 129])
def test_a_ray_does_not_depend_on_how_many_there_are(put, count):
    grid, color = PLAIN.grid(put), np.ones((160, 3), np.float32)

    def run(count):
        *rays, incoming = (put(array[:count]) for array in (*PLAIN.rays(), color))
        found = grid.render_rays(*rays)
        gradient = voxels.Rendering(incoming, None, None)
        moved = voxels.render_rays_backward(grid, *rays, found, gradient, to_rays=True)
        return [tensor.numpy() for tensor in (*found[:3], moved.origins, moved.directions)]

    for few, many in zip(run(count), run(160), strict=True):
        assert_array_equal(few, many[:count], strict=True)


@pytest.mark.parametrize("harmonics", [1, 4, 9])
def test_deterministic_gradients_repeat_their_bits(put, harmonics):
    """Many rays meet in three rows, where any other order would round differently."""
    case = Case("crowded", harmonics, rows=3, density=(0.5, 4))
    grid, rays = case.grid(put), [*map(put, case.rays(1500))]
    found = grid.render_rays(*rays)

    def run():
        gradients = voxels.render_rays_backward(
            grid, *rays, found, target=rays[0], to_rays=True, deterministic=True
        )
        return [tensor.numpy().tobytes() for tensor in gradients[:5]]

    assert run() == run() == run()
    assert failures(accuracy.rays(case, put, deterministic=True)) == []


@pytest.mark.parametrize("name", ["density", "sh"])
def test_the_backward_pass_adds_to_just_the_tensors_that_it_is_given(put, name):
    grid, rays = PLAIN.grid(put), [*map(put, PLAIN.rays())]
    arguments = (grid, *rays, grid.render_rays(*rays))
    once = getattr(voxels.render_rays_backward(*arguments, target=rays[0]), name).numpy()
    out = voxels.Gradients(**{name: put(once)})
    assert voxels.render_rays_backward(*arguments, target=rays[0], out=out) is out
    # The same terms, in another order.
    assert relative_error(getattr(out, name).numpy(), 2 * once) < 1e-5


def test_keywords_change_the_options_for_one_call(put):
    grid, rays, camera = PLAIN.grid(put), [*map(put, PLAIN.rays())], PLAIN.cameras()[0]
    changes = {"step_size": 0.7, "near_clip": 0.3, "background": 0.25, "stop_threshold": 0.3}

    def run(grid, **keywords):
        found = grid.render_rays(*rays, **keywords)
        gradients = voxels.render_rays_backward(
            grid, *rays, found, target=rays[0], deterministic=True, **keywords
        )
        tensors = (found.color, gradients.density, grid.render(camera, **keywords).color)
        return [tensor.numpy().tobytes() for tensor in tensors]

    before, changed = run(grid), run(grid, **changes)
    assert changed == run(grid.with_options(**changes))
    assert not set(changed) & set(before)
    assert run(grid) == before
