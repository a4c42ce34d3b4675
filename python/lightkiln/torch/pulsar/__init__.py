"""Drop-in replacements for PyTorch3D's Pulsar classes. They do not need PyTorch3D."""

from lightkiln.torch.pulsar.points import PulsarPointsRenderer
from lightkiln.torch.pulsar.renderer import Renderer

__all__ = ["PulsarPointsRenderer", "Renderer"]
