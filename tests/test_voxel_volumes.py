"""The voxel kernels that march no listed rays: volumes, sampling, updates and resampling."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from deviations import failures
from lightkiln import voxels
from lightkiln.bench import voxel_accuracy as accuracy
from lightkiln.bench.voxel_cases import CASES, ISLANDS, PLAIN, VOLUMES, Case, Volume
from lightkiln.reference import voxels as reference

CODES = ["skip_codes", "distance_codes"]


def distance_codes_of(links):
    """By the definition, as the reference takes the square of a side."""
    distance, everywhere = np.full(links.shape, max(links.shape)), np.indices(links.shape)
    for voxel in np.argwhere(links >= 0):
        distance = np.minimum(distance, abs(everywhere - voxel[:, None, None, None]).max(axis=0))
    return np.where(links >= 0, links, -distance)


@pytest.mark.usefixtures("every_instruction_set")
def test_every_instruction_set_matches_reference():
    assert failures(accuracy.deviations("cpu")) == []


@pytest.mark.parametrize("volume", VOLUMES, ids=str)
def test_volumes_match_reference(put, volume):
    assert failures(accuracy.volumes(volume, put)) == []


def test_every_way_to_cut_off_a_block(put):
    """Codes are found in blocks of 4x4x4 voxels."""
    shapes = [(x + 5, y + 5, z + 5) for x, y, z in np.ndindex(4, 4, 4)]
    assert [row for s in shapes for row in failures(accuracy.volumes(Volume(s, 16), put))] == []


@pytest.mark.parametrize("occupied", [0, 1, 20])
@pytest.mark.parametrize("shape", [(16384, 2, 3), (3, 16384, 2), (2, 3, 16384)], ids=str)
def test_the_longest_sides(put, shape, occupied):
    links = Volume(shape, occupied).links()
    assert_array_equal(voxels.dilate(put(links >= 0)).numpy(), reference.dilate(links >= 0))
    assert_array_equal(voxels.skip_codes(put(links)).numpy(), reference.skip_codes(links))
    assert_array_equal(voxels.distance_codes(put(links)).numpy(), distance_codes_of(links))


@pytest.mark.parametrize("name", CODES)
@pytest.mark.parametrize("volume", [Volume((17, 19, 16), 20), Volume((9, 12, 31), 300)], ids=str)
def test_codes_work_in_place_or_leave_their_input(put, name, volume):
    links = put(volume.links())
    getattr(voxels, name)(links)
    assert_array_equal(links.numpy(), volume.links())
    assert getattr(voxels, name)(links, out=links) is links
    assert_array_equal(links.numpy(), getattr(reference, name)(volume.links()))


@pytest.mark.parametrize("length", [31, 20, 528])
def test_any_byte_but_zero_is_set(put, length):
    links = Volume((5, 6, length), length // 2).links()
    mask = np.where(links >= 0, np.resize([255, 128, 1, 2, 127], links.shape), 0).astype(np.uint8)
    expected = reference.dilate(mask).astype(np.uint8)
    assert_array_equal(voxels.dilate(put(mask)).numpy(), expected, strict=True)


@pytest.mark.parametrize("shape", [(0, 0, 0), (0, 4, 16), (3, 0, 4), (3, 4, 0)], ids=str)
def test_volumes_of_no_voxels(put, shape):
    assert voxels.dilate(put(np.zeros(shape, bool))).shape == shape
    for name in CODES:
        assert getattr(voxels, name)(put(np.zeros(shape, np.int32))).shape == shape


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("name", ["weights", "sampling", "variation"])
def test_grids_match_reference(put, case, name):
    assert failures(getattr(accuracy, name)(case, put)) == []


def test_weights_are_raised_and_never_lowered(put):
    density = put(np.random.default_rng(0).uniform(-2, 6, (9, 8, 7)).astype(np.float32))
    first, second = PLAIN.cameras()
    alone = [voxels.max_weights(density, camera).numpy() for camera in (first, second)]
    assert (alone[0] > alone[1]).any()
    assert (alone[0] < alone[1]).any()
    out = put(alone[0])
    assert voxels.max_weights(density, second, out=out) is out
    assert_array_equal(out.numpy(), np.maximum(*alone))


@pytest.mark.parametrize(("side", "channels"), [(1, 1), (1, 3), (2, 4), (5, 3), (16, 33)])
def test_cubemaps_match_reference(put, side, channels):
    assert failures(accuracy.cubemaps(side, channels, put)) == []


def test_a_cubemap_is_zero_in_no_direction_and_ignores_length(put):
    faces = put(np.arange(1, 7, dtype=np.float32).repeat(9).reshape(6, 3, 3, 1))
    directions = [[0, 0, 0], [np.nan, 1, 0], [1, 0, -np.inf], [0, 1e-30, 0], [0, 0, -1e30]]
    found = voxels.sample_cubemap(faces, put(np.array(directions, np.float32)))
    assert found.numpy().ravel().tolist() == [0, 0, 0, 4, 5]


def test_points_far_away_read_the_border(put):
    points = np.array([[1e30, 0, 0], [-3e38, 3e38, 0.4], [np.inf, -np.inf, 0]], np.float32)
    found = PLAIN.grid(put).sample(put(points))
    errors = map(accuracy.largest_error, found, reference.sample(PLAIN.twin(), points))
    assert np.max(list(errors)) <= accuracy.VALUE_TOLERANCE


@pytest.mark.parametrize(("given", "other"), [("density", "sh"), ("sh", "density")])
def test_sample_backward_takes_either_gradient_and_adds_to_out(put, given, other):
    grid, points = PLAIN.grid(put), PLAIN.points()
    incoming = {"density": np.ones((len(points), 1)), "sh": np.ones((len(points), 27))}[given]
    out = voxels.zero_gradients(grid)
    for _ in range(2):
        voxels.sample_backward(grid, put(points), out=out, **{given: put(np.float32(incoming))})
    once = voxels.Gradients(*reference.sample_backward(PLAIN.twin(), points, **{given: incoming}))
    error = accuracy.largest_error(getattr(out, given), 2 * getattr(once, given))
    assert error <= accuracy.VALUE_TOLERANCE
    assert not getattr(out, other).numpy().any()


def test_deterministic_scatters_repeat_their_bits(put):
    """Thousands of items meet in three rows, where any other order would round differently."""
    case = Case("crowded", rows=3)
    grid, points = case.grid(put), put(case.points(4000))
    listed, (density, sh) = put(np.arange(4000) % 1500), grid.sample(points)

    def run():
        sampled = voxels.sample_backward(grid, points, density=density, sh=sh, deterministic=True)
        varied = voxels.total_variation_backward(
            grid, listed, density_weight=1, sh_weight=1, deterministic=True
        )
        return [tensor.numpy().tobytes() for tensor in (*sampled[:2], *varied[:2])]

    assert run() == run() == run()
    assert failures(accuracy.sampling(PLAIN, put, deterministic=True)) == []
    assert failures(accuracy.variation(PLAIN, put, deterministic=True)) == []


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_variation_counts_offsets_outside_the_grid_and_adds_nothing_for_them(put, dtype):
    links, density, _ = PLAIN.arrays()
    inside = np.arange(100, 104)
    # In 64 bits, the last would be inside if it were cut to 32.
    outside = [-1, links.size, np.iinfo(dtype).min, 2**32 + 100 if dtype == np.int64 else 2**30]
    listed = put(np.array([*inside, *outside], dtype))
    found = voxels.total_variation_backward(PLAIN.grid(put), listed, density_weight=2)
    expected, touched = reference.tv_gradient(links, density, inside, weight=1, ignore_empty=False)
    assert accuracy.largest_error(found.density, expected) <= accuracy.VALUE_TOLERANCE
    assert_array_equal(found.touched.numpy(), touched)
    assert not found.sh.numpy().any()


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (127, 1), (129, 27), (4097, 3), (33, 8)])
def test_rmsprop_matches_reference(put, rows, columns):
    assert failures(accuracy.rmsprop(rows, columns, put)) == []


def test_no_items(put):
    grid, nowhere = PLAIN.grid(put), put(np.zeros((0, 3), np.float32))
    density, sh = grid.sample(nowhere)
    assert (density.shape, sh.shape) == ((0, 1), (0, 27))
    gradients = voxels.sample_backward(grid, nowhere, density=density, sh=sh, to_points=True)
    voxels.total_variation_backward(grid, put(np.zeros(0, np.int32)), sh_weight=1, out=gradients)
    assert gradients.points.shape == (0, 3)
    assert not gradients.sh.numpy().any()
    assert voxels.sample_cubemap(put(np.ones((6, 2, 2, 5), np.float32)), nowhere).shape == (0, 5)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        (PLAIN, {"dilations": 0}),
        (ISLANDS, {"dilations": 2}),
        (replace(PLAIN, harmonics=1), {"max_voxels": 11}),
        (replace(PLAIN, harmonics=4), {"by_weight": True, "dilations": 0}),
        (next(case for case in CASES if case.options.ndc), {"by_weight": True, "dilations": 0}),
    ],
    ids=str,
)
def test_resampling_matches_reference(put, case, settings):
    assert failures(accuracy.resampling(case, put, **settings)) == []


def test_resampling_into_a_new_box_keeps_the_world_in_place(put):
    shape, center, radius = (13, 8, 21), (0.4, -0.5, 0.2), (0.9, 0.45, 0.6)  # partly outside
    density, sh = reference.sample(PLAIN.twin(), accuracy.voxel_centers(shape, center, radius))
    kept = density[:, 0] >= 1.5
    found = voxels.resample(
        PLAIN.grid(put), shape, threshold=1.5, dilations=0, center=center, radius=radius
    )
    assert (found.box, found.options) == ((center, radius), PLAIN.options)
    assert_array_equal(found.links.numpy().ravel() >= 0, kept)
    assert accuracy.largest_error(found.density, density[kept]) <= accuracy.VALUE_TOLERANCE
    assert accuracy.largest_error(found.sh, sh[kept]) <= accuracy.VALUE_TOLERANCE


@pytest.mark.parametrize("max_rows", [150, 900])
def test_max_rows_keeps_the_densest_voxels_and_their_neighbours(put, max_rows):
    grid, shape = PLAIN.grid(put), (17, 11, 20)
    density = voxels.dense_density(grid, shape).numpy()
    kept = voxels.resample(grid, shape, threshold=0.5, dilations=1, max_rows=max_rows)
    assert max_rows / 2 < kept.density.shape[0] <= max_rows
    mask, ranked = kept.links.numpy() >= 0, np.sort(density, axis=None)[::-1]
    assert any((reference.dilate(density >= least) == mask).all() for least in ranked[:100])


def test_max_rows_below_one_neighbourhood_leaves_nothing(put):
    kept = voxels.prune(PLAIN.grid(put), threshold=0.5, dilations=1, max_rows=7)
    assert kept.sh.shape == (0, 27)
    assert (kept.links.numpy() < 0).all()


def test_pruning_keeps_values(put):
    links, density, sh = PLAIN.arrays()
    kept = (links >= 0) & (density[links.clip(0), 0] >= 1)
    pruned = voxels.prune(PLAIN.grid(put), threshold=1, dilations=0)
    assert_array_equal(pruned.links.numpy() >= 0, kept)
    # The new centres fall on the old within rounding.
    assert_allclose(pruned.sh.numpy(), sh[links[kept]], rtol=0, atol=accuracy.VALUE_TOLERANCE)


@pytest.mark.parametrize("shape", [(17, 9, 256), (8, 11, 264), (1, 2, 2048), (23, 1, 520)], ids=str)
@pytest.mark.parametrize("occupied", [0, 1, 12])
def test_distances_in_long_lines_along_z(put, shape, occupied):
    """A GPU takes those of 256 to 2048 voxels, in eights, by another method."""
    links = Volume(shape, occupied).links()
    assert_array_equal(voxels.distance_codes(put(links)).numpy(), distance_codes_of(links))


def test_skip_codes_in_place_keep_solid_lines(put):
    links = np.arange(7 * 9 * 40, dtype=np.int32).reshape(7, 9, 40)
    links[np.random.default_rng(0).random(links.shape) < 0.1] = -9
    links[2:, 4:, 21:] = -9
    found = put(links.copy())
    assert_array_equal(voxels.skip_codes(found, out=found).numpy(), reference.skip_codes(links))
