"""The fused steps of a voxel fit, against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from voxel_scene import STAGE
from voxel_steps import check_two_steps, noisy_run, random_key, state_of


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
