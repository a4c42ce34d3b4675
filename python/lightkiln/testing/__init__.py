"""References, tolerances and gradient checks for your own tests. docs/testing.md has examples.

Each function that is named after an operation takes its arguments, runs the float64 reference on
the CPU, and returns what `assert_close` should expect of the operation.
"""

from lightkiln.devices import backends
from lightkiln.testing.expected import Expected, ExpectedRendering, assert_close
from lightkiln.testing.gradients import assert_gradients_close, gradcheck
from lightkiln.testing.pixels import decode_pixels, encode_pixels
from lightkiln.testing.spheres import render_spheres
from lightkiln.testing.textures import decode_texture, sample_texture
from lightkiln.testing.upscaler import upscale_frames
from lightkiln.testing.voxels import render_grid, render_rays

__all__ = [
    "Expected",
    "ExpectedRendering",
    "assert_close",
    "assert_gradients_close",
    "decode_pixels",
    "decode_texture",
    "devices",
    "encode_pixels",
    "gradcheck",
    "render_grid",
    "render_rays",
    "render_spheres",
    "sample_texture",
    "upscale_frames",
]


def devices() -> list[str]:
    """The values for a test's `device` parameter: "cpu", and "cuda" if it is ready."""
    return ["cpu", *["cuda"] * (backends().cuda == "ready")]
