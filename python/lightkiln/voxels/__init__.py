"""Sparse voxel radiance fields, after Fridovich-Keil, Yu et al.'s Plenoxels (2022)."""

from lightkiln.voxels.background import Background
from lightkiln.voxels.background_resampling import resample_background
from lightkiln.voxels.calibration import Calibration
from lightkiln.voxels.domain import scene_kind
from lightkiln.voxels.field import Gradients, zero_gradients
from lightkiln.voxels.fitting import estimate_memory, fit
from lightkiln.voxels.grid import Grid, load
from lightkiln.voxels.options import Frame, Options
from lightkiln.voxels.presets import default_recipe, svox2_recipe
from lightkiln.voxels.recipe import Recipe, Stage
from lightkiln.voxels.rendering import Rendering, render, render_rays, render_rays_backward
from lightkiln.voxels.resampling import prune, resample
from lightkiln.voxels.sampling import (
    Samples,
    dense_density,
    sample,
    sample_backward,
    sample_cubemap,
)
from lightkiln.voxels.updates import (
    background_variation_backward,
    rmsprop,
    total_variation_backward,
)
from lightkiln.voxels.volumes import dilate, distance_codes, max_weights, skip_codes

__all__ = [
    "Background",
    "Calibration",
    "Frame",
    "Gradients",
    "Grid",
    "Options",
    "Recipe",
    "Rendering",
    "Samples",
    "Stage",
    "background_variation_backward",
    "default_recipe",
    "dense_density",
    "dilate",
    "distance_codes",
    "estimate_memory",
    "fit",
    "load",
    "max_weights",
    "prune",
    "render",
    "render_rays",
    "render_rays_backward",
    "resample",
    "resample_background",
    "rmsprop",
    "sample",
    "sample_backward",
    "sample_cubemap",
    "scene_kind",
    "skip_codes",
    "svox2_recipe",
    "total_variation_backward",
    "zero_gradients",
]
