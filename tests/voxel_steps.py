"""Fused steps of a voxel fit on noise, and what the reference expects of them."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import lightkiln as lk
from lightkiln import voxels
from lightkiln.devices import device_number
from lightkiln.reference import voxels as reference
from lightkiln.reference.optimizers import rmsprop
from lightkiln.testing.voxels import as_frame, as_view
from lightkiln.voxels import Recipe
from lightkiln.voxels.checkpoint import Position
from lightkiln.voxels.host_grid import numbered
from lightkiln.voxels.training import Run
from voxel_scene import STAGE, balls

SEED = 0x1234_5678_9ABC_DEF0  # both halves enter the key
BFLOAT16 = 2**-8  # the largest relative error of rounding to it
LARGEST_HARMONIC = 0.631
FLOAT_SUMS = 5e-5  # the error of float32 sums that cancel, as a share of the largest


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


def all_rays(scene):
    """The origins, directions, RGBA bytes and views of every pixel. A masked one is no ray."""
    rays = []
    for at, (camera, mask) in enumerate(zip(scene.cameras, scene.masks, strict=True)):
        origins, directions = reference.camera_rays(as_view(camera))
        if mask is not None:
            directions[~mask.ravel()] = np.nan
        rays.append((origins, directions, scene.images[at].reshape(-1, 4), [at] * len(origins)))
    return [*map(np.concatenate, zip(*rays, strict=True))]


def noise_for(cameras):
    random = np.random.default_rng(1)
    shapes = [(camera.height, camera.width, 4) for camera in cameras]
    return lk.Scene(cameras, [random.integers(0, 256, shape, np.uint8) for shape in shapes])


@cache
def noisy_views():
    """Three sizes, unequal focal lengths, one orthographic camera, and noise for every byte."""
    first, second, third = balls().cameras[0:18:6]
    cameras = [
        first.resized((9, 14)),
        replace(second.resized((16, 7)), cx=6.5),
        replace(third.resized((8, 8)), fx=4.1, fy=3.7, orthographic=True),
    ]
    return noise_for(cameras)


def noisy_background(frame, densities=(-1, 3), side=6, layers=4):
    """With holes, negative densities and clamped colours."""
    random = np.random.default_rng(3)
    occupied = random.random((2 * side, side)) < 0.8
    data = random.normal(0, 1.5, (occupied.sum(), layers, 4)).astype(np.float32)
    data[..., 3] = random.uniform(*densities, data.shape[:2])
    return voxels.Background(numbered(occupied), data, frame)


def noisy_run(
    device,
    densities=(-3, 6),
    stage=STAGE,
    *,
    views=None,
    gains=None,
    background=None,
    options=None,
    **settings,
):
    """Off-centre and not a cube, with holes, negative densities and clamped colours."""
    views, layers = views or noisy_views(), background.data.shape[1] if background else 0
    usual = {"stop_threshold": 0.05, "slices": 3, "round_steps": 1, "layers": layers}
    recipe = Recipe((stage,), **usual | settings)
    random = np.random.default_rng(2)
    occupied = random.random((12, 9, 10)) < 0.8
    rows = int(occupied.sum())
    density = random.uniform(*densities, (rows, 1)).astype(np.float32)
    sh = random.normal(0, 1, (rows, 27)).astype(np.float32)
    options = voxels.Options(
        stop_threshold=recipe.stop_threshold, background=(0.9, 0.2, 0.5), **options or {}
    )
    box = (0.1, -0.2, 0.05), (1.5, 1.125, 1.25)
    grid = voxels.Grid(numbered(occupied), density, sh, *box, options, background)
    start = grid.to(device), Position(0, 0, stage.rays, 0)
    calibration = voxels.Calibration.of(views, gains=gains)
    return Run(views, recipe, SEED, device_number(device), *start, calibration=calibration), recipe


def state_of(run):
    """The values and the moments of each row, with density's first."""
    values = np.hstack([run.grid.density.numpy(), run.grid.sh.numpy()])
    return values.astype(np.float64), run.moments.numpy().astype(np.float64)


def background_state_of(run):
    """The values [rows, layers, 4], and the moments of colour and of density."""
    tensors = run.grid.background.data, run.background_moments
    return tuple(tensor.numpy().astype(np.float64) for tensor in tensors)


def twin_of(run):
    grid, behind, ndc = run.grid, run.grid.background, run.grid.options.ndc
    values, _ = state_of(run)
    if behind:
        frame = behind.frame and as_frame(behind.frame)
        behind = reference.Background(behind.links.numpy(), background_state_of(run)[0], frame)
    ndc = ndc and reference.Ndc(ndc, as_frame(grid.options.ndc_frame))
    return reference.Grid(grid.links.numpy(), values[:, :1], values[:, 1:], *grid.box, behind, ndc)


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


def rates_at(step, *ranges):
    starts, ends = np.transpose(ranges)
    return starts * (ends / starts) ** (step / STAGE.steps)


def slice_at(step, rows, slices):
    """Which rows a step smooths."""
    return np.arange(rows) // -(-rows // slices) == step


def check_background_step(run, recipe, step, before, moments, gradient):
    """`before` is the reference's grid, and `gradient` that of the rays for its background."""
    [stage], behind = recipe.stages, before.background
    links, values, layers = behind.links, behind.data, recipe.layers
    # A recipe's densities are per radius of the unit sphere.
    radius = np.linalg.norm(behind.frame.axes[0]) if behind.frame else before.radius[0]
    units = np.array([1, 1, 1, radius])
    smoothed = np.isin(links, np.flatnonzero(slice_at(step, len(values), recipe.slices)))
    cells = np.flatnonzero(smoothed.repeat(layers))
    # The mean is over a slice's share of a background with no holes.
    share = len(cells) * recipe.slices / (links.size * layers)
    of_density, of_color = share * np.array(stage.background_variation)
    gradient = gradient / units + reference.background_tv_gradient(
        replace(behind, data=values * units),
        cells,
        color_weight=of_color,
        density_weight=of_density,
    )
    touched = gradient.any(axis=2)
    assert 0.2 < touched.mean() < 1

    owner = [0, 0, 0, 1]  # the colours share a moment
    size = np.sqrt(gradient**2 @ (np.eye(2)[owner] / (3, 1)))
    _, squares, _ = rmsprop(size, moments, size, touched, rate=0, beta=recipe.decay)
    rates = rates_at(step, stage.background_color_rate, stage.background_density_rate)
    gain = (rates / (np.sqrt(squares) + stage.background_epsilon / np.array([1, layers])))[
        ..., owner
    ]
    gain[..., 3] *= (
        1 + recipe.growth * np.minimum(abs(values[..., 3]) * radius / layers, 8)
    ) / radius
    # A texel's place goes through two approximate arctangents, too.
    error = 4 * FLOAT_SUMS * np.broadcast_to(size.max(axis=(0, 1)), size.shape)

    new_values, new_moments = background_state_of(run)
    np.testing.assert_array_equal(new_values[~touched], values[~touched])
    np.testing.assert_array_equal(new_moments[~touched], moments[~touched])
    np.testing.assert_array_less(abs(np.sqrt(new_moments) - np.sqrt(squares)), error)
    expected = values - gain * gradient
    np.testing.assert_array_less(abs(new_values - expected), 4 * gain * error[..., owner] + 1e-6)


def check_two_steps(
    device, *, draw=at_random, alpha_slope=None, stage=STAGE, views=None, gains=None, **settings
):
    """Each is judged from the state that the kernel itself had reached."""
    views = views or noisy_views()
    run, recipe = noisy_run(device, stage=stage, views=views, gains=gains, **settings)
    gains = np.ones((len(views), 3)) if gains is None else gains
    every = all_rays(views)
    counted = len(every[0]) - sum((~mask).sum() for mask in views.masks if mask is not None)
    links, options = run.grid.links.numpy(), run.grid.options
    march = reference.Options(stop_thresh=options.stop_threshold, background=options.background)
    # A recipe's densities are per half of the box's longest side.
    units = np.array([max(run.grid.radius)] + [1] * 27)
    # Harmonics that share a moment act as if each had the root mean square of their gradients.
    owner = np.r_[0, 1 + np.arange(27) // 9] if recipe.shared_moments else np.arange(28)
    averaging = np.eye(owner.max() + 1)[owner] / np.bincount(owner)

    for step in range(2):
        values, moments = state_of(run)
        grid = twin_of(run)
        far_moments = background_state_of(run)[1] if grid.background else None
        drawn = [draw(step, ray) * len(every[0]) >> 64 for ray in range(STAGE.rays)]
        *rays, pixels, sources = (each[drawn] for each in every)
        seen = reference.render_rays(grid, *rays, march)
        assert 0 < (seen.alpha == 1).sum() < (seen.alpha > 0).sum() < STAGE.rays
        alpha = pixels[:, 3:] / 255
        target = pixels[:, :3] / 255 / gains[sources] * alpha + (1 - alpha) * options.background
        target = np.where(np.isnan(rays[1]), seen.color, target)  # what is no ray has no error
        spread = stage.spread / units[0]
        loss = reference.loss_gradients(
            grid,
            *rays,
            target,
            march,
            lambda_beta=recipe.beta,
            lambda_sparsity=recipe.sparsity,
            lambda_spread=spread,
        )
        gradient = np.hstack([loss.density, loss.sh])
        if alpha_slope:
            slope = alpha_slope(seen.alpha - pixels[:, 3] / 255)
            gradient[:, :1] += reference.render_rays_backward(
                grid, *rays, march, alpha=slope
            ).density
        smoothed = slice_at(step, len(values), recipe.slices)
        variation = variation_gradient(links, values * units, recipe.slices)
        gradient = gradient / units + variation * smoothed[:, None]
        touched = loss.touched | smoothed
        assert not touched.all()

        size = np.sqrt(gradient**2 @ averaging)[:, owner]
        before = moments[:, owner] / units**2
        _, squares, _ = rmsprop(values, before, size, touched, rate=0, beta=recipe.decay)
        rates = rates_at(step, STAGE.density_rate, *[STAGE.color_rate] * 27)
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
        error = 1.1 * BFLOAT16 * np.hstack(terms) / units + FLOAT_SUMS * abs(gradient).max(axis=0)
        if spread:  # its terms are rounded too, and are larger than what they sum to
            of_spread = reference.render_rays_backward(
                grid, *rays, march, spread=spread / len(target)
            )
            error[:, 0] += 4 * BFLOAT16 * abs(of_spread.density).max() / units[0]

        total, compared = run.train_round()
        new_values, new_moments = state_of(run)
        assert compared == round(target.size * counted / len(every[0]))
        assert total == pytest.approx(np.square(seen.color - target).sum(), rel=1e-4)
        np.testing.assert_array_equal(new_values[~touched], values[~touched])
        np.testing.assert_array_equal(new_moments[~touched], moments[~touched])
        found = np.sqrt(new_moments[:, owner]) / units
        np.testing.assert_array_less(abs(found - np.sqrt(squares)), error)
        # The error reaches a move through the gradient, and up to three times through its moment.
        expected = values - gain * gradient
        np.testing.assert_array_less(abs(new_values - expected), 4 * gain * error + 1e-6)
        if grid.background:
            check_background_step(run, recipe, step, grid, far_moments, loss.background)
