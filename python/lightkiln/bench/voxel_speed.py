"""Voxel grids against svox2. docs/benchmarks.md has the method."""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from lightkiln import voxels
from lightkiln.bench.results import Figure
from lightkiln.bench.voxel_speed_cpu import cpu_ratios
from lightkiln.bench.voxel_speed_grids import grid_kernels
from lightkiln.bench.voxel_speed_training import Judge, training
from lightkiln.devices import CPU, device_number
from lightkiln.layouts import load_scene
from lightkiln.scene import Scene


def figures(device: str, data: Path) -> Iterator[Figure]:
    on_cpu = device_number(device) == CPU
    yield from cpu_ratios() if on_cpu else grid_kernels(device)
    folder = data / "data" / ("lego_100" if on_cpu else "lego")
    if not folder.is_dir():
        warnings.warn(
            f"{folder} is missing, so fitting is not measured; set LIGHTKILN_DATA", stacklevel=2
        )
        return
    scene = load_scene(folder)
    yield from cpu_training(scene) if on_cpu else training(scene, device)


def cpu_training(scene: Scene) -> Iterator[Figure]:
    start = time.perf_counter()
    grid = voxels.fit(scene, device="cpu")
    seconds = time.perf_counter() - start
    yield Figure("voxels.cpu_fit_s", seconds, note=f"{grid.density.shape[0]:,} rows")
    note = f"{len(scene.test)} test views, on white"
    yield Figure("voxels.cpu_lego_db", Judge(scene.test).psnr(grid), note=note)
