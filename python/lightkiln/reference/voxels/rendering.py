"""Volume rendering of rays, and its gradient."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from lightkiln.reference.voxels.background import pass_through, pass_through_backward
from lightkiln.reference.voxels.grids import (
    Floats,
    Grid,
    Mask,
    coordinate_gradient,
    interpolate,
    scatter,
)
from lightkiln.reference.voxels.harmonics import harmonics, harmonics_backward
from lightkiln.reference.voxels.marching import Options, Step, cast, cast_backward, march
from lightkiln.reference.voxels.ndc import warp, warp_backward, world_depth_backward
from lightkiln.reference.voxels.spread import spread_of

DEFAULTS = Options()
BETA_EPSILON = 1e-3  # keeps the beta term finite on a ray that meets nothing


@dataclass(frozen=True)
class Rendering:
    """What Q rays see. Only the colour and the sparsity include a background's spheres.

    Attributes:
        color: [Q, 3], with no upper bound.
        depth: [Q], in world units along the ray and premultiplied by alpha.
        alpha: [Q], 1 - the final transmittance, and so 1 for a ray that stopped.
        sparsity: [Q], the sum of log(1 + 2 sigma²) over the samples that pass.
        spread: [Q], the sum of w_i w_j |t_i - t_j| over all ordered pairs of those samples and of
            one more, past the box, that holds the final transmittance.
    """

    color: Floats
    depth: Floats
    alpha: Floats
    sparsity: Floats
    spread: Floats


@dataclass(frozen=True)
class Gradients:
    """Gradients shaped as the inputs. `touched` [M] marks the corners of samples that pass."""

    density: Floats
    sh: Floats
    touched: Mask
    origins: Floats
    directions: Floats
    background: Floats  # it has no rows if the grid has none


def render_rays(
    grid: Grid, origins: ArrayLike, directions: ArrayLike, options: Options = DEFAULTS
) -> Rendering:
    """Renders world rays [Q, 3]. The length of a direction does not matter."""
    if grid.ndc:
        warped = warp(grid.ndc, origins, directions, options.near_clip)
        plain, unclipped = replace(grid, ndc=None), replace(options, near_clip=0.0)
        seen = render_rays(plain, warped.origins, warped.directions, unclipped)
        return replace(seen, depth=warped.world_depth(seen.depth, seen.alpha))

    rays = cast(grid, origins, directions, options)
    steps, transmittance = march(grid, rays, options)
    basis = harmonics(rays.direction, grid.sh.shape[1] // 3)

    color = transmittance[:, None] * np.broadcast_to(options.background, 3)
    depth, sparsity = np.zeros((2, len(color)))
    if grid.background:
        beyond = pass_through(grid, origins, directions, transmittance, options)
        color, sparsity = beyond.color, beyond.sparsity
    for step in steps:
        _, emitted = _shade(grid, step, basis)
        color[step.ray] += (step.before - step.after)[:, None] * emitted
        depth[step.ray] += (step.before - step.plain_after) * step.t / rays.speed[step.ray]
        sparsity[step.ray] += np.log1p(2 * step.sigma**2)
    spread, _ = spread_of(rays, steps, transmittance, options)
    return Rendering(color, depth, 1 - transmittance, sparsity, spread)


def render_rays_backward(
    grid: Grid,
    origins: ArrayLike,
    directions: ArrayLike,
    options: Options = DEFAULTS,
    *,
    color: ArrayLike = 0.0,
    depth: ArrayLike = 0.0,
    alpha: ArrayLike = 0.0,
    sparsity: ArrayLike = 0.0,
    spread: ArrayLike = 0.0,
    beta: ArrayLike = 0.0,
) -> Gradients:
    """The gradient of a loss, holding fixed which samples exist, pass and stop their ray.

    `color` [Q, 3], `depth`, `alpha`, `sparsity` and `spread` [Q] are the loss's gradients for those
    outputs. `beta` [Q] weighs a further term, log T + log(1 - T + 1e-3) of the grid's final
    transmittance. On a ray that stopped, log T still follows the samples, while T itself is 0. One
    number serves for every ray. An opaque last sample's density moves only the depth and the
    sparsity.
    """
    if grid.ndc:
        warped = warp(grid.ndc, origins, directions, options.near_clip)
        plain, unclipped = replace(grid, ndc=None), replace(options, near_clip=0.0)
        inner = (plain, warped.origins, warped.directions, unclipped)
        seen = render_rays(*inner)
        by_depth = world_depth_backward(warped, seen.depth, seen.alpha, np.asarray(depth, float))
        found = render_rays_backward(
            *inner,
            color=color,
            depth=by_depth.depth,
            alpha=by_depth.alpha + np.asarray(alpha),
            sparsity=sparsity,
            spread=spread,
            beta=beta,
        )
        moved, turned = warp_backward(warped, found.origins, found.directions, by_depth)
        return replace(found, origins=moved, directions=turned)

    rays = cast(grid, origins, directions, options)
    steps, transmittance = march(grid, rays, options)
    basis = harmonics(rays.direction, grid.sh.shape[1] // 3)
    count = len(transmittance)
    d_color = np.broadcast_to(np.asarray(color, np.float64), (count, 3))
    d_depth, d_alpha, d_sparsity, d_spread, d_beta = (
        np.broadcast_to(np.asarray(values, np.float64), count)
        for values in (depth, alpha, sparsity, spread, beta)
    )

    d_density, d_sh = np.zeros(grid.density.shape), np.zeros(grid.sh.shape)
    touched = np.zeros(len(grid.density), np.bool_)
    d_origin, d_heading = np.zeros((2, count, 3))
    d_start, d_speed = np.zeros((2, count))
    d_basis = np.zeros_like(basis)

    backdrop = transmittance[:, None] * np.broadcast_to(options.background, 3)
    d_background, (d_origins, d_directions) = np.zeros((0, 0, 4)), np.zeros((2, count, 3))
    if grid.background:
        beyond = pass_through(grid, origins, directions, transmittance, options)
        backdrop = beyond.color
        d_background, d_origins, d_directions = pass_through_backward(
            beyond, options, d_color, d_sparsity
        )

    spreads, spread_slopes = spread_of(rays, steps, transmittance, options)
    spread_values = d_spread[:, None] * spread_slopes
    d_speed -= d_spread * spreads / rays.speed

    # A sample dims everything behind it. `behind` is the loss's gradient for the logarithm of the
    # light that gets that far, and it grows as the samples are visited from back to front.
    behind = np.vecdot(d_color, backdrop)
    behind += transmittance * (spread_values[np.arange(count), rays.count] - d_alpha)
    behind += d_beta * (1 - transmittance / (1 - transmittance + BETA_EPSILON))
    for step in reversed(steps):
        ray, cells, sigma = step.ray, step.cells, step.sigma
        coefficients, emitted = _shade(grid, step, basis)
        weight, depth_weight = step.before - step.after, step.before - step.plain_after
        delta, distance = options.step_size / rays.speed[ray], step.t / rays.speed[ray]
        value = np.vecdot(d_color[ray], emitted) + spread_values[ray, step.index]
        depth_value = d_depth[ray] * distance

        # The thickness is sigma * delta.
        d_thickness = np.where(step.opaque, 0, step.after * value - behind[ray])
        d_thickness += step.plain_after * depth_value
        behind[ray] += weight * value + depth_weight * depth_value
        d_sigma = d_thickness * delta + d_sparsity[ray] * 4 * sigma / (1 + 2 * sigma**2)
        d_emitted = np.where(emitted > 0, weight[:, None] * d_color[ray], 0)
        d_coefficients = (d_emitted[:, :, None] * basis[ray, None]).reshape(len(ray), -1)

        scatter(d_density, cells, d_sigma[:, None])
        scatter(d_sh, cells, d_coefficients)
        touched[cells.rows[cells.rows >= 0]] = True

        d_point = coordinate_gradient(grid.density, cells, d_sigma[:, None])
        d_point += coordinate_gradient(grid.sh, cells, d_coefficients)
        d_distance = depth_weight * d_depth[ray]
        d_origin[ray] += d_point
        d_heading[ray] += d_point * step.t[:, None]
        d_start[ray] += np.vecdot(d_point, rays.heading[ray]) + d_distance / rays.speed[ray]
        d_speed[ray] -= (d_thickness * sigma * delta + d_distance * distance) / rays.speed[ray]
        d_basis[ray] += (d_emitted[:, :, None] * coefficients).sum(axis=1)

    moved, turned = cast_backward(
        grid,
        rays,
        options,
        d_direction=harmonics_backward(rays.direction, d_basis),
        d_speed=d_speed,
        d_origin=d_origin,
        d_heading=d_heading,
        d_start=d_start,
    )
    return Gradients(
        d_density, d_sh, touched, d_origins + moved, d_directions + turned, d_background
    )


def _shade(grid: Grid, step: Step, basis: Floats) -> tuple[Floats, Floats]:
    """The samples' coefficients [K, 3, B] and colours [K, 3], given every ray's harmonics."""
    coefficients = interpolate(grid.sh, step.cells).reshape(len(step.ray), 3, -1)
    return coefficients, np.maximum(0, 0.5 + np.vecdot(coefficients, basis[step.ray, None]))
