"""Grids in NDC that answer in the world's coordinates, and cameras whose lenses distort."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from deviations import failures
from lightkiln import Camera, Distortion, voxels
from lightkiln.bench import voxel_accuracy as accuracy
from lightkiln.bench.placement import uploader
from lightkiln.bench.voxel_accuracy import largest_error
from lightkiln.bench.voxel_cases import FORWARD, FRAME_CASES, LENS_CASES, PLAIN, SKEWED, SURROUNDED
from lightkiln.projection import rays_through
from lightkiln.reference import voxels as reference
from lightkiln.tensors import to_numpy
from lightkiln.testing.voxel_margins import clear_rays
from lightkiln.testing.voxels import VALUE_TOLERANCE, as_frame, as_reference, as_view

BEHIND = np.float32(PLAIN.options.background)
UNMOVED = voxels.Frame((0, 0, 0), np.eye(3))
# It stops every ray at its first sample.
SOLID = replace(FORWARD, fill="full", density=(1e4, 2e4))


def pull_on_everything(put, grid, rays):
    """The rendering, and the gradients of the sum of its results."""
    rays = [put(np.float32(vectors)) for vectors in rays]
    seen = grid.render_rays(*rays, sparsity=True)
    ones = voxels.Rendering(*(put(np.ones(tensor.shape, np.float32)) for tensor in seen[:4]))
    return seen, voxels.render_rays_backward(grid, *rays, seen, ones, beta=1, to_rays=True)


@pytest.mark.parametrize("case", FRAME_CASES + LENS_CASES, ids=str)
def test_images_match_reference(put, case):
    assert failures(accuracy.images(case, put)) == []


@pytest.mark.parametrize("case", FRAME_CASES, ids=str)
def test_rays_and_their_gradients_match_reference(put, case):
    assert failures(accuracy.rays(case, put)) == []


@pytest.mark.parametrize("loss", accuracy.LOSSES)
def test_each_loss_alone(put, loss):
    assert failures(accuracy.rays(FORWARD, put, losses=(loss,))) == []


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("case", FRAME_CASES[:2], ids=str)
def test_points_and_their_gradients_match_reference(put, case, deterministic):
    assert failures(accuracy.sampling(case, put, deterministic)) == []


@pytest.mark.parametrize("case", [FORWARD, LENS_CASES[0]], ids=str)
def test_pruning_by_weight_sees_what_the_cameras_do(put, case):
    assert failures(accuracy.resampling(case, put, by_weight=True, dilations=0)) == []


@pytest.mark.parametrize("case", LENS_CASES[:2], ids=str)
def test_weights_through_a_lens_match_reference(put, case):
    assert failures(accuracy.weights(case, put)) == []


def test_every_instruction_set(every_instruction_set):
    put, case = uploader("cpu"), replace(FORWARD, distortion=LENS_CASES[0].distortion)
    assert failures([*accuracy.images(case, put), *accuracy.rays(case, put)]) == []


def test_depth_is_the_world_distance_to_the_surface(put):
    """The box starts at z = 1/2, which is 4 in the frame."""
    case = replace(SOLID, center=(0, 0, 0.75), radius=(9, 9, 0.25)).with_options(near_clip=0.4)
    origins, directions = case.rays()
    seen = case.grid(put).render_rays(put(origins), put(directions))
    depth, hit = to_numpy(seen.depth), to_numpy(seen.alpha) == 1
    assert_array_equal(hit, as_frame(SKEWED).vectors(directions)[:, 2] > 0)
    ends = origins + directions * (depth / np.linalg.norm(directions, axis=1))[:, None]
    assert_allclose(as_frame(SKEWED).points(ends)[hit, 2], 4, rtol=VALUE_TOLERANCE)
    assert not depth[~hit].any()


def test_depth_stops_short_of_infinity(put):
    case = replace(SOLID, center=(0, 0, 2.5)).with_options(ndc_frame=UNMOVED)
    seen, found = pull_on_everything(put, case.grid(put), ([[0, 0, 0]], [[0, 0, 1]]))
    # In float32, 1 - 0.9999 is good to 2e-4.
    assert_allclose(to_numpy(seen.depth), 1e4, rtol=1e-3)
    assert all(np.isfinite(to_numpy(tensor)).all() for tensor in found[:5])


def test_what_does_not_move_ahead_sees_the_background_and_moves_nothing(put):
    nan, inf, inside, ahead = np.nan, np.inf, (0, 0, 2), (0.1, 0.2, 1)
    directions = [(0, 0, 0), (0, nan, 1), (inf, 0, 1), (0, 0, inf), (0, 0, -1), (1, 0, 0)]
    pairs = [
        *((origin, ahead) for origin in [(nan, 0, 0), (0, inf, 0), (0, 0, -inf)]),
        *((inside, direction) for direction in directions),
        # These cross the near plane far to one side.
        *(((0, 0, 0), direction) for direction in [(1, 0, 1e-3), (1, 0, 1e-20), (0, 1, 1e-37)]),
    ]
    case = replace(FORWARD, fill="full", density=(1, 2)).with_options(ndc_frame=UNMOVED)
    seen, found = pull_on_everything(put, case.grid(put), zip(*pairs, strict=True))
    assert_array_equal(to_numpy(seen.color), [BEHIND] * len(pairs))
    assert not any(to_numpy(tensor).any() for tensor in (*seen[1:4], *found[:5]))


def test_extreme_rays_and_faint_fog_give_finite_answers(put):
    origins = [(0, 0, 1e6), (0, 0, 1e30), (0, 0, -1e6), (0, 0, 2), (0, 0, 2), (3e38, 0, 0)]
    directions = [(0, 0, 1), (0.1, 0, 1), (0, 0, 1), (1, 0, 1e-6), (0, 1, 1e-25), (0, 0, 1)]
    for density in (1, 2), (2e-8, 1e-7):
        case = replace(FORWARD, fill="full", density=density).with_options(ndc_frame=UNMOVED)
        seen, found = pull_on_everything(put, case.grid(put), (origins, directions))
        assert all(np.isfinite(to_numpy(tensor)).all() for tensor in seen[:4])
        assert to_numpy(seen.depth).min() >= 0
        assert not any(np.isnan(to_numpy(tensor)).any() for tensor in found[:5])


@pytest.mark.parametrize("power", [-100, 100])
def test_a_direction_may_have_any_length(put, power):
    grid, (origins, directions) = FORWARD.grid(put), FORWARD.rays()
    expected = grid.render_rays(put(origins), put(directions))
    found = grid.render_rays(put(origins), put(np.ldexp(directions, power)))
    for result, exact in zip(found[:3], expected[:3], strict=True):
        assert largest_error(result, to_numpy(exact)) <= VALUE_TOLERANCE


def test_points_on_and_behind_the_frames_camera_take_the_nearest_face(put):
    case = replace(FORWARD, fill="full").with_options(ndc_frame=UNMOVED)
    points = np.float32([(0, 0, 0), (0, 0, -3), (1e-7, -2e-7, -1), (5, -5, 0), (0.1, 0.2, 1e30)])
    grid = case.grid(put)
    found, expected = grid.sample(put(points)), reference.sample(case.twin(), points)
    assert max(map(largest_error, found, expected)) <= VALUE_TOLERANCE
    ones = put(np.ones((len(points), 1), np.float32))
    slopes = to_numpy(
        voxels.sample_backward(grid, put(points), density=ones, to_points=True).points
    )
    assert np.isfinite(slopes).all()
    assert not slopes[:4, 2].any()


@pytest.mark.parametrize("case", LENS_CASES[:4], ids=str)
def test_rays_through_pixels_match_reference(case):
    camera = case.cameras()[0]
    centers = np.indices(camera.size[::-1])[::-1].reshape(2, -1).T + 0.5
    expected = reference.camera_rays(as_view(camera))
    assert_allclose(rays_through(camera, centers), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("focal", "distortion", "lost"),
    [(4, Distortion(k1=0.02, fisheye=True), False), (9.3, Distortion(k1=-1 / 3), True)],
    ids=["past-a-hemisphere", "folded"],
)
def test_wide_lenses_see_behind_them_and_nothing_beyond_a_fold(put, focal, distortion, lost):
    pose = SURROUNDED.cameras()[1].camera_to_world
    camera = Camera(pose, focal, focal, 9.5, 6.5, 19, 13, distortion=distortion)
    twin, options = SURROUNDED.twin(), as_reference(SURROUNDED.options)
    rays = reference.camera_rays(as_view(camera))
    assert np.isnan(rays[1]).any() if lost else (rays[1] @ pose[:3, 2]).min() < -0.5
    expected = reference.render_rays(twin, *rays, options).color.reshape(13, 19, 3)
    judged = clear_rays(twin, *rays, options).reshape(13, 19)
    assert judged.mean() > 0.8
    found = SURROUNDED.grid(put).render(camera).color
    # Beside the fold, the inverse magnifies rounding several times.
    assert largest_error(found, expected, judged) <= 5 * VALUE_TOLERANCE
