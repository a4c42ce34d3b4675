"""Refining the training views' poses and exposures while a grid is fitted to them.

Between rounds of steps, a few rays of every view are compared with the grid. Each view has only
six unknowns for its pose, so a Gauss-Newton step solves for them outright.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.framing import packed_cameras
from lightkiln.projection import rays_through
from lightkiln.scene import Scene
from lightkiln.tensors import FLOAT, Tensor, device_of, to_numpy, upload
from lightkiln.voxels.field import Field, Gradients, anchor_of, moved
from lightkiln.voxels.rendering import Rendering, render_rays, render_rays_backward

_Floats = NDArray[np.float64]

_DAMPING = 1e-2  # of the mean curvature; holds still what the images leave undecided
_LARGEST_TURN = 0.01  # radians in a step, or the same share of the distance to the scene
_LARGEST_GAIN = 8.0
# A grid can follow its views in part, so left alone they would wander together. Each is drawn back
# to where it began, with these weights against the images'. Coarse voxels also mislead the poses.
_GAIN_PRIOR, _POSE_PRIOR = 0.1, 0.001
_TRUSTED_VOXEL = 0.05  # radians; at this size the given pose weighs as much as the images
_DARKEST, _BRIGHTEST = 4, 251  # bytes beyond which a pixel may have been clipped


@dataclass(frozen=True, eq=False)
class Calibration:
    """What a fit made of its training views.

    cameras: in the scene's own world.
    gains: [views, 3], by which each image is brighter than the grid. Their geometric mean is 1.
    """

    cameras: tuple[Camera, ...]
    gains: _Floats

    def __repr__(self) -> str:
        low, high = self.gains.min(initial=1), self.gains.max(initial=1)
        return f"<Calibration: {len(self.cameras)} views, gains from {low:.3g} to {high:.3g}>"

    @classmethod
    def of(cls, views: Scene, poses: _Floats | None = None, gains: _Floats | None = None) -> Self:
        """The views as they are given, but for `poses` [views, 3, 4] and `gains`."""
        cameras = views.cameras
        if poses is not None:
            pairs = zip(cameras, poses, strict=True)
            cameras = tuple(replace(camera, camera_to_world=pose) for camera, pose in pairs)
        return cls(cameras, np.ones((len(cameras), 3)) if gains is None else gains)

    @property
    def poses(self) -> _Floats:
        return np.array([camera.camera_to_world[:3] for camera in self.cameras])


@np.errstate(all="ignore")
def refine(
    known: Calibration,
    views: Scene,
    grid: Field,
    random: np.random.Generator,
    *,
    rays: int,
    pose_rate: float,
    gain_rate: float,
) -> Calibration:
    """Move those shares of the way to the best fit of `rays` pixels of each view.

    Gains or poses whose step overflows stay as they are known.
    """
    origins, directions, pixels, counted = _draw(known, views, random, rays)
    anchor, device = anchor_of(grid.center, grid.options), device_of(grid.density, "density")
    field = moved(grid, anchor)
    lines = [upload(v.reshape(-1, 3).astype(FLOAT), device) for v in (origins - anchor, directions)]
    seen = render_rays(field, *lines)
    color = to_numpy(seen.color).reshape(origins.shape)
    alpha = pixels[..., 3:] / np.float32(255)
    photo = pixels[..., :3] / (255 * known.gains[:, None]).astype(FLOAT)

    gains = known.gains
    if gain_rate:
        inside = (pixels[..., :3] >= _DARKEST) & (pixels[..., :3] <= _BRIGHTEST)
        usable = inside & (alpha == 1) & counted[..., None]
        # The added one holds still a view that has few such pixels.
        ratios = ((photo * usable).sum(axis=1) + 1) / ((color * usable).sum(axis=1) + 1)
        logs = np.log(gains) + gain_rate * (np.log(ratios) - _GAIN_PRIOR * np.log(gains))
        gains = np.exp(logs - logs.mean(axis=0)).clip(1 / _LARGEST_GAIN, _LARGEST_GAIN)
        gains = gains if np.isfinite(gains).all() else known.gains
    if pose_rate:
        errors = color - photo * alpha - np.array(grid.options.background, FLOAT) * (1 - alpha)
        distance = _typical_depth(seen, max(grid.radius))
        slopes = _pose_slopes(field, lines, seen, directions, distance) * counted[..., None, None]
        steps = _solve(slopes.reshape(len(views), -1, 6), errors.reshape(len(views), -1))
        given = packed_cameras(views)[:, :12].reshape(-1, 3, 4)
        voxel = 2 * max(grid.radius) / max(grid.shape)
        angle = voxel / (grid.options.ndc[0] if grid.options.ndc else distance)
        prior = _POSE_PRIOR + (angle / _TRUSTED_VOXEL) ** 2
        steps = (steps - prior * _moves(given, known.poses, distance)) / (1 + prior)
        with suppress(ValueError):  # from a singular matrix, or from a Camera's checks of its pose
            poses = _stepped(known.poses, pose_rate * steps, distance)
            return Calibration.of(views, _without_drift(given, poses, distance), gains)
    return replace(known, gains=gains)


def _draw(
    known: Calibration, views: Scene, random: np.random.Generator, count: int
) -> tuple[_Floats, _Floats, NDArray[np.uint8], NDArray[np.bool_]]:
    """Origins, directions and RGBA bytes, and which of them count: [views, count, ...]."""
    drawn = []
    for camera, image, mask in zip(known.cameras, views.images, views.masks, strict=True):
        at = random.integers(0, camera.size, (count, 2))
        origins, directions = rays_through(camera, at + 0.5)
        counted = np.isfinite(directions[:, 0]) & (mask is None or mask[at[:, 1], at[:, 0]])
        directions = np.where(counted[:, None], directions, 0)
        drawn.append((origins, directions, image[at[:, 1], at[:, 0]], counted))
    origins, directions, pixels, counted = map(np.stack, zip(*drawn, strict=True))
    return origins, directions, pixels, counted


def _typical_depth(seen: Rendering, fallback: float) -> float:
    depth, alpha = to_numpy(seen.depth), to_numpy(seen.alpha)
    hit = alpha > 0.5 * alpha.max()
    median = float(np.median(depth[hit] / alpha[hit])) if hit.any() else 0
    return median if 0 < median < np.inf else fallback  # it is 0 from inside dense voxels


def _pose_slopes(
    field: Field, lines: list[Tensor], seen: Rendering, directions: _Floats, distance: float
) -> NDArray[np.float32]:
    """[views, rays, 3, 6]: each channel's derivatives by a turn about the eye, and by a shift in
    units of `distance`, both in the world's axes."""
    device, units = device_of(field.density, "density"), directions.astype(FLOAT)
    slopes = np.empty((*directions.shape, 6), FLOAT)
    for channel, pick in enumerate(np.eye(3, dtype=FLOAT)):
        gradient = Rendering(upload(np.tile(pick, (units.size // 3, 1)), device), None, None)
        to = render_rays_backward(
            field, lines[0], lines[1], seen, gradient, to_rays=True, out=Gradients()
        )
        slopes[:, :, channel, :3] = np.cross(units, to_numpy(to.directions).reshape(units.shape))
        slopes[:, :, channel, 3:] = to_numpy(to.origins).reshape(units.shape) * distance
    return slopes


def _solve(slopes: NDArray[np.float32], errors: NDArray[np.float32]) -> _Floats:
    """Each view's damped least-squares step [views, 6]."""
    transposed = slopes.transpose(0, 2, 1)
    curvature, pull = (transposed @ slopes).astype(np.float64), transposed @ errors[..., None]
    damping = _DAMPING * np.trace(curvature, axis1=1, axis2=2).mean() / 6 + 1e-12
    steps = -np.linalg.solve(curvature + damping * np.eye(6), pull)[..., 0]
    lengths = np.linalg.norm(steps, axis=1, keepdims=True)
    return np.asarray(steps * _LARGEST_TURN / np.maximum(lengths, _LARGEST_TURN))


def _cross_matrices(vectors: _Floats) -> _Floats:
    return np.cross(np.eye(3), vectors[..., None, :])


def _stepped(poses: _Floats, steps: _Floats, distance: float) -> _Floats:
    half = _cross_matrices(steps[:, :3] / 2)
    turns = np.linalg.solve(np.eye(3) - half, np.eye(3) + half)  # Cayley's form: exactly a rotation
    return np.concatenate(
        [turns @ poses[..., :3], poses[..., 3:] + distance * steps[:, 3:, None]], 2
    )


def _moves(given: _Floats, poses: _Floats, distance: float) -> _Floats:
    """The steps that lead from `given` to `poses`, to first order."""
    turns = poses[..., :3] @ np.linalg.inv(given[..., :3])
    twice = turns - turns.transpose(0, 2, 1)
    return np.hstack([twice[:, (2, 0, 1), (1, 2, 0)] / 2, (poses - given)[..., 3] / distance])


def _without_drift(given: _Floats, poses: _Floats, distance: float) -> _Floats:
    """Take out whatever turn, shift and growth all have in common. The images cannot tell those,
    and held-out cameras would be left behind by them."""
    arms = (given[..., 3] - given[..., 3].mean(axis=0)) / distance
    modes = np.zeros((len(poses), 6, 7))
    modes[:, :3, :3] = modes[:, 3:, 3:6] = np.eye(3)
    modes[:, 3:, :3], modes[:, 3:, 6] = -_cross_matrices(arms), arms
    common = np.linalg.lstsq(modes.reshape(-1, 7), _moves(given, poses, distance).ravel())[0]
    return _stepped(poses, -modes @ common, distance)
