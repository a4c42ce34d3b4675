"""Slow, readable twins of the kernels, in NumPy. They share no code with what they judge."""

from lightkiln.reference import (
    fp8,
    optimizers,
    pixels,
    spheres,
    texture_sampling,
    textures,
    upscaler,
    voxels,
)

__all__ = [
    "fp8",
    "optimizers",
    "pixels",
    "spheres",
    "texture_sampling",
    "textures",
    "upscaler",
    "voxels",
]
