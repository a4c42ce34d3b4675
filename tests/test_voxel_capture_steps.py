"""What photographs add to a fused step: a background, NDC, spread, lenses, masks and gains."""

from dataclasses import replace

import numpy as np
import pytest

import lightkiln as lk
from lightkiln.bench.voxel_cases import FORWARD, SKEWED
from lightkiln.lens import Distortion
from lightkiln.projection import rays_through
from voxel_scene import STAGE
from voxel_steps import (
    background_state_of,
    check_two_steps,
    noise_for,
    noisy_background,
    noisy_run,
    noisy_views,
    state_of,
)

SURROUNDED = replace(
    STAGE,
    background_resolution=6,
    background_density_rate=(0.4, 0.1),
    background_color_rate=(0.06, 0.02),
    background_epsilon=1e-4,
)
SMOOTHED = replace(SURROUNDED, background_variation=(0.3, 0.8))
BEHIND = {"background": noisy_background(SKEWED), "stage": SMOOTHED}
GAINS = np.array([[1.3, 0.8, 1.0], [0.6, 0.9, 1.5], [1.1, 1.4, 0.7]])


def in_ndc(**lens):
    cameras = [replace(camera, fx=8, fy=7, **lens) for camera in FORWARD.cameras()]
    options = {"ndc": FORWARD.options.ndc, "ndc_frame": SKEWED}
    return {"views": noise_for(cameras), "options": options}


def through(distortion):
    """The first two views have that lens, and the last has none."""
    *bent, plain = noisy_views().cameras
    return noise_for([*(replace(camera, distortion=distortion) for camera in bent), plain])


def masked(fill=None):
    """The second view has no mask. `fill` replaces the bytes that the others' hide."""
    views, random = noisy_views(), np.random.default_rng(4)
    images = [image.copy() for image in views.images]
    masks = [random.random(image.shape[:2]) < 0.6 for image in images]
    masks[1] = None
    # These bytes mark a masked pixel on the device, and here are just a transparent one.
    images[1][::2] = 1, 0, 0, 0
    if fill is not None:
        for at in (0, 2):
            images[at][~masks[at]] = fill
    return lk.Scene(views.cameras, images, masks=masks)


def whole_state_of(run):
    return *state_of(run), *background_state_of(run)


@pytest.mark.parametrize(
    "settings",
    [
        {"background": noisy_background(None), "stage": SURROUNDED},
        {"stage": SURROUNDED},
        {},
        {"sparsity": 3e-5},
        {"beta": 0.02},
        {"growth": 3, "decay": 0.6, "shared_moments": True},
        {"background": noisy_background(SKEWED, (-5, 25))},
    ],
    ids=["plain", "frame", "variation", "sparsity", "beta", "rmsprop", "stops"],
)
def test_steps_with_a_background_equal_the_reference(device, settings):
    check_two_steps(device, **BEHIND | settings)


def test_alpha_is_the_grids_alone(device):
    check_two_steps(
        device, alpha_weight=0.6, alpha_slope=lambda error: 0.4 * error / STAGE.rays, **BEHIND
    )


@pytest.mark.parametrize("place", [{}, BEHIND, in_ndc()], ids=["bounded", "unbounded", "forward"])
def test_steps_with_spread_equal_the_reference(device, place):
    # The kernels count a stopped ray's last light at its last sample, and the reference drops it.
    hard = {"stop_threshold": 1e-4, "densities": (-10, 20)}
    check_two_steps(device, **place | hard | {"stage": replace(SMOOTHED, spread=0.3)})


@pytest.mark.parametrize("lens", [None, Distortion(k1=0.1, p1=0.02)], ids=["pinhole", "lens"])
def test_steps_in_ndc_equal_the_reference(device, lens):
    check_two_steps(device, **in_ndc(distortion=lens))


@pytest.mark.parametrize(
    "lens",
    [
        Distortion(k1=-0.4, k2=0.3, p1=0.05, p2=-0.04, k3=0.5, k4=0.9),
        Distortion(k1=0.2, k2=-0.1, fisheye=True),
    ],
    ids=["barrel", "fisheye"],
)
def test_steps_through_a_lens_equal_the_reference(device, lens):
    check_two_steps(device, views=through(lens), **BEHIND)


def test_a_pixel_that_has_no_ray_teaches_nothing(device):
    views = through(Distortion(k1=-1.5))  # no pixel is at the very edge of this one's fold
    assert np.isnan(rays_through(views.cameras[1], np.array([[15.5, 0.5]]))[1]).all()
    check_two_steps(device, views=views, **BEHIND)


def test_steps_with_masks_equal_the_reference(device):
    check_two_steps(device, views=masked(), beta=0.02, sparsity=3e-5, **BEHIND)


@pytest.mark.parametrize("fill", [0, 255, (1, 0, 0, 0)], ids=str)
def test_what_a_mask_hides_changes_no_bit(device, fill):
    settings = {"round_steps": 4, "alpha_weight": 0.5} | BEHIND
    first, second = (noisy_run(device, views=masked(one), **settings)[0] for one in (None, fill))
    assert first.train_round() == pytest.approx(second.train_round(), rel=1e-9)
    np.testing.assert_equal(whole_state_of(first), whole_state_of(second))


def test_transparency_under_a_mask_does_not_start_the_training_of_alpha(device):
    def trained(hidden_alpha):
        views = masked()
        images = [image.copy() for image in views.images]
        for image, mask in zip(images, views.masks, strict=True):
            image[..., 3] = 255 if mask is None else np.where(mask, 255, hidden_alpha)
        views = lk.Scene(views.cameras, images, masks=views.masks)
        run, _ = noisy_run(device, views=views, alpha_weight=0.5)
        run.train_round()
        return state_of(run)

    np.testing.assert_equal(trained(0), trained(255))


def test_gains_divide_an_images_colours_but_not_what_shows_through_it(device):
    check_two_steps(device, gains=GAINS, **BEHIND)


def test_a_round_with_a_background_equals_its_steps_taken_singly(device):
    # What rays skip is refreshed once a round, so no density may cross zero.
    whole, single = (noisy_run(device, (8, 12), round_steps=n, **BEHIND)[0] for n in (4, 1))
    whole.train_round()
    for _ in range(4):
        single.train_round()
    np.testing.assert_equal(whole_state_of(whole), whole_state_of(single))


def test_a_step_whose_records_do_not_fit_leaves_the_background_as_it_was(device):
    run, _ = noisy_run(device, records=3000, **BEHIND)
    before = whole_state_of(run)
    assert run.train_round() == (0, 0)
    np.testing.assert_equal(whole_state_of(run), before)
    for _ in range(10):
        rays = run.position.rays
        if run.train_round()[1]:
            break

    # Nor is any of its gradient left over for the step that is taken instead.
    roomy, _ = noisy_run(device, **BEHIND | {"stage": replace(SMOOTHED, rays=rays)})
    roomy.train_round()
    assert run.position.step == roomy.position.step == 1
    assert not np.array_equal(background_state_of(run)[0], before[2])
    np.testing.assert_equal(whole_state_of(run), whole_state_of(roomy))
