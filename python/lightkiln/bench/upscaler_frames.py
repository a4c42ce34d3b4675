"""The time and memory of the upscaler's whole frame. docs/benchmarks-upscaler.md has the method."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from lightkiln import _native
from lightkiln.bench.placement import uploader
from lightkiln.bench.results import Figure
from lightkiln.bench.timing import cpu_figures, floor_seconds, median_milliseconds, milliseconds_of
from lightkiln.bench.upscaler_scores import encode
from lightkiln.devices import device_number
from lightkiln.metrics import psnr
from lightkiln.reference.upscaling import Upscaler as ReferenceUpscaler
from lightkiln.tensors import HALF, Tensor, allocator, to_numpy
from lightkiln.upscaler import Sequence, Upscaler, dither_table, load_weights
from lightkiln.upscaler.scenes import render_sequence, texture_atlas

_FRAMES = 8
_VIEWS = 4  # sixteen scenes to a frame, so that it has many silhouettes
_FSR_MB = 376
_LEAST_AGREEMENT = 45  # dB
_TOKEN_PRODUCTS, _FILTER_PRODUCTS = 86_016, 5_888  # of each token, and each output pixel


def _clip(width: int, height: int, device: str) -> Sequence:
    return render_sequence(
        0,
        (width, height),
        (2 * width, 2 * height),
        _FRAMES,
        atlas=texture_atlas(validation=True),
        samples=1,
        views=_VIEWS,
        validation=True,
        loops=False,
        device=device,
    )


def _frames(clip: Sequence, device: str) -> list[tuple[Tensor, ...]]:
    put, colors = uploader(device), np.pad(clip.color, [(0, 0)] * 3 + [(0, 1)], constant_values=1)
    planes = zip(colors, clip.depth, clip.motion, clip.jitter.tolist(), strict=True)
    return [(*map(put, frame), jitter) for *frame, jitter in planes]


def _in_turn(upscale: Upscaler, frames: list[tuple[Tensor, ...]]) -> Callable[[], Tensor]:
    out = allocator(frames[0][0])((*upscale.output_size[::-1], 4), HALF)
    turns = itertools.cycle(frames)
    return lambda: upscale(*next(turns), out=out)


def _check(result: Tensor, expected: Tensor) -> None:
    ours, theirs = (encode(to_numpy(image), 1, False) for image in (result, expected))
    if not psnr(float(np.square(ours - theirs).mean())) >= _LEAST_AGREEMENT:
        raise RuntimeError("bench: the upscaled frame is wrong")


def on_gpu(device: str) -> Iterator[Figure]:
    clip, number = _clip(1920, 1080, device), device_number(device)
    sizes, frames = (clip.render_size, clip.output_size), _frames(clip, device)
    before = _native.gpu_memory_in_use(number)
    step = _in_turn(Upscaler(*sizes, device=device), frames)
    results = [to_numpy(step()) for _ in range(3)]
    held = _native.gpu_memory_in_use(number) - before
    milliseconds = median_milliseconds(step, device)

    on_cpu = _in_turn(Upscaler(*sizes, device="cpu"), _frames(clip, "cpu"))
    for result in results:
        _check(result, on_cpu())
    pixels = sizes[0][0] * sizes[0][1]
    flops = 2 * pixels * (_TOKEN_PRODUCTS / 4 + 4 * _FILTER_PRODUCTS)
    floor = 1000 * floor_seconds(flops, pixels * (16 + 24 + 4 * 28))
    yield Figure("upscaler.frame_ms", milliseconds, floor=floor, note="1920x1080 to 3840x2160")
    yield Figure("upscaler.memory_mb", held / 1e6, _FSR_MB, note="with the output")


def on_cpu() -> Iterator[Figure]:
    clip = _clip(320, 180, "cpu")
    sizes, frames = (clip.render_size, clip.output_size), _frames(clip, "cpu")
    step = _in_turn(Upscaler(*sizes, device="cpu"), frames)
    twin = ReferenceUpscaler(*sizes, load_weights().tensors, dither_table())
    turns, expected = iter(frames), []
    slow = milliseconds_of(lambda: expected.append(twin(*next(turns))), 2, "cpu")
    for image in expected:
        _check(step(), image)
    yield from cpu_figures("upscaler.cpu_frame", step, min(slow), "320x180 to 640x360")
