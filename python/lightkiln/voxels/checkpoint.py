"""An unfinished fit as a file. docs/file-formats.md describes it."""

import os
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln.arguments import integer
from lightkiln.container import Format, Header, Tensors
from lightkiln.voxels.host_grid import HostGrid, check_shape
from lightkiln.voxels.options import Options
from lightkiln.voxels.packing import pack_mask, unpack_mask
from lightkiln.voxels.recipe import Recipe, Stage

FORMAT = Format("lightkiln.voxel-fit", 1, "checkpoint of a voxel fit")


class Position(NamedTuple):
    """How far a run has come."""

    stage: int
    step: int  # of the whole run
    rays: int  # in the next step
    rays_drawn: int


@dataclass(frozen=True, eq=False)
class Checkpoint:
    grid: HostGrid  # with rows in C order
    moments: NDArray[np.float32]
    position: Position
    recipe: Recipe
    request: dict[str, Any]  # what the caller asked for, and a checksum of the scene


def moment_count(recipe: Recipe) -> int:
    """One for density, and one for each channel or each harmonic."""
    return 4 if recipe.shared_moments else 28


def write(path: str | os.PathLike[str], saved: Checkpoint) -> None:
    grid = saved.grid
    header = {
        "shape": grid.links.shape,
        "center": grid.center,
        "radius": grid.radius,
        "options": asdict(grid.options),
        "position": saved.position._asdict(),
        "recipe": asdict(saved.recipe),
        "request": saved.request,
    }
    tensors = {"density": grid.density, "sh": grid.sh, "moments": saved.moments}
    FORMAT.write(path, header, tensors | {"occupied": pack_mask(grid.links >= 0)})


def read(path: str | os.PathLike[str]) -> Checkpoint:
    return FORMAT.read(path, _checkpoint)


def _checkpoint(header: Header, tensors: Tensors) -> Checkpoint:
    check_shape(header["shape"])
    occupied = unpack_mask(tensors["occupied"], header["shape"])
    links = np.full(occupied.shape, -1, np.int32)
    rows = int(np.count_nonzero(occupied))
    links[occupied] = np.arange(rows, dtype=np.int32)
    box = header["center"], header["radius"]
    grid = HostGrid(links, tensors["density"], tensors["sh"], *box, Options(**header["options"]))
    stages = tuple(Stage(**stage) for stage in header["recipe"]["stages"])
    recipe = Recipe(**header["recipe"] | {"stages": stages})
    moments, position = tensors["moments"], Position(**header["position"])
    if (
        grid.sh.shape != (rows, 27)
        or (moments.dtype.name, moments.shape) != ("float32", (rows, moment_count(recipe)))
        or not (moments >= 0).all()
    ):
        raise ValueError("its rows and moments do not fit its voxels")
    stage = integer(position.stage, "its stage", 0, len(stages) - 1)
    integer(position.step, "its step", recipe.first_step(stage), recipe.first_step(stage + 1))
    integer(position.rays, "its rays", 1, stages[stage].rays)
    integer(position.rays_drawn, "its count of rays", 0)
    return Checkpoint(grid, moments, position, recipe, dict(header["request"]))
