"""Plenoxels' sparse voxel grids and their gradients in float64, for reading and not for speed.

docs/voxel-model.md states the mathematics. A grid of X×Y×Z voxels has M rows, with B spherical
harmonics for each colour. Q counts rays and K points.
"""

from lightkiln.reference.voxels.cameras import View, camera_rays
from lightkiln.reference.voxels.cubemaps import sample_cubemap
from lightkiln.reference.voxels.grids import Grid, sample, sample_backward
from lightkiln.reference.voxels.marching import Options
from lightkiln.reference.voxels.occupancy import dilate, distance_codes, skip_codes
from lightkiln.reference.voxels.rendering import (
    Gradients,
    Rendering,
    render_rays,
    render_rays_backward,
)
from lightkiln.reference.voxels.resampling import max_weights, resample
from lightkiln.reference.voxels.training import loss_gradients, tv_gradient

__all__ = [
    "Gradients",
    "Grid",
    "Options",
    "Rendering",
    "View",
    "camera_rays",
    "dilate",
    "distance_codes",
    "loss_gradients",
    "max_weights",
    "render_rays",
    "render_rays_backward",
    "resample",
    "sample",
    "sample_backward",
    "sample_cubemap",
    "skip_codes",
    "tv_gradient",
]
