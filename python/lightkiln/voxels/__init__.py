"""Sparse voxel radiance fields, after Fridovich-Keil, Yu et al.'s Plenoxels (2022)."""

from lightkiln.voxels.background import Background
from lightkiln.voxels.background_resampling import resample_background
from lightkiln.voxels.calibration import Calibration
from lightkiln.voxels.covering import SurfaceSpheres, extract_spheres
from lightkiln.voxels.dense import DensityVolume, density_volume
from lightkiln.voxels.domain import scene_kind
from lightkiln.voxels.field import Gradients, zero_gradients
from lightkiln.voxels.fitting import estimate_memory, fit
from lightkiln.voxels.grid import Grid, load
from lightkiln.voxels.mesh import Mesh
from lightkiln.voxels.meshing import extract_mesh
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
    "DensityVolume",
    "Frame",
    "Gradients",
    "Grid",
    "Mesh",
    "Options",
    "Recipe",
    "Rendering",
    "Samples",
    "Stage",
    "SurfaceSpheres",
    "background_variation_backward",
    "default_recipe",
    "dense_density",
    "density_volume",
    "dilate",
    "distance_codes",
    "estimate_memory",
    "extract_mesh",
    "extract_spheres",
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
