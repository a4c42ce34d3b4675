"""Slow, readable twins of the kernels, in NumPy. They share no code with what they judge."""

from lightkiln.reference import optimizers, spheres, textures, voxels

__all__ = ["optimizers", "spheres", "textures", "voxels"]
