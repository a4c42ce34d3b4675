"""Slow, readable twins of the kernels, in NumPy. They share no code with what they judge."""

from lightkiln.reference import optimizers, spheres, textures

__all__ = ["optimizers", "spheres", "textures"]
