"""The spheres that a fit starts from."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln import pose_checks
from lightkiln.framing import look_one_way, packed_cameras, viewed_cube
from lightkiln.scene import Points, Scene
from lightkiln.spheres.spacing import estimate_radii
from lightkiln.spheres.stereo import match_views

_DRAWS_PER_SPHERE = 400  # give up on a hull thinner than this share of the searched cube
_ROUND = 1 << 18
_STRAY = 4  # times the distance from the middle within which nine points in ten lie
_FEWEST_POINTS = 8  # fewer have no spacing to speak of
_CUT_OUT = 0.01  # the share of transparent pixels from which an image has a silhouette
_SCATTER = 0.6  # how far a point's copies lie from it, in its radii
_REMEDY = "give a point cloud as the start"


class Seeds(NamedTuple):
    centers: NDArray[np.float32]  # [N, 3]
    radii: NDArray[np.float32] | float
    colors: NDArray[np.float32] | float


def first_spheres(scene: Scene, count: int, random: np.random.Generator) -> Seeds:
    """Up to `count` spheres for pinhole views: on the scene's points and, in opaque images, where
    the views match. Without either, they fill the silhouettes."""
    _require_usable_poses(scene)
    known: list[tuple[NDArray[Any], NDArray[Any]]] = []
    if scene.points is not None and len(scene.points.positions) >= _FEWEST_POINTS:
        positions, colors = _without_strays(scene.points)
        known.append((positions, colors / np.float32(255)))
    # Structure from motion leaves plain surfaces bare, and a fit does not close wide gaps.
    if not (scene.cameras[0].orthographic or (_has_silhouettes(scene) and viewed_cube(scene))):
        matches = match_views(scene)
        if matches is not None and len(matches.views) >= _FEWEST_POINTS:
            # A surface that many views show has as many points, and needs no more than another.
            order = np.argsort(random.exponential(matches.views))
            kept = order[: min(count, max(_FEWEST_POINTS, int((1 / matches.views).sum())))]
            known.append((matches.positions[kept], matches.colors[kept]))
    if not known:
        return Seeds(*_random_start(scene, count, random), 0.5)
    positions, colors = (np.concatenate(parts) for parts in zip(*known, strict=True))
    return _spread(positions, colors, count, random)


def _without_strays(points: Points) -> Points:
    distances = np.linalg.norm(points.positions - np.median(points.positions, axis=0), axis=1)
    kept = distances <= _STRAY * np.quantile(distances, 0.9, method="lower")
    return Points(points.positions[kept], points.colors[kept])


def _spread(
    positions: NDArray[Any], colors: NDArray[Any], count: int, random: np.random.Generator
) -> Seeds:
    """`count` spheres that cover what the points do. The first spheres set the size of all later
    ones, so too few points are multiplied: mostly where they are sparse."""
    kept = np.sort(random.permutation(len(positions))[:count])
    centers, colors = positions[kept].astype(np.float32), colors[kept]
    radii: NDArray[Any] = estimate_radii(centers)
    if len(centers) < count:
        areas = np.square(radii, dtype=np.float64)
        copies = 1 + random.multinomial(count - len(centers), areas / areas.sum())
        centers, radii, colors = (np.repeat(each, copies, 0) for each in (centers, radii, colors))
        shrunk = radii / np.sqrt(np.repeat(copies, copies), dtype=np.float32)
        offsets = _SCATTER * (radii - shrunk)[:, None] * random.normal(size=centers.shape)
        centers, radii = (centers + offsets).astype(np.float32), shrunk
    return Seeds(centers, radii, colors)


def _has_silhouettes(scene: Scene) -> bool:
    shares = [
        np.mean((image[..., 3] < 128) & (True if mask is None else mask))
        for image, mask in zip(scene.images, scene.masks, strict=True)
    ]
    return bool(np.median(shares) > _CUT_OUT)


def _require_usable_poses(scene: Scene) -> None:
    pose_checks.require_parallax(scene)
    pose_checks.require_points_ahead(scene, _REMEDY)
    pose_checks.require_camera_to_world(scene, _REMEDY)
    if not (len(pose_checks.probed_points(scene)) or viewed_cube(scene) or look_one_way(scene)):
        raise pose_checks.nothing_in_common(_REMEDY)


def _inside_silhouettes(points: NDArray[np.float32], scene: Scene) -> NDArray[np.float32]:
    """The points that half the views or more contain, and that none shows as transparent."""
    misses = np.zeros(len(points), np.int32)
    for packed, camera, image, mask in zip(
        packed_cameras(scene).astype(np.float32),
        scene.cameras,
        scene.images,
        scene.masks,
        strict=True,
    ):
        pose = packed[:12].reshape(3, 4)
        local = np.einsum("ni,ij->jn", points - pose[:, 3], pose[:, :3])
        depth = 1 if camera.orthographic else np.maximum(local[2], 1e-20)
        x, y = local[:2] / depth * packed[12:14, None] + packed[14:, None]
        seen = (local[2] > 0) & (x >= 0) & (x < camera.width) & (y >= 0) & (y < camera.height)
        pixels = np.where(seen, y, 0).astype(np.intp), np.where(seen, x, 0).astype(np.intp)
        solid = image[..., 3][pixels] >= 128
        if mask is not None:
            seen &= mask[pixels]
        misses += ~seen
        kept = (solid | ~seen) & (2 * misses <= len(scene))
        points, misses = points[kept], misses[kept]
    return points


def _random_start(
    scene: Scene, count: int, random: np.random.Generator
) -> tuple[NDArray[np.float32], float]:
    """Up to `count` centres spread through the visual hull, and a radius at which they fill it."""
    if (cube := viewed_cube(scene)) is None:
        raise pose_checks.nothing_in_common(_REMEDY)
    focus, half = cube
    found, drawn = np.empty((0, 3), np.float32), 0
    while len(found) < count and drawn < _DRAWS_PER_SPHERE * count:
        batch = min(_ROUND, 16 * count)
        points = (focus + random.uniform(-half, half, (batch, 3))).astype(np.float32)
        found, drawn = np.concatenate([found, _inside_silhouettes(points, scene)]), drawn + batch
    if len(found) == 0:
        raise ValueError(
            "fit: no point is opaque in every image; check the alpha, and that the poses are "
            "camera-to-world with the layout's axes"
        )
    volume = (2 * half) ** 3 * len(found) / drawn
    return found[:count], float((volume / len(found[:count])) ** (1 / 3))
