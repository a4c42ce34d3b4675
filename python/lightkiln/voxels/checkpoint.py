"""An unfinished fit as a file. docs/file-formats.md describes it."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln.arguments import integer
from lightkiln.container import Format, Header, Tensors
from lightkiln.voxels.background import Background
from lightkiln.voxels.host_grid import HostGrid, check_shape
from lightkiln.voxels.json_values import (
    frame_from_json,
    frame_to_json,
    options_from_json,
    options_to_json,
)
from lightkiln.voxels.packing import pack_mask, unpack_mask
from lightkiln.voxels.recipe import Recipe, Stage

FORMAT = Format("lightkiln.voxel-fit", 2, "checkpoint of a voxel fit", older=(1,))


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
    background_moments: NDArray[np.float32] | None = None  # [rows, layers, 2]
    poses: NDArray[np.float64] | None = None  # [views, 3, 4], once refined
    gains: NDArray[np.float64] | None = None  # [views, 3], likewise


def moment_count(recipe: Recipe) -> int:
    """One for density, and one for each channel or each harmonic."""
    return 4 if recipe.shared_moments else 28


def write(path: str | os.PathLike[str], saved: Checkpoint) -> None:
    grid = saved.grid
    header: Header = {
        "shape": grid.links.shape,
        "center": grid.center,
        "radius": grid.radius,
        "options": options_to_json(grid.options),
        "position": saved.position._asdict(),
        "recipe": asdict(saved.recipe),
        "request": saved.request,
    }
    tensors: dict[str, NDArray[Any] | None] = {
        "occupied": pack_mask(grid.links >= 0),
        "density": grid.density,
        "sh": grid.sh,
        "moments": saved.moments,
        "background_moments": saved.background_moments,
        "poses": saved.poses,
        "gains": saved.gains,
    }
    if behind := grid.background:
        header["background_frame"] = frame_to_json(behind.frame)
        tensors |= {"background_links": behind.links, "background_data": behind.data}
    FORMAT.write(path, header, {name: each for name, each in tensors.items() if each is not None})


def recipe_from_json(value: dict[str, Any]) -> Recipe:
    """Fields that version 1 lacks have defaults that change nothing."""
    fields = {**value}
    fields["stages"] = tuple(Stage(**stage) for stage in value["stages"])
    return Recipe(**fields)


def read(path: str | os.PathLike[str]) -> Checkpoint:
    return FORMAT.read(path, _checkpoint)


def _checkpoint(header: Header, tensors: Tensors) -> Checkpoint:
    check_shape(header["shape"])
    occupied = unpack_mask(tensors["occupied"], header["shape"])
    links = np.full(occupied.shape, -1, np.int32)
    rows = int(np.count_nonzero(occupied))
    links[occupied] = np.arange(rows, dtype=np.int32)
    box = header["center"], header["radius"]
    recipe, options = recipe_from_json(header["recipe"]), options_from_json(header["options"])
    background = _background(header, tensors, recipe)
    grid = HostGrid(links, tensors["density"], tensors["sh"], *box, options, background)
    stages = recipe.stages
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
    poses, gains = tensors.get("poses"), tensors.get("gains")
    if gains is not None and not (
        poses is not None
        and gains.shape == poses.shape[:2]
        and ((gains > 0) & (gains < np.inf)).all()
    ):
        raise ValueError("its gains do not fit its poses")
    extras = tensors.get("background_moments"), poses, gains
    return Checkpoint(grid, moments, position, recipe, _request(header), *extras)


def _background(header: Header, tensors: Tensors, recipe: Recipe) -> Background | None:
    if "background_links" not in tensors:
        return None
    links, data, moments = (tensors[f"background_{name}"] for name in ("links", "data", "moments"))
    if not (
        np.array_equal(links[links >= 0], np.arange(len(data)))
        and (moments.dtype.name, moments.shape) == ("float32", (len(data), recipe.layers, 2))
        and moments.shape[:2] == data.shape[:2]
        and (moments >= 0).all()
    ):
        raise ValueError("its background's rows and moments do not fit its texels")
    return Background(links, data, frame_from_json(header["background_frame"]))


def _request(header: Header) -> dict[str, Any]:
    request = dict(header["request"])
    if header["version"] == 1:  # which fitted bounded scenes alone
        request |= {"kind": "bounded", "refine_poses": False, "refine_exposure": False}
        if isinstance(request.get("recipe"), dict):
            request["recipe"] = json.loads(json.dumps(asdict(recipe_from_json(request["recipe"]))))
    return request
