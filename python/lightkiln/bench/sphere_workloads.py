"""The scenes that the sphere benchmarks draw, and what Pulsar takes to draw them.

Scenes are computed in float64 and rounded to float32 last.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera

HARD_GAMMA = 1e-4
SOFT_GAMMA = 0.1


@dataclass(frozen=True)
class Timings:
    """Pulsar on one workload. Times are milliseconds a call, the host's share included."""

    hard_with_backward: float
    soft_forward: float
    soft_with_backward: float
    with_backward_mib: int
    # The mean of the image, with a true exponential and no early stop.
    hard_mean: float
    soft_mean: float


# PyTorch3D 9381c40 on an H100 80GB HBM3 with CUDA 13.0 and PyTorch 2.11.
ORIGINAL: dict[str, Timings] = {
    "s10k": Timings(6.74, 2.43, 5.85, 130, 0.5890, 0.5871),
    "s100k": Timings(7.47, 3.87, 7.91, 155, 0.6038, 0.6041),
    "s1m": Timings(14.61, 14.23, 18.90, 366, 0.6073, 0.6082),
    "s4m": Timings(35.47, 43.10, 48.41, 1066, 0.6094, 0.6097),
    "s1m_hd": Timings(12.90, 11.48, 15.86, 493, 0.5247, 0.5256),
    "s1m_c16": Timings(16.69, 17.91, 22.54, 570, 0.6079, 0.6086),
    "s100k_b8": Timings(31.90, 22.98, 35.74, 1732, 0.6025, 0.6034),
    "large": Timings(7.48, 6.52, 10.49, 155, 0.5771, 0.5749),
    "garden": Timings(16.02, 13.66, 18.79, 262, 0.4121, 0.3996),
    "garden_x3": Timings(29.38, 19.01, 33.27, 1463, 0.4121, 0.3996),
    "s1m_opy": Timings(16.83, 14.40, 19.15, 370, 0.6068, 0.6103),
    "s1m_p0": Timings(18.65, 14.14, 18.72, 365, 0.6073, 0.6082),
}

_SHELLS: dict[str, dict[str, Any]] = {
    "s10k": {"count": 10_000},
    "s100k": {"count": 100_000},
    "s1m": {"count": 1_000_000},
    "s4m": {"count": 4_000_000},
    "s1m_hd": {"count": 1_000_000, "size": (1920, 1080)},
    "s1m_c16": {"count": 1_000_000, "channels": 16},
    "s100k_b8": {"count": 100_000, "views": 8},
    "large": {"count": 100_000, "radius": 0.05},
    "s1m_opy": {"count": 1_000_000, "opacity": True},
    "s1m_p0": {"count": 1_000_000, "allowed_difference": 0.0},
}
_GARDEN_SCALES = {"garden": 1, "garden_x3": 3}


@dataclass(frozen=True)
class Workload:
    """Spheres and B perspective views of them, on Pulsar's white background."""

    name: str
    centers: NDArray[np.float32]  # [N, 3]
    radii: NDArray[np.float32]  # [N]
    colors: NDArray[np.float32]  # [N, K]
    opacity: NDArray[np.float32] | None  # [N]
    cameras: NDArray[np.float32]  # [B, 11]: eye, two rows of the rotation, focal length, sensor
    size: tuple[int, int]  # width, height
    right_handed: bool
    near: float
    far: float
    allowed_difference: float

    def views(self) -> list[Camera]:
        """`cameras` as `Camera`s. Where the workload is left-handed, so are their axes."""
        width, height = self.size
        views = []
        for vector in self.cameras.astype(np.float64):
            first = _unit(vector[3:6])
            second = _unit(vector[6:9] - (vector[6:9] @ first) * first)
            rotation = np.stack([first, second, np.cross(first, second)])
            pose = np.eye(4)
            pose[:3, :3] = rotation * [1, -1, -1 if self.right_handed else 1]
            pose[:3, 3] = vector[:3]
            focal = float(vector[9] / vector[10]) * width
            views.append(Camera(pose, focal, focal, width / 2, height / 2, width, height))
        return views


def workload(name: str, data: Path) -> Workload:
    """One of `ORIGINAL`'s. Only the gardens read `data`, for data/garden/test_garden.npz."""
    if name in _SHELLS:
        return shells(name=name, **_SHELLS[name])
    if name in _GARDEN_SCALES:
        return _garden(name, data / "data/garden/test_garden.npz", _GARDEN_SCALES[name])
    raise ValueError(f"workload: name must be one of {', '.join(ORIGINAL)}, got {name!r}")


def available_workloads(data: Path) -> Iterator[Workload]:
    """All of `ORIGINAL`'s, with a warning for each whose data is missing."""
    for name in ORIGINAL:
        if name in _GARDEN_SCALES and not (data / "data" / "garden").is_dir():
            warnings.warn(f"{name} needs data/garden; set LIGHTKILN_DATA", stacklevel=2)
        else:
            yield workload(name, data)


def shells(
    count: int,
    *,
    size: tuple[int, int] = (1024, 1024),
    channels: int = 3,
    views: int = 1,
    radius: float | None = None,
    opacity: bool = False,
    allowed_difference: float = 0.01,
    name: str = "shells",
) -> Workload:
    """Two bumpy concentric surfaces, seen from `views` eyes an eighth of a turn apart.

    `radius` is the spheres' mean. Its default gives about ten hits a pixel at any `count`.
    """
    random = np.random.default_rng(0)
    normals = _unit(random.standard_normal((count, 3)))
    shell = np.where(np.arange(count) % 3 == 2, 0.7, 1.0)
    centers = normals * (shell * (1 + 0.05 * np.sin(5 * normals).prod(1)))[:, None]
    radii = (3.5 / np.sqrt(count) if radius is None else radius) * random.uniform(0.75, 1.25, count)
    opacities = random.uniform(0.5, 1, count)  # drawn even if unused, to keep the colours the same
    colors = random.random((count, channels))
    angles = 2 * np.pi * np.arange(views) / 8 + 0.3
    cameras = [
        [-3 * sin, 0, -3 * cos, cos, 0, sin, 0, 1, 0, 0.7, 0.5]
        for sin, cos in zip(np.sin(angles), np.cos(angles), strict=True)
    ]
    return Workload(
        name,
        centers.astype(np.float32),
        radii.astype(np.float32),
        colors.astype(np.float32),
        opacities.astype(np.float32) if opacity else None,
        np.array(cameras, np.float32),
        size,
        right_handed=False,
        near=1.0,
        far=5.0,
        allowed_difference=allowed_difference,
    )


def _garden(name: str, path: Path, scale: int) -> Workload:
    with np.load(path) as file:
        points, views, intrinsics = (
            file[key].astype(np.float64) for key in ("means3d", "viewmats", "Ks")
        )
        colors, width, height = file["colors"] / 255, int(file["width"]), int(file["height"])
    focal = 0.1
    cameras = np.empty((len(views), 11))
    for camera, view, lens in zip(cameras, views, intrinsics, strict=True):
        to_world = view[:3, :3].T
        camera[:3] = -to_world @ view[:3, 3]
        camera[3:9] = (to_world * [1, -1, -1])[:2].ravel()
        camera[9:] = focal, focal * width / ((lens[0, 0] + lens[1, 1]) / 2)
    spacing = neighbor_distances(points, 3).mean(1)
    to_eye = np.sqrt(_squared_distances(points, cameras[:, :3]).min(1))
    radii = np.minimum(np.maximum(1.5 * spacing, 0.004), 0.015 * to_eye)
    return Workload(
        name,
        points.astype(np.float32),
        radii.astype(np.float32),
        colors.astype(np.float32),
        None,
        cameras.astype(np.float32),
        (width * scale, height * scale),
        right_handed=True,
        near=0.2,
        far=20.0,
        allowed_difference=0.01,
    )


def neighbor_distances(points: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """[N, count] distances from each of `points` [N, 3] to its nearest others, ascending.

    Exact: a point's neighbours within its own leaf of a k-d tree bound how far the true ones can
    be, and every leaf within that reach is searched.
    """
    leaves = _leaves(points, np.arange(len(points)), max(128, 2 * count + 2))
    low = np.array([points[leaf].min(0) for leaf in leaves])
    high = np.array([points[leaf].max(0) for leaf in leaves])

    def nearest(own: NDArray[np.float64], among: Sequence[int]) -> NDArray[np.float64]:
        squares = _squared_distances(own, points[np.concatenate([leaves[i] for i in among])])
        # The nearest of all is the point itself.
        return np.sort(np.partition(squares, count)[:, : count + 1])[:, 1:]

    distances = np.empty((len(points), count))
    for i, leaf in enumerate(leaves):
        own = points[leaf]
        reach = nearest(own, [i])[:, -1:]  # squared, as the gaps are
        gaps = np.maximum(np.maximum(low - high[i], low[i] - high), 0)
        close = np.flatnonzero((gaps**2).sum(1) <= reach.max())
        gaps = own[:, None] - np.clip(own[:, None], low[close], high[close])
        close = close[((gaps**2).sum(2) <= reach).any(0)]
        distances[leaf] = np.sqrt(nearest(own, close.tolist()))
    return distances


def _leaves(points: NDArray[np.float64], ids: NDArray[Any], most: int) -> list[NDArray[Any]]:
    """`ids` halved along the longest axis until no part has more than `most`."""
    if len(ids) <= most:
        return [ids]
    own, half = points[ids], len(ids) // 2
    ids = ids[np.argpartition(own[:, np.ptp(own, axis=0).argmax()], half)]
    return _leaves(points, ids[:half], most) + _leaves(points, ids[half:], most)


def _squared_distances(a: NDArray[np.float64], b: NDArray[np.float64]) -> NDArray[np.float64]:
    squares = np.zeros((len(a), len(b)))
    for axis in range(3):
        squares += (a[:, axis, None] - b[:, axis]) ** 2
    return squares


def _unit(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    lengths: NDArray[np.float64] = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / lengths
