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
_SPARSE_SHARE = 1 / 8  # lego ends with 0.3 of the cube and of the rows that it may have


def peak_bytes(views: Scene, recipe: Recipe, share: float = 1) -> int:
    """If every stage after the first kept that `share` of its cube and of the rows that it may.
    At 1, this is an upper bound."""
    peak = held = 0
    for number, stage in enumerate(recipe.stages):
        shape = _largest_shape(stage, share if number else 1)
        volume = math.prod(shape)
        texels = 2 * stage.background_resolution**2 * bool(recipe.layers)
        rows = min(volume, math.ceil(share * stage.max_rows)) if number else volume
        _, _, occupancy, bits = _native.voxels_workspaces(shape)
        grid = 4 * volume + occupancy + rows * (_VALUE_BYTES + 4 * moment_count(recipe) + 4)
        grid += texels * (8 + _LAYER_BYTES * recipe.layers)
        # Resampling holds the last stage's grid beside the dense density and weights, and then
        # beside the new grid. Cropping first does the same at the last stage's resolution.
        resampling = held + max(8 * volume + occupancy, grid, held * stage.crop) + bits
        training = grid + workspace_bytes(shape, min(rows, 2**30), texels, recipe, stage)
        peak, held = max(peak, training, resampling if number else 0), grid
    return peak + 4 * sum(math.prod(camera.size) for camera in views.cameras) + _SLACK


def _largest_shape(stage: Stage, share: float) -> tuple[int, int, int]:
    """Each side of a lattice is rounded up."""
    side = stage.resolution
    return side, side, min(side, math.ceil(share * stage.fullness * side) + 3)


def physical_bytes() -> int:
    """Of the host, whatever a container's limit."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def require_room(views: Scene, recipe: Recipe, device: int) -> None:
    """A CPU needs room for the bound, as a process that runs out of memory is killed. A GPU that
    runs out raises MemoryError, so it may try whatever it could hold of a sparse scene."""
    if device == CPU:
        room, share = physical_bytes(), 1.0
    else:
        room = _native.describe_gpu(device)[2] - _native.gpu_memory_in_use(device)
        share = _SPARSE_SHARE
    if peak_bytes(views, recipe, share) > room:
        needed = peak_bytes(views, recipe)
        raise MemoryError(
            f"fit: a resolution of {recipe.stages[-1].resolution} can take {needed / 1e9:.1f} GB, "
            f"and {device_name(device)} has {room / 1e9:.1f} GB for it; lower the resolution"
        )
