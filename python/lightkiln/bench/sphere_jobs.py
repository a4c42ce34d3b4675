"""A sphere workload as PyTorch tensors, and the ways to draw and time it."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightkiln.bench.sphere_workloads import Workload
from lightkiln.bench.timing import floor_seconds, median_milliseconds
from lightkiln.camera import Camera
from lightkiln.torch import pulsar, spheres

_MEAN_TOLERANCE = 2e-4  # the original's mean images have four digits

Call = tuple[Callable[[], Tensor], list[Tensor]]  # renders the image, and what it depends on


class Job:
    """One workload on a device."""

    def __init__(self, load: Workload, device: str) -> None:
        self.load, self.device, self.views = load, device, len(load.cameras)
        arrays = (load.centers, load.radii, load.colors, load.opacity)
        self.spheres = [self._leaf(array) for array in arrays if array is not None]
        shape = (self.views, *load.size[::-1], load.colors.shape[1])
        incoming = np.random.default_rng(1).standard_normal(shape, np.float32)
        self.incoming = torch.tensor(incoming, device=device).squeeze(0)

    def _leaf(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device, requires_grad=True)

    def drop_in(self, gamma: float, kind: Any = None, mode: int = 0) -> Call:
        """`kind` is a class with the interface of Pulsar's `Renderer`; by default, ours."""
        load = self.load
        renderer = (kind or pulsar.Renderer)(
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
                mode=mode,
            )
            return image

        return call, [*self.spheres, vectors]

    def render(self, gamma: float, deterministic: bool = False) -> Call:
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

    def _run(self, call: Call, backward: bool) -> Tensor:
        with torch.set_grad_enabled(backward):
            image = call[0]()
        if backward:
            torch.autograd.grad(image, call[1], self.incoming)
        return image.detach()

    def time(
        self, call: Call, *, backward: bool, mean: float, tolerance: float = _MEAN_TOLERANCE
    ) -> float:
        """On a GPU, the median of 30 calls, each from an idle one, after 5."""
        run = partial(self._run, call, backward)
        if self.device == "cpu":
            milliseconds = median_milliseconds(run, "cpu")
        else:
            with torch.cuda.device(self.device):
                milliseconds = statistics.median([_from_idle(run) for _ in range(35)][5:])
        if not abs((found := float(run().double().mean())) - mean) < tolerance:
            raise RuntimeError(f"bench: {self.load.name}'s mean image is {found:.4f}, not {mean}")
        return milliseconds

    def replay_time(self, call: Call) -> float:
        """With backward, and without the host's share."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self._run(call, backward=True)
        return median_milliseconds(graph.replay, self.device)

    def peak_bytes(self, call: Call) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self._run(call, backward=True)
        return torch.cuda.max_memory_allocated() - before

    def floor(self, passes: int) -> float:
        """Milliseconds to move the spheres and the image that many times."""
        moved = self.incoming.nbytes + sum(tensor.nbytes for tensor in self.spheres)
        return 1000 * floor_seconds(0, passes * moved)


def _from_idle(run: Callable[[], object]) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    start.record()
    run()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop))
