"""Figures measured as Pulsar's were: through PyTorch, with the host's time included."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from lightkiln.bench.results import Figure
from lightkiln.bench.sphere_jobs import Job
from lightkiln.bench.sphere_workloads import (
    HARD_GAMMA,
    ORIGINAL,
    SOFT_GAMMA,
    available_workloads,
    workload,
)
from lightkiln.spheres import render as render_on_cpu


def figures(device: str, data: Path) -> Iterator[Figure]:
    ratios = []
    with torch.cuda.device(device):
        for load in available_workloads(data):
            job, name, original = Job(load, device), load.name, ORIGINAL[load.name]
            for kind, gamma in (("hard", HARD_GAMMA), ("soft", SOFT_GAMMA)):
                theirs = getattr(original, f"{kind}_with_backward")
                ours = job.time(
                    job.drop_in(gamma), backward=True, mean=getattr(original, f"{kind}_mean")
                )
                ratios.append(theirs / ours)
                yield Figure(f"spheres.dropin_{name}_{kind}_ms", ours, theirs)
            yield from _own(job)
        yield from _mixed(device, data)
    if len(ratios) == 2 * len(ORIGINAL):
        yield Figure("spheres.dropin_ratio", min(ratios), 1, note="the worst of the above")


def _own(job: Job) -> Iterator[Figure]:
    name = job.load.name
    if name not in ("s1m", "garden", "large"):
        return
    original, soft = ORIGINAL[name], job.render(SOFT_GAMMA)
    train = job.time(soft, backward=True, mean=original.soft_mean)
    if name == "s1m":
        forward = job.time(soft, backward=False, mean=original.soft_mean)
        yield Figure("spheres.forward_ms", forward, original.soft_forward, job.floor(1))
        train = max(train, job.time(job.render(HARD_GAMMA), backward=True, mean=original.hard_mean))
        yield Figure("spheres.memory_mib", job.peak_bytes(soft) / 2**20, original.with_backward_mib)
        yield Figure("spheres.train_graph_ms", job.replay_time(soft), note="from a CUDA graph")
    label = "train" if name == "s1m" else name
    yield Figure(f"spheres.{label}_ms", train, original.soft_with_backward, job.floor(3))
    repeatable = job.time(
        job.render(SOFT_GAMMA, deterministic=True), backward=True, mean=original.soft_mean
    )
    yield Figure(f"spheres.{label}_deterministic_ms", repeatable, original.soft_with_backward)


def _mixed(device: str, data: Path) -> Iterator[Figure]:
    """s1m before eight spheres that each fill the screen. The CPU checks the image."""
    load = workload("s1m", data)
    [camera] = load.views()
    eye, forward = camera.camera_to_world[:3, 3], camera.camera_to_world[:3, 2]
    behind = (eye + np.linspace(9, 9.7, 8)[:, None] * forward).astype(np.float32)
    load = replace(
        load,
        centers=np.concatenate([load.centers, behind]),
        radii=np.concatenate([load.radii, np.full(8, 5, np.float32)]),
        colors=np.concatenate([load.colors, load.colors[:8]]),
    )
    white = np.ones(3, np.float32)
    image = render_on_cpu(
        load.centers,
        load.radii,
        load.colors,
        camera,
        SOFT_GAMMA,
        load.near,
        load.far,
        background=white,
    )
    job, mean = Job(load, device), float(image.color.mean(dtype=np.float64))
    for label, deterministic in (("mixed", False), ("mixed_deterministic", True)):
        yield Figure(
            f"spheres.{label}_ms",
            job.time(job.render(SOFT_GAMMA, deterministic), backward=True, mean=mean),
        )
