"""PyTorch operators and modules, with autograd. They compile and can be captured in graphs."""

from lightkiln.torch import pulsar, spheres, textures
from lightkiln.torch.textures import NeuralTexture

__all__ = ["NeuralTexture", "pulsar", "spheres", "textures"]
