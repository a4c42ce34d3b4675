"""A fit in progress: the images and the grid on the device, advanced a round at a time."""

import math
from collections.abc import Sequence

import numpy as np

from lightkiln import _native
from lightkiln.camera import Camera
from lightkiln.framing import packed_cameras, pixel_size
from lightkiln.scene import Scene
from lightkiln.tensors import BYTE, FLOAT, INT, empty, to_numpy, upload, zeros
from lightkiln.voxels.checkpoint import Position, moment_count
from lightkiln.voxels.field import ORIGIN, march_of
from lightkiln.voxels.grid import Grid
from lightkiln.voxels.lattice import Lattice, cubic_lattice, lattice_for
from lightkiln.voxels.options import Options, Triple, box
from lightkiln.voxels.recipe import Recipe, Stage
from lightkiln.voxels.resampling import prune, resample, voxels_of

_RECORD_SHARE = 0.85  # of the room that a step aims to fill, at most
_FAINTEST = 1e-9  # weight
_HAZE = 0.015  # a weight below which a voxel does not hold the box open
_RAYS_PER_VOXEL = 2  # along its side, when pruning


def first_grid(lattice: Lattice, recipe: Recipe, options: Options, device: int) -> Grid:
    """A thin grey fog."""
    inside = np.ones(lattice.shape, bool)
    if recipe.ball:
        x, y, z = ((2 * np.arange(side, dtype=FLOAT) / side - 1) ** 2 for side in lattice.shape)
        inside = x[:, None, None] + y[:, None] + z <= (1 + math.sqrt(3) / max(lattice.shape)) ** 2
    links = np.full(lattice.shape, -1, INT)
    rows = int(np.count_nonzero(inside))
    links[inside] = np.arange(rows, dtype=INT)
    density = upload(np.full((rows, 1), recipe.first_density / max(lattice.radius), FLOAT), device)
    sh = zeros(density, (rows, 27), FLOAT)
    return Grid(upload(links, device), density, sh, *lattice[1:], options)


def workspace_bytes(shape: Sequence[int], rows: int, recipe: Recipe, stage: Stage) -> int:
    sizes = (stage.rays, recipe.slices_in(stage), recipe.records)
    return _native.voxels_fit_workspace(shape, rows, sizes)


class Run:
    """Between calls, `grid`, `moments` and `position` are all that a checkpoint needs."""

    def __init__(
        self,
        scene: Scene,
        recipe: Recipe,
        seed: int,
        device: int,
        grid: Grid,
        position: Position,
        moments: _native.Array | None = None,
    ) -> None:
        self._scene, self._recipe, self._seed, self._device = scene, recipe, seed, device
        pixels = np.concatenate([image.reshape(-1, 4) for image in scene.images])
        self._has_alpha = bool(pixels[:, 3].min() < 255)
        self._pixels = upload(pixels.view(INT)[:, 0], device)
        starts = np.cumsum([0] + [math.prod(camera.size) for camera in scene.cameras])
        images = [
            (start, camera.width, camera.orthographic)
            for start, camera in zip(starts[:-1], scene.cameras, strict=True)
        ]
        self._images = upload(np.array(images, np.int64), device)
        self._counts = empty((_native.MAX_ROUND,), np.dtype(np.int64), device)
        self._errors = empty((_native.MAX_ROUND,), np.dtype(np.float64), device)
        self._workspace: _native.Array | None = None
        self._enter(grid, position, moments)

    def _enter(self, grid: Grid, position: Position, moments: _native.Array | None = None) -> None:
        rows = grid.density.shape[0]
        if moments is None:
            moments = zeros(grid.density, (rows, moment_count(self._recipe)), FLOAT)
        cameras = packed_cameras(self._scene)
        cameras[:, 3:12:4] -= grid.center  # in float64
        self._cameras = upload(cameras.astype(FLOAT), self._device)
        self._voxels = voxels_of(grid.links, rows)
        self.grid, self.position, self.moments = grid, position, moments

    @property
    def stage_is_done(self) -> bool:
        return self.position.step == self._recipe.first_step(self.position.stage + 1)

    def train_round(self) -> tuple[float, int]:
        """Returns the sum of the squared errors, and how many values it is over."""
        recipe, grid, (number, step, rays, drawn) = self._recipe, self.grid, self.position
        stage, unit = recipe.stages[number], max(grid.radius)
        if grid.density.shape[0] == 0:
            self.position = self.position._replace(step=recipe.first_step(number + 1))
            return 0.0, 0
        if self._workspace is None:
            size = workspace_bytes(grid.shape, grid.density.shape[0], recipe, stage)
            self._workspace = empty((size,), BYTE, self._device)
        count = min(recipe.round_steps, recipe.first_step(number + 1) - step)
        inputs = (self._voxels, self._pixels, self._cameras, self._images)
        _native.voxels_fit(
            (*grid.tensors, self.moments, *inputs, self._counts, self._errors, self._workspace),
            None,
            (ORIGIN, grid.radius),
            march_of(grid.options),
            (rays, recipe.slices_in(stage), recipe.records),
            recipe.method(stage, unit, self._has_alpha),
            self._seed,
            drawn,
            step,
            count,
            recipe.schedule(number, step, count, unit),
        )
        # Steps from the first whose records did not fit changed nothing, and are taken again.
        records = self._counts.numpy()[:count]
        done = int(np.count_nonzero(records <= recipe.records))
        affordable = int(rays * _RECORD_SHARE * recipe.records / max(records.max(), 1))
        next_rays = max(1, min(stage.rays, affordable, 2 * rays))
        self.position = Position(number, step + done, next_rays, drawn + done * rays)
        return float(self._errors.numpy()[:done].sum()), 3 * rays * done

    def enter_next_stage(self) -> None:
        stage = self._recipe.stages[self.position.stage + 1]
        self._workspace = None
        lattice = cubic_lattice(
            *(self._seen_box(stage) if stage.crop else self.grid.box), stage.resolution
        )
        # After very few steps nothing is solid yet, and whatever the cameras see is kept.
        for threshold in (stage.keep_weight / stage.resolution, _FAINTEST):
            grid = resample(
                self.grid,
                lattice.shape,
                threshold=threshold,
                cameras=self._cameras_for(lattice),
                stop_threshold=stage.keep_stop,
                dilations=stage.dilations,
                max_rows=stage.max_rows,
                center=lattice.center,
                radius=lattice.radius,
            )
            if grid.density.shape[0]:
                break
        self._enter(grid, self.position._replace(stage=self.position.stage + 1, rays=stage.rays))

    def _cameras_for(self, lattice: Lattice) -> list[Camera]:
        """With no more pixels than it takes to see every voxel."""
        voxel = 2 * max(lattice.radius) / max(lattice.shape)
        pixel = pixel_size(self._scene, np.array(lattice.center))
        scale = _RAYS_PER_VOXEL * pixel / voxel
        if not 0 < scale < 1:
            return list(self._scene.cameras)
        return [
            camera.resized((math.ceil(scale * camera.width), math.ceil(scale * camera.height)))
            for camera in self._scene.cameras
        ]

    def _seen_box(self, stage: Stage) -> tuple[Triple, Triple]:
        seen = prune(
            self.grid,
            threshold=max(stage.keep_weight / max(self.grid.shape), _HAZE),
            cameras=self._cameras_for(lattice_for(self.grid, None)),
            stop_threshold=stage.keep_stop,
            dilations=1,
        )
        if not (rows := seen.density.shape[0]):
            return self.grid.box
        voxels = np.array(np.unravel_index(to_numpy(voxels_of(seen.links, rows)), seen.shape))
        low, high = voxels.min(axis=1), voxels.max(axis=1) + 1
        half_voxel = np.divide(seen.radius, seen.shape)
        center = seen.center + (low + high - seen.shape) * half_voxel
        return box(center.tolist(), ((high - low) * half_voxel).tolist())
