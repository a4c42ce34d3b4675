"""Fitting spheres to posed images, with no framework."""

import time
from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native
from lightkiln.devices import CPU, device_number
from lightkiln.framing import pixel_size, training_views
from lightkiln.metrics import psnr
from lightkiln.progress import Progress, Reporter, reporting
from lightkiln.scene import Scene
from lightkiln.spheres import seeding
from lightkiln.spheres.canvas import canvases
from lightkiln.spheres.cloud import Cloud
from lightkiln.spheres.pipeline import Settings, workspaces_for
from lightkiln.spheres.recipe import Lengths, Recipe
from lightkiln.spheres.sampling import affordable
from lightkiln.tensors import BYTE, empty, upload
from lightkiln.undistortion import undistorted

_MOST_SPHERES = 2**26
# The least and the most of `fit`'s whole numbers.
INTEGER_RANGES = {"steps": (1, 10**9), "max_spheres": (1, _MOST_SPHERES), "seed": (0, 2**64 - 1)}

# The columns of a sphere's row of parameters.
_CENTER, _RADIUS, _COLOR, _OPACITY = slice(0, 3), 3, slice(4, 7), 7
_BATCH_SECONDS = 0.2  # between progress reports, and chances for Ctrl-C
_GPU_STEPS, _CPU_STEPS = 20_000, 3_000
_DENSE_SPHERES = 2_000_000  # up to here, a GPU's fit has more spheres than pixels
_MOST_ROUNDING = 0.25  # of a centre, in pixels
_Rows = NDArray[np.float32]


def fit(
    scene: Scene,
    start: Cloud | None = None,
    steps: int | None = None,
    device: object = None,
    *,
    max_spheres: int | None = None,
    background: Sequence[float] = (1.0, 1.0, 1.0),
    seed: int = 0,
    deterministic: bool = False,
    progress: Reporter | bool | None = None,
    recipe: Recipe | None = None,
) -> Cloud:
    """Fit coloured spheres to the training views of `scene`, one image a step.

    start: a point cloud. By default the scene's points and those where opaque views match, or
        else random points inside the images' silhouettes.
    max_spheres: by default, half the pixels of the largest image. A GPU takes three times that,
        up to two million.
    background: the colour behind transparent pixels, and behind the result.
    deterministic: changes nothing, as a seed always repeats bit for bit on one device and build.
    progress: True for a bar on stderr, or a function that takes a `Progress`.
    recipe: `Recipe()` on a GPU, and `Recipe(samples=1)` on a CPU.
    """
    scene, target = _training_views(scene), device_number(device)
    recipe = recipe or (Recipe(samples=1) if target == CPU else Recipe())
    pixels = max(camera.width * camera.height for camera in scene.cameras)
    steps = (_CPU_STEPS if target == CPU else _GPU_STEPS) if steps is None else steps
    most = _default_spheres(pixels, target) if max_spheres is None else max_spheres
    for name, value in ("steps", steps), ("max_spheres", most), ("seed", seed):
        least, limit = INTEGER_RANGES[name]
        if not isinstance(value, Integral) or not least <= int(value) <= limit:
            raise ValueError(
                f"fit: {name} must be an integer from {least} to {limit}, got {value!r}"
            )
    backdrop = np.asarray(background, np.float32)
    if backdrop.shape != (3,) or not np.isfinite(backdrop).all():
        raise ValueError(f"fit: background must be three finite numbers, got {background!r}")

    scene, random = undistorted(scene), np.random.default_rng(seed)
    rows = _first_rows(scene, start, most, recipe, random)
    run = _Run(
        scene, _lengths(scene, rows, backdrop), backdrop, recipe, target, steps, seed, deterministic
    )
    first, stages = len(rows), max(1, min(int(recipe.stages), steps // (2 * len(scene))))
    moments = np.zeros((2, *rows.shape), np.float32)
    with reporting(progress, "fitting") as report:
        for stage in range(1, stages + 1):
            end, samples = steps * stage // stages, recipe.samples_at(stage, stages)
            rows, moments = run.train(rows, moments, end, samples, report)
            if stage < stages:
                budget = recipe.budget(stage * recipe.stages // stages, first, most)
                rows, moments = _prune_and_split(rows, moments, budget, run, random)
    return run.cloud(rows)


def _default_spheres(pixels: int, device: int) -> int:
    dense = 0 if device == CPU else min(3 * pixels // 2, _DENSE_SPHERES)
    return min(max(pixels // 2, dense, 1000), _MOST_SPHERES)


def _training_views(scene: Scene) -> Scene:
    scene = training_views(scene)
    if len({camera.orthographic for camera in scene.cameras}) > 1:
        raise ValueError("fit: the views must be all orthographic, or none")
    if not all(camera.packed for camera in scene.cameras):
        raise ValueError("fit: the cameras must hold no torch tensors; see Camera.on_host")
    if not any(mask is None or mask.any() for mask in scene.masks):
        raise ValueError("fit: the masks leave no pixel of any training view")
    return scene


def _first_rows(
    scene: Scene, start: Cloud | None, most: int, recipe: Recipe, random: np.random.Generator
) -> _Rows:
    if start is None:
        centers, radii, colors = seeding.first_spheres(
            scene, max(1, int(min(1, recipe.start) * most)), random
        )
        rows = np.empty((len(centers), 8), np.float32)
        rows[:, _CENTER], rows[:, _RADIUS], rows[:, _COLOR] = centers, radii, colors
        rows[:, _OPACITY] = min(1, recipe.first_opacity)
        return rows
    if not isinstance(start, Cloud) or start.features.shape[1] != 3 or not start.radii.any():
        raise ValueError("fit: start must be a Cloud with three features and some spheres")
    rows = np.column_stack([start.centers, start.radii, start.features, start.opacity])
    rows = rows[rows[:, _RADIUS] > 0]
    return rows[np.sort(random.permutation(len(rows))[:most])]


def _cloud(
    rows: _Rows, gamma: float, near: float | None, far: float | None, background: _Rows
) -> Cloud:
    columns = (rows[:, _CENTER], rows[:, _RADIUS], rows[:, _COLOR].clip(0, 1), rows[:, _OPACITY])
    return Cloud(*columns, gamma, near, far, tuple(background.tolist()))


def _lengths(scene: Scene, rows: _Rows, background: _Rows) -> Lengths:
    near, far = _cloud(rows, 1, None, None, background).depth_range(scene.cameras)
    middle = np.median(rows[:, _CENTER], axis=0)
    pixel = pixel_size(scene, middle)
    if np.spacing(abs(middle).max()) > _MOST_ROUNDING * pixel:
        raise ValueError(
            "fit: the scene is too far from the origin for a cloud's float32 centres; subtract "
            f"about ({', '.join(f'{each:.0f}' for each in middle)}) from its cameras and points"
        )
    # Spheres wander, and the result is also seen from other places.
    radius, large = np.quantile(rows[:, _RADIUS], [0.5, 0.95]).tolist()
    return Lengths(radius, large, pixel, near / 4, far + (far - near) / 4)


class _Run:
    """The images on the device, and how far the run has come."""

    def __init__(
        self,
        scene: Scene,
        lengths: Lengths,
        background: _Rows,
        recipe: Recipe,
        device: int,
        steps: int,
        seed: int,
        deterministic: bool,
    ) -> None:
        self.lengths, self.recipe, self.gamma, self._background = lengths, recipe, 1.0, background
        self._device, self._steps, self._seed = device, steps, seed
        self._deterministic, self._orthographic = deterministic, scene.cameras[0].orthographic
        self._step, self._started, self._views = 0, time.perf_counter(), len(scene)
        pixels, self._cameras, self._counted = canvases(scene)
        self._size = pixels.shape[2], pixels.shape[1]
        self._pixels, self._backdrop = upload(pixels, device), upload(background, device)

    def cloud(self, rows: _Rows) -> Cloud:
        return _cloud(rows, self.gamma, self.lengths.near, self.lengths.far, self._background)

    def _view_order(self, first: int, end: int) -> NDArray[np.intp]:
        """Each pass over the images is shuffled by its own number, wherever batches are cut."""
        passes = range(first // self._views, (end - 1) // self._views + 1)
        orders = [
            np.random.default_rng([self._seed, number]).permutation(self._views)
            for number in passes
        ]
        return np.concatenate(orders)[first % self._views :][: end - first]

    def _finer(self, samples: int) -> tuple[Settings, _Rows]:
        """The settings and the cameras of images that are `samples` times as wide and high."""
        (width, height), lengths, cameras = self._size, self.lengths, self._cameras.copy()
        cameras[:, 12:] *= samples
        size = (samples * width, samples * height)
        return Settings(1, *size, self._orthographic, 1.0, lengths.near, lengths.far), cameras

    def train(
        self, rows: _Rows, moments: _Rows, end: int, samples: int, report: Reporter
    ) -> tuple[_Rows, _Rows]:
        samples = affordable(samples, self._size)
        settings, cameras = self._finer(samples)
        state = [upload(values, self._device) for values in (rows, moments)]
        inputs = (self._pixels, upload(cameras, self._device), self._backdrop)
        error = upload(np.zeros(1), self._device)
        workspace = empty((workspaces_for(settings, len(rows), 3).fit,), BYTE, self._device)

        def snapshot() -> Cloud:
            return self.cloud(state[0].numpy().copy())

        batch, reported = 1, 0.0
        while self._step < end:
            first, before = self._step, time.perf_counter()
            self._step = min(first + batch, end)
            count = self._step - first
            done = np.arange(first, self._step) / self._steps
            views = self._view_order(first, self._step)
            schedule = self.recipe.schedule(views, done, self.lengths)
            tensors = (*state, *inputs, error, workspace)
            _native.spheres_fit(
                tensors, None, settings, samples, count, schedule, self._deterministic
            )
            total, now = float(error.numpy()[0]), time.perf_counter()
            quality = psnr((total - reported) / (3 * max(1, int(self._counted[views].sum()))))
            batch, reported = 1 + int(_BATCH_SECONDS * count / max(now - before, 1e-6)), total
            self.gamma = float(schedule[-1, 1])
            report(Progress(self._step, self._steps, quality, now - self._started, 0, snapshot))
        return state[0].numpy(), state[1].numpy()


def _prune_and_split(
    rows: _Rows, moments: _Rows, budget: int, run: _Run, random: np.random.Generator
) -> tuple[_Rows, _Rows]:
    """Drop the spheres that no image shows, and halve those whose colour is most in dispute."""
    dispute = np.sqrt(moments[1, :, _COLOR].sum(axis=1))
    kept = dispute >= min(run.recipe.prune_below, np.quantile(dispute, 0.9))
    rows, moments, dispute = rows[kept], moments[:, kept], dispute[kept]

    parents = np.argsort(-dispute, kind="stable")[: max(0, min(budget - len(rows), len(rows)))]
    offsets = random.normal(size=(len(parents), 3))
    offsets *= 0.4 * rows[parents, _RADIUS, None] / np.linalg.norm(offsets, axis=1, keepdims=True)
    rows[parents, _RADIUS] *= run.recipe.child_radius
    moments[:, parents] /= 2
    children = rows[parents]
    children[:, _CENTER] -= offsets
    rows[parents, _CENTER] += offsets
    return np.concatenate([rows, children]), np.concatenate([moments, moments[:, parents]], axis=1)
