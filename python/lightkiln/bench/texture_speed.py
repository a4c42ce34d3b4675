"""Textures against NVIDIA's RTXNTC. docs/benchmarks-textures.md has the method."""

import hashlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native, textures
from lightkiln.bench import texture_features
from lightkiln.bench.results import Figure, relative_error
from lightkiln.bench.texture_runs import Outcome, Run, require, run_compress
from lightkiln.bench.timing import floor_seconds, median_milliseconds, thread_scaling
from lightkiln.devices import CPU, device_number
from lightkiln.reference import texture_sampling
from lightkiln.reference import textures as reference
from lightkiln.tensors import empty, upload
from lightkiln.testing.textures import as_reference
from lightkiln.textures import Texture, layout
from lightkiln.textures.synthetic import brick_wall

# RTXNTC 0.9.2 on an H100 80GB HBM3, with default settings and int8 weights.
ORIGINAL = {
    ("FlightHelmet", 5.0): Outcome(2_642_484, 17.3, 40.76),
    ("FlightHelmet", 2.5): Outcome(1_331_596, 13.7, 37.57),
    ("ChessKing", 5.0): Outcome(2_642_628, 17.2, 46.34),
    ("ChessKing", 2.5): Outcome(1_331_740, 13.7, 43.70),
    ("Fence007A", 5.0): Outcome(676_540, 17.2, 42.42),
    ("Fence007A", 2.5): Outcome(348_696, 14.0, 39.29),
}
_HEADLINE = ("FlightHelmet", 5.0)
_ORIGINAL_DECODE_MS, _ORIGINAL_LOSS_MS = 0.643, 0.849
# The start of the SHA-256 of the texels that those figures were measured on.
_DIGESTS = {
    "FlightHelmet": "7807b43ceee9c15b",
    "ChessKing": "5e0ee0d009b5fb69",
    "Fence007A": "ce6bb838a6376aa6",
}
_FORWARD_FLOPS = 2 * layout.NEURONS * layout.WIDTH  # a texel; training takes three times as many


def figures(device: str, data: Path) -> Iterator[Figure]:
    folder = data / "data" / "materials"
    on_gpu = device_number(device) != CPU
    if on_gpu and all((folder / name).is_dir() for name in _DIGESTS):
        yield from _against_original(device, folder)
        return
    if on_gpu:
        warnings.warn(
            f"{folder} does not hold {', '.join(_DIGESTS)}, so a generated material stands in; "
            "set LIGHTKILN_DATA to compare with RTXNTC",
            stacklevel=2,
        )
    yield from _on_generated(device, 2048 if on_gpu else 256)


def _against_original(device: str, folder: Path) -> Iterator[Figure]:
    materials = {name: textures.load_material(folder / name) for name in _DIGESTS}
    for name, material in materials.items():
        if not hashlib.sha256(material.texels.data).hexdigest().startswith(_DIGESTS[name]):
            raise ValueError(f"{folder / name} is not the material that RTXNTC was measured on")

    gains, plain_runs = [], {}
    for (name, bits), original in ORIGINAL.items():
        run = run_compress(materials[name], bits, None, device)
        ours, prefix = run.outcome, f"textures.{name}_{bits:g}"
        yield Figure(f"{prefix}_db", ours.psnr, original.psnr)
        yield Figure(f"{prefix}_bytes", ours.file_bytes, original.file_bytes)
        yield Figure(f"{prefix}_s", ours.seconds, original.seconds, _training_floor(run))
        if ours.file_bytes <= original.file_bytes and ours.seconds <= original.seconds:
            gains.append(ours.psnr - original.psnr)
        if (name, bits) == _HEADLINE:
            yield from _headline(run, materials[name], original)
        plain_runs[name, bits] = run
    if len(gains) == len(ORIGINAL):
        yield Figure(
            "textures.gain_db", min(gains), 0, note="worst of six, in no more bytes or time"
        )
    yield from texture_features.mips(materials, plain_runs)
    yield from texture_features.targets(materials, plain_runs)
    yield from texture_features.mask(materials["Fence007A"], plain_runs["Fence007A", 5.0].texture)
    yield from texture_features.sampling("textures.", materials[_HEADLINE[0]], device, 2**24)
    if (folder / texture_features.PANORAMA).is_dir():
        yield from texture_features.hdr(folder / texture_features.PANORAMA, device)
    yield from texture_features.large(device)


def _headline(run: Run, material: textures.Material, original: Outcome) -> Iterator[Figure]:
    def match(name: str, run: Run) -> Figure:
        note = f"{run.steps} steps end at {run.outcome.psnr:.2f} dB"
        return Figure(
            f"textures.{name}", run.outcome.seconds, original.seconds, _training_floor(run), note
        )

    if run.outcome.psnr >= original.psnr:
        yield match("match_s", run)
        shortest = run
        while shortest.steps > 1:
            shorter = run_compress(material, _HEADLINE[1], shortest.steps // 2, run.texture.device)
            if shorter.outcome.psnr < original.psnr:
                break
            shortest = shorter
        yield match("shortest_match_s", shortest)
    yield Figure("textures.memory_gb", run.memory_bytes / 1e9)
    yield from _decoding(
        "textures.", run.texture, material.texels, (_ORIGINAL_DECODE_MS, _ORIGINAL_LOSS_MS)
    )


def _on_generated(device: str, side: int) -> Iterator[Figure]:
    material = brick_wall(side)
    run = run_compress(material, 5.0, None, device)
    note = f"{side}x{side} brick wall, {run.steps} steps"
    yield Figure("textures.generated_s", run.outcome.seconds, note=note)
    yield Figure("textures.generated_db", run.outcome.psnr)
    yield from _decoding("textures.generated_", run.texture, material.texels, (None, None))
    yield from texture_features.sampling("textures.generated_", material, device, 4 * side**2)
    if device_number(device) == CPU:
        yield from _cpu_ratios(run.texture, material)


def _training_floor(run: Run) -> float:
    size = run.texture.size
    epochs = run.steps / textures.Recipe().steps_per_epoch(size, run.steps)
    return floor_seconds(3 * _FORWARD_FLOPS * size[0] * size[1] * epochs, 0)


def _decoding(
    prefix: str,
    texture: Texture,
    texels: NDArray[Any],
    originals: tuple[float | None, float | None],
) -> Iterator[Figure]:
    number, half = device_number(texture.device), np.dtype(np.float16)
    source = upload((texels / 255).astype(half), number)
    out = empty(texture.shape, half, number)
    comparisons = []  # kept until the timing is over, as freeing an Array waits for the GPU
    calls = {
        "decode_ms": lambda: texture.decode(out=out),
        "decode_loss_ms": lambda: comparisons.append(texture.compare(source, out=out)),
    }
    expected = texture.to("cpu").decode(dtype=np.float32).numpy()
    flops = _FORWARD_FLOPS * texture.size[0] * texture.size[1]
    for passes, ((name, call), original) in enumerate(
        zip(calls.items(), originals, strict=True), 1
    ):
        milliseconds = median_milliseconds(call, texture.device)
        require(relative_error(out.numpy(), expected) < 1e-3, "the decoded texels are wrong")
        floor = 1000 * floor_seconds(flops, passes * out.nbytes + texture.nbytes)
        yield Figure(prefix + name, milliseconds, original, None if number == CPU else floor)
    exact = reference.mean_squared_error(out.numpy(), source.numpy())
    require(relative_error(comparisons[-1].mse.numpy(), exact) < 1e-5, "the loss is wrong")


def _cpu_ratios(texture: Texture, material: textures.Material) -> Iterator[Figure]:
    """Speed-ups over the NumPy references, and from one thread to two."""
    model, steps = as_reference(texture.model), 100
    epochs = steps / textures.Recipe().steps_per_epoch(texture.size, steps)

    uv = np.random.default_rng(0).random((*texture.size, 2), np.float32)

    def train_epoch_ms() -> float:
        return 1000 * run_compress(material, 5.0, steps, "cpu").outcome.seconds / epochs

    twins: dict[str, tuple[Callable[[], float], Callable[[], object]]] = {
        "decode": (
            lambda: median_milliseconds(texture.decode, "cpu"),
            lambda: reference.decode(model, np.uint8),
        ),
        "sample": (
            lambda: median_milliseconds(lambda: texture.sample(uv), "cpu"),
            lambda: texture_sampling.sample(model, uv, 0, "nearest", "wrap"),
        ),
        "train": (
            train_epoch_ms,
            lambda: reference.backward(model, reference.training_error(model, material.texels)),
        ),
    }
    threads = _native.cpu_state()[2]
    for name, (milliseconds, twin) in twins.items():
        ratio = median_milliseconds(twin, "cpu") / milliseconds()
        yield Figure(f"textures.cpu_{name}_ratio", ratio, note=f"over NumPy, on {threads} threads")
        yield Figure(
            f"textures.cpu_{name}_scaling", thread_scaling(milliseconds), note="one thread to two"
        )
