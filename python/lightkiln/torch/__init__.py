"""PyTorch operators and modules, with autograd. They compile and can be captured in graphs."""

from lightkiln.torch import pulsar, spheres, textures, upscaler, voxels
from lightkiln.torch.textures import NeuralTexture
from lightkiln.torch.upscaler import InputStage
from lightkiln.torch.voxels import VoxelGrid

__all__ = [
    "InputStage",
    "NeuralTexture",
    "VoxelGrid",
    "pulsar",
    "spheres",
    "textures",
    "upscaler",
    "voxels",
]
