"""Plenoxels' sparse voxel grids and their gradients in float64, for reading and not for speed.

docs/voxel-model.md states the mathematics. A grid of X×Y×Z voxels has M rows, with B spherical
harmonics for each colour. Q counts rays and K points.
"""

from lightkiln.reference.voxels.cameras import View, camera_rays
from lightkiln.reference.voxels.cubemaps import sample_cubemap
from lightkiln.reference.voxels.frames import Frame, Ndc
from lightkiln.reference.voxels.grids import (
    Background,
    Grid,
    point_gradient,
    sample,
    sample_backward,
)
from lightkiln.reference.voxels.lenses import Lens
from lightkiln.reference.voxels.marching import Options
from lightkiln.reference.voxels.occupancy import dilate, distance_codes, skip_codes
from lightkiln.reference.voxels.rendering import (
    Gradients,
    Rendering,
    render_rays,
    render_rays_backward,
)
from lightkiln.reference.voxels.resampling import max_weights, resample, resample_background
from lightkiln.reference.voxels.training import background_tv_gradient, loss_gradients, tv_gradient

__all__ = [
    "Background",
    "Frame",
    "Gradients",
    "Grid",
    "Lens",
    "Ndc",
    "Options",
    "Rendering",
    "View",
    "background_tv_gradient",
    "camera_rays",
    "dilate",
    "distance_codes",
    "loss_gradients",
    "max_weights",
    "point_gradient",
    "render_rays",
    "render_rays_backward",
    "resample",
    "resample_background",
    "sample",
    "sample_backward",
    "sample_cubemap",
    "skip_codes",
    "tv_gradient",
]
