"""Points on the surfaces of an opaque scene, by sweeping planes through small pinhole views.

Spheres only ever move a few radii, and opaque images have no outline to carve by, so a fit has to
start near the surfaces.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.images import resize_image
from lightkiln.projection import project
from lightkiln.scene import Scene

_SIDE = 128  # pixels along a view's longer side, at most
_VIEWS, _SCOUTS = 24, 6  # that get a map of depths, and that first find the depths' range
_NEIGHBORS = 4  # that a view is compared with; the better half count, as the rest may be blocked
_PLANES = 64
_SEARCHED = (0.7, 200)  # the scouts' depths, in distances between neighbours
_LEAST_BASELINE = 0.25  # of the cameras' spread; closer views tell no depths apart
_MOST_DEPTH = 6  # times the median; a longer range makes opacity too coarse a control
_WINDOW = 5  # pixels along the side of a patch
_MISMATCH = 0.3  # summed over the channels; no pixel costs more, and colours closer than it agree
_TEXTURE = 0.03  # how much less than its mean a patch's least cost is, if it has a depth at all
_SAME_DEPTH = 0.04  # as a share of it
_UPSAMPLING = 3  # of the images that are looked up, in place of interpolating each time
_Floats = NDArray[np.float32]


class Matches(NamedTuple):
    positions: NDArray[np.float64]  # [N, 3]
    colors: _Floats  # [N, 3]
    views: NDArray[np.intp]  # [N]: how many gave about the same point


class _View(NamedTuple):
    camera: Camera
    colors: _Floats  # [H, W, 3]; NaN where ignored or transparent

    @property
    def rays(self) -> NDArray[np.float64]:
        """[H, W, 3]: from the eye to a depth of 1, in the world."""
        camera = self.camera
        y, x = np.indices(self.colors.shape[:2]) + 0.5
        local = np.dstack([(x - camera.cx) / camera.fx, (y - camera.cy) / camera.fy, x * 0 + 1])
        return np.asarray(local @ camera.camera_to_world[:3, :3].T)


def match_views(scene: Scene) -> Matches | None:
    """None if no two views show the same detail from different places."""
    poses = np.array([camera.camera_to_world for camera in scene.cameras])
    eyes, axes = poses[:, :3, 3], poses[:, :3, 2]
    spread = np.median(np.linalg.norm(eyes - eyes.mean(axis=0), axis=1))
    neighbors, baselines = {}, []
    for at in _spread_over(list(range(len(scene))), _VIEWS):
        distances = np.linalg.norm(eyes - eyes[at], axis=1)
        apt = np.flatnonzero((distances > _LEAST_BASELINE * spread) & (axes @ axes[at] > 0))
        if len(apt):
            neighbors[at] = apt[np.argsort(distances[apt], kind="stable")[:_NEIGHBORS]].tolist()
            baselines.append(distances[neighbors[at]].mean())
    if not neighbors:
        return None
    views = {at: _small(scene, at) for at in set(neighbors).union(*neighbors.values())}

    def sweep(at: int, depths: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        return _sweep(views[at], [views[other] for other in neighbors[at]], depths)

    nearest, farthest = np.median(baselines) * np.array(_SEARCHED)
    searched = np.geomspace(farthest, scene.near or nearest, 2 * _PLANES)
    scouted = (sweep(at, searched) for at in _spread_over(list(neighbors), _SCOUTS))
    if len(found := np.concatenate([depths[sure] for depths, sure in scouted])) == 0:
        return None
    low, middle, high = np.quantile(found, [0.05, 0.5, 0.95])
    planes = 1 / np.linspace(1 / min(1.5 * high, _MOST_DEPTH * middle), 1 / (0.7 * low), _PLANES)
    return _cross_checked([(views[at], sweep(at, planes)[0]) for at in neighbors])


def _spread_over(items: list[int], most: int) -> list[int]:
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _small(scene: Scene, at: int) -> _View:
    camera, image, mask = scene.cameras[at], scene.images[at], scene.masks[at]
    scale = min(1, _SIDE / max(camera.size))
    size = max(1, round(scale * camera.width)), max(1, round(scale * camera.height))
    shown = image[..., 3:] >= 128 if mask is None else (image[..., 3:] >= 128) & mask[..., None]
    small = resize_image(np.dstack([image[..., :3] * shown, np.uint8(255) * shown]), size)
    colors = small[..., :3] / np.maximum(small[..., 3:], np.float32(1))
    return _View(camera.resized(size), np.where(small[..., 3:] >= 128, colors, np.float32("nan")))


def _sweep(
    view: _View, others: list[_View], depths: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Each pixel's best of `depths`, which run from far to near, and whether it stands out."""
    costs = np.sort([_costs(view, other, depths) for other in others], axis=0)
    cost = costs[: (len(others) + 1) // 2].mean(axis=0)
    least = cost.min(axis=0)
    # Of depths that are as good, the farthest hides the least.
    best = (cost <= least + 1e-4).argmax(axis=0)
    sure = (least < _MISMATCH / 3) & (np.quantile(cost, 0.25, axis=0) - least > _TEXTURE)
    return depths[best], sure & np.isfinite(view.colors[..., 0])


def _costs(view: _View, other: _View, depths: NDArray[Any]) -> _Floats:
    """[depths, H, W]: how much each patch differs from where `other` would see it."""
    width, height = (_UPSAMPLING * side for side in other.camera.size)
    camera, pose = other.camera.resized((width, height)), other.camera.camera_to_world
    lookup = resize_image(other.colors, (width, height))
    lookup = np.pad(lookup, ((1, 1), (1, 1), (0, 0)), constant_values=np.nan).reshape(-1, 3).T
    lens = np.array([[camera.fx, 0, camera.cx + 1], [0, camera.fy, camera.cy + 1], [0, 0, 1]])
    to_image = lens @ pose[:3, :3].T
    shifts = np.outer(to_image @ (view.camera.camera_to_world - pose)[:3, 3], 1 / depths)
    rays = np.moveaxis(view.rays @ to_image.T, -1, 0).astype(np.float32)
    x, y, z = rays[:, None] + shifts.astype(np.float32)[..., None, None]
    x[z <= 0], z = -1, np.maximum(z, 1e-9)
    column, row = (x / z).clip(0, width + 1), (y / z).clip(0, height + 1)
    places = row.astype(np.intp) * (width + 2) + column.astype(np.intp)
    misses = sum(abs(lookup[c].take(places) - view.colors[..., c]) for c in range(3))
    reach, (rows, columns) = _WINDOW // 2, view.colors.shape[:2]
    cost = np.pad(np.fmin(misses, _MISMATCH), ((0, 0), (reach, reach), (reach, reach)), "edge")
    strips: Any = sum(cost[:, at : at + rows] for at in range(_WINDOW))
    return np.asarray(sum(strips[..., at : at + columns] for at in range(_WINDOW)) / _WINDOW**2)


def _cross_checked(maps: list[tuple[_View, NDArray[Any]]]) -> Matches:
    """The points of all the maps that another view confirms, and more confirm than they spoil."""
    positions = np.concatenate(
        [
            (view.camera.camera_to_world[:3, 3] + view.rays * depths[..., None]).reshape(-1, 3)
            for view, depths in maps
        ]
    )
    colors = np.concatenate([view.colors.reshape(-1, 3) for view, _ in maps])
    shown = np.isfinite(colors[:, 0])
    positions, colors = positions[shown], colors[shown]
    confirmed, spoiled = np.zeros((2, len(positions)), np.intp)
    for view, depths in maps:
        places, seen = project(view.camera, positions)
        x, y = places[seen].astype(np.intp).T
        pose = view.camera.camera_to_world
        beyond = (positions[seen] - pose[:3, 3]) @ pose[:3, 2] / depths[y, x] - 1
        misses = abs(view.colors[y, x] - colors[seen]).sum(axis=1)
        confirmed[seen] += (abs(beyond) < _SAME_DEPTH) & (misses < _MISMATCH)
        spoiled[seen] += (beyond < -_SAME_DEPTH) & (misses >= _MISMATCH)
    kept = confirmed > np.maximum(spoiled, 1)  # a point's own view always confirms it
    return Matches(positions[kept], colors[kept].clip(0, 1), confirmed[kept])
