"""Voxel grids against svox2. docs/benchmarks-voxels.md has the method."""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from lightkiln import voxels
from lightkiln.bench import voxel_speed_captures as captures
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
    if lego := _scene(data / "data" / ("lego_100" if on_cpu else "lego")):
        yield from cpu_training(lego) if on_cpu else training(lego, device)
    if not on_cpu:
        if lego:
            yield from captures.refined_poses(lego, device)
        if fox := _scene(data / "data" / "fox"):
            yield from captures.fox(fox, device)
        yield from captures.rendered_captures(device)


def _scene(folder: Path) -> Scene | None:
    if folder.is_dir():
        return load_scene(folder)
    warnings.warn(f"{folder} is missing, so it is not fitted; set LIGHTKILN_DATA", stacklevel=3)
    return None


def cpu_training(scene: Scene) -> Iterator[Figure]:
    start = time.perf_counter()
    grid = voxels.fit(scene, device="cpu")
    seconds = time.perf_counter() - start
    yield Figure("voxels.cpu_fit_s", seconds, note=f"{grid.density.shape[0]:,} rows")
    note = f"{len(scene.test)} test views, on white"
    yield Figure("voxels.cpu_lego_db", Judge(scene.test).psnr(grid), note=note)
