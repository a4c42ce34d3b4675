"""PyTorch3D's Pulsar beside our drop-in class, on the same tensors."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from pytorch3d.renderer.points.pulsar import Renderer

from lightkiln.bench.results import Deviation, Figure, relative_error
from lightkiln.bench.sphere_jobs import Job
from lightkiln.bench.sphere_workloads import (
    HARD_GAMMA,
    SOFT_GAMMA,
    Workload,
    available_workloads,
    shells,
)

# Pulsar's exponential is up to 4% off, which moves a weight by as much, and a geometric gradient,
# being a difference of weights, by more.
_IMAGE_TOLERANCE, _COLOR_TOLERANCE, _GEOMETRY_TOLERANCE = 5e-3, 4e-2, 0.15
_RIM_SHARE = 2e-3  # of the pixels, at which rounding decides whether a sphere is hit
_MEAN_TOLERANCE = 5e-3


def _cases() -> Iterator[Workload]:
    """None stops early, which only Pulsar would."""
    plain = shells(1500, size=(96, 64), allowed_difference=0, name="plain")
    yield plain
    yield shells(1500, size=(96, 64), opacity=True, allowed_difference=0, name="opacity")
    yield shells(800, size=(64, 64), channels=8, allowed_difference=0, name="8 channels")
    yield shells(800, size=(64, 48), views=3, allowed_difference=0, name="3 views")
    from_behind = plain.cameras * np.array([-1, -1, -1, *[1] * 8], np.float32)
    yield replace(plain, name="right-handed", cameras=from_behind, right_handed=True)


def deviations(device: str) -> Iterator[Deviation]:
    for load in _cases():
        job, case = Job(load, device), f"{load.name}, against Pulsar"
        calls = job.drop_in(SOFT_GAMMA), job.drop_in(SOFT_GAMMA, Renderer)
        images = [render() for render, _ in calls]
        found, expected = (image.numpy(force=True) for image in images)
        error = float(np.sqrt(np.square(found - expected).mean()))
        yield Deviation("pulsar.Renderer", case, error, _IMAGE_TOLERANCE, "RMS")

        with torch.no_grad():
            hits = [job.drop_in(SOFT_GAMMA, kind, mode=1)[0]() for kind in (None, Renderer)]
        share = float((hits[0] != hits[1]).double().mean())
        yield Deviation("pulsar.Renderer, hits", case, share, _RIM_SHARE, "share that differs")

        names = ["centers", "radii", "colors", *["opacity"] * (load.opacity is not None), "camera"]
        ours, theirs = (
            torch.autograd.grad(image, inputs, job.incoming)
            for image, (_, inputs) in zip(images, calls, strict=True)
        )
        for name, first, second in zip(names, ours, theirs, strict=True):
            yield Deviation(
                f"pulsar.Renderer, gradient of {name}",
                case,
                relative_error(first.numpy(force=True), second.numpy(force=True)),
                _COLOR_TOLERANCE if name == "colors" else _GEOMETRY_TOLERANCE,
                "relative",
            )


def figures(device: str, data: Path) -> Iterator[Figure]:
    small = [shells(10_000, size=(256, 256), name="cpu")]
    for load in small if device == "cpu" else available_workloads(data):
        job = Job(load, device)
        for kind, gamma in (("hard", HARD_GAMMA), ("soft", SOFT_GAMMA)):
            ours, theirs = job.drop_in(gamma), job.drop_in(gamma, Renderer)
            mean = float(ours[0]().detach().double().mean())
            yield Figure(
                f"spheres.dropin_{load.name}_{kind}_ms",
                job.time(ours, backward=True, mean=mean),
                job.time(theirs, backward=True, mean=mean, tolerance=_MEAN_TOLERANCE),
                note="with backward",
            )
