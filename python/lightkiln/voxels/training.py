"""A fit in progress: the images and the grid on the device, advanced a round at a time."""

import math
from collections.abc import Sequence

import numpy as np

from lightkiln import _native
from lightkiln.camera import Camera
from lightkiln.framing import pixel_size
from lightkiln.scene import Scene
from lightkiln.tensors import BYTE, FLOAT, INT, empty, to_numpy, upload, zeros
from lightkiln.voxels.background_resampling import resample_background
from lightkiln.voxels.calibration import Calibration, refine
from lightkiln.voxels.checkpoint import Position, moment_count
from lightkiln.voxels.field import anchor_of, background_frame, march_of, placement_of
from lightkiln.voxels.grid import Grid
from lightkiln.voxels.lattice import Lattice, cubic_lattice, lattice_for
from lightkiln.voxels.options import Triple, box
from lightkiln.voxels.recipe import Recipe, Stage
from lightkiln.voxels.resampling import prune, resample, voxels_of
from lightkiln.voxels.training_views import DeviceViews, camera_table

_RECORD_SHARE = 0.85  # of the room that a step aims to fill, at most
_FAINTEST = 1e-9  # weight
_HAZE = 0.015  # a weight below which a voxel does not hold the box open
_RAYS_PER_VOXEL = 2  # along its side, when pruning
_CALIBRATION_SHARE = 1 / 16  # of a round's rays, which are drawn again to refine the views
_CALIBRATION_RAYS = 128, 512  # the fewest and the most of a view


def workspace_bytes(
    shape: Sequence[int], rows: int, texels: int, recipe: Recipe, stage: Stage
) -> int:
    """`texels` are the background's rows."""
    sizes = (stage.rays, recipe.slices_in(stage), recipe.records)
    return _native.voxels_fit_workspace(shape, rows, (texels, recipe.layers), sizes)


class Run:
    """Between calls, its public attributes are all that a checkpoint needs."""

    def __init__(
        self,
        scene: Scene,
        recipe: Recipe,
        seed: int,
        device: int,
        grid: Grid,
        position: Position,
        moments: _native.Array | None = None,
        background_moments: _native.Array | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        self._scene, self._recipe, self._seed, self._device = scene, recipe, seed, device
        self._views = DeviceViews(scene, device)
        self._counts = upload(np.zeros(_native.MAX_ROUND, np.int64), device)
        self._errors = upload(np.zeros(_native.MAX_ROUND), device)
        self._workspace: _native.Array | None = None
        self.calibration = calibration or Calibration.of(scene)
        self._enter(grid, position, moments, background_moments)

    def _enter(
        self,
        grid: Grid,
        position: Position,
        moments: _native.Array | None = None,
        background_moments: _native.Array | None = None,
    ) -> None:
        rows, texels = grid.density.shape[0], None
        if moments is None:
            moments = zeros(grid.density, (rows, moment_count(self._recipe)), FLOAT)
        if behind := grid.background:
            if background_moments is None:
                background_moments = zeros(behind.data, (*behind.data.shape[:2], 2), FLOAT)
            texels = upload(np.flatnonzero(to_numpy(behind.links) >= 0).astype(INT), self._device)
        self._voxels, self._texels = voxels_of(grid.links, rows), texels
        self._cameras: _native.Array | None = None
        self.grid, self.position = grid, position
        self.moments, self.background_moments = moments, background_moments

    @property
    def stage_is_done(self) -> bool:
        return self.position.step == self._recipe.first_step(self.position.stage + 1)

    def train_round(self) -> tuple[float, int]:
        """Returns the sum of the squared errors, and how many values it is over."""
        recipe, grid, (number, step, rays, drawn) = self._recipe, self.grid, self.position
        stage, rows, views = recipe.stages[number], grid.density.shape[0], self._views
        texels = 0 if self._texels is None else self._texels.shape[0]
        if rows == texels == 0:
            self.position = self.position._replace(step=recipe.first_step(number + 1))
            return 0.0, 0
        if self._workspace is None:
            size = workspace_bytes(grid.shape, rows, texels, recipe, stage)
            self._workspace = empty((size,), BYTE, self._device)
        anchor = anchor_of(grid.center, grid.options)
        if self._cameras is None:
            self._cameras = upload(camera_table(self.calibration, anchor), self._device)
        count = min(recipe.round_steps, recipe.first_step(number + 1) - step)
        units = max(grid.radius), self._sphere_radius()
        background = (*grid.background_tensors, self.background_moments, self._texels)
        inputs = (self.moments, self._voxels, views.pixels, self._cameras, views.images)
        _native.voxels_fit(
            (*grid.tensors, *background, *inputs, self._counts, self._errors, self._workspace),
            None,
            placement_of(grid, grid.options, anchor),
            march_of(grid.options),
            (rays, recipe.slices_in(stage), recipe.records),
            recipe.method(stage, units, views.has_alpha, views.masked),
            self._seed,
            drawn,
            step,
            count,
            recipe.schedule(number, step, count, units),
        )
        # Steps from the first whose records did not fit changed nothing, and are taken again.
        records = self._counts.numpy()[:count]
        done = int(np.count_nonzero(records <= recipe.records))
        affordable = int(rays * _RECORD_SHARE * recipe.records / max(records.max(), 1))
        next_rays = max(1, min(stage.rays, affordable, 2 * rays))
        self.position = Position(number, step + done, next_rays, drawn + done * rays)
        if done and (recipe.refine_poses or recipe.refine_exposure):
            self._calibrate(done * rays)
        return float(self._errors.numpy()[:done].sum()), round(3 * rays * done * views.counted)

    def _sphere_radius(self) -> float:
        if self.grid.background is None:
            return 1.0
        return math.hypot(*background_frame(self.grid).axes[0])

    def _calibrate(self, rays: int) -> None:
        recipe, step = self._recipe, self.position.step
        rate = recipe.calibration_rate(step)
        self.calibration = refine(
            self.calibration,
            self._scene,
            self.grid,
            np.random.default_rng([self._seed, step]),
            rays=int(np.clip(_CALIBRATION_SHARE * rays / len(self._scene), *_CALIBRATION_RAYS)),
            pose_rate=rate * recipe.refine_poses,
            gain_rate=rate * recipe.refine_exposure,
        )
        self._cameras = None

    def enter_next_stage(self) -> None:
        stage = self._recipe.stages[self.position.stage + 1]
        self._workspace = None
        bounds = self._seen_box(stage) if stage.crop else self.grid.box
        lattice = cubic_lattice(*bounds, stage.resolution, stage.fullness)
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
        if grid.background is not None:
            threshold = stage.background_keep / self._sphere_radius()
            grid = resample_background(grid, stage.background_resolution, threshold=threshold)
        self._enter(grid, self.position._replace(stage=self.position.stage + 1, rays=stage.rays))

    def _cameras_for(self, lattice: Lattice) -> list[Camera]:
        """With no more pixels than it takes to see every voxel."""
        voxel, cameras = 2 * max(lattice.radius) / max(lattice.shape), self.calibration.cameras
        if ndc := self.grid.options.ndc:
            pixel = ndc[0] / float(np.median([camera.fx for camera in cameras]))
        else:
            pixel = pixel_size(self._scene, np.array(lattice.center))
        scale = _RAYS_PER_VOXEL * pixel / voxel
        if not 0 < scale < 1:
            return list(cameras)
        return [
            camera.resized((math.ceil(scale * camera.width), math.ceil(scale * camera.height)))
            for camera in cameras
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
