"""Whole runs of a voxel fit."""

import os
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import lightkiln as lk
from lightkiln import _native, voxels
from lightkiln.metrics import over_background
from lightkiln.voxels import Recipe, Stage, checkpoint, memory
from lightkiln.voxels.checkpoint import Position
from lightkiln.voxels.training import Run
from voxel_fits import assert_same_grid, in_other_units, quality
from voxel_scene import CENTERS, RADII, STAGE, balls, seen_by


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


@cache
def fitted(device, recipe):
    return voxels.fit(balls(), device=device, recipe=recipe)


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
        ({"scene": lk.Scene(balls().cameras[:1], balls().images[:1])}, "too few images"),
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


def test_a_gpu_may_try_a_fit_whose_bound_it_cannot_hold(monkeypatch):
    recipe, views = voxels.default_recipe(), balls().train
    bound = memory.peak_bytes(views, recipe)
    monkeypatch.setattr(_native, "describe_gpu", lambda _: ("small", 80, bound))
    monkeypatch.setattr(_native, "gpu_memory_in_use", lambda _: 0.7 * bound)
    memory.require_room(views, recipe, 0)
    monkeypatch.setattr(_native, "gpu_memory_in_use", lambda _: 0.9 * bound)
    with pytest.raises(MemoryError, match="resolution of 576 can take"):
        memory.require_room(views, recipe, 0)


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


def test_a_given_box_is_filled_to_its_corners(device):
    def starts_full(**options):
        full = []
        voxels.fit(
            *(balls(), 32, 20, device),
            progress=lambda now: full.append(now.snapshot().links.numpy().min() >= 0),
            **options,
        )
        return full[0]

    assert starts_full(radius=1)
    assert not starts_full()
    assert not starts_full(radius=1, recipe="svox2")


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
    found = np.vstack(
        [recipe.schedule(0, 0, 38_400, (1, 1)), recipe.schedule(1, 38_400, 89_600, (1, 1))]
    )[:, :4]
    warmup = 0.01 + 0.99 * np.sin(np.pi / 2 * np.minimum(k / 15_000, 1))
    density = 30 * (0.05 / 30) ** (k / 250_000) * warmup
    color = 0.01 * (5e-6 / 0.01) ** (k / 250_000)
    variation = np.outer(k < 38_400, [1e-5, 1e-3]) / (0.01 * 256**3)  # a mean over 1% of the voxels
    np.testing.assert_allclose(found, np.column_stack([density, color, variation]), rtol=1e-6)
