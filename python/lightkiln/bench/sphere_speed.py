"""Spheres against Pulsar. docs/benchmarks-spheres.md has the method."""

import time
import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from lightkiln import spheres
from lightkiln.bench.results import Figure
from lightkiln.bench.sphere_workloads import SOFT_GAMMA, shells
from lightkiln.bench.timing import cpu_figures, median_milliseconds
from lightkiln.devices import CPU, device_number
from lightkiln.layouts import load_scene
from lightkiln.reference import spheres as reference
from lightkiln.spheres import pipeline, rendering
from lightkiln.spheres.views import mean_score
from lightkiln.testing.spheres import as_view

_FIT_SECONDS = 60


def figures(device: str, data: Path) -> Iterator[Figure]:
    if device_number(device) == CPU:
        yield from _on_cpu()
        return
    if find_spec("torch"):
        from lightkiln.bench import sphere_speed_torch

        yield from sphere_speed_torch.figures(device, data)
    else:
        warnings.warn("Pulsar was timed through PyTorch, so those figures need it", stacklevel=2)
    if (lego := data / "data" / "lego").is_dir():
        yield from _fitting(device, lego)
    else:
        warnings.warn(
            f"{lego} is missing, so fitting is not measured; set LIGHTKILN_DATA", stacklevel=2
        )


def _fitting(device: str, folder: Path) -> Iterator[Figure]:
    scene = load_scene(folder)
    start = time.perf_counter()
    cloud = spheres.fit(scene, device=device)
    seconds = time.perf_counter() - start
    yield Figure("spheres.lego_s", seconds, note=f"{len(cloud.radii):,} spheres")
    if seconds <= _FIT_SECONDS:
        quality = mean_score(cloud, scene.test, device)
        yield Figure("spheres.lego_db", quality, note=f"{len(scene.test)} test views, on white")


def _on_cpu() -> Iterator[Figure]:
    load = shells(10_000, size=(256, 256))
    [camera] = load.views()
    scene = pipeline.Spheres(load.centers, load.radii, load.colors)
    settings = rendering.settings_for([camera], SOFT_GAMMA, load.near, load.far, 1e-6, 0, None, 0)
    twin = (reference.Spheres(*scene), as_view(camera, SOFT_GAMMA, load.near, load.far))
    incoming = np.random.default_rng(1).standard_normal((256, 256, 3), np.float32)
    images, trace = pipeline.forward(
        scene, np.array([camera.packed], np.float32), settings, batched=False
    )
    if np.median(np.abs(images.color - reference.render(*twin).color)) > 1e-5:
        raise RuntimeError("bench: the rendered image is wrong")

    calls: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "forward": (
            lambda: spheres.render(*scene[:3], camera, SOFT_GAMMA, load.near, load.far),
            lambda: reference.render(*twin),
        ),
        "backward": (
            lambda: pipeline.backward(
                scene, settings, images, trace, (incoming, None, None), cameras=True
            ),
            lambda: reference.backward(*twin, incoming),
        ),
    }
    for name, (ours, slow) in calls.items():
        note = "10,000 spheres at 256x256, soft"
        yield from cpu_figures(f"spheres.cpu_{name}", ours, median_milliseconds(slow, "cpu"), note)
