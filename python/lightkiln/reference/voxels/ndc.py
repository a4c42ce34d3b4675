"""World rays into a grid in normalised device coordinates, and depths back out of it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lightkiln.reference.voxels.frames import Ndc
from lightkiln.reference.voxels.grids import Floats, Mask
from lightkiln.reference.voxels.marching import across, unit_rays

FURTHEST = 0.9999  # of the way to infinity, which keeps depths finite


@dataclass(frozen=True)
class Warped:
    """Q world rays, each straightened to run from where it starts to its vanishing point."""

    ndc: Ndc
    ahead: Mask  # [Q]: it is a ray, and moves away from the frame's camera
    length: Floats  # [Q], of the direction as it was given
    direction: Floats  # [Q, 3], in the world, of length 1
    velocity: Floats  # [Q, 3], that direction in the frame
    distance: Floats  # [Q], in the world, from the origin to the start
    on_plane: Mask  # [Q]: it starts on the near plane, and not at the near clip
    start: Floats  # [Q, 3], in the frame

    @property
    def origins(self) -> Floats:
        """[Q, 3], in NDC."""
        return self.ndc.project(self.start)

    @property
    def directions(self) -> Floats:
        """[Q, 3], in NDC, and as long as the way to infinity. A ray that misses has none."""
        vanishing = self.ndc.project(self.velocity)
        vanishing[:, 2] = 1
        return np.where(self.ahead[:, None], vanishing - self.origins, 0)

    @property
    def span(self) -> Floats:
        """[Q]: the length of those directions."""
        return np.where(self.ahead, np.linalg.norm(self.directions, axis=1), 1)

    @property
    def reach(self) -> Floats:
        """[Q]: the world distance from the start to halfway."""
        return self.start[:, 2] / self.velocity[:, 2]

    def share(self, depth: Floats, alpha: Floats) -> Floats:
        """[Q]: how far to infinity the rays' depths in NDC lie, before any clamp."""
        return np.asarray(depth / (np.where(alpha > 0, alpha, np.inf) * self.span))

    def world_depth(self, depth: Floats, alpha: Floats) -> Floats:
        """[Q]: the world distance to the point at a depth in NDC. Both are times alpha."""
        share = self.share(depth, alpha).clip(0, FURTHEST)
        return np.asarray(alpha * (self.distance + self.reach * share / (1 - share)))


@dataclass(frozen=True)
class DepthGradients:
    """Of `world_depth`, for its arguments and for the properties of `Warped`. Each is [Q]."""

    depth: Floats
    alpha: Floats
    distance: Floats
    reach: Floats
    span: Floats


def warp(ndc: Ndc, origins: ArrayLike, directions: ArrayLike, near_clip: float) -> Warped:
    """World rays [Q, 3] start on the near plane or at `near_clip`, whichever comes later."""
    valid, origin, direction, length = unit_rays(origins, directions)
    position, velocity = ndc.frame.points(origin), ndc.frame.vectors(direction)
    ahead = valid & (velocity[:, 2] > 0)
    velocity[~ahead] = (0, 0, 1)
    to_plane = (1 - position[:, 2]) / velocity[:, 2]
    distance, on_plane = np.maximum(to_plane, near_clip), to_plane > near_clip
    start = position + distance[:, None] * velocity
    start[on_plane, 2] = 1  # which rounding would miss, from far away
    return Warped(ndc, ahead, length, direction, velocity, distance, on_plane, start)


def world_depth_backward(
    rays: Warped, depth: Floats, alpha: Floats, d_world_depth: Floats
) -> DepthGradients:
    unclamped = rays.share(depth, alpha)
    share = unclamped.clip(0, FURTHEST)
    odds = share / (1 - share)
    # The gradient for the share, over alpha.
    slope = np.where(share == unclamped, d_world_depth * rays.reach / (1 - share) ** 2, 0)
    return DepthGradients(
        depth=slope / rays.span,
        alpha=d_world_depth * (rays.distance + rays.reach * odds) - slope * share,
        distance=d_world_depth * alpha,
        reach=d_world_depth * alpha * odds,
        span=-slope * alpha * share / rays.span,
    )


def warp_backward(
    rays: Warped, d_origins: Floats, d_directions: Floats, by_depth: DepthGradients
) -> tuple[Floats, Floats]:
    """Gradients [Q, 3] for the world's origins and directions, given those in NDC."""
    ndc, climb = rays.ndc, rays.velocity[:, 2]
    d_directions = d_directions + (by_depth.span / rays.span)[:, None] * rays.directions
    d_start = ndc.project_backward(rays.start, d_origins - d_directions)
    d_velocity = ndc.project_backward(rays.velocity, d_directions * (1, 1, 0))
    d_start[:, 2] += by_depth.reach / climb
    d_velocity[:, 2] -= by_depth.reach * rays.reach / climb

    d_velocity += d_start * rays.distance[:, None]
    d_to_plane = rays.on_plane * (by_depth.distance + np.vecdot(d_start, rays.velocity))
    d_position = d_start - np.outer(d_to_plane / climb, (0, 0, 1))
    d_velocity[:, 2] -= d_to_plane * rays.distance / climb
    d_direction = across(ndc.frame.backward(d_velocity), rays.direction)
    return ndc.frame.backward(d_position), d_direction / rays.length[:, None]
