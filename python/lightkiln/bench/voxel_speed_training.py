"""Fitting lego with the default settings, and drawing and saving the result."""

import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native, voxels
from lightkiln.bench.memory import peak_bytes
from lightkiln.bench.placement import uploader
from lightkiln.bench.results import Figure, relative_error
from lightkiln.bench.timing import median_milliseconds, milliseconds_of
from lightkiln.bench.voxel_cases import Floats
from lightkiln.devices import device_number
from lightkiln.metrics import over_background, psnr, ssim
from lightkiln.progress import Progress
from lightkiln.scene import Scene
from lightkiln.tensors import Tensor, to_numpy
from lightkiln.voxels import Grid

# svox2 at commit ee80e2c on an H100 80GB HBM3, with its stock settings for synthetic scenes.
_ORIGINAL = {
    "fit_s": 338.0,
    "lego_db": 34.35,
    "lego_ssim": 0.9755,
    "to_34db_s": 184.7,
    "memory_gb": 7.55,
    "file_mb": 853.0,
    "frame_ms": 23.29,
    "rays_ms": 1.767,
}
# What a run must meet for its figure to count.
_FIT_SECONDS, _GOOD_DB, _FILE_LOSS_DB, _FRAME_LOSS_DB = 70, 34, 0.2, 0.05
RAYS, BATCHES = 5000, 32  # so many batches touch more rows than a cache holds


class Judge:
    """Scores grids on some views, on white."""

    def __init__(self, views: Scene) -> None:
        self.cameras = views.cameras
        self._truths = [over_background(image, 1).astype(np.float32) for image in views.images]

    def _images(self, grid: Grid, **options: Any) -> Iterator[Floats]:
        for camera in self.cameras:
            yield to_numpy(voxels.render(grid, camera, **options).color).clip(0, 1)

    def psnr(self, grid: Grid, **options: Any) -> float:
        """The mean of the views' PSNRs."""
        pairs = zip(self._images(grid, **options), self._truths, strict=True)
        return statistics.mean(psnr(float(np.square(a - b).mean())) for a, b in pairs)

    def ssim(self, grid: Grid) -> float:
        with ThreadPoolExecutor(_native.cpu_state()[2]) as pool:
            return statistics.mean(pool.map(ssim, self._images(grid), self._truths))


@dataclass(frozen=True)
class Fit:
    grid: Grid
    seconds: float  # from the call, less the evaluations
    psnr: float
    history: list[tuple[float, float]]  # (seconds, dB) of each evaluation, and of the result

    def first_to(self, good: float) -> tuple[float, float, str]:
        """The seconds and score of the first evaluation that good, or else the last, and a note."""
        first = next((at for at, (_, score) in enumerate(self.history) if score >= good), -1)
        (seconds, score), before = self.history[first], self.history[:first][-1:]
        note = f"{score:.2f} dB" + "".join(f"; {db:.2f} dB at {s:.1f} s" for s, db in before)
        return seconds, score, note


def timed_fit(scene: Scene, device: str, judge: Judge, good: float = _GOOD_DB) -> Fit:
    """Evaluates after each second of training, until a score is `good`."""
    history: list[tuple[float, float]] = []
    excluded = 0.0

    def evaluate(now: Progress) -> None:
        nonlocal excluded
        paused = time.perf_counter()  # a report follows a readback, so the GPU is idle
        seconds, (last, score) = paused - start - excluded, history[-1] if history else (0, 0)
        if now.snapshot and score < good and seconds >= last + 1:
            history.append((seconds, judge.psnr(now.snapshot())))
            excluded += time.perf_counter() - paused

    device_number(device)  # starts CUDA, as the original's clock did not count that
    start = time.perf_counter()
    grid = voxels.fit(scene, device=device, progress=evaluate)
    seconds = time.perf_counter() - start - excluded
    score = judge.psnr(grid)
    return Fit(grid, seconds, score, [*history, (seconds, score)])


def training(scene: Scene, device: str) -> Iterator[Figure]:
    """Every figure of this module. Finding the memory takes a second fit."""
    judge = Judge(scene.test)
    fit = timed_fit(scene, device, judge)
    yield from quality(fit, judge)
    yield from frames(fit.grid, judge)
    yield from ray_batches(fit.grid, scene.train)
    yield from file_size(fit.grid, judge)
    del fit
    yield _figure("memory_gb", peak_gigabytes(scene, device), "with the images and resampling")


def _figure(name: str, value: float, note: str = "") -> Figure:
    return Figure(f"voxels.{name}", value, _ORIGINAL[name], note=note)


def only_if(condition: bool, figure: Figure) -> Iterator[Figure]:
    if condition:
        yield figure
    else:
        message = f"{figure.id} misses its condition: {figure.value:.4g}, {figure.note}"
        warnings.warn(message, stacklevel=2)


def quality(fit: Fit, judge: Judge) -> Iterator[Figure]:
    sides, rows = "x".join(map(str, fit.grid.shape)), fit.grid.density.shape[0]
    yield _figure("fit_s", fit.seconds, f"{sides}, {rows:,} rows")
    note = f"{len(judge.cameras)} test views, on white, after {fit.seconds:.1f} s"
    yield from only_if(fit.seconds <= _FIT_SECONDS, _figure("lego_db", fit.psnr, note))
    yield _figure("lego_ssim", judge.ssim(fit.grid))
    seconds, score, note = fit.first_to(_GOOD_DB)
    yield from only_if(score >= _GOOD_DB, _figure("to_34db_s", seconds, note))


def frames(grid: Grid, judge: Judge) -> Iterator[Figure]:
    """The median over the views of the median of 3 calls, after one to warm up."""
    out = grid.render(judge.cameras[0])
    times = [
        statistics.median(
            milliseconds_of(partial(grid.render, camera, out=out), 4, grid.device)[1:]
        )
        for camera in judge.cameras
    ]
    if not np.array_equal(to_numpy(out.color), to_numpy(grid.render(judge.cameras[-1]).color)):
        raise RuntimeError("bench: the timed frame is not the one that is scored")
    lost = judge.psnr(grid, sigma_threshold=1e-8, stop_threshold=1e-7) - judge.psnr(grid)
    note = f"{min(times):.2f} to {max(times):.2f}; {lost:.3f} dB below the exact render"
    figure = _figure("frame_ms", statistics.median(times), note)
    yield from only_if(abs(lost) <= _FRAME_LOSS_DB, figure)


def random_rays(views: Scene, count: int, seed: int) -> tuple[Floats, Floats, Floats]:
    """The origins, directions and colours on white [count, 3] of pixels of pinhole cameras."""
    random = np.random.default_rng(seed)
    chosen, rays = random.integers(0, len(views), count), np.empty((3, count, 3), np.float32)
    for number, (camera, image) in enumerate(zip(views.cameras, views.images, strict=True)):
        at, pose = np.flatnonzero(chosen == number), camera.camera_to_world
        x, y = random.integers(0, camera.size, (len(at), 2)).T
        right, down = (x + 0.5 - camera.cx) / camera.fx, (y + 0.5 - camera.cy) / camera.fy
        rays[0, at] = pose[:3, 3]
        rays[1, at] = np.column_stack([right, down, np.ones(len(at))]) @ pose[:3, :3].T
        rays[2, at] = over_background(image[y, x], 1)
    return rays[0], rays[1], rays[2]


def ray_batches(grid: Grid, views: Scene) -> Iterator[Figure]:
    """A training step's forward and backward passes, on other rays each time."""
    put, drawn = uploader(grid.device), random_rays(views, BATCHES * RAYS, 0)
    batches: NDArray[np.float32] = np.reshape(drawn, (3, BATCHES, RAYS, 3)).swapaxes(0, 1)
    on_device = [[put(part) for part in batch] for batch in batches]

    def step(
        grid: Grid, batch: list[Tensor], seen: voxels.Rendering | None, out: voxels.Gradients | None
    ) -> voxels.Gradients:
        origins, directions, target = batch
        seen = voxels.render_rays(grid, origins, directions, out=seen)
        return voxels.render_rays_backward(grid, origins, directions, seen, target=target, out=out)

    found = to_numpy(step(grid, on_device[0], None, None).density)
    expected = step(grid.to("cpu"), list(batches[0]), None, None).density
    # A few samples pass a threshold on one device only, and each has a gradient of full size.
    if not relative_error(found, expected) < 0.03:
        raise RuntimeError("bench: the rays' gradient is not the CPU's")
    seen, out = grid.render_rays(*on_device[0][:2]), voxels.zero_gradients(grid)
    turns = cycle(on_device)
    milliseconds = median_milliseconds(lambda: step(grid, next(turns), seen, out), grid.device)
    yield _figure("rays_ms", milliseconds, f"{RAYS} training rays, forward and backward")


def file_size(grid: Grid, judge: Judge) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "grid.lkv")
        grid.save(path)
        loaded, size = voxels.load(path, grid.device), path.stat().st_size
    lost = judge.psnr(grid) - judge.psnr(loaded)
    figure = _figure("file_mb", size / 1e6, f"it loses {lost:.3f} dB")
    yield from only_if(lost <= _FILE_LOSS_DB, figure)


def peak_gigabytes(scene: Scene, device: str) -> float:
    """Of a fit that is not the timed one, since watching slows it."""
    return peak_bytes(lambda: voxels.fit(scene, device=device), device) / 1e9
