"""Weights as the kernels read them. kernels/upscaler/pipeline.h and mma.cuh give the layouts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.devices import CPU
from lightkiln.tensors import Tensor, upload
from lightkiln.upscaler.noise import dither_table
from lightkiln.upscaler.weights import BLOCKS, FILTER, WIDE, Weights

_TILE = 16


def pack(weights: Weights, device: int) -> tuple[Tensor, ...]:
    """On `device`: the dither table, the embedding's weights and bias, and all other layers."""
    names = [f"{kind}.{i}" for i in range(len(BLOCKS)) for kind in ("wide", "narrow")]
    names += [f"filter.{i}" for i in range(len(FILTER) - 1)]
    parts: list[NDArray[Any]] = []
    for name in names:
        matrix, bias = weights.layer(name)
        layer = np.vstack([matrix.reshape(-1, len(bias)), bias])
        narrow = name.startswith("narrow")
        if narrow and device != CPU:  # so that each lane ends with a run of channels
            layer = layer.reshape(len(layer), 4, -1, 2).transpose(0, 2, 1, 3).reshape(layer.shape)
        layer = np.pad(layer, ((0, 0), (0, -len(bias) % (WIDE if narrow else _TILE))))
        parts += [layer.astype(np.float32)] if device == CPU else [_tiled(layer[:-1]), layer[-1]]
    layers = np.concatenate([part.ravel() for part in parts])
    return tuple(
        upload(each, device) for each in (dither_table(), *weights.layer("embedding"), layers)
    )


def _tiled(matrix: NDArray[Any]) -> NDArray[Any]:
    """Lane 4g + t of a tile holds inputs 2t, 2t + 1, 2t + 8 and 2t + 9 of outputs g and g + 8."""
    split = matrix.reshape(len(matrix) // _TILE, 2, 4, 2, -1, 2, 8)
    return split.transpose(0, 4, 6, 2, 5, 1, 3)
