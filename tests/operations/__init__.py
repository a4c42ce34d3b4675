"""A seeded, random call of each public function that takes tensors.

The tests of memory, layouts, leaks and concurrency all run this list, and so do the sanitizers.
"""

from operations import autograd, pixels, spheres, textures, upscaler, voxels
from operations.drawing import OPERATIONS, assert_same, flattened, map_tensors, outcome, where

__all__ = [
    "OPERATIONS",
    "assert_same",
    "autograd",
    "flattened",
    "map_tensors",
    "outcome",
    "pixels",
    "spheres",
    "textures",
    "upscaler",
    "voxels",
    "where",
]
