"""The grid that a fit starts from."""

import math

import numpy as np
from numpy.typing import NDArray

from lightkiln.projection import project
from lightkiln.scene import Scene
from lightkiln.tensors import FLOAT, INT, upload, zeros
from lightkiln.voxels.background import Background
from lightkiln.voxels.domain import Domain
from lightkiln.voxels.grid import Grid
from lightkiln.voxels.lattice import Lattice, cubic_lattice
from lightkiln.voxels.options import Frame, Options, Triple
from lightkiln.voxels.recipe import Recipe


def first_grid(views: Scene, domain: Domain, recipe: Recipe, color: Triple, device: int) -> Grid:
    """A thin grey fog, in front of `color`."""
    stage = recipe.stages[0]
    lattice = cubic_lattice(domain.center, domain.radius, stage.resolution, stage.fullness)
    inside = np.ones(lattice.shape, bool)
    if recipe.ball and not domain.tight:
        x, y, z = ((2 * np.arange(side, dtype=FLOAT) / side - 1) ** 2 for side in lattice.shape)
        inside = x[:, None, None] + y[:, None] + z <= (1 + math.sqrt(3) / max(lattice.shape)) ** 2
    if recipe.clearance and domain.kind != "forward":
        _clear_before_cameras(inside, lattice, views, recipe.clearance)
    links = np.full(lattice.shape, -1, INT)
    rows = int(np.count_nonzero(inside))
    links[inside] = np.arange(rows, dtype=INT)
    density = upload(np.full((rows, 1), recipe.first_density / max(lattice.radius), FLOAT), device)

    options = Options(
        recipe.step_size,
        stop_threshold=recipe.stop_threshold,
        background=color,
        ndc=domain.ndc,
        ndc_frame=domain.frame if domain.ndc else None,
    )
    background = None
    if domain.kind == "unbounded" and recipe.layers:
        background = _first_background(recipe, domain.frame, max(domain.radius), device)
    sh = zeros(density, (rows, 27), FLOAT)
    return Grid(upload(links, device), density, sh, *lattice[1:], options, background)


def _clear_before_cameras(
    inside: NDArray[np.bool_], lattice: Lattice, views: Scene, share: float
) -> None:
    """A speck just before a camera is in no other view, and would learn that one image."""
    voxel = 2 * lattice.radius[0] / lattice.shape[0]
    first = np.subtract(lattice.center, lattice.radius) + voxel / 2
    for camera in views.cameras:
        eye = camera.camera_to_world[:3, 3]
        reach = share * np.linalg.norm(eye - lattice.center)
        low, high = (np.ceil((eye + each - first) / voxel) for each in (-reach, reach))
        low, high = (each.clip(0, lattice.shape).astype(int) for each in (low, high))
        window = tuple(map(slice, low, high))
        points = first + voxel * np.moveaxis(np.mgrid[window], 0, -1)
        near = np.linalg.norm(points - eye, axis=-1) < reach
        inside[window] &= ~(near & project(camera, points)[1])


def _first_background(recipe: Recipe, frame: Frame | None, unit: float, device: int) -> Background:
    side = recipe.stages[0].background_resolution
    data = np.zeros((2 * side * side, recipe.layers, 4), FLOAT)
    data[..., 3] = recipe.first_density / unit
    links = np.arange(len(data), dtype=INT).reshape(2 * side, side)
    return Background(upload(links, device), upload(data, device), frame)
