"""Weights as the kernels read them. kernels/upscaler/pipeline.h and mma.cuh give the layouts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.devices import CPU
from lightkiln.pixels import from_fp8, to_fp8
from lightkiln.tensors import Tensor, upload
from lightkiln.upscaler.noise import dither_table
from lightkiln.upscaler.weights import BLOCKS, FILTER, WIDE, Weights

_TILE = 16
# The order in which kernels/upscaler/blend.cu makes the perceptron's inputs.
_FILTER_INPUTS = [
    *(*range(12), 44, 45, 36, 46),
    *(12, 17, 13, 18, 14, 19, 15, 20),
    *(21, 26, 22, 27, 23, 28, 24, 29),
    *(30, 31, 32, 33, 34, 35, 16, 25),
    *(37, 38, 39, 42, 40, 43, 41, 47),
]


def pack(weights: Weights, device: int, ldr: bool) -> tuple[Tensor, ...]:
    """On `device`: the dither table, the embedding's weights and bias, and all other layers."""
    names = [f"{kind}.{i}" for i in range(len(BLOCKS)) for kind in ("wide", "narrow")]
    names += [f"filter.{i}" for i in range(len(FILTER) - 1)]
    parts: list[NDArray[Any]] = []
    for name in names:
        matrix, bias = weights.layer(name)
        if name == "wide.0":
            matrix = from_fp8(to_fp8(matrix), np.float16)
        if name == "filter.0" and device != CPU:
            matrix = matrix[_FILTER_INPUTS]
            with np.errstate(over="ignore"):
                matrix[-1] = bias + ldr * matrix[-1]  # there the last input is always 1
        layer = np.vstack([matrix.reshape(-1, len(bias)), bias])
        narrow = name.startswith("narrow")
        if narrow and device != CPU:  # so that each lane ends with runs of channels
            runs = layer.reshape(len(layer), len(bias) // 32, 4, -1, 2)
            layer = runs.swapaxes(2, 3).reshape(layer.shape)
        layer = np.pad(layer, ((0, 0), (0, -len(bias) % (WIDE if narrow else _TILE))))
        parts += [layer.astype(np.float32)] if device == CPU else [_tiled(layer[:-1]), layer[-1]]
    layers = np.concatenate([part.ravel() for part in parts])
    return tuple(
        upload(each, device) for each in (dither_table(), *weights.layer("embedding"), layers)
    )


def _tiled(matrix: NDArray[Any]) -> NDArray[Any]:
    """[inputs / 16][outputs / 8][2] blocks, each of 8 outputs by 8 inputs."""
    return matrix.reshape(len(matrix) // _TILE, 2, 8, -1, 8).transpose(0, 3, 1, 4, 2)
