"""An unfinished fit as a file. docs/file-formats.md describes it."""

import json
import os
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln.arguments import LARGEST, integer
from lightkiln.camera import Camera
from lightkiln.container import Format, Header, Tensors
from lightkiln.voxels.background import Background
from lightkiln.voxels.host_grid import HostGrid, check_shape, numbered
from lightkiln.voxels.json_values import (
    frame_from_json,
    frame_to_json,
    options_from_json,
    options_to_json,
)
from lightkiln.voxels.packing import pack_mask, unpack_mask
from lightkiln.voxels.recipe import Recipe, Stage

FORMAT = Format("lightkiln.voxel-fit", 2, "checkpoint of a voxel fit", older=(1,))
_MOST_RAYS = 2**62  # leaves room for a whole run in the kernels' count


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
    recipe, position = recipe_from_json(header["recipe"]), Position(**header["position"])
    stage = integer(position.stage, "its stage", 0, len(recipe.stages) - 1)
    integer(position.step, "its step", recipe.first_step(stage), recipe.first_step(stage + 1))
    integer(position.rays, "its rays", 1, recipe.stages[stage].rays)
    integer(position.rays_drawn, "its count of rays", 0, _MOST_RAYS)
    grid, moments = _grid(header, tensors, recipe, recipe.stages[stage]), tensors["moments"]
    if not _are_moments(moments, (len(grid.sh), moment_count(recipe))):
        raise ValueError("its rows and moments do not fit its voxels")
    _check_magnitudes(tensors)
    extras = tensors.get("background_moments"), *_calibration(tensors)
    return Checkpoint(grid, moments, position, recipe, _request(header, recipe), *extras)


def _grid(header: Header, tensors: Tensors, recipe: Recipe, stage: Stage) -> HostGrid:
    shape, options = header["shape"], options_from_json(header["options"])
    check_shape(shape)
    # Longer rays than the recipe has records for would be drawn again forever.
    if max(shape) > stage.resolution or options.step_size != recipe.step_size:
        raise ValueError("its shape and step_size do not fit its recipe")
    occupied = unpack_mask(tensors["occupied"], shape)
    if tensors["sh"].shape != (np.count_nonzero(occupied), 27):
        raise ValueError("its rows and moments do not fit its voxels")
    box, background = (header["center"], header["radius"]), _background(header, tensors, recipe)
    return HostGrid(
        numbered(occupied), tensors["density"], tensors["sh"], *box, options, background
    )


def _are_moments(moments: NDArray[Any], shape: tuple[int, ...]) -> bool:
    return (moments.dtype.name, moments.shape) == ("float32", shape) and bool((moments >= 0).all())


def _check_magnitudes(tensors: Tensors) -> None:
    """Near float32's largest, the differences of total variation overflow and leave NaNs."""
    for name in ("density", "sh", "background_data"):
        if (values := tensors.get(name)) is not None:
            largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
            if largest > LARGEST:
                raise ValueError(f"its {name} reaches {largest:g}, and a fit holds {LARGEST:g}")


def _calibration(tensors: Tensors) -> tuple[NDArray[Any] | None, NDArray[Any] | None]:
    poses, gains = tensors.get("poses"), tensors.get("gains")
    if poses is None and gains is None:
        return None, None
    if (
        poses is None
        or gains is None
        or not poses.dtype == gains.dtype == np.float64
        or poses.shape != (*gains.shape, 4)
        or gains.shape[1:] != (3,)
        or not ((gains > 1 / LARGEST) & (gains < LARGEST)).all()
    ):
        raise ValueError("its gains do not fit its poses")
    with np.errstate(all="ignore"):
        for pose in poses:
            Camera(pose, 1, 1, 0, 0, 1, 1)  # for its checks
    return poses, gains


def _background(header: Header, tensors: Tensors, recipe: Recipe) -> Background | None:
    if "background_links" not in tensors:
        return None
    links, data, moments = (tensors[f"background_{name}"] for name in ("links", "data", "moments"))
    if not (
        np.array_equal(links[links >= 0], np.arange(len(data)))
        and _are_moments(moments, (len(data), recipe.layers, 2))
        and moments.shape[:2] == data.shape[:2]
    ):
        raise ValueError("its background's rows and moments do not fit its texels")
    return Background(links, data, frame_from_json(header["background_frame"]))


def _request(header: Header, recipe: Recipe) -> dict[str, Any]:
    request = dict(header["request"])
    if header["version"] == 1:  # which fitted bounded scenes alone
        request |= {"kind": "bounded", "refine_poses": False, "refine_exposure": False}
    if isinstance(request.get("recipe"), dict):
        asked = recipe_from_json(request["recipe"])
        # Resuming holds the request against the call, and then follows the recipe.
        refined = {name: request[name] for name in ("refine_poses", "refine_exposure")}
        if replace(asked, **refined) != recipe:
            raise ValueError("its recipe is not the one that was asked for")
        request["recipe"] = json.loads(json.dumps(asdict(asked)))  # with any fields that it lacks
    return request
