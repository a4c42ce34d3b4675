"""Speed against the originals, and accuracy against the references.

A family joins by adding a `Family` to `FAMILIES`.
"""

from lightkiln.bench import (
    pixel_accuracy,
    pixel_speed,
    sphere_accuracy,
    sphere_speed,
    texture_accuracy,
    texture_speed,
    upscaler_accuracy,
    upscaler_speed,
    voxel_accuracy,
    voxel_speed,
)
from lightkiln.bench.results import Family

FAMILIES = {
    "textures": Family(texture_speed.figures, texture_accuracy.deviations),
    "spheres": Family(sphere_speed.figures, sphere_accuracy.deviations),
    "voxels": Family(voxel_speed.figures, voxel_accuracy.deviations),
    "pixels": Family(pixel_speed.figures, pixel_accuracy.deviations),
    "upscaler": Family(upscaler_speed.figures, upscaler_accuracy.deviations),
}
