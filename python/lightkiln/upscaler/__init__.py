"""The input stage of a temporal upscaler. docs/upscaler.md gives its model."""

from lightkiln.upscaler.embedding import Embedding, embed, features_backward
from lightkiln.upscaler.exposure import auto_exposure
from lightkiln.upscaler.noise import dither_table

__all__ = ["Embedding", "auto_exposure", "dither_table", "embed", "features_backward"]
