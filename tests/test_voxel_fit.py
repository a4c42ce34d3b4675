"""Fitting a voxel grid: single steps against the reference, then whole runs."""

import os
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import lightkiln as lk
from lightkiln import _native, voxels
from lightkiln.devices import device_number
from lightkiln.metrics import over_background, psnr
from lightkiln.reference import voxels as reference
from lightkiln.reference.optimizers import rmsprop
from lightkiln.voxels import Recipe, Stage, checkpoint, memory
from lightkiln.voxels.checkpoint import Position
from lightkiln.voxels.training import Run
from voxel_scene import CENTERS, RADII, balls, seen_by, view_of

SEED = 0x1234_5678_9ABC_DEF0  # both halves enter the key
STAGE = Stage(12, 4, 333, (0.5, 0.2), (0.05, 0.01), 2e-2, 1e-2)
BFLOAT16 = 2**-8  # the largest relative error of rounding to it
LARGEST_HARMONIC = 0.631


def small_recipe(steps, rays=512, **settings):
    """Whole runs use this, so that they do not depend on how the default is tuned."""
    stages = (
        Stage(10, steps, rays, (1, 0.5), (0.1, 0.05), 1e-5, 1e-3),
        Stage(16, steps, rays, (1, 0.5), (0.05, 0.02), 1e-5, keep_weight=1, dilations=1, crop=True),
        Stage(20, steps, rays, (1, 0.2), (0.02, 0.005), dilations=1),
    )
    return Recipe(stages, **{"slices": 4, "round_steps": 8, "records": 2**18} | settings)


BRIEF, THOROUGH = small_recipe(20, rays=256), small_recipe(80, rays=384)
GOOD = 23  # dB on the test views, where a blank picture scores 8.7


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


def quality(grid, scene, background=1.0):
    scores = []
    for camera, image in zip(scene.test.cameras, scene.test.images, strict=True):
        error = grid.render(camera).color.numpy().clip(0, 1) - over_background(image, background)
        scores.append(psnr(np.square(error).mean()))
    return np.mean(scores)


def assert_same_grid(found, expected):
    assert (found.box, found.options) == (expected.box, expected.options)
    np.testing.assert_array_equal(found.links.numpy().clip(-1), expected.links.numpy().clip(-1))
    assert found.density.numpy().tobytes() == expected.density.numpy().tobytes()
    assert found.sh.numpy().tobytes() == expected.sh.numpy().tobytes()


@cache
def fitted(device, recipe):
    return voxels.fit(balls(), device=device, recipe=recipe)


def in_other_units(scene, scale, shift):
    def moved(camera):
        pose = camera.camera_to_world.copy()
        pose[:3, 3] = scale * pose[:3, 3] + shift
        return replace(camera, camera_to_world=pose)

    return lk.Scene(map(moved, scene.cameras), scene.images, is_test=scene.is_test)


def with_images(images):
    return lk.Scene(balls().cameras, images, is_test=balls().is_test)


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(Run, "train_round", lambda _: pytest.fail("training started"))


@pytest.fixture
def interrupted(monkeypatch, tmp_path, ctrl_c):
    """Presses Ctrl-C within the round that reaches a step, and gives the checkpoint."""
    train_round, file = Run.train_round, tmp_path / "run.checkpoint"

    def fit(device, recipe, step, **keywords):
        def interrupting(run):
            result = train_round(run)
            if run.position.step >= step:
                ctrl_c()
            return result

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Run, "train_round", interrupting)
            voxels.fit(balls(), device=device, recipe=recipe, checkpoint=file, **keywords)
        return file

    return fit


def test_a_fit_predicts_held_out_views_from_a_pruned_grid(device):
    grid = fitted(device, THOROUGH)
    assert quality(grid, balls()) > GOOD
    assert max(grid.shape) == 20
    assert grid.density.shape[0] < 0.8 * np.prod(grid.shape)
    assert grid.device.startswith(device)


def test_cropping_shrinks_a_loose_box_and_a_resumed_run_keeps_that(device, interrupted):
    loose = {"center": (0, 0, 1), "radius": (2, 2, 3)}
    grid = voxels.fit(balls(), device=device, recipe=THOROUGH, **loose)
    assert grid.radius[2] < 2.5
    assert (abs(CENTERS - grid.center) + RADII[:, None] < grid.radius).all()
    file = interrupted(device, THOROUGH, 100, **loose)
    resumed = voxels.fit(
        balls(), device=device, recipe=THOROUGH, checkpoint=file, resume=True, **loose
    )
    assert_same_grid(resumed, grid)


def test_the_default_recipe_learns_lego(shared_data, device):
    lego = lk.load_scene(shared_data / "data/lego_100")
    # A blank picture scores 9.7 dB.
    assert quality(voxels.fit(lego, 16, 60, device), lego) > 16


def test_a_seed_repeats_bit_for_bit(device):
    again, other = (voxels.fit(balls(), device=device, recipe=BRIEF, seed=seed) for seed in (0, 1))
    assert_same_grid(again, fitted(device, BRIEF))
    assert not np.array_equal(again.sh.numpy(), other.sh.numpy())


@pytest.mark.parametrize("threads", [1, 5])
def test_the_number_of_threads_changes_no_bit(threads):
    expected, (level, _, usual) = fitted("cpu", BRIEF), _native.cpu_state()
    _native.configure_cpu(level, threads)
    try:
        assert lk.backends().cpu_threads == threads
        found = voxels.fit(balls(), device="cpu", recipe=BRIEF)
    finally:
        _native.configure_cpu(level, usual)
    assert_same_grid(found, expected)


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


@pytest.mark.parametrize(("step", "stage"), [(8, 0), (20, 0), (36, 1), (40, 1), (60, 2)])
def test_a_resumed_run_equals_an_unbroken_one(device, interrupted, step, stage):
    file = interrupted(device, BRIEF, step)
    assert checkpoint.read(file).position[:2] == (stage, step)
    reports = []
    resumed = voxels.fit(
        balls(), device=device, recipe=BRIEF, checkpoint=file, resume=True, progress=reports.append
    )
    assert all(report.step > step for report in reports)
    assert bool(reports) == (step < BRIEF.steps)
    assert_same_grid(resumed, fitted(device, BRIEF))


def test_stratified_rays_resume_where_they_stopped(device, interrupted):
    recipe = replace(BRIEF, stratified=True)
    file = interrupted(device, recipe, 28)
    resumed = voxels.fit(balls(), device=device, recipe=recipe, checkpoint=file, resume=True)
    assert_same_grid(resumed, fitted(device, recipe))


def test_a_run_with_few_records_and_shared_moments_resumes(device, interrupted):
    recipe = replace(BRIEF, records=6000, shared_moments=True)
    file = interrupted(device, recipe, 1)
    assert checkpoint.read(file).position.rays < recipe.stages[0].rays
    resumed = voxels.fit(balls(), device=device, recipe=recipe, checkpoint=file, resume=True)
    assert_same_grid(resumed, fitted(device, recipe))


@pytest.mark.parametrize("failure", [RuntimeError, MemoryError])
def test_a_run_that_dies_resumes_from_its_last_checkpoint(device, tmp_path, monkeypatch, failure):
    def fail(_):
        raise failure

    # Running out of memory saves at once. Anything else relies on the periodic saves.
    seconds = 1e9 if failure is MemoryError else 0
    settings = {"device": device, "recipe": BRIEF, "checkpoint": tmp_path / "run.checkpoint"}
    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(Run, "enter_next_stage", fail)
        voxels.fit(balls(), checkpoint_seconds=seconds, **settings)
    assert checkpoint.read(settings["checkpoint"]).position.step == 20
    assert_same_grid(voxels.fit(balls(), resume=True, **settings), fitted(device, BRIEF))


def test_a_second_ctrl_c_waits_for_the_checkpoint(device, interrupted, monkeypatch, ctrl_c):
    def impatient(*arguments, write=checkpoint.write):
        ctrl_c()
        write(*arguments)

    monkeypatch.setattr(checkpoint, "write", impatient)
    assert checkpoint.read(interrupted(device, BRIEF, 20)).position.step == 20


def test_a_checkpoint_that_cannot_be_written_does_not_end_the_run(device, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr(checkpoint, "write", fail)
    settings = {"recipe": BRIEF, "checkpoint": tmp_path / "run", "checkpoint_seconds": 0}
    with pytest.warns(UserWarning, match="without a new checkpoint: the disk is full"):
        grid = voxels.fit(balls(), device=device, **settings)
    assert_same_grid(grid, fitted(device, BRIEF))


def test_a_checkpoint_replaces_only_a_checkpoint_or_an_empty_file(device, interrupted, tmp_path):
    (tmp_path / "run.checkpoint").touch()
    for step in (40, 20):
        file = interrupted(device, BRIEF, step)
        assert checkpoint.read(file).position.step == step
    fitted(device, BRIEF).save(file)
    before = file.read_bytes()
    with pytest.raises(FileExistsError, match="is not a checkpoint"):
        voxels.fit(balls(), device=device, recipe=BRIEF, checkpoint=file, checkpoint_seconds=0)
    assert file.read_bytes() == before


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


def test_too_few_records_still_reach_the_last_step(device):
    reports, recipe = [], replace(THOROUGH, records=12_000)
    grid = voxels.fit(balls(), device=device, recipe=recipe, progress=reports.append)
    steps = [report.step for report in reports]
    assert steps == sorted(set(steps))
    assert {80, 160, 240} <= set(steps)
    assert steps[-1] == reports[0].steps
    assert quality(grid, balls()) > GOOD - 1
    assert not np.array_equal(grid.sh.numpy(), fitted(device, THOROUGH).sh.numpy())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 1}, "seed=0, not 1"),
        ({"background": 0}, "background="),
        ({"radius": 2}, "radius=None"),
        ({"recipe": replace(BRIEF, decay=0.9)}, "recipe="),
        ({"scene": with_images(balls().images[::-1])}, "other training views"),
        ({"scene": in_other_units(balls(), 1, 1e-3)}, "other training views"),
    ],
    ids=["seed", "background", "radius", "recipe", "images", "poses"],
)
def test_a_mismatched_checkpoint_is_named_and_kept(device, interrupted, request, change, cause):
    file = interrupted(device, BRIEF, 1)
    before = file.read_bytes()
    request.getfixturevalue("no_training")
    settings = {"scene": balls(), "recipe": BRIEF, "checkpoint": file} | change
    with pytest.raises(ValueError, match=f"run.checkpoint: it was made with {cause}"):
        voxels.fit(device=device, resume=True, **settings)
    assert file.read_bytes() == before


def test_a_corrupt_checkpoint_is_named(device, interrupted, request):
    file = interrupted(device, BRIEF, 1)
    whole, saved, grid = file.read_bytes(), checkpoint.read(file), voxels.load(file, device)
    request.getfixturevalue("no_training")
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for spoil, cause in (
        (lambda: file.write_bytes(whole[:-100]), "truncated"),
        (lambda: file.write_bytes(flipped), "checksum"),
        (lambda: file.write_bytes(b""), "empty"),
        (lambda: grid.save(file), "not a lightkiln checkpoint"),
        (lambda: checkpoint.write(file, replace(saved, moments=saved.moments[1:])), "moments"),
        (lambda: checkpoint.write(file, replace(saved, position=Position(0, 21, 1, 0))), "step"),
        (file.unlink, "no such file"),
    ):
        spoil()
        with pytest.raises((ValueError, OSError), match=rf"run\.checkpoint: .*{cause}"):
            voxels.fit(balls(), device=device, recipe=BRIEF, checkpoint=file, resume=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"scene": balls().test}, "no training views"),
        ({"scene": "lego"}, "scene must be a Scene"),
        ({"scene": lk.Scene(balls().cameras[:1], balls().images[:1])}, "center= and radius="),
        ({"resolution": 1}, "resolution must be"),
        ({"resolution": 1291}, "resolution must be"),
        ({"steps": 0}, "steps must be"),
        ({"steps": 2.5}, "steps must be"),
        ({"seed": -1}, "seed must be"),
        ({"background": (1, 1)}, "background must be"),
        ({"background": (255, 255, 255)}, "background must be from 0 to 1"),
        ({"radius": np.ones((3, 3))}, "radius must be a number"),
        ({"center": (0, np.nan, 0)}, "center must be"),
        ({"radius": 0}, "radius must be"),
        ({"recipe": "best"}, "recipe must be"),
        ({"recipe": BRIEF, "steps": 5}, "pass neither"),
        ({"resume": True}, "resume needs checkpoint="),
        ({"checkpoint": Path(__file__) / "run.checkpoint"}, "is not a folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.usefixtures("no_training")
def test_a_bad_argument_is_named_before_training(device, arguments, cause):
    with pytest.raises((ValueError, TypeError, OSError), match=cause):
        voxels.fit(**{"scene": balls(), "device": device} | arguments)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_pose_that_is_not_finite_never_becomes_a_scene(value):
    with pytest.raises(ValueError, match="camera_to_world must be finite"):
        in_other_units(balls(), 1, (0, value, 0))


@pytest.mark.usefixtures("no_training")
def test_a_resolution_too_big_for_the_device_is_named(device, monkeypatch):
    # Some hosts really have the half terabyte that this needs. No GPU does.
    sysconf = os.sysconf
    monkeypatch.setattr(
        os, "sysconf", lambda name: 2**20 if name == "SC_PHYS_PAGES" else sysconf(name)
    )
    with pytest.raises(MemoryError, match=rf"resolution of 1290 can take .* GB, and {device}"):
        voxels.fit(balls(), device=device, recipe=Recipe((replace(STAGE, resolution=1290),)))


@pytest.mark.parametrize("shared_moments", [False, True])
@pytest.mark.parametrize("max_rows", [5000, 10**6])
def test_the_estimate_bounds_the_peak_of_memory(device, monkeypatch, max_rows, shared_moments):
    held, peak = [], 0

    def counted(allocate):
        def allocation(*arguments):
            nonlocal peak
            # An Array takes no weak references. The probe has the count of one that only we hold.
            held.append(object())
            counts = [sys.getrefcount(array) for array in held]
            held[:] = [a for a, uses in zip(held, counts, strict=True) if uses > counts[-1]]
            held.append(allocate(*arguments))
            peak = max(peak, sum(array.nbytes for array in held))
            return held[-1]

        return allocation

    for name in ("empty", "upload"):
        monkeypatch.setattr(_native, name, counted(getattr(_native, name)))
    monkeypatch.setattr(memory, "_SLACK", 2**15)  # the real one would hide this whole grid
    # With no threshold every voxel is kept, which is the worst case.
    stages = [
        replace(
            STAGE,
            resolution=side,
            steps=1,
            rays=64,
            keep_weight=0,
            max_rows=max_rows,
            crop=side == 32,
        )
        for side in (24, 32, 40)
    ]
    recipe = Recipe(stages, False, records=2**15, shared_moments=shared_moments)
    voxels.fit(balls(), device=device, recipe=recipe)
    assert peak <= voxels.estimate_memory(balls(), device=device, recipe=recipe) < 2 * peak


def test_images_of_mixed_sizes(device):
    def cut(camera, width, height):
        return replace(camera, cx=width / 2 + 1, cy=height / 2, width=width, height=height)

    sizes = [(24, 40), (45, 27), (32, 32)]
    scene = seen_by([cut(camera, *sizes[at % 3]) for at, camera in enumerate(balls().cameras)])
    grid = voxels.fit(scene, device=device, recipe=THOROUGH)
    assert quality(grid, balls()) > GOOD - 1


def test_orthographic_cameras(device):
    scene = seen_by([replace(one, fx=12, fy=12, orthographic=True) for one in balls().cameras])
    grid = voxels.fit(scene, device=device, recipe=THOROUGH)
    assert min(quality(grid, scene), quality(grid, balls())) > GOOD - 1


def test_opaque_images_fit_like_transparent_ones(device):
    opaque = with_images(over_background(image, 1.0).clip(0, 1) for image in balls().images)
    assert quality(voxels.fit(opaque, device=device, recipe=THOROUGH), balls()) > GOOD


def test_opaque_images_have_no_alpha_to_fit(device):
    opaque = with_images(image[..., :3] for image in balls().images)
    recipes = BRIEF, replace(BRIEF, alpha_weight=1)
    assert_same_grid(*(voxels.fit(opaque, device=device, recipe=one) for one in recipes))


def test_a_black_background(device):
    grid = voxels.fit(balls(), device=device, recipe=THOROUGH, background=0)
    assert grid.options.background == (0, 0, 0)
    assert quality(grid, balls(), 0.0) > GOOD


def test_the_units_of_a_scene_do_not_matter(device):
    large = in_other_units(balls(), 100, 1000)
    grid = voxels.fit(large, device=device, recipe=THOROUGH)
    assert quality(grid, large) == pytest.approx(
        quality(fitted(device, THOROUGH), balls()), abs=0.2
    )


@pytest.mark.parametrize("box", [{"center": (5, 0, 0)}, {"radius": 0.2}], ids=["beside", "small"])
def test_a_box_that_most_rays_miss_is_warned_of(device, box):
    with pytest.warns(UserWarning, match=r"\d+% of the rays .* miss the box"):
        voxels.fit(balls(), device=device, recipe=Recipe((STAGE,)), **box)


@pytest.mark.filterwarnings("error")
def test_rays_of_the_background_may_miss_a_tight_box(device):
    wide = seen_by([replace(one, fx=one.fx / 3, fy=one.fy / 3) for one in balls().cameras])
    voxels.fit(wide, device=device, recipe=Recipe((STAGE,)), radius=1)


@pytest.mark.filterwarnings("ignore:.*miss the box")
def test_a_given_box_is_kept(device):
    recipe = Recipe((replace(STAGE, steps=1),))
    grid = voxels.fit(balls(), device=device, recipe=recipe, center=(1, 2, 3), radius=(3, 2, 1))
    assert (grid.shape, grid.box) == ((12, 8, 4), ((1, 2, 3), (3, 2, 1)))


def test_a_scene_of_only_background_gives_an_empty_grid(device, tmp_path):
    blank = with_images(np.zeros_like(balls().images))
    with pytest.warns(UserWarning, match="no voxel is left"):
        voxels.fit(blank, device=device, recipe=BRIEF).save(tmp_path / "blank.lkv")
    grid = voxels.load(tmp_path / "blank.lkv", device)
    assert grid.density.shape[0] == 0
    assert quality(grid, blank) == np.inf


@pytest.mark.parametrize("recipe", ["default", "svox2"])
def test_one_step_gives_a_grid_that_can_be_saved_and_drawn(device, tmp_path, recipe):
    voxels.fit(balls(), 32, 1, device, recipe=recipe).save(tmp_path / "one.lkv")
    grid = voxels.load(tmp_path / "one.lkv", device)
    assert max(grid.shape) == 32
    assert grid.density.shape[0] > 0
    assert quality(grid, balls()) > 5


def test_a_recipe_of_one_step_takes_it(device):
    reports, recipe = [], Recipe((replace(STAGE, steps=1),))
    grid = voxels.fit(balls(), device=device, recipe=recipe, progress=reports.append)
    assert [(report.step, report.steps) for report in reports] == [(1, 1)]
    assert abs(grid.sh.numpy()).max() == pytest.approx(STAGE.color_rate[0], rel=0.01)


def test_the_default_recipe_names_a_bad_resolution():
    with pytest.raises(ValueError, match="resolution must be from 2 to 1290, got 0"):
        voxels.default_recipe(0)


def test_the_svox2_recipe_has_the_schedule_of_svox2():
    recipe, k = voxels.svox2_recipe(), np.arange(128_000)
    assert [(stage.resolution, stage.steps, stage.rays) for stage in recipe.stages] == [
        (256, 38_400, 5000),
        (512, 89_600, 5000),
    ]
    found = np.vstack([recipe.schedule(0, 0, 38_400, 1), recipe.schedule(1, 38_400, 89_600, 1)])
    warmup = 0.01 + 0.99 * np.sin(np.pi / 2 * np.minimum(k / 15_000, 1))
    density = 30 * (0.05 / 30) ** (k / 250_000) * warmup
    color = 0.01 * (5e-6 / 0.01) ** (k / 250_000)
    variation = np.outer(k < 38_400, [1e-5, 1e-3]) / (0.01 * 256**3)  # a mean over 1% of the voxels
    np.testing.assert_allclose(found, np.column_stack([density, color, variation]), rtol=1e-6)
