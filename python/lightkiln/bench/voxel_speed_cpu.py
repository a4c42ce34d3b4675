"""The voxel kernels on the CPU against their NumPy twins, and from one thread to two."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lightkiln import voxels
from lightkiln.bench.results import Figure, relative_error
from lightkiln.bench.timing import cpu_figures, milliseconds_of
from lightkiln.bench.voxel_workloads import CAMERA, DENSITY, Shell
from lightkiln.reference import optimizers
from lightkiln.reference import voxels as reference
from lightkiln.testing.voxels import as_view

# A guard against timing the wrong thing. The shell and its camera are symmetric, so many samples
# tie; `lightkiln compare` avoids ties and is strict.
_TOLERANCE = 0.02
_POINTS = 100_000


class _Pair(NamedTuple):
    """Two calls that return the same array."""

    ours: Callable[[], Any]
    twin: Callable[[], Any]
    note: str


def cpu_ratios() -> Iterator[Figure]:
    pairs = _on_volumes(Shell(128)) | _on_grids(Shell(64))
    for name, pair in pairs.items():
        yield from _ratios(name, pair)


def _ratios(name: str, pair: _Pair) -> Iterator[Figure]:
    expected = []
    slow = min(milliseconds_of(lambda: expected.append(pair.twin()), 2, "cpu"))
    if not relative_error(pair.ours().ravel(), expected[0].ravel()) <= _TOLERANCE:
        raise RuntimeError(f"bench: the output of {name} is wrong")
    yield from cpu_figures(f"voxels.cpu_{name}", pair.ours, slow, pair.note)


def _on_volumes(shell: Shell) -> dict[str, _Pair]:
    # Every voxel has row 0, as large links would hide wrong codes from the check.
    links, note = np.where(shell.mask, 0, shell.links), f"{shell.side}³"
    calls: dict[str, tuple[Callable[..., Any], Callable[..., Any], Any]] = {
        "dilate": (voxels.dilate, reference.dilate, shell.mask),
        "skip": (voxels.skip_codes, reference.skip_codes, links),
        "distance": (voxels.distance_codes, reference.distance_codes, links),
    }
    return {
        name: _Pair(partial(ours, volume), partial(twin, volume), note)
        for name, (ours, twin, volume) in calls.items()
    }


def _on_grids(shell: Shell) -> dict[str, _Pair]:
    random, dense = np.random.default_rng(0), shell.density()
    density = np.full((shell.rows, 1), DENSITY)
    sh = random.standard_normal((shell.rows, 27), np.float32)
    grid, twin = voxels.Grid(shell.links, density, sh), reference.Grid(shell.links, density, sh)
    camera = CAMERA.resized((shell.side, shell.side))
    origins, directions = (
        part.astype(np.float32) for part in reference.camera_rays(as_view(camera))
    )
    rays, seen = (origins, directions), grid.render_rays(origins, directions)
    incoming = voxels.Rendering(random.standard_normal(origins.shape, np.float32), None, None)

    listed = np.resize(np.flatnonzero(shell.mask), _POINTS)
    near = np.transpose(np.unravel_index(listed, dense.shape)) + random.random((_POINTS, 3))
    points = (2 * near / shell.side - 1).astype(np.float32)
    pulls, faces = grid.sample(points).sh, random.standard_normal((6, 64, 64, 3), np.float32)
    touched, finer = random.random(_POINTS) < 0.5, (3 * shell.side // 2,) * 3
    first_moments = np.ones_like(pulls)
    state = np.stack([pulls, first_moments, pulls])

    def rmsprop() -> Any:
        voxels.rmsprop(state[0], state[1], state[2], touched, rate=0.1)
        return state[0]

    image, items = f"{shell.side}³ at {shell.side}x{shell.side}", f"{_POINTS:,} of them"
    return {
        "weights": _Pair(
            lambda: voxels.max_weights(dense, camera),
            lambda: reference.max_weights(dense, [as_view(camera)]),
            image,
        ),
        "frame": _Pair(
            lambda: grid.render(camera).color,
            lambda: reference.render_rays(twin, *reference.camera_rays(as_view(camera))).color,
            image,
        ),
        "rays": _Pair(
            lambda: grid.render_rays(*rays).color,
            lambda: reference.render_rays(twin, *rays).color,
            image,
        ),
        "rays_backward": _Pair(
            lambda: voxels.render_rays_backward(grid, *rays, seen, incoming, to_rays=True).sh,
            lambda: reference.render_rays_backward(twin, *rays, color=incoming.color).sh,
            image,
        ),
        "sample": _Pair(
            lambda: grid.sample(points).sh, lambda: reference.sample(twin, points)[1], items
        ),
        "sample_backward": _Pair(
            lambda: voxels.sample_backward(grid, points, sh=pulls).sh,
            lambda: reference.sample_backward(twin, points, sh=pulls)[1],
            items,
        ),
        "cubemap": _Pair(
            lambda: voxels.sample_cubemap(faces, points),
            lambda: reference.sample_cubemap(faces, points),
            items,
        ),
        "variation": _Pair(
            lambda: voxels.total_variation_backward(grid, listed, sh_weight=1).sh,
            lambda: reference.tv_gradient(shell.links, sh, listed, weight=1, ignore_empty=True)[0],
            items,
        ),
        "rmsprop": _Pair(
            rmsprop,
            lambda: optimizers.rmsprop(pulls, first_moments, pulls, touched, rate=0.1)[0],
            f"half of {_POINTS:,} rows",
        ),
        "resample": _Pair(
            lambda: voxels.resample(grid, finer, threshold=7).sh,
            lambda: reference.resample(twin, finer, threshold=7).sh,
            f"{shell.side}³ to {finer[0]}³",
        ),
    }
