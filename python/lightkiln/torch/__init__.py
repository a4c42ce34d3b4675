"""PyTorch operators and modules, with autograd. They compile and can be captured in graphs."""

from lightkiln.torch import pulsar, spheres, textures, upscaler, upscaling, voxels
from lightkiln.torch.textures import NeuralTexture
from lightkiln.torch.upscaler import InputStage
from lightkiln.torch.upscaling import UpscalerModel
from lightkiln.torch.voxels import VoxelGrid

__all__ = [
    "InputStage",
    "NeuralTexture",
    "UpscalerModel",
    "VoxelGrid",
    "pulsar",
    "spheres",
    "textures",
    "upscaler",
    "upscaling",
    "voxels",
]
