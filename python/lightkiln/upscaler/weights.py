"""The network's layers, and the file that holds their weights. docs/upscaler-model.md has both."""

import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import previews
from lightkiln.container import Format, Header, Tensors
from lightkiln.upscaler.frame import CHANNELS, SLOTS

WIDE = 64  # channels between a block's two layers
GUIDES, STATES = 8, 4  # what the network gives each render pixel
# The channels into and out of each block.
BLOCKS = ((CHANNELS, 32), (32, 64), (64, 64), (64, 64), (64, 32), (32, 4 * (GUIDES + STATES)))
FILTER = (48, 64, 32, 24)  # the widths of the perceptron that runs on each output pixel

SHIPPED = Path(__file__).with_name("shipped.lku")
_FORMAT = Format("lightkiln.upscaler", 1, "file of upscaler weights")
_CODES = "embedding.weights"
_NAN_CODE = 0x7F


def _shapes() -> dict[str, tuple[int, ...]]:
    matrices: dict[str, tuple[int, ...]] = {"embedding": (4 * SLOTS, CHANNELS)}
    for i, (inputs, outputs) in enumerate(BLOCKS):
        matrices |= {f"wide.{i}": (3, 3, inputs, WIDE), f"narrow.{i}": (WIDE, outputs)}
    matrices |= {f"filter.{i}": FILTER[i : i + 2] for i in range(len(FILTER) - 1)}
    weights = {f"{name}.weights": shape for name, shape in matrices.items()}
    return weights | {f"{name}.bias": shape[-1:] for name, shape in matrices.items()}


SHAPES = _shapes()


@dataclass(frozen=True, eq=False)
class Weights:
    """Each layer's "weights", with outputs on the last axis, and "bias". All are float16, but for
    the embedding's weights, which are e4m3 as uint8."""

    tensors: dict[str, NDArray[Any]] = field(repr=False)
    origin: str = ""  # how they were made

    def __post_init__(self) -> None:
        if names := self.tensors.keys() ^ SHAPES.keys():
            raise ValueError(f"these tensors are missing or unknown: {', '.join(sorted(names))}")
        for name, shape in SHAPES.items():
            tensor, dtype = self.tensors[name], "uint8" if name == _CODES else "float16"
            if tensor.shape != shape or tensor.dtype != dtype:
                raise ValueError(
                    f"{name} must be {dtype} {list(shape)}, got {tensor.dtype} {list(tensor.shape)}"
                )
            finite = (tensor & _NAN_CODE) != _NAN_CODE if name == _CODES else np.isfinite(tensor)
            if not finite.all():
                raise ValueError(f"{name} has values that are not finite")

    def __repr__(self) -> str:
        count = sum(tensor.size for tensor in self.tensors.values())
        return f"<Weights: {count:,} parameters in {len(self.tensors) // 2} layers>"

    def _repr_html_(self) -> str:
        return previews.card(self, text=self.origin)

    def layer(self, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
        return self.tensors[f"{name}.weights"], self.tensors[f"{name}.bias"]

    def save(self, path: str | os.PathLike[str]) -> None:
        _FORMAT.write(path, {"origin": self.origin}, self.tensors)


def load_weights(source: Weights | str | os.PathLike[str] | None = None) -> Weights:
    """Those of a .lku file, or by default those that ship with lightkiln."""
    if source is None:
        return _shipped()
    return source if isinstance(source, Weights) else _FORMAT.read(source, _from_file)


def _from_file(header: Header, tensors: Tensors) -> Weights:
    return Weights(tensors, str(header["origin"]))


@cache
def _shipped() -> Weights:
    weights = load_weights(SHIPPED)
    for tensor in weights.tensors.values():
        tensor.flags.writeable = False  # every caller shares them
    return weights
