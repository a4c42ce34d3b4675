"""The upscaler's figures, first its input stage's. docs/benchmarks-upscaler.md has the method."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from lightkiln import upscaler
from lightkiln.bench import upscaler_frames, upscaler_quality
from lightkiln.bench.placement import uploader
from lightkiln.bench.results import Figure
from lightkiln.bench.timing import cpu_figures, floor_seconds, milliseconds_of
from lightkiln.bench.upscaler_accuracy import TOKEN_SHARE, differing_share
from lightkiln.bench.upscaler_cases import (
    PLANES,
    Frame,
    as_reference,
    feature_keywords,
    make_frame,
    placed,
)
from lightkiln.devices import CPU, device_number
from lightkiln.reference import upscaler as reference
from lightkiln.tensors import Tensor, to_numpy

_SIZE = 1920, 1080
_BYTES_PER_PIXEL = 64
_COMPILED_MS = 4.2  # the stage in PyTorch 2.11 under torch.compile
_SETS, _ROUNDS = 4, 21  # each frame's tensors are more than a cache holds


def figures(device: str, data: Path) -> Iterator[Figure]:
    if device_number(device) == CPU:
        yield from chain(_on_cpu(), upscaler_frames.on_cpu())
    else:
        yield from chain(_on_gpu(device), upscaler_frames.on_gpu(device))
    yield from upscaler_quality.figures(device, data)


def _expected(frame: Frame, exact: bool) -> reference.Embedding:
    table = upscaler.dither_table()
    return reference.embed(as_reference(frame), frame["weights"], frame["bias"], table, exact=exact)


def _check(tokens: Tensor, expected: Tensor) -> None:
    if not differing_share(to_numpy(tokens), expected) <= TOKEN_SHARE:
        raise RuntimeError("bench: the tokens are wrong")


def _in_turn(calls: list[Callable[[], object]], device: str) -> float:
    times = milliseconds_of(lambda: [call() for call in calls], _ROUNDS + 4, device)
    return statistics.median(times[4:]) / len(calls)


def _check_large(tokens: Tensor, frame: Frame) -> None:
    """The reference would take a minute, so it judges the top rows, and the CPU's kernel all."""
    rows, margin = 64, 16  # the margin is more than the motion reaches
    band = {name: frame[name][:rows] for name in PLANES}
    band["output_size"] = frame["output_size"][0], 2 * rows
    band["change_scale"] = 9.0 * rows / _SIZE[1]
    kept = (rows - margin) // 2
    _check(to_numpy(tokens)[:kept], _expected(frame | band, frame["exact"]).tokens[:kept])
    _check(tokens, upscaler.embed(**frame).tokens)


def _on_gpu(device: str) -> Iterator[Figure]:
    floor = 1000 * floor_seconds(0, _BYTES_PER_PIXEL * _SIZE[0] * _SIZE[1])
    for name, smooth, exact, note in (
        ("embed", True, False, "smooth motion"),
        ("embed_scattered", False, False, "random depth, and random motion of up to 4 pixels"),
        ("embed_exact", True, True, "smooth motion"),
    ):
        frame = make_frame(_SIZE, smooth=smooth, exact=exact)
        copies = [placed(frame, uploader(device)) for _ in range(_SETS)]
        copies = [each | {"out": upscaler.embed(**each)} for each in copies]
        milliseconds = _in_turn([partial(upscaler.embed, **each) for each in copies], device)
        _check_large(copies[-1]["out"].tokens, frame)
        yield Figure(
            f"upscaler.{name}_ms", milliseconds, None if exact else _COMPILED_MS, floor, note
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
