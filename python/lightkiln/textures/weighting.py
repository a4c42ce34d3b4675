"""How much each channel counts in the loss."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from lightkiln.tensors import Tensor
from lightkiln.textures.material import Material
from lightkiln.textures.model import Labels
from lightkiln.textures.source import Source

# The gradient at an output that is off by its channel's spread. It keeps small errors clear of
# float16's subnormals, and large ones inside the latents' fixed-point range.
_LOSS_SCALE = 8.0
_HDR_EXTENT = 4  # curved values that weigh as much as the span of an 8-bit map


def loss_weights(
    weights: Sequence[float] | Mapping[str, float] | None,
    material: Material | Tensor,
    labels: Labels,
) -> NDArray[np.float64]:
    """Of each channel: those given, or else the material's own, and 0 outside the maps."""
    own = material.channel_weights if isinstance(material, Material) else None
    used = np.isin(range(len(labels.channels)), labels.used_channels)
    importance = np.array(own or used, np.float64)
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
    if importance.shape != used.shape or not usable.all() or not importance[used].any():
        raise ValueError(
            f"compress: channel_weights must be {len(labels.channels)} finite numbers, "
            f"none negative and not all 0 within the maps, got {importance.tolist()}"
        )
    return importance * used


def channel_extents(source: Source, labels: Labels, by_map: bool) -> NDArray[np.float64]:
    """What each channel's error is divided by: with `by_map`, the span of its map's values if over
    1. A height map in centimetres would otherwise take every bit from the maps beside it."""
    extents = np.ones(len(source.ranges))
    for entry in labels.maps if by_map else ():
        span = slice(entry.first, entry.first + entry.count)
        extents[span] = (source.ranges[span, 3] - source.ranges[span, 2]).max(initial=1)
    extents[list(source.hdr)] = _HDR_EXTENT
    return extents


def output_gains(
    ranges: NDArray[np.float32], importance: NDArray[np.float64]
) -> NDArray[np.float32]:
    scale = ranges[:, 0].astype(np.float64)
    weighted = importance / importance.max() * scale
    return (_LOSS_SCALE * weighted / max((weighted * scale).max(), 1e-60)).astype(np.float32)
