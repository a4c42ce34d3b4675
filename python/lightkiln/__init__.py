"""Neural rendering kernels in C and CUDA that take DLPack tensors without a copy."""

from importlib import import_module
from types import ModuleType

from lightkiln import pixels, spheres, textures, upscaler, voxels
from lightkiln._native import Array
from lightkiln.camera import Camera
from lightkiln.devices import backends
from lightkiln.layouts import load_scene
from lightkiln.lens import Distortion
from lightkiln.scene import Scene

__version__ = "0.1.0"
__all__ = [
    "Array",
    "Camera",
    "Distortion",
    "Scene",
    "backends",
    "load_scene",
    "pixels",
    "spheres",
    "textures",
    "upscaler",
    "voxels",
]


def __getattr__(name: str) -> ModuleType:
    # Loaded on first use, so that importing lightkiln never imports PyTorch.
    if name in ("torch", "reference", "testing", "viewer"):
        return import_module(f"lightkiln.{name}")
    raise AttributeError(f"module 'lightkiln' has no attribute {name!r}")
