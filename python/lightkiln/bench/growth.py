"""How time and memory grow when the work is ten times the usual. It needs PyTorch.

Each workload takes a scale and a device, makes its inputs there, and returns the call to time.
"""

import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lightkiln import pixels, textures, upscaler, voxels
from lightkiln.bench.memory import peak_bytes
from lightkiln.bench.results import Figure
from lightkiln.bench.sphere_workloads import shells
from lightkiln.bench.texture_cases import Case
from lightkiln.bench.timing import milliseconds_of
from lightkiln.bench.upscaler_cases import PLANES, make_frame
from lightkiln.bench.voxel_workloads import CAMERA, DENSITY
from lightkiln.torch import spheres

Call: TypeAlias = Callable[[], object]

_CPU_SCALE = 1 / 32  # of a GPU's usual work
_CALLS = 5


def _sides(scale: float, *usual: int) -> tuple[int, ...]:
    """With a product `scale` times theirs, as nearly as multiples of 16 allow."""
    return tuple(16 * round(side * scale ** (1 / len(usual)) / 16) for side in usual)


def _size(scale: float, width: int, height: int) -> tuple[int, int]:
    width, height = _sides(scale, width, height)
    return width, height


def _decode(scale: float, device: str) -> Call:
    width, height = size = _size(scale, 2048, 2048)
    texture = textures.Texture(Case(size, 9).model(), device)
    out = torch.empty((height, width, 9), dtype=torch.float16, device=device)
    return partial(texture.decode, out=out)


def _sample(scale: float, device: str) -> Call:
    texture = textures.Texture(Case((2048, 2048), 9).model(), device)
    return partial(texture.sample, torch.rand((int(2**24 * scale), 2), device=device))


def _compress(scale: float, device: str) -> Call:
    size = _size(scale, 2048, 2048)
    texels = torch.randint(256, (*size, 9), dtype=torch.uint8, device=device)
    epochs = 4 if device == "cpu" else 100
    steps = epochs * textures.Recipe().steps_per_epoch(size, 0)
    return partial(textures.compress, texels, steps=steps, progress=False)


def _spheres(scale: float, device: str) -> Call:
    load = shells(int(1e6 * scale), size=_size(scale, 1024, 1024))
    centers, radii, colors = leaves = [
        torch.tensor(array, device=device, requires_grad=True)
        for array in (load.centers, load.radii, load.colors)
    ]
    render = partial(spheres.render, centers, radii, colors, load.views()[0], 0.1, 1, 5)
    return lambda: torch.autograd.grad(render().color.sum(), leaves)


def _shell(scale: float, device: str) -> Tensor:
    (side, *_) = _sides(scale, 512, 512, 512)
    squares = torch.linspace(-1, 1, side, device=device) ** 2
    mask = torch.empty((side,) * 3, dtype=torch.bool, device=device)
    for plane, square in zip(mask, squares, strict=True):
        plane.copy_((squares[:, None] + squares + square - 0.425).abs() <= 0.065)
    return mask


def _dilate(scale: float, device: str) -> Call:
    return partial(voxels.dilate, _shell(scale, device))


def _codes(kernel: Callable[..., object], scale: float, device: str) -> Call:
    links = _shell(scale, device).int().sub_(1)
    return partial(kernel, links, out=links)


def _weights(scale: float, device: str) -> Call:
    """Pixels grow as the volume's faces do, so that samples grow as its voxels."""
    density = _shell(scale, device).float().mul_(float(DENSITY))
    camera = CAMERA.resized(_size(scale ** (2 / 3), *CAMERA.size))
    return partial(voxels.max_weights, density, camera)


def _grid(device: str) -> voxels.Grid:
    mask = _shell(1 / 64, device)
    links = torch.where(mask, mask.flatten().cumsum(0).view(mask.shape).int() - 1, -1)
    sh = torch.rand((int(mask.sum()), 27), device=device)
    return voxels.Grid(links, torch.full_like(sh[:, :1], float(DENSITY)).contiguous(), sh)


def _frame(scale: float, device: str) -> Call:
    return partial(_grid(device).render, CAMERA.resized(_size(scale, *CAMERA.size)))


def _rays(scale: float, device: str) -> Call:
    grid, rays = _grid(device), torch.randn((2, int(2**18 * scale), 3), device=device)
    origins, directions = rays.mul_(0.2)

    def call() -> object:
        rendering = grid.render_rays(origins, directions)
        return voxels.render_rays_backward(grid, origins, directions, rendering, target=origins)

    return call


def _encode(scale: float, device: str) -> Call:
    color = torch.rand((*_size(scale, 2160, 3840), 4), dtype=torch.float16, device=device)
    return partial(pixels.encode, color, "rgba8")


def _planes(scale: float, device: str) -> tuple[tuple[int, int], dict[str, Tensor]]:
    width, height = size = _size(scale, 1920, 1080)
    tile, planes = make_frame((256, 256), smooth=True), {}
    rows, columns = (torch.arange(side, device=device) % 256 for side in (height, width))
    for name in PLANES:
        planes[name] = torch.tensor(tile[name], device=device)[rows][:, columns]
    return size, planes


def _embed(scale: float, device: str) -> Call:
    (width, height), planes = _planes(scale, device)
    frame = make_frame((1, 1), output_size=(2 * width, 2 * height))
    layer = {name: torch.tensor(frame[name], device=device) for name in ("weights", "bias")}
    keywords: dict[str, Any] = {**frame, **planes, **layer}
    return partial(upscaler.embed, **keywords)


def _upscale(scale: float, device: str) -> Call:
    size, planes = _planes(scale, device)
    upscale = upscaler.Upscaler(size, (2 * size[0], 2 * size[1]), device=device)
    return partial(upscale, planes["color"], planes["depth"], planes["motion"], (0.25, -0.2))


WORKLOADS: dict[str, Callable[[float, str], Call]] = {
    "textures.decode": _decode,
    "textures.sample": _sample,
    "textures.compress": _compress,
    "spheres.train": _spheres,
    "voxels.dilate": _dilate,
    "voxels.skip": partial(_codes, voxels.skip_codes),
    "voxels.distance": partial(_codes, voxels.distance_codes),
    "voxels.weights": _weights,
    "voxels.frame": _frame,
    "voxels.rays": _rays,
    "pixels.encode": _encode,
    "upscaler.embed": _embed,
    "upscaler.frame": _upscale,
}


def measure(name: str, scale: float, device: str) -> tuple[float, float]:
    """The median milliseconds of a call, and the most megabytes held, inputs included."""
    calls = []

    def first_call() -> None:
        calls.append(WORKLOADS[name](scale, device))
        calls[0]()

    torch.cuda.empty_cache()
    with warnings.catch_warnings(action="ignore"):  # noise compresses badly
        held = peak_bytes(first_call, device)
        return statistics.median(milliseconds_of(calls[0], _CALLS, device)), held / 1e6


def figures(family: str | None, device: str) -> Iterator[Figure]:
    usual = _CPU_SCALE if device == "cpu" else 1
    for name in WORKLOADS:
        if family in (None, name.split(".")[0]):
            measure(name, usual / 4, device)  # loads the code, whose memory is not the work's
            pairs = zip(*(measure(name, k * usual, device) for k in (1, 10)), strict=True)
            for what, unit, (less, more) in zip(
                ("time", "memory"), ("ms", "MB"), pairs, strict=True
            ):
                note = f"{less:.4g} to {more:.4g} {unit}"
                yield Figure(f"{name}_{what}_growth", more / max(less, 1e-3), note=note)
