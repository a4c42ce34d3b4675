"""The fused steps of a voxel fit, against the reference."""

from dataclasses import replace

import numpy as np
import pytest

import lightkiln as lk
from lightkiln import voxels
from lightkiln.devices import device_number
from lightkiln.metrics import over_background
from lightkiln.reference import voxels as reference
from lightkiln.reference.optimizers import rmsprop
from lightkiln.voxels import Recipe
from lightkiln.voxels.checkpoint import Position
from lightkiln.voxels.training import Run
from voxel_scene import STAGE, balls, view_of

SEED = 0x1234_5678_9ABC_DEF0  # both halves enter the key
BFLOAT16 = 2**-8  # the largest relative error of rounding to it
LARGEST_HARMONIC = 0.631


def mix(bits):
    bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
    return bits ^ bits >> 16


def random_key(step):
    return mix((mix(mix(((SEED >> 32) + 0x9E3779B9) % 2**32) ^ SEED % 2**32) + step) % 2**32)


def random_bits(step, ray, word):
    return mix(mix(2 * ray + word) ^ random_key(step))


def at_random(step, ray):
    """Where a ray's pixel lies among all, in units of 2^-64."""
    return random_bits(step, ray, 0) << 32 | random_bits(step, ray, 1)


def drawn_rays(scene, step, draw):
    """The origins, directions and RGBA bytes of a step's rays."""
    pixels = [
        (at, y, x) for at, image in enumerate(scene.images) for y, x in np.ndindex(image.shape[:2])
    ]
    rays = []
    for ray in range(STAGE.rays):
        fraction = draw(step, ray)
        at, y, x = pixels[fraction * len(pixels) >> 64]
        view = view_of(scene.cameras[at])
        alone = replace(view, cx=view.cx - x, cy=view.cy - y, width=1, height=1)
        rays.append((*reference.camera_rays(alone), scene.images[at][None, y, x]))
    return map(np.concatenate, zip(*rays, strict=True))


def noisy_views():
    """Three sizes, unequal focal lengths, one orthographic camera, and noise for every byte."""
    first, second, third = balls().cameras[0:18:6]
    cameras = [
        first.resized((9, 14)),
        replace(second.resized((16, 7)), cx=6.5),
        replace(third.resized((8, 8)), fx=4.1, fy=3.7, orthographic=True),
    ]
    random = np.random.default_rng(1)
    shapes = [(camera.height, camera.width, 4) for camera in cameras]
    return lk.Scene(cameras, [random.integers(0, 256, shape, np.uint8) for shape in shapes])


def noisy_run(device, densities=(-3, 6), stage=STAGE, **settings):
    """Off-centre and not a cube, with holes, negative densities and clamped colours."""
    recipe = Recipe((stage,), **{"stop_threshold": 0.05, "slices": 3, "round_steps": 1} | settings)
    random = np.random.default_rng(2)
    occupied = random.random((12, 9, 10)) < 0.8
    rows = int(occupied.sum())
    links = np.full(occupied.shape, -1, np.int32)
    links[occupied] = np.arange(rows)
    density = random.uniform(*densities, (rows, 1)).astype(np.float32)
    sh = random.normal(0, 1, (rows, 27)).astype(np.float32)
    options = voxels.Options(stop_threshold=recipe.stop_threshold, background=(0.9, 0.2, 0.5))
    grid = voxels.Grid(links, density, sh, (0.1, -0.2, 0.05), (1.5, 1.125, 1.25), options)
    start = grid.to(device), Position(0, 0, stage.rays, 0)
    return Run(noisy_views(), recipe, SEED, device_number(device), *start), recipe


def state_of(run):
    """The values and the moments of each row, with density's first."""
    values = np.hstack([run.grid.density.numpy(), run.grid.sh.numpy()])
    return values.astype(np.float64), run.moments.numpy().astype(np.float64)


def variation_gradient(links, values, slices):
    """Of the mean over a `slices`-th of the cube that holds the grid."""
    cube = np.pad(links, [(0, STAGE.resolution - side) for side in links.shape], constant_values=-1)
    parts = (
        reference.tv_gradient(
            cube, table, range(cube.size), weight=slices * weight, ignore_empty=sh
        )
        for table, weight, sh in (
            (values[:, :1], STAGE.density_variation, False),
            (values[:, 1:], STAGE.color_variation, True),
        )
    )
    return np.hstack([gradient for gradient, _ in parts])


def check_two_steps(device, *, draw=at_random, alpha_slope=None, stage=STAGE, **settings):
    """Each is judged from the state that the kernel itself had reached."""
    run, recipe = noisy_run(device, stage=stage, **settings)
    links, options = run.grid.links.numpy(), run.grid.options
    march = reference.Options(stop_thresh=options.stop_threshold, background=options.background)
    # A recipe's densities are per half of the box's longest side.
    units = np.array([max(run.grid.radius)] + [1] * 27)
    # Harmonics that share a moment act as if each had the root mean square of their gradients.
    owner = np.r_[0, 1 + np.arange(27) // 9] if recipe.shared_moments else np.arange(28)
    averaging = np.eye(owner.max() + 1)[owner] / np.bincount(owner)

    for step in range(2):
        values, moments = state_of(run)
        grid = reference.Grid(links, values[:, :1], values[:, 1:], *run.grid.box)
        *rays, pixels = drawn_rays(noisy_views(), step, draw)
        target = over_background(pixels, options.background)
        seen = reference.render_rays(grid, *rays, march)
        assert 0 < (seen.alpha == 1).sum() < (seen.alpha > 0).sum() < STAGE.rays
        loss = reference.loss_gradients(
            grid, *rays, target, march, lambda_beta=recipe.beta, lambda_sparsity=recipe.sparsity
        )
        gradient = np.hstack([loss.density, loss.sh])
        if alpha_slope:
            slope = alpha_slope(seen.alpha - pixels[:, 3] / 255)
            gradient[:, :1] += reference.render_rays_backward(
                grid, *rays, march, alpha=slope
            ).density
        smoothed = np.arange(len(values)) // -(-len(values) // recipe.slices) == step
        variation = variation_gradient(links, values * units, recipe.slices)
        gradient = gradient / units + variation * smoothed[:, None]
        touched = loss.touched | smoothed
        assert not touched.all()

        size = np.sqrt(gradient**2 @ averaging)[:, owner]
        before = moments[:, owner] / units**2
        _, squares, _ = rmsprop(values, before, size, touched, rate=0, beta=recipe.decay)
        starts, ends = np.array([STAGE.density_rate] + [STAGE.color_rate] * 27).T
        rates = starts * (ends / starts) ** (step / STAGE.steps)
        epsilons = np.array([stage.density_epsilon] + [stage.color_epsilon] * 27)
        gain = rates / (np.sqrt(squares) + epsilons) / units
        voxel = 2 * max(run.grid.radius) / STAGE.resolution
        gain[:, 0] *= 1 + recipe.growth * np.minimum(abs(values[:, 0]) * voxel, 8)

        # A record rounds the weights of colours and the slope of sparsity to bfloat16, which errs
        # by a share of the terms' magnitudes. The rest is float32, with sums that cancel.
        magnitudes = 2 * abs(seen.color - target) / target.size
        of_color = reference.render_rays_backward(grid, *rays, march, color=magnitudes).sh[:, ::9]
        of_sparsity = reference.render_rays_backward(grid, *rays, march, sparsity=recipe.sparsity)
        terms = [of_sparsity.density, of_color.repeat(9, axis=1) * LARGEST_HARMONIC / 0.282]
        error = 1.1 * BFLOAT16 * np.hstack(terms) / units + 5e-5 * abs(gradient).max(axis=0)

        total, compared = run.train_round()
        new_values, new_moments = state_of(run)
        assert compared == target.size
        assert total == pytest.approx(np.square(seen.color - target).sum(), rel=1e-4)
        np.testing.assert_array_equal(new_values[~touched], values[~touched])
        np.testing.assert_array_equal(new_moments[~touched], moments[~touched])
        found = np.sqrt(new_moments[:, owner]) / units
        np.testing.assert_array_less(abs(found - np.sqrt(squares)), error)
        # The error reaches a move through the gradient, and up to three times through its moment.
        expected = values - gain * gradient
        np.testing.assert_array_less(abs(new_values - expected), 4 * gain * error + 1e-6)


@pytest.mark.parametrize("shared_moments", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta": 0.02},
        {"sparsity": 3e-5},
        {"decay": 0.6, "stage": replace(STAGE, density_epsilon=1e-4, color_epsilon=3e-5)},
        {"growth": 3},
    ],
    ids=["plain", "beta", "sparsity", "rmsprop", "growth"],
)
def test_fused_steps_equal_the_reference(device, settings, shared_moments):
    check_two_steps(device, shared_moments=shared_moments, **settings)


def test_a_round_equals_its_steps_taken_singly(device):
    # What rays skip is refreshed once a round, so no density may cross zero.
    (whole, _), (single, _) = (noisy_run(device, (8, 12), round_steps=steps) for steps in (4, 1))
    total, _ = whole.train_round()
    assert total == pytest.approx(sum(single.train_round()[0] for _ in range(4)), rel=1e-9)
    assert whole.position == single.position == (0, 4, STAGE.rays, 4 * STAGE.rays)
    np.testing.assert_equal(state_of(whole), state_of(single))


def test_alpha_is_a_fourth_channel(device):
    check_two_steps(
        device, alpha_weight=0.7, alpha_slope=lambda error: 0.7 * 2 * error / (3 * STAGE.rays)
    )


def test_stratified_rays_follow_the_golden_ratio(device):
    def draw(step, ray):
        turns = (step * STAGE.rays + ray) * 0x9E3779B97F4A7C15
        return (turns + (random_key(0) << 32)) % 2**64

    check_two_steps(device, stratified=True, draw=draw)


def first_move(device, **settings):
    """The harmonics [rows, 3, 9], and what one step adds to them. It touches every row."""
    run, _ = noisy_run(device, slices=1, **settings)
    before = state_of(run)[0][:, 1:].reshape(-1, 3, 9)
    run.train_round()
    return before, state_of(run)[0][:, 1:].reshape(-1, 3, 9) - before


def test_band_rates_scale_each_degree(device):
    (_, plain), (_, move) = first_move(device), first_move(device, band_rates=(2, 0.5, 0.1))
    np.testing.assert_allclose(move, plain * np.repeat([2, 0.5, 0.1], [1, 3, 5]), atol=1e-6)


def test_band_decay_shrinks_each_degree(device):
    (sh, plain), (_, move) = first_move(device), first_move(device, band_decay=(0.1, 0.5, 2))
    decay = STAGE.color_rate[0] * np.repeat([0.1, 0.5, 2], [1, 3, 5])
    np.testing.assert_allclose(move, plain - decay * sh, atol=1e-6)


@pytest.mark.cuda
@pytest.mark.parametrize("shared_moments", [False, True])
def test_the_devices_agree_over_four_steps(shared_moments):
    # Without such epsilons, a gradient near zero would take a whole step by the sign of its noise.
    settings = {"stage": replace(STAGE, density_epsilon=1e-5, color_epsilon=1e-5), "round_steps": 4}
    runs = [noisy_run(one, shared_moments=shared_moments, **settings)[0] for one in ("cpu", "cuda")]
    start, _ = state_of(runs[0])
    on_cpu, on_gpu = (run.train_round() for run in runs)
    assert on_gpu == pytest.approx(on_cpu, rel=1e-3)
    (values, moments), (gpu_values, gpu_moments) = map(state_of, runs)
    # The GPU splits visits elsewhere, so their bfloat16 weights round differently. Means leave room
    # for the few samples that this moves across a threshold.
    for column in (np.s_[:, 0], np.s_[:, 1:]):
        assert abs(gpu_values - values)[column].mean() < 0.01 * abs(values - start)[column].mean()
        assert abs(gpu_moments - moments)[column].mean() < 0.02 * moments[column].mean()


def test_a_step_whose_records_do_not_fit_changes_nothing_and_is_taken_with_fewer_rays(device):
    run, _ = noisy_run(device, records=3000)
    before = state_of(run)
    assert run.train_round() == (0, 0)
    np.testing.assert_equal(state_of(run), before)
    assert run.position.step == run.position.rays_drawn == 0
    for _ in range(10):
        rays = run.position.rays
        if run.train_round()[1]:
            break
    assert 1 < rays < STAGE.rays / 2

    roomy, _ = noisy_run(device, stage=replace(STAGE, rays=rays))
    roomy.train_round()
    assert run.position.step == roomy.position.step == 1
    np.testing.assert_equal(state_of(run), state_of(roomy))


def test_an_overflow_within_a_round_loses_no_step(device):
    def shaded_alike(**settings):  # no density crosses zero, so rounds of any length agree
        stage = replace(STAGE, steps=16, rays=80, density_rate=(0.1, 0.1))
        return noisy_run(device, (8, 12), stage, **settings)[0]

    # The least room that holds the first step is too little for the first that needs more.
    low, high = 400, 2**12
    while high - low > 1:
        middle = (low + high) // 2
        fits = shaded_alike(records=middle).train_round()[1]
        low, high = (low, middle) if fits else (middle, high)
    tight, roomy = shaded_alike(records=high, round_steps=16), shaded_alike()
    tight.train_round()
    assert 0 < tight.position.step < 16
    while roomy.position.step < tight.position.step:
        roomy.train_round()
    assert tight.position.rays_drawn == roomy.position.rays_drawn
    np.testing.assert_equal(state_of(tight), state_of(roomy))
