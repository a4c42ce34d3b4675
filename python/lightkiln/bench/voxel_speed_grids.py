"""The kernels on whole volumes, timed as svox2's were: one call at a time, with a cold cache."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native, voxels
from lightkiln.bench.results import Figure
from lightkiln.bench.timing import floor_seconds, milliseconds_of
from lightkiln.bench.voxel_workloads import CAMERA, ORIGINAL, SIDE, WEIGHT_SETTINGS, Shell
from lightkiln.devices import device_number
from lightkiln.tensors import Tensor, empty, to_numpy, upload

_EVICTION_BYTES = 256 * 2**20  # five times an H100's L2
_WARM_UPS = 3


class Kernels(NamedTuple):
    """What is timed. Codes are written in place."""

    dilate: Callable[[Tensor], Tensor]
    skip_codes: Callable[[Tensor], Tensor]
    distance_codes: Callable[[Tensor], Tensor] | None
    max_weights: Callable[..., Tensor]  # (density, out, **settings), through `CAMERA`


_OURS = Kernels(
    voxels.dilate,
    lambda links: voxels.skip_codes(links, out=links),
    lambda links: voxels.distance_codes(links, out=links),
    lambda density, out, **settings: voxels.max_weights(density, CAMERA, out=out, **settings),
)


class _Arrays:
    note = "lightkiln.Arrays, so allocation is cudaMalloc; L2 evicted by writing"

    def __init__(self, device: str) -> None:
        self._device = device_number(device)
        self._filler = empty((_EVICTION_BYTES,), np.dtype(np.uint8), self._device)

    def put(self, values: NDArray[Any]) -> Tensor:
        return upload(values, self._device)

    def copier(self, values: NDArray[Any]) -> Callable[[], Tensor]:
        return partial(self.put, values)

    def evict(self) -> None:
        _native.zero((self._filler,), None)


class _Torch:
    note = "PyTorch tensors"

    def __init__(self, device: str) -> None:
        import torch

        self.put = partial(torch.tensor, device=device)
        self._filler = torch.zeros(_EVICTION_BYTES // 4, device=device)

    def copier(self, values: NDArray[Any]) -> Callable[[], Tensor]:
        return self.put(values).clone

    def evict(self) -> None:
        self._filler.sum()


def _torch_has_cuda() -> bool:
    if not find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def grid_kernels(device: str, kernels: Kernels = _OURS) -> Iterator[Figure]:
    shell, tensors = Shell(SIDE), (_Torch if _torch_has_cuda() else _Arrays)(device)

    def figure(
        kernel: str,
        restore: Callable[[], Tensor],
        call: Callable[[Tensor], Tensor],
        count: int,
        bytes_a_voxel: int,
    ) -> Figure:
        held: list[Tensor] = []  # the argument, then the result: freeing an Array waits for the GPU

        def prepare() -> None:
            held.clear()
            held.append(restore())
            tensors.evict()

        def run() -> None:
            held.append(call(held[0]))

        turns = cycle([prepare, run])
        times = milliseconds_of(lambda: next(turns)(), 2 * (_WARM_UPS + count), device)[1::2]
        if not shell.is_right(kernel, to_numpy(held[1])):
            raise RuntimeError(f"bench: the output of {kernel} at {SIDE}³ is wrong")
        return Figure(
            f"voxels.{kernel}_ms",
            statistics.median(times[_WARM_UPS:]),
            ORIGINAL.milliseconds[kernel],
            1000 * floor_seconds(0, bytes_a_voxel * SIDE**3),
            f"{SIDE}³, {tensors.note}",
        )

    def weigh(kernel: str, out: Tensor) -> Tensor:
        return kernels.max_weights(density, out, **WEIGHT_SETTINGS[kernel])

    def cleared() -> Tensor:
        _native.zero((weights,), None)
        return weights

    mask, fresh_links = tensors.put(shell.mask), tensors.copier(shell.links)
    yield figure("dilate", lambda: mask, kernels.dilate, 30, 2)
    yield figure("skip", fresh_links, kernels.skip_codes, 30, 8)
    if kernels.distance_codes:
        yield figure("distance", fresh_links, kernels.distance_codes, 7, 8)
    density, weights = map(tensors.put, [shell.density()] * 2)
    for kernel in WEIGHT_SETTINGS:
        yield figure(kernel, cleared, partial(weigh, kernel), 15, 4)
