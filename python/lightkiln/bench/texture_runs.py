"""One measured run of `compress`."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from lightkiln import _native, textures
from lightkiln.devices import CPU, device_number
from lightkiln.metrics import psnr
from lightkiln.reference import textures as reference
from lightkiln.textures import Texture


@dataclass(frozen=True)
class Outcome:
    file_bytes: int
    seconds: float
    psnr: float


@dataclass(frozen=True)
class Run:
    texture: Texture  # as read back from its file
    outcome: Outcome
    steps: int
    memory_bytes: int  # the most that the GPU held beyond what it held before


def run_compress(
    material: textures.Material, bits: float, steps: int | None, device: str, **options: Any
) -> Run:
    number = device_number(device)
    reports = []

    def in_use() -> int:
        return 0 if number == CPU else _native.gpu_memory_in_use(number)

    idle, start = in_use(), time.perf_counter()
    texture = textures.compress(
        material,
        bits,
        steps,
        device=device,
        progress=lambda now: reports.append((now.steps, in_use())),
        **options,
    )
    seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "texture.lkt")
        texture.save(path)
        texture, size = textures.load(path, device), path.stat().st_size
    outcome = Outcome(size, seconds, level_psnr(texture, 0, material.texels))
    return Run(texture, outcome, reports[0][0], max(used for _, used in reports) - idle)


def level_psnr(texture: Texture, level: int, source: NDArray[Any]) -> float:
    """By NumPy, a band of rows at a time."""
    decoded, band = texture.decode(level).numpy(), 128
    sums = [
        reference.mean_squared_error(
            decoded[y : y + band], source[y : y + band], hdr=texture.model.hdr
        ).mean()
        * len(source[y : y + band])
        for y in range(0, len(source), band)
    ]
    return psnr(sum(sums) / len(source))


def require(condition: bool, failure: str) -> None:
    if not condition:
        raise RuntimeError(f"bench: {failure}")
