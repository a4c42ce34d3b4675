"""The spheres that a fit starts from."""

import numpy as np
from numpy.typing import NDArray

from lightkiln.framing import packed_cameras, viewed_cube
from lightkiln.scene import Scene

_DRAWS_PER_SPHERE = 400  # give up on a hull thinner than this share of the searched cube
_ROUND = 1 << 18


def inside_silhouettes(points: NDArray[np.float32], scene: Scene) -> NDArray[np.float32]:
    """The points that half the views or more contain, and that none shows as transparent."""
    misses = np.zeros(len(points), np.int32)
    for packed, camera, image in zip(
        packed_cameras(scene).astype(np.float32), scene.cameras, scene.images, strict=True
    ):
        pose = packed[:12].reshape(3, 4)
        local = np.einsum("ni,ij->jn", points - pose[:, 3], pose[:, :3])
        depth = 1 if camera.orthographic else np.maximum(local[2], 1e-20)
        x, y = local[:2] / depth * packed[12:14, None] + packed[14:, None]
        seen = (local[2] > 0) & (x >= 0) & (x < camera.width) & (y >= 0) & (y < camera.height)
        solid = (
            image[np.where(seen, y, 0).astype(np.intp), np.where(seen, x, 0).astype(np.intp), 3]
            >= 128
        )
        misses += ~seen
        kept = (solid | ~seen) & (2 * misses <= len(scene))
        points, misses = points[kept], misses[kept]
    return points


def random_start(
    scene: Scene, count: int, random: np.random.Generator
) -> tuple[NDArray[np.float32], float]:
    """Up to `count` centres spread through the visual hull, and a radius at which they fill it."""
    focus, half = viewed_cube(scene, "pass start=, a point cloud")
    found, drawn = np.empty((0, 3), np.float32), 0
    while len(found) < count and drawn < _DRAWS_PER_SPHERE * count:
        batch = min(_ROUND, 16 * count)
        points = (focus + random.uniform(-half, half, (batch, 3))).astype(np.float32)
        found, drawn = np.concatenate([found, inside_silhouettes(points, scene)]), drawn + batch
    if len(found) == 0:
        raise ValueError("fit: no point is opaque in every image; check the poses and the alpha")
    volume = (2 * half) ** 3 * len(found) / drawn
    return found[:count], float((volume / len(found[:count])) ** (1 / 3))
