"""A `Sequence` as one compressed NumPy archive, without loss.

A plane [T, H, W, C] becomes [T, H, C, W], and its bit patterns are differenced along the last two
axes. The differences, plus 128 so that small ones of either sign share their high bytes, are split
into bytes along a new first axis. Deflate does far better on that.
"""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.files import replacing
from lightkiln.tensors import to_numpy
from lightkiln.upscaler.sequence import PLANES, Sequence


def save_sequence(path: Path, sequence: Sequence) -> None:
    entries = {field.name: getattr(sequence, field.name) for field in fields(sequence)}
    entries |= {name: _shuffled(to_numpy(entries[name])) for name in PLANES}
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez_compressed(file, **entries)


def load_sequence(path: Path) -> Sequence:
    with np.load(path) as archive:
        entries = {name: entry if entry.ndim else entry.item() for name, entry in archive.items()}
    entries |= {name: _restored(entries[name]) for name in PLANES}
    return Sequence(**entries)


def _shuffled(plane: NDArray[Any]) -> NDArray[np.uint8]:
    bits = np.moveaxis(plane, 2, -1).view(f"u{plane.itemsize}")
    zero = bits.dtype.type(0)
    steps = np.diff(np.diff(bits, prepend=zero), axis=-2, prepend=zero) + 128
    return np.ascontiguousarray(np.moveaxis(steps[..., None].view(np.uint8), -1, 0))


def _restored(shuffled: NDArray[np.uint8]) -> NDArray[Any]:
    steps = np.ascontiguousarray(np.moveaxis(shuffled, 0, -1)).view(f"u{len(shuffled)}")[..., 0]
    bits = (steps - 128).cumsum(-2, steps.dtype).cumsum(-1, steps.dtype)
    return np.ascontiguousarray(np.moveaxis(bits.view(f"f{len(shuffled)}"), -1, 2))
