"""The grid that a fit starts from."""

import math

import numpy as np
from numpy.typing import NDArray

from lightkiln.framing import packed_cameras
from lightkiln.projection import project
from lightkiln.scene import Scene
from lightkiln.tensors import FLOAT, INT, upload, zeros
from lightkiln.voxels.background import Background
from lightkiln.voxels.domain import Domain
from lightkiln.voxels.grid import Grid
from lightkiln.voxels.host_grid import numbered
from lightkiln.voxels.lattice import Lattice, cubic_lattice
from lightkiln.voxels.options import Frame, Options
from lightkiln.voxels.recipe import Recipe

_PROBES = 40  # along the box, at which the cameras' coverage is found
_NEAR = 0.7  # of the way from a camera to the box's centre
_WITNESS_SHARE = 1 / 6  # of the views, which is the most that are asked for


def first_grid(views: Scene, domain: Domain, recipe: Recipe, device: int) -> Grid:
    """A thin grey fog, in front of the domain's colour."""
    stage = recipe.stages[0]
    lattice = cubic_lattice(domain.center, domain.radius, stage.resolution, stage.fullness)
    inside = np.ones(lattice.shape, bool)
    if recipe.ball and not domain.tight:
        x, y, z = ((2 * np.arange(side, dtype=FLOAT) / side - 1) ** 2 for side in lattice.shape)
        inside = x[:, None, None] + y[:, None] + z <= (1 + math.sqrt(3) / max(lattice.shape)) ** 2
    if recipe.clearance or recipe.witnesses:
        inside &= ~_before_cameras(lattice, views, domain, recipe)
    links, rows = numbered(inside), int(np.count_nonzero(inside))
    density = upload(np.full((rows, 1), recipe.first_density / max(lattice.radius), FLOAT), device)

    options = Options(
        recipe.step_size,
        stop_threshold=recipe.stop_threshold,
        background=domain.color,
        ndc=domain.ndc,
        ndc_frame=domain.frame if domain.ndc else None,
    )
    background = None
    if domain.kind == "unbounded" and recipe.layers:
        background = _first_background(recipe, domain.frame, max(domain.radius), device)
    sh = zeros(density, (rows, 27), FLOAT)
    return Grid(upload(links, device), density, sh, *lattice[1:], options, background)


def _before_cameras(
    lattice: Lattice, views: Scene, domain: Domain, recipe: Recipe
) -> NDArray[np.bool_]:
    """Where a floater could grow: near a camera and in few other views, so that it can copy one
    image without spoiling any."""
    stride = -(-max(lattice.shape) // _PROBES)
    probes = np.mgrid[tuple(slice(0, side, stride) for side in lattice.shape)] + stride / 2
    points = (2 * np.moveaxis(probes, 0, -1) / lattice.shape - 1) * lattice.radius + lattice.center
    witnesses, near, cleared = (np.zeros(points.shape[:3], each) for each in (int, bool, bool))
    if domain.ndc and domain.frame:
        near, depths = points[..., 2] < 0, 2 / (1 - np.minimum(points[..., 2:], 0))
        placed = np.concatenate([points[..., :2] / domain.ndc * depths, depths], axis=-1)
        points, reach = domain.frame.origin + placed @ np.array(domain.frame.axes), 0.0
    else:
        eyes = packed_cameras(views)[:, 3:12:4]
        reach = float(np.median(np.linalg.norm(eyes - lattice.center, axis=1)))
    for camera in views.cameras:
        seen = project(camera, points)[1]
        distances = np.linalg.norm(points - camera.camera_to_world[:3, 3], axis=-1)
        witnesses += seen
        near |= distances < _NEAR * reach
        cleared |= seen & (distances < recipe.clearance * reach)
    cleared |= near & (witnesses < min(recipe.witnesses, _WITNESS_SHARE * len(views)))
    return cleared[np.ix_(*(np.arange(side) // stride for side in lattice.shape))]


def _first_background(recipe: Recipe, frame: Frame | None, unit: float, device: int) -> Background:
    side = recipe.stages[0].background_resolution
    data = np.zeros((2 * side * side, recipe.layers, 4), FLOAT)
    data[..., 3] = recipe.first_density / unit
    links = np.arange(len(data), dtype=INT).reshape(2 * side, side)
    return Background(upload(links, device), upload(data, device), frame)
