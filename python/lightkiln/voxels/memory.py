"""How much memory a fit can take, and whether the device has it."""

import math
import os

from lightkiln import _native
from lightkiln.devices import CPU, device_name
from lightkiln.scene import Scene
from lightkiln.voxels.checkpoint import moment_count
from lightkiln.voxels.recipe import Recipe, Stage
from lightkiln.voxels.training import workspace_bytes

_VALUE_BYTES = 4 * 28  # of a row
_LAYER_BYTES = 4 * 6  # of a texel, with its moments
_SLACK = 64 * 2**20  # for small tensors, and allocations that are rounded up


def peak_bytes(views: Scene, recipe: Recipe) -> int:
    """An upper bound: as if no box were cropped, and every stage kept all the rows that it may."""
    peak = held = 0
    for number, stage in enumerate(recipe.stages):
        shape, volume = _largest_shape(stage), math.prod(_largest_shape(stage))
        texels = 2 * stage.background_resolution**2 * bool(recipe.layers)
        rows = min(volume, stage.max_rows) if number else volume
        _, _, occupancy, bits = _native.voxels_workspaces(shape)
        grid = 4 * volume + occupancy + rows * (_VALUE_BYTES + 4 * moment_count(recipe) + 4)
        grid += texels * (8 + _LAYER_BYTES * recipe.layers)
        # Resampling holds the last stage's grid beside the dense density and weights, and then
        # beside the new grid. Cropping first does the same at the last stage's resolution.
        resampling = held + max(8 * volume + occupancy, grid, held * stage.crop) + bits
        training = grid + workspace_bytes(shape, min(rows, 2**30), texels, recipe, stage)
        peak, held = max(peak, training, resampling if number else 0), grid
    return peak + 4 * sum(math.prod(camera.size) for camera in views.cameras) + _SLACK


def _largest_shape(stage: Stage) -> tuple[int, int, int]:
    """Each side of a lattice is rounded up."""
    side = stage.resolution
    return side, side, min(side, math.ceil(stage.fullness * side) + 3)


def require_room(views: Scene, recipe: Recipe, device: int) -> None:
    if device == CPU:
        room = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        room = _native.describe_gpu(device)[2] - _native.gpu_memory_in_use(device)
    if (needed := peak_bytes(views, recipe)) > room:
        raise MemoryError(
            f"fit: a resolution of {recipe.stages[-1].resolution} can take {needed / 1e9:.1f} GB, "
            f"and {device_name(device)} has {room / 1e9:.1f} GB for it; lower the resolution"
        )
