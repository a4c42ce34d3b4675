"""Grids and clouds behind one interface, each in a copy that nothing else changes."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from lightkiln import spheres, voxels
from lightkiln.camera import Camera
from lightkiln.container import loading
from lightkiln.devices import device_name
from lightkiln.spheres import Cloud
from lightkiln.spheres.ply import is_ply
from lightkiln.tensors import upload
from lightkiln.viewer import orbits
from lightkiln.voxels import Frame, Grid
from lightkiln.voxels.options import STOP_FOR_MOTION
from lightkiln.voxels.svox2 import is_npz

Model: TypeAlias = Grid | Cloud | str | os.PathLike[str]
Rendering: TypeAlias = voxels.Rendering | spheres.Rendering

_OUTERMOST = 4096  # spheres whose distances are measured in each frame; the rest are bounded
_FAR_MARGIN = 1.05  # a sphere at the far plane would blend with the background


class GridSubject:
    def __init__(self, grid: Grid) -> None:
        if grid.options.ndc is not None and grid.options.ndc_frame is None:
            # The same picture, but with depths in the world's units, as motion vectors need.
            grid = grid.with_options(ndc_frame=Frame((0, 0, 0), ((1, 0, 0), (0, 1, 0), (0, 0, 1))))
        self.grid = grid

    def placed(self, camera: Camera) -> Camera:
        """A camera of the world, in the coordinates of `render` and its depths."""
        return camera

    def render(self, camera: Camera) -> Rendering:
        return self.grid.render(camera)

    def render_for_motion(self, camera: Camera) -> Rendering:
        stop = min(self.grid.options.stop_threshold, STOP_FOR_MOTION)
        return self.grid.render(camera, stop_threshold=stop)


class CloudSubject:
    """Held with its ball as the unit ball, since the renderer's cameras are float32."""

    def __init__(self, cloud: Cloud, device: int) -> None:
        if (channels := cloud.features.shape[1]) not in (1, 3):
            raise ValueError(f"cannot show a cloud of {channels} features; a picture needs 1 or 3")
        middle, reach = self.ball = orbits.cloud_ball(cloud)
        cloud = orbits.as_orbited(cloud, middle, reach)
        assert cloud.near is not None
        assert cloud.far is not None
        self._far = cloud.far / reach
        self._softness = cloud.gamma * (cloud.far - cloud.near) / reach
        centers, radii = (cloud.centers - middle) / reach, cloud.radii / reach
        features, behind = (
            np.repeat(colors, 3 // channels, axis=-1)
            for colors in (cloud.features, cloud.background)
        )
        arrays = (centers, radii, features, cloud.opacity, behind)
        self._arrays = [upload(array.astype(np.float32), device) for array in arrays]

        # A pass over all spheres on the host would take a frame far longer than a GPU does.
        extents = np.linalg.norm(centers, axis=1)
        order = np.argsort(-extents)
        self._outermost = centers[order[:_OUTERMOST]]
        self._inner_extent = float(extents[order[_OUTERMOST:]].max(initial=0))

    def placed(self, camera: Camera) -> Camera:
        pose, (middle, reach) = camera.camera_to_world[:3].copy(), self.ball
        pose[:, 3] = (pose[:, 3] - middle) / reach
        return replace(camera, camera_to_world=pose)

    def render(self, camera: Camera) -> Rendering:
        # Translucent spheres blend by their distance from the far plane, so it moves only if it
        # must. The near plane changes nothing but what is culled.
        eye = camera.camera_to_world[:3, 3]
        inner = float(np.linalg.norm(eye)) + self._inner_extent
        last = float(np.linalg.norm(self._outermost - eye, axis=1).max(initial=inner))
        far = max(self._far, _FAR_MARGIN * last)
        gamma = min(max(self._softness / far, 1e-5), 1)
        centers, radii, features, opacity, behind = self._arrays
        return spheres.render(centers, radii, features, camera, gamma, 0, far, opacity, behind)

    render_for_motion = render


Subject: TypeAlias = GridSubject | CloudSubject


def subject_of(model: Model, device: int) -> Subject:
    if isinstance(model, Grid):
        return GridSubject(model.to(device_name(device)))
    if isinstance(model, Cloud):
        return CloudSubject(model, device)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a Grid, a Cloud or the path of one, got {type(model)}")
    if _holds_grid(Path(model)):
        return GridSubject(voxels.load(model, device_name(device)))
    return CloudSubject(spheres.load(model), device)


def _holds_grid(path: Path) -> bool:
    """Or else a cloud, whatever its name."""
    with loading(path), path.open("rb") as file:
        start = file.read(4096)
        if is_npz(path) or b"lightkiln.voxel" in start:  # which a checkpoint's format begins with
            return True
        if is_ply(path) or b"lightkiln.spheres" in start:
            return False
        raise ValueError("it is neither a grid (.lkv, .npz, a checkpoint) nor a cloud (.lks, PLY)")
