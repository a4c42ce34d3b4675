"""The spheres beyond a grid: images, rays, gradients, total variation and pruning."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from deviations import assert_same, failures
from lightkiln import voxels
from lightkiln.bench import voxel_accuracy as accuracy
from lightkiln.bench.placement import uploader
from lightkiln.bench.results import relative_error
from lightkiln.bench.voxel_accuracy import largest_error
from lightkiln.bench.voxel_cases import (
    BACKGROUND_CASES,
    FORWARD,
    PLAIN,
    SKEWED,
    SURROUNDED,
    Spheres,
)
from lightkiln.reference import voxels as reference
from lightkiln.tensors import to_numpy
from lightkiln.testing.voxels import VALUE_TOLERANCE, as_reference

BEHIND = np.float32(SURROUNDED.options.background)
OPTIONS = as_reference(SURROUNDED.options)
LINKS, DATA = SURROUNDED.spheres.arrays()
BARE = replace(SURROUNDED, spheres=None)
# Densities and colours are continuous in it, so no ray needs to be left out.
CLOUDED = replace(SURROUNDED, center=(0, 0, 0), spheres=Spheres(filled=1, density=(0.5, 4)))


def grid_with(put, links=LINKS, data=DATA, case=BARE):
    background = voxels.Background(put(links), put(data))
    tensors = map(put, case.arrays())
    return voxels.Grid(*tensors, case.center, case.radius, case.options, background)


def backward(put, grid, rays, **keywords):
    """The rendering, and the gradients of its error against black."""
    black, rays = put(np.zeros_like(rays[0])), [*map(put, rays)]
    seen = grid.render_rays(*rays, sparsity=True)
    found = voxels.render_rays_backward(grid, *rays, seen, target=black, to_rays=True, **keywords)
    return seen, found


@pytest.mark.parametrize("case", BACKGROUND_CASES, ids=str)
def test_images_match_reference(put, case):
    assert failures(accuracy.images(case, put)) == []


@pytest.mark.parametrize("case", BACKGROUND_CASES, ids=str)
def test_rays_and_their_gradients_match_reference(put, case):
    assert failures(accuracy.rays(case, put)) == []


@pytest.mark.parametrize("loss", accuracy.LOSSES)
def test_each_loss_alone(put, loss):
    assert failures(accuracy.rays(SURROUNDED, put, losses=(loss,))) == []


def test_every_instruction_set(every_instruction_set):
    put = uploader("cpu")
    assert failures([*accuracy.images(SURROUNDED, put), *accuracy.rays(SURROUNDED, put)]) == []


@pytest.mark.parametrize("frame", [None, SKEWED], ids=["around-the-box", "framed"])
def test_a_flat_box_and_its_background_survive_a_file(device, tmp_path, frame):
    case = replace(SURROUNDED, radius=(2, 1, 0.01), spheres=Spheres(frame=frame))
    put = uploader(device)
    grid, rays = case.grid(put), [*map(put, case.rays())]
    grid.save(tmp_path / "grid.lkv", precision=0)
    loaded = voxels.load(tmp_path / "grid.lkv", device)
    assert (loaded.box, loaded.background.frame) == (grid.box, frame)
    assert_same(loaded.render_rays(*rays)[:3], grid.render_rays(*rays)[:3])


def test_alpha_and_depth_are_the_grids_alone(put):
    rays = [*map(put, SURROUNDED.rays())]
    found, bare = (case.grid(put).render_rays(*rays) for case in (SURROUNDED, BARE))
    assert largest_error(found.alpha, to_numpy(bare.alpha)) <= 1e-6
    assert largest_error(found.depth, to_numpy(bare.depth)) <= 1e-6
    missed = to_numpy(bare.alpha) == 0
    assert missed.sum() > 20
    assert (to_numpy(found.color)[missed] != BEHIND).any(axis=1).mean() > 0.9


def test_a_ray_that_the_grid_stops_takes_no_samples_beyond_it(put):
    solid = replace(CLOUDED, fill="full", density=(300, 400))
    rays = np.zeros((20, 3), np.float32), solid.rays(20)[1]
    seen, found = backward(put, solid.grid(put), rays, sparsity=1)
    expected = reference.render_rays(replace(solid.twin(), background=None), *rays, OPTIONS)
    assert largest_error(seen.sparsity, expected.sparsity) <= VALUE_TOLERANCE
    assert not to_numpy(found.background).any()


def test_what_is_not_a_ray_sees_no_spheres_and_moves_nothing(put):
    nan, inf, inside, ahead = np.nan, np.inf, (0, 0, 0), (0.1, 0.2, 1)
    pairs = [
        *((origin, ahead) for origin in [(nan, 0, 0), (0, inf, 0), (0, 0, -inf)]),
        *((inside, direction) for direction in [(0, 0, 0), (0, nan, 1), (inf, 0, 0), (inf,) * 3]),
        # These are rays, but pass outside the last sphere.
        *((origin, ahead) for origin in [(50, 0, 0), (0, 1e20, 0), (3e38, 0, 0)]),
    ]
    rays = [np.float32(vectors) for vectors in zip(*pairs, strict=True)]
    seen, found = backward(put, CLOUDED.grid(put), rays, beta=1, sparsity=1)
    assert_array_equal(to_numpy(seen.color), [BEHIND] * len(pairs))
    assert not any(to_numpy(tensor).any() for tensor in seen[1:4])
    assert not any(to_numpy(tensor).any() for tensor in (*found[:5], found.background))


@pytest.mark.parametrize("distance", [3, 30, 1000])
def test_rays_from_outside_the_spheres_see_their_far_sides(put, distance):
    """They miss the box, and half of them point away."""
    random = np.random.default_rng(0)
    toward, side = random.normal(size=(2, 64, 3))
    toward /= np.linalg.norm(toward, axis=1, keepdims=True)
    side = np.cross(toward, side)
    side *= random.uniform(2, 5, (64, 1)) / np.linalg.norm(side, axis=1, keepdims=True)
    rays = np.float32([side - distance * toward, toward * np.resize([1, -1], 64)[:, None]])
    expected = reference.render_rays(CLOUDED.twin(), *rays, OPTIONS)
    assert abs(expected.color - BEHIND).max(axis=1).mean() > 0.05
    found = CLOUDED.grid(put).render_rays(*map(put, rays))
    # The line's place is good to 1e-7 of the distance.
    assert largest_error(found.color, expected.color) <= max(VALUE_TOLERANCE, 1e-6 * distance)


def test_rays_along_the_poles_and_the_seam(put):
    """The grid is empty. Longitude has no slope at a pole, so any finite one will do."""
    case = replace(CLOUDED, density=(-2, -1))
    poles = [(0, 1, 0), (0, -1, 0), (1e-30, 1, 0), (0, -1, -1e-20)]
    seam = [(0, 0, -1), (-0.0, 0, -1), (1e-9, 0.3, -1), (-1e-9, 0.3, -1)]
    rays = np.zeros((8, 3), np.float32), np.float32(poles + seam)
    seen, found = backward(put, case.grid(put), rays)
    assert all(np.isfinite(to_numpy(t)).all() for t in (*found[3:5], found.background, seen.color))
    # Off a pole by less than rounding, a ray may take any longitude.
    judged = np.array([0, 1, 4, 5, 6, 7])
    expected = reference.render_rays(case.twin(), *rays, OPTIONS)
    assert largest_error(seen.color, expected.color, judged) <= VALUE_TOLERANCE


@pytest.mark.parametrize("power", [-100, 100])
def test_a_direction_may_have_any_length(put, power):
    grid, (origins, directions) = SURROUNDED.grid(put), SURROUNDED.rays()
    expected = grid.render_rays(put(origins), put(directions))
    found = grid.render_rays(put(origins), put(np.ldexp(directions, power)))
    assert largest_error(found.color, to_numpy(expected.color)) <= VALUE_TOLERANCE


@pytest.mark.parametrize("rows", [0, 5])
def test_empty_spheres_change_nothing(put, rows):
    empty = grid_with(put, LINKS.clip(max=-1), np.ones((rows, 5, 4), np.float32))
    (seen, found), (bare, expected) = (
        backward(put, grid, BARE.rays()) for grid in (empty, BARE.grid(put))
    )
    assert largest_error(seen.color, to_numpy(bare.color)) <= 1e-6
    assert relative_error(to_numpy(found.density), to_numpy(expected.density)) <= 1e-5
    assert_array_equal(to_numpy(found.background), np.zeros((rows, 5, 4), np.float32), strict=True)


@pytest.mark.parametrize("count", [0, 1, 33])
def test_a_ray_does_not_depend_on_how_many_there_are(put, count):
    grid, rays = SURROUNDED.grid(put), SURROUNDED.rays()
    few = grid.render_rays(*(put(vectors[:count]) for vectors in rays))
    assert_array_equal(
        to_numpy(few.color), to_numpy(grid.render_rays(*map(put, rays)).color)[:count]
    )


@pytest.mark.parametrize("link", [len(DATA), 2**31 - 1])
def test_a_link_past_the_rows_is_refused(put, link):
    links = LINKS.copy()
    links[-1, -1] = link
    with pytest.raises(ValueError, match=f"background.* got {link}$"):
        grid_with(put, links)


@pytest.mark.parametrize("link", [len(DATA), 2**31 - 1])
def test_a_link_spoiled_afterwards_reads_as_empty(link):
    def run(link):
        grid = SURROUNDED.grid(np.array)
        grid.background.links[3:6] = link
        seen, found = backward(np.array, grid, SURROUNDED.rays(), deterministic=True)
        smoothed = voxels.background_variation_backward(
            grid, np.arange(LINKS.size * 5), color_weight=1, density_weight=1, deterministic=True
        )
        image = grid.render(SURROUNDED.cameras()).color
        return seen.color, image, found.background, smoothed.background

    assert_same(run(link), run(-1))


@pytest.mark.parametrize(
    "changes",
    [
        {"links": LINKS.astype(np.int64)},
        {"links": LINKS[:-1]},
        {"links": LINKS[0]},
        {"links": LINKS[:0, :0]},
        {"data": DATA.astype(np.float64)},
        {"data": DATA[..., :3].copy()},
        {"data": DATA[:, 0].copy()},
        {"data": DATA[:, :0]},
    ],
    ids=lambda changes: "-".join(f"{n}-{a.dtype}{list(a.shape)}" for n, a in changes.items()),
)
def test_tensors_of_the_wrong_kind_are_refused_by_name(changes):
    with pytest.raises(ValueError, match="background"):
        grid_with(np.array, **changes)


def test_a_grid_in_ndc_cannot_have_a_background():
    with pytest.raises(ValueError, match="background"):
        grid_with(np.array, case=FORWARD)
    with pytest.raises(ValueError, match="background"):
        SURROUNDED.grid(np.array).render(SURROUNDED.cameras(), ndc=(2, 2))


def test_gradients_have_a_background_just_where_the_grid_does(put):
    cleared = voxels.zero_gradients(SURROUNDED.grid(put)).background
    assert_array_equal(to_numpy(cleared), np.zeros_like(DATA), strict=True)
    assert voxels.zero_gradients(PLAIN.grid(put)).background is None


@pytest.mark.parametrize("name", ["density", "background"])
def test_the_backward_pass_adds_to_just_the_tensors_that_it_is_given(put, name):
    grid, rays = SURROUNDED.grid(put), SURROUNDED.rays()
    once = to_numpy(getattr(backward(put, grid, rays)[1], name))
    out = voxels.Gradients(**{name: put(once)})
    backward(put, grid, rays, out=out)
    assert relative_error(to_numpy(getattr(out, name)), 2 * once) < 1e-5


def test_deterministic_gradients_repeat_their_bits(put):
    """Many rays meet in three rows, where any other order would round differently."""
    case = replace(SURROUNDED, spheres=Spheres(rows=3, density=(0.5, 4)))
    grid, rays = case.grid(put), case.rays(1500)
    runs = [backward(put, grid, rays, deterministic=True)[1].background for _ in range(3)]
    assert_same(runs[1:], runs[:2])
    assert failures(accuracy.rays(case, put, deterministic=True)) == []


def test_a_copy_keeps_the_background_and_its_frame(put, device):
    case = replace(SURROUNDED, spheres=Spheres(frame=SKEWED))
    grid = case.grid(put)
    copies = (
        grid.to(device),
        grid.with_options(step_size=0.5),
        voxels.resample(grid, 9, threshold=0),
    )
    for copy in copies:
        assert copy.background.frame == SKEWED
        assert_array_equal(to_numpy(copy.background.data), DATA)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "spheres", [Spheres(), Spheres(1, 2, 1, rows=2), Spheres(33, 64, rows=900)]
)
def test_total_variation_matches_reference(put, spheres, deterministic):
    case = replace(PLAIN, spheres=spheres)
    assert failures(accuracy.background_variation(case, put, deterministic)) == []


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_cells_outside_the_background_add_nothing(put, dtype):
    limits = np.iinfo(dtype)
    cells = put(np.array([-1, LINKS.size * 5, limits.min, limits.max], dtype))
    found = voxels.background_variation_backward(
        SURROUNDED.grid(put), cells, color_weight=1, density_weight=1
    )
    assert not to_numpy(found.background).any()


@pytest.mark.parametrize("resolution", [None, 7, 14, 12, 4])
def test_resampling_matches_reference(put, resolution):
    assert failures(accuracy.background_resampling(put, resolution)) == []


def test_pruning_keeps_the_texels_around_a_dense_one_across_both_seams(put):
    data = np.ones((32, 3, 4), np.float32)
    data[..., 0], data[0, 2, 3] = np.arange(32)[:, None], 1.01
    grid = grid_with(put, np.arange(32, dtype=np.int32).reshape(8, 4), data)
    pruned, kept = voxels.resample_background(grid), [0, 1, 3, 4, 5, 7, 28, 29, 31]
    assert np.flatnonzero(to_numpy(pruned.background.links) >= 0).tolist() == kept
    assert_array_equal(to_numpy(pruned.background.data), data[kept])
    assert_same(pruned.tensors[:3], grid.tensors[:3])
    assert (pruned.box, pruned.options) == (grid.box, grid.options)


def test_twice_the_resolution_looks_the_same(put):
    case = replace(SURROUNDED, spheres=Spheres(frame=SKEWED))
    finer = voxels.resample_background(case.grid(put), 14, threshold=0)
    assert tuple(finer.background.links.shape) == (28, 14)
    before, after = (grid.render(case.cameras()).color for grid in (case.grid(put), finer))
    assert largest_error(after, to_numpy(before)) <= VALUE_TOLERANCE


def test_pruning_everything_leaves_a_grid_that_renders(put):
    pruned = voxels.resample_background(SURROUNDED.grid(put), threshold=99)
    assert tuple(pruned.background.data.shape) == (0, 5, 4)
    found, bare = (grid.render(BARE.cameras()).color for grid in (pruned, BARE.grid(put)))
    assert largest_error(found, to_numpy(bare)) <= 1e-6


def test_calls_that_need_a_background_say_so():
    with pytest.raises(ValueError, match="background"):
        voxels.resample_background(PLAIN.grid(np.array))
    with pytest.raises(ValueError, match="background"):
        voxels.background_variation_backward(PLAIN.grid(np.array), np.arange(3), color_weight=1)


def test_a_resolution_must_be_positive():
    with pytest.raises(ValueError, match="resolution"):
        voxels.resample_background(SURROUNDED.grid(np.array), 0)
