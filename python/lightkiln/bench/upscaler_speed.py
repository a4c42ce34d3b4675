"""The upscaler's input stage against its PyTorch original. docs/benchmarks.md has the method."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from lightkiln import upscaler
from lightkiln.bench.results import Figure
from lightkiln.bench.timing import cpu_figures, floor_seconds, milliseconds_of
from lightkiln.bench.upscaler_accuracy import TOKEN_SHARE, differing_share
from lightkiln.bench.upscaler_cases import (
    Frame,
    as_reference,
    feature_keywords,
    make_frame,
    placed,
)
from lightkiln.bench.voxel_cases import uploader
from lightkiln.devices import CPU, device_number
from lightkiln.reference import upscaler as reference
from lightkiln.tensors import Tensor, to_numpy

_SIZE = 1920, 1080
_BYTES_PER_PIXEL = 64
_COMPILED_MS = 4.2  # the stage in PyTorch 2.11 under torch.compile
_SETS, _ROUNDS = 4, 21  # each frame's tensors are more than a cache holds


def figures(device: str, data: Path) -> Iterator[Figure]:
    yield from _on_cpu() if device_number(device) == CPU else _on_gpu(device)


def _expected(frame: Frame, exact: bool) -> reference.Embedding:
    table = upscaler.dither_table()
    return reference.embed(as_reference(frame), frame["weights"], frame["bias"], table, exact=exact)


def _check(tokens: Tensor, expected: Tensor) -> None:
    if not differing_share(to_numpy(tokens), expected) <= TOKEN_SHARE:
        raise RuntimeError("bench: the tokens are wrong")


def _in_turn(calls: list[Callable[[], object]], device: str) -> float:
    times = milliseconds_of(lambda: [call() for call in calls], _ROUNDS + 4, device)
    return statistics.median(times[4:]) / len(calls)


def _on_gpu(device: str) -> Iterator[Figure]:
    put = uploader(device)
    floor = 1000 * floor_seconds(0, _BYTES_PER_PIXEL * _SIZE[0] * _SIZE[1])

    def measure(frames: list[Frame], expected: Tensor, exact: bool) -> float:
        outs = [upscaler.embed(**each) for each in frames]
        calls = [
            partial(upscaler.embed, **each, exact=exact, out=out)
            for each, out in zip(frames, outs, strict=True)
        ]
        milliseconds = _in_turn([*calls], device)
        _check(outs[-1].tokens, expected)
        return milliseconds

    for smooth in (False, True):
        frame = make_frame(_SIZE, smooth=smooth)
        frames, expected = [placed(frame, put) for _ in range(_SETS)], _expected(frame, exact=False)
        name = "upscaler.embed_ms" if smooth else "upscaler.embed_scattered_ms"
        note = "smooth motion" if smooth else "random depth, and random motion of up to 4 pixels"
        yield Figure(name, measure(frames, expected.tokens, False), _COMPILED_MS, floor, note)
    sums = reference.sums(expected.features, frame["weights"], frame["bias"], exact=True)
    yield Figure(
        "upscaler.embed_exact_ms", measure(frames, reference.to_tokens(sums), True), floor=floor
    )


def _on_cpu() -> Iterator[Figure]:
    frame = make_frame((640, 360), smooth=True)
    out = upscaler.embed(**frame)
    _check(out.tokens, _expected(frame, exact=False).tokens)
    gradient = np.ones((2 * out.tokens.shape[0], 2 * out.tokens.shape[1], 32), np.float32)
    calls: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "embed": (partial(upscaler.embed, **frame, out=out), partial(_expected, frame, False)),
        "backward": (
            partial(upscaler.features_backward, gradient, **feature_keywords(frame)),
            partial(reference.features_backward, as_reference(frame), gradient),
        ),
    }
    for name, (ours, twin) in calls.items():
        slow = min(milliseconds_of(twin, 2, "cpu"))
        yield from cpu_figures(f"upscaler.cpu_{name}", ours, slow, "640x360")
