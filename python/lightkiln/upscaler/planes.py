"""One plane of a frame, from an image or a NumPy file."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.files import check_regular
from lightkiln.images import MAX_SIDE, read_stored_image
from lightkiln.stored_arrays import map_npy
from lightkiln.tensors import FLOAT

_STORED_TYPES = ("uint8", "uint16", "half", "float", "double")
_MOTION_NAMES = ("R", "G"), ("X", "Y"), ("U", "V")


def read_plane(file: Path, plane: str) -> NDArray[Any]:
    """uint8, uint16 or float32 [H, W, C]. An EXR's channels are chosen by name."""
    if file.suffix.lower() == ".npy":
        return _read_array(file)
    pixels, names, stored = read_stored_image(file)
    if stored not in _STORED_TYPES:
        raise ValueError(
            f"cannot read {file}: it holds {stored}; save floats, or unsigned 8 or 16 bits"
        )
    if file.suffix.lower() != ".exr":
        return pixels
    if not (chosen := _choose(names, plane)):
        raise ValueError(
            f"cannot read {file}: it is not clear which of {', '.join(names)} are the {plane}; "
            "save that layer alone"
        )
    return pixels[..., chosen]


def _choose(names: tuple[str, ...], plane: str) -> list[int]:
    """The channels' indices, with alpha last; none if they are ambiguous."""
    parts = [name.upper().rpartition(".") for name in names]
    if len({layer for layer, _, name in parts if name != "A"}) > 1:
        return []
    index = {name: i for i, (_, _, name) in enumerate(parts)}
    if len(index) < len(names):
        return []
    alpha = [index.pop("A")] if "A" in index and len(index) > 1 else []
    others = list(index.values())
    if plane == "depth":
        return [index["Z"]] if "Z" in index and "X" not in index else others
    if plane == "motion":
        pairs = [[index[x], index[y]] for x, y in _MOTION_NAMES if x in index and y in index]
        if len(pairs) == 1:
            return pairs[0]
        return others + alpha if len(others) <= 2 else []
    if index.keys() >= set("RGB"):
        return [index[name] for name in "RGB"] + alpha
    return others + alpha if len(others) == 1 else []


def _read_array(file: Path) -> NDArray[Any]:
    check_regular(file)
    try:
        array = map_npy(file)
    except ValueError as error:
        raise ValueError(f"cannot read {file}: {error}") from None
    floats = array.dtype.kind == "f"
    if array.ndim not in (2, 3) or not array.size or not (floats or array.dtype.char in "BH"):
        raise ValueError(
            f"cannot read {file}: expected a non-empty uint8, uint16 or float [H, W] or "
            f"[H, W, C], got {array.dtype} {list(array.shape)}"
        )
    if max(array.shape[:2]) > MAX_SIDE:
        raise ValueError(
            f"cannot read {file}: it is {array.shape[1]}x{array.shape[0]}, "
            f"and the limit is {MAX_SIDE} on a side"
        )
    with np.errstate(over="ignore"):
        return np.atleast_3d(np.array(array, FLOAT if floats else array.dtype.char))
