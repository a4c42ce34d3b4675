"""The pixel formats against a plain copy. docs/benchmarks.md has the method."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln import pixels
from lightkiln.bench.results import Figure
from lightkiln.bench.timing import median_milliseconds, milliseconds_of
from lightkiln.devices import CPU, device_number
from lightkiln.reference import fp8
from lightkiln.reference import pixels as reference
from lightkiln.tensors import Tensor

_WIDTH, _HEIGHT = 3840, 2160
_ROWS = 135  # of random pixels, which repeat down the frame so that the reference is quick
_SETS, _ROUNDS = 8, 11  # eight frames are far more than a cache holds

# Microseconds of d4r's kernels.
_ORIGINAL = {
    "decode_rgba16f": 161.5,
    "decode_rgba32f": 176.2,
    "decode_rgba8": 155.1,
    "decode_bgra8": 167.7,
    "decode_r11g11b10f": 146.5,
    "decode_rgb10a2": 154.7,
    "decode_rg16f": 80.2,
    "decode_rg32f": 87.9,
    "decode_rg16snorm": 80.2,
    "decode_rg16unorm": 80.2,
    "decode_r16f": 56.2,
    "decode_r32f": 60.1,
    "decode_depth24": 60.2,
    "decode_r16unorm": 56.1,
    "encode_rgba16f": 98.6,
    "encode_rgba32f": 70.5,
    "encode_rgba8": 66.6,
    "encode_bgra8": 67.6,
    "encode_r11g11b10f": 90.8,
    "encode_rgb10a2": 67.4,
    "count_nonfinite": 34.9,
}
_ORIGINAL_WORST = 0.22


class _Operation(NamedTuple):
    name: str
    ours: Callable[..., Tensor]  # of the source, with out=
    twin: Callable[[NDArray[Any]], NDArray[Any]]
    source: NDArray[Any]  # _ROWS rows


def figures(device: str, data: Path) -> Iterator[Figure]:
    if device_number(device) == CPU:
        yield from _on_cpu()
    elif find_spec("torch"):
        yield from _on_gpu(device)
        yield from _host_time(device)
    else:
        warnings.warn("pixel formats are timed beside PyTorch, so they need it", stacklevel=2)


def _operations() -> Iterator[_Operation]:
    color = np.random.default_rng(0).random((_ROWS, _WIDTH, 4), np.float32).astype(np.float16)
    planes = {"color": color, "motion": color[..., :2].copy(), "depth": color[..., 0].astype("f")}
    for name in pixels.FORMATS:
        plane = reference.LAYOUTS[name].plane
        yield _Operation(
            f"decode_{name}",
            partial(pixels.decode, format=name, plane=plane),
            partial(reference.decode, format=name, plane=plane),
            reference.encode(planes[plane], name),
        )
        yield _Operation(
            f"encode_{name}",
            partial(pixels.encode, format=name),
            partial(reference.encode, format=name),
            planes[plane],
        )
    yield _Operation("to_fp8", pixels.to_fp8, fp8.to_e4m3, color)
    yield _Operation(
        "from_fp8",
        pixels.from_fp8,
        lambda codes: fp8.from_e4m3(codes).astype("e"),
        fp8.to_e4m3(color),
    )
    spoiled = color.copy()
    spoiled[0, :3, 0] = np.nan, np.inf, -np.inf
    yield _Operation("count_nonfinite", pixels.count_nonfinite, reference.count_nonfinite, spoiled)


def _whole(part: NDArray[Any]) -> NDArray[Any]:
    """What a frame holds or gives, from what its first rows do."""
    repeats = _HEIGHT // _ROWS
    return part * repeats if part.ndim == 1 else np.concatenate([part] * repeats)


def _check(name: str, found: NDArray[Any], expected: NDArray[Any]) -> None:
    if found.tobytes() != _whole(expected).tobytes():
        raise RuntimeError(f"bench: the output of {name} is wrong")


def _on_gpu(device: str) -> Iterator[Figure]:
    import torch

    def per_call(function: Callable[..., object], pairs: list[tuple[Tensor, Tensor]]) -> float:
        times = milliseconds_of(lambda: [function(a, out=b) for a, b in pairs], _ROUNDS + 2, device)
        return statistics.median(times[2:]) / len(pairs)

    shares = {}
    for name, ours, twin, source in _operations():
        frame = torch.from_numpy(_whole(source)).to(device)
        pairs = [(frame.clone(), torch.zeros_like(ours(frame))) for _ in range(_SETS)]
        milliseconds = per_call(ours, pairs)
        _check(name, pairs[-1][1].cpu().numpy(), twin(source))
        # A copy that reads and writes as many bytes in all.
        half = sum(each.nbytes for each in pairs[0]) // 1024 * 512
        pairs = [
            tuple(torch.zeros(2, half, dtype=torch.uint8, device=device)) for _ in range(_SETS)
        ]
        copy = per_call(lambda source, out: out.copy_(source), pairs)
        shares[name] = copy / milliseconds
        original = _ORIGINAL[name] / 1000 if name in _ORIGINAL else None
        note = f"{shares[name]:.2f} of a copy, {2e-9 * half / milliseconds:.2f} TB/s"
        yield Figure(f"pixels.{name}_ms", milliseconds, original, note=note)
    worst = min(shares, key=shares.__getitem__)
    yield Figure("pixels.bandwidth", shares[worst], _ORIGINAL_WORST, note=f"the worst: {worst}")


def _host_time(device: str, calls: int = 500) -> Iterator[Figure]:
    """The calls are too few to fill the queue, so none waits for the GPU."""
    import torch

    color = torch.ones(4, 4, 4, dtype=torch.float16, device=device)
    packed, negated = torch.zeros(4, 16, dtype=torch.uint8, device=device), torch.empty_like(color)

    def seconds(call: Callable[[], object]) -> float:
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - start) / calls

    rounds = [
        (
            seconds(lambda: pixels.encode(color, "rgba8", out=packed)),
            seconds(lambda: torch.neg(color, out=negated)),
        )
        for _ in range(21)
    ]
    if packed.min() != 255:
        raise RuntimeError("bench: the output of encode is wrong")
    ours, theirs = np.median(rounds, axis=0)
    note = f"{1e6 * ours:.1f} µs, and torch.neg {1e6 * theirs:.1f}"
    yield Figure("call.ratio", float(ours / theirs), 1, note=note)


def _on_cpu() -> Iterator[Figure]:
    leads, shares = {}, {}
    for name, ours, twin, source in _operations():
        frame = _whole(source)
        out = ours(frame)
        _check(name, out, twin(source))
        milliseconds = median_milliseconds(partial(ours, frame, out=out), "cpu")
        copied = np.ones((2, (frame.nbytes + out.nbytes) // 2), np.uint8)
        shares[name] = median_milliseconds(partial(np.copyto, *copied), "cpu") / milliseconds
        slow = median_milliseconds(partial(twin, source), "cpu") * _HEIGHT / _ROWS
        leads[name] = slow / milliseconds
        note = f"{leads[name]:.1f}x NumPy, {shares[name]:.2f} of its copy"
        yield Figure(f"pixels.cpu_{name}_ms", milliseconds, note=note)
    worst = min(leads, key=leads.__getitem__)
    yield Figure("pixels.cpu_ratio", leads[worst], note=f"over NumPy; the worst: {worst}")
