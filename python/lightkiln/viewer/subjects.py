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
from lightkiln.voxels.svox2 import is_npz

Model: TypeAlias = Grid | Cloud | str | os.PathLike[str]
Rendering: TypeAlias = voxels.Rendering | spheres.Rendering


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
        self._cloud = cloud = replace(
            cloud,
            centers=((cloud.centers - middle) / reach).astype(np.float32),
            radii=cloud.radii / np.float32(reach),
            features=np.repeat(cloud.features, 3 // channels, axis=1),
            background=cloud.background * (3 // channels),
            near=cloud.near / reach,
            far=self._far,
        )
        behind = np.array(cloud.background, np.float32)
        arrays = (cloud.centers, cloud.radii, cloud.features, cloud.opacity, behind)
        self._arrays = [upload(array, device) for array in arrays]

    def placed(self, camera: Camera) -> Camera:
        pose, (middle, reach) = camera.camera_to_world[:3].copy(), self.ball
        pose[:, 3] = (pose[:, 3] - middle) / reach
        return replace(camera, camera_to_world=pose)

    def render(self, camera: Camera) -> Rendering:
        # Translucent spheres blend by their distance from the far plane, so it moves only if it
        # must. The near plane changes nothing but what is culled.
        far = max(self._far, self._cloud.depth_range(camera)[1])
        gamma = min(max(self._softness / far, 1e-5), 1)
        centers, radii, features, opacity, behind = self._arrays
        return spheres.render(centers, radii, features, camera, gamma, 0, far, opacity, behind)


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
