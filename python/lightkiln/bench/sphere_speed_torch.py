"""Figures measured as Pulsar's were: through PyTorch, with the host's time included."""

import statistics
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightkiln.bench.results import Figure
from lightkiln.bench.sphere_workloads import HARD_GAMMA, ORIGINAL, SOFT_GAMMA, Workload, workload
from lightkiln.bench.timing import floor_seconds, median_milliseconds
from lightkiln.camera import Camera
from lightkiln.spheres import render as render_on_cpu
from lightkiln.torch import pulsar, spheres

_MEAN_TOLERANCE = 2e-4  # the original's mean images have four digits


def figures(device: str, data: Path) -> Iterator[Figure]:
    ratios = []
    with torch.cuda.device(device):
        for name, original in ORIGINAL.items():
            if name.startswith("garden") and not (data / "data" / "garden").is_dir():
                warnings.warn(f"{name} needs data/garden; set LIGHTKILN_DATA", stacklevel=2)
                continue
            job = _Job(workload(name, data), device)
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


def _own(job: "_Job") -> Iterator[Figure]:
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
    job, mean = _Job(load, device), float(image.color.mean(dtype=np.float64))
    for label, deterministic in (("mixed", False), ("mixed_deterministic", True)):
        yield Figure(
            f"spheres.{label}_ms",
            job.time(job.render(SOFT_GAMMA, deterministic), backward=True, mean=mean),
        )


_Call = tuple[Callable[[], Tensor], list[Tensor]]  # renders the image, and what it depends on


class _Job:
    """One workload on the GPU."""

    def __init__(self, load: Workload, device: str) -> None:
        self.load, self.device, self.views = load, device, len(load.cameras)
        arrays = (load.centers, load.radii, load.colors, load.opacity)
        self.spheres = [self._leaf(array) for array in arrays if array is not None]
        shape = (self.views, *load.size[::-1], load.colors.shape[1])
        incoming = np.random.default_rng(1).standard_normal(shape, np.float32)
        self.incoming = torch.tensor(incoming, device=device).squeeze(0)

    def _leaf(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device, requires_grad=True)

    def drop_in(self, gamma: float) -> _Call:
        load = self.load
        renderer = pulsar.Renderer(
            *load.size,
            len(load.radii),
            right_handed_system=load.right_handed,
            n_channels=load.colors.shape[1],
        ).to(self.device)
        vectors = self._leaf(load.cameras if self.views > 1 else load.cameras[0])

        def call() -> Tensor:
            centers, radii, colors, *opacity = (
                tensor.expand(self.views, *tensor.shape) if self.views > 1 else tensor
                for tensor in self.spheres
            )
            image: Tensor = renderer(
                *(centers, colors, radii, vectors, gamma, load.far, load.near),
                opacity=opacity[0] if opacity else None,
                percent_allowed_difference=load.allowed_difference,
            )
            return image

        return call, [*self.spheres, vectors]

    def render(self, gamma: float, deterministic: bool = False) -> _Call:
        load, views = self.load, self.load.views()
        poses = [self._leaf(view.camera_to_world) for view in views]
        cameras = [
            Camera(pose, view.fx, view.fy, view.cx, view.cy, *view.size)
            for pose, view in zip(poses, views, strict=True)
        ]
        camera = cameras if self.views > 1 else cameras[0]
        centers, radii, colors = self.spheres
        white = torch.ones(3, device=self.device)

        def call() -> Tensor:
            image: Tensor = spheres.render(
                centers,
                radii,
                colors,
                camera,
                gamma,
                load.near,
                load.far,
                background=white,
                deterministic=deterministic,
            ).color
            return image

        return call, [*self.spheres, *poses]

    def _run(self, call: _Call, backward: bool) -> Tensor:
        with torch.set_grad_enabled(backward):
            image = call[0]()
        if backward:
            torch.autograd.grad(image, call[1], self.incoming)
        return image.detach()

    def time(self, call: _Call, *, backward: bool, mean: float) -> float:
        """The median of 30 calls, each from an idle GPU, after 5."""
        times = []
        for _ in range(35):
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
            start.record()
            image = self._run(call, backward)
            stop.record()
            stop.synchronize()
            times.append(start.elapsed_time(stop))
        if not abs((found := float(image.double().mean())) - mean) < _MEAN_TOLERANCE:
            raise RuntimeError(f"bench: {self.load.name}'s mean image is {found:.4f}, not {mean}")
        return float(statistics.median(times[5:]))

    def replay_time(self, call: _Call) -> float:
        """With backward, and without the host's share."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self._run(call, backward=True)
        return median_milliseconds(graph.replay, self.device)

    def peak_bytes(self, call: _Call) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self._run(call, backward=True)
        return torch.cuda.max_memory_allocated() - before

    def floor(self, passes: int) -> float:
        """Milliseconds to move the spheres and the image that many times."""
        moved = self.incoming.nbytes + sum(tensor.nbytes for tensor in self.spheres)
        return 1000 * floor_seconds(0, passes * moved)
