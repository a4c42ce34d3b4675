"""From texels to a trained texture."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native
from lightkiln.devices import CPU, device_name, device_number
from lightkiln.progress import Reporter, reporting
from lightkiln.tensors import Stream, Tensor, device_of, empty, numpy_dtype, upload
from lightkiln.textures import layout, quantization
from lightkiln.textures.material import Material
from lightkiln.textures.model import Labels, Model, check_dimensions
from lightkiln.textures.quantization import WeightFormat
from lightkiln.textures.recipe import MAX_STEPS, Recipe
from lightkiln.textures.texture import Texture
from lightkiln.textures.training import Job, Trainer

# The gradient at an output that is off by its channel's spread. It keeps small errors clear of
# float16's subnormals, and large ones inside the latents' fixed-point range.
_LOSS_SCALE = 8.0
_FEW_EPOCHS = 20
_LARGEST_TEXEL = 1e15  # squared errors are summed in float32


def compress(
    material: Material | Tensor,
    bits_per_texel: float = 5.0,
    steps: int | None = None,
    mips: bool = False,
    device: object = None,
    *,
    features: tuple[int, int] | None = None,
    weights: WeightFormat = "int8",
    channel_weights: Sequence[float] | Mapping[str, float] | None = None,
    alpha_channel: int | None = None,
    ignore_masked: bool = False,
    seed: int = 0,
    deterministic: bool = True,
    progress: Reporter | bool | None = None,
    recipe: Recipe | None = None,
    stream: Stream = None,
) -> Texture:
    """Fit a neural texture to a material, or to [H, W, C] of uint8, uint16, float16 or float32.

    bits_per_texel: the most that the latents may take, 0.625 to 13 in steps of 1/8.
    steps: optimiser steps. By default, a few seconds' worth on a GPU and minutes' on a CPU.
    mips: must be False; only level 0 is stored.
    device: by default the GPU that holds the texels, or else the GPU if there is one.
    features: (fine, coarse) features a node, in place of `bits_per_texel`.
    weights: how the network is stored.
    channel_weights: each channel's weight in the loss, or weights by map or channel name with 1
        for the rest. 0 leaves a channel out.
    alpha_channel: the mask, in place of the material's own.
    ignore_masked: spend nothing on the other channels where the mask is 0.
    seed: a run repeats bit for bit on one device and build. That costs nothing, so it holds
        whatever `deterministic` says.
    progress: True for a bar on stderr, or a function that takes a `Progress`.
    """
    if mips:
        raise NotImplementedError("compress: mips are not supported; pass mips=False")
    texels = material.texels if isinstance(material, Material) else material
    home = device_of(texels, "compress: material")
    if len(texels.shape) != 3:
        raise ValueError(f"compress: material must be [H, W, C], got {list(texels.shape)}")
    height, width, channels = map(int, texels.shape)
    size = (width, height)
    check_dimensions(size, channels)
    labels = _labels(material, channels, alpha_channel)
    importance = _importance(channel_weights, labels)
    if ignore_masked and labels.alpha_channel is None:
        raise ValueError("compress: ignore_masked needs an opacity map or an alpha_channel")
    features = layout.features_for(bits_per_texel) if features is None else features
    layout.check_features(features)
    quantization.check_weight_format(weights)
    target = home if device is None and home != CPU else device_number(device)
    if home not in (CPU, target):
        raise ValueError(
            f"compress: material must be on the CPU or on device={device_name(target)!r}, "
            f"got {device_name(home)}"
        )
    recipe = recipe or Recipe()
    steps = recipe.default_steps(size, target != CPU) if steps is None else steps
    _check_integer("steps", steps, 1, MAX_STEPS)
    _check_integer("seed", seed, 0, 2**64 - 1)

    ranges = _channel_ranges(texels, home, stream if home == target else None, labels)
    if isinstance(material, Material):
        importance = importance / _map_extents(ranges, labels) ** 2
    per_epoch = recipe.steps_per_epoch(size, steps)
    if per_epoch > 1 and steps < _FEW_EPOCHS * per_epoch:
        warnings.warn(
            f"compress: {steps} steps will leave {width}x{height} texels blurred or flat, as "
            f"latents move once in {per_epoch} steps; take at least {_FEW_EPOCHS * per_epoch}",
            stacklevel=2,
        )
    if home != target:
        texels = upload(
            texels if isinstance(texels, np.ndarray) else np.from_dlpack(texels), target
        )
    trainer = Trainer(
        Job(
            source=texels,
            device=target,
            stream=stream,
            size=size,
            features=features,
            ranges=ranges,
            gains=_gains(ranges, importance),
            mask_channel=labels.alpha_channel
            if ignore_masked and labels.alpha_channel is not None
            else -1,
            weight_format=weights,
            steps=int(steps),
            seed=int(seed),
            recipe=recipe,
        )
    )
    with reporting(progress, "compressing") as report:
        skipped = trainer.run(report)
    if skipped:
        message = f"compress: skipped {skipped} of {steps} steps whose gradient was not finite"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    model = Model(size, numpy_dtype(texels.dtype), labels, **trainer.tensors())
    return Texture(model, device_name(target))


def _check_integer(name: str, value: Any, least: int, most: int) -> None:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise ValueError(
            f"compress: {name} must be an integer from {least} to {most}, got {value!r}"
        )


def _labels(material: Material | Tensor, channels: int, alpha_channel: int | None) -> Labels:
    labels = Labels.numbered(channels)
    if isinstance(material, Material):
        labels = Labels(material.channels, material.maps, material.alpha_channel)
    if alpha_channel is not None:
        _check_integer("alpha_channel", alpha_channel, 0, channels - 1)
        labels = replace(labels, alpha_channel=int(alpha_channel))
    labels.check(channels)
    return labels


def _importance(
    weights: Sequence[float] | Mapping[str, float] | None, labels: Labels
) -> NDArray[np.float64]:
    importance = np.ones(len(labels.channels))
    if isinstance(weights, Mapping):
        spans = {entry.name: slice(entry.first, entry.first + entry.count) for entry in labels.maps}
        spans |= {
            name: slice(c, c + 1) for c, name in enumerate(labels.channels) if name not in spans
        }
        if unknown := [name for name in weights if name not in spans]:
            raise ValueError(
                f"compress: channel_weights names {unknown[0]!r}; the names are {', '.join(spans)}"
            )
        for name in filter(weights.__contains__, spans):  # a channel overrides its map
            importance[spans[name]] = weights[name]
    elif weights is not None:
        importance = np.asarray(weights, np.float64)
    usable = np.isfinite(importance) & (importance >= 0)
    if importance.shape != (len(labels.channels),) or not usable.all() or not importance.any():
        raise ValueError(
            f"compress: channel_weights must be {len(labels.channels)} finite numbers, "
            f"none negative and not all 0, got {weights}"
        )
    return importance


def _channel_ranges(
    texels: Tensor, device: int, stream: Stream, labels: Labels
) -> NDArray[np.float32]:
    """Scale, bias, low and high that give each channel zero mean and about unit spread."""
    height, width, channels = map(int, texels.shape)
    bands = empty((_native.STATISTICS_BANDS, channels, 4), np.dtype(np.float64), device, stream)
    _native.texture_statistics((texels, bands), stream, (width, height, channels))
    lows, highs, sums, squares = np.moveaxis(bands.numpy(), 2, 0)
    low, high = lows.min(axis=0), highs.max(axis=0)
    usable = np.isfinite(squares).all(axis=0) & (np.maximum(-low, high) <= _LARGEST_TEXEL)
    if not usable.all():
        raise ValueError(
            f"compress: material must be finite and within ±{_LARGEST_TEXEL:g}, "
            f"but {labels.channels[int(np.argmin(usable))]} is not"
        )
    mean = sums.sum(axis=0) / (width * height)
    spread = np.sqrt(np.maximum(squares.sum(axis=0) / (width * height) - mean**2, 0))
    # Rare outliers must stay within the network's reach. A constant channel gets scale 0.
    scale = np.clip(spread, (high - low) / 16, high - low)
    return np.stack([scale, mean, low, high], axis=1).astype(np.float32)


def _map_extents(ranges: NDArray[np.float32], labels: Labels) -> NDArray[np.float64]:
    """For each channel, the span of its map's values if over 1. A height map in centimetres would
    otherwise take every bit from the maps beside it."""
    extents = np.ones(len(ranges))
    for entry in labels.maps:
        span = slice(entry.first, entry.first + entry.count)
        extents[span] = (ranges[span, 3] - ranges[span, 2]).max(initial=1)
    return extents


def _gains(ranges: NDArray[np.float32], importance: NDArray[np.float64]) -> NDArray[np.float32]:
    scale = ranges[:, 0].astype(np.float64)
    weighted = importance / importance.max() * scale
    return (_LOSS_SCALE * weighted / max((weighted * scale).max(), 1e-60)).astype(np.float32)
