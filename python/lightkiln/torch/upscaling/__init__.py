"""The upscaler as a PyTorch model, and its training."""

from lightkiln.torch.upscaling import checkpoint
from lightkiln.torch.upscaling.model import Memory, UpscalerModel
from lightkiln.torch.upscaling.training import train

__all__ = ["Memory", "UpscalerModel", "checkpoint", "train"]
