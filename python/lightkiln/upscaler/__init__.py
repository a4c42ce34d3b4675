"""A temporal upscaler. docs/upscaler.md is its manual."""

from lightkiln.upscaler.conventions import Convention, Ranking, rank_conventions
from lightkiln.upscaler.embedding import Embedding, embed, features_backward
from lightkiln.upscaler.exposure import auto_exposure
from lightkiln.upscaler.folders import FrameFolder, load_sequence, save_sequence
from lightkiln.upscaler.jitter import jitter_sequence
from lightkiln.upscaler.motion import convert_motion, motion_from_depth
from lightkiln.upscaler.noise import dither_table
from lightkiln.upscaler.recipe import Recipe
from lightkiln.upscaler.sequence import Sequence
from lightkiln.upscaler.upscaling import Upscaler
from lightkiln.upscaler.weights import Weights, load_weights

__all__ = [
    "Convention",
    "Embedding",
    "FrameFolder",
    "Ranking",
    "Recipe",
    "Sequence",
    "Upscaler",
    "Weights",
    "auto_exposure",
    "convert_motion",
    "dither_table",
    "embed",
    "features_backward",
    "jitter_sequence",
    "load_sequence",
    "load_weights",
    "motion_from_depth",
    "rank_conventions",
    "save_sequence",
]
