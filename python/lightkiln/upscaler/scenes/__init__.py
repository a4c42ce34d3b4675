"""Random animated scenes, traced with their truth, for training and validating the upscaler."""

from lightkiln.upscaler.scenes.atlas import Atlas, texture_atlas
from lightkiln.upscaler.scenes.render import render_sequence

__all__ = ["Atlas", "render_sequence", "texture_atlas"]
