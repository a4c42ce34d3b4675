"""Filtered samples of a neural texture and their gradients, as in docs/texture-model.md.

Every function takes `uv` [..., 2], a `lod` that broadcasts to [...], a `filter` ("nearest",
"bilinear" or "trilinear") and an `address` ("wrap" or "clamp"). Whole levels are decoded, however
few the samples.
"""

import numpy as np
from numpy.typing import ArrayLike

from lightkiln.reference import textures
from lightkiln.reference.textures import CORNERS, Floats, Gradients, Indices, Model


def footprint(
    model: Model, uv: ArrayLike, lod: ArrayLike, filter: str, address: str
) -> tuple[Indices, Floats]:
    """Each sample's texels [..., K, 3], as (level, x, y), and their weights [..., K].

    K is 1, 4 or 8, by filter. Texels come in the order of the corners, the finer level's first.
    They may repeat: on the last level, "trilinear" lists that level's again with a weight of 0.
    """
    texels, weights, _ = _footprint(model, uv, lod, filter, address)
    return texels, weights


def sample(
    model: Model, uv: ArrayLike, lod: ArrayLike, filter: str, address: str, linear: bool = False
) -> Floats:
    """The samples [..., C], without step 7."""
    texels, weights = footprint(model, uv, lod, filter, address)
    return np.asarray(np.sum(weights[..., None] * _values(model, texels, linear), axis=-2))


def sample_backward(
    model: Model,
    uv: ArrayLike,
    lod: ArrayLike,
    gradient: ArrayLike,
    filter: str,
    address: str,
    linear: bool = False,
) -> tuple[Gradients, Floats, Floats]:
    """The gradients of sum(gradient * sample(...)) for the model, uv [..., 2] and lod [...].

    Each sample has its own gradient for lod, even if they all share one lod.
    """
    texels, weights, slopes = _footprint(model, uv, lod, filter, address)
    gradient = np.asarray(gradient, np.float64)
    shape = (*weights.shape[:-1], len(model.ranges))
    if gradient.shape != shape:
        raise ValueError(f"gradient must be {list(shape)}, got {list(gradient.shape)}")
    d_weights = np.einsum("...c,...kc->...k", gradient, _values(model, texels, linear))
    d_position = np.einsum("...k,...kp->...p", d_weights, slopes)

    d_values = weights[..., None] * gradient[..., None, :]
    gradients = []
    for level in range(model.levels):
        here = texels[..., 0] == level
        _, x, y = texels[here].T
        slope = textures.decode_slope(model, level, linear)
        d_image = np.zeros(slope.shape)
        np.add.at(d_image, (y, x), d_values[here])
        gradients.append(textures.backward(model, d_image * slope, level))
    return sum(gradients[1:], gradients[0]), d_position[..., :2], d_position[..., 2]


def _values(model: Model, texels: Indices, linear: bool) -> Floats:
    """The values [..., C] of texels [..., 3] after step 6."""
    values = np.empty((*texels.shape[:-1], len(model.ranges)))
    for level in np.unique(texels[..., 0]).tolist():
        here = texels[..., 0] == level
        _, x, y = texels[here].T
        values[here] = textures.decode(model, np.float64, level, linear)[y, x]
    return values


def _footprint(
    model: Model, uv: ArrayLike, lod: ArrayLike, filter: str, address: str
) -> tuple[Indices, Floats, Floats]:
    """`footprint`, and the derivatives [..., K, 3] of its weights by u, v and lod."""
    if filter not in ("nearest", "bilinear", "trilinear"):
        raise ValueError(f"filter must be nearest, bilinear or trilinear, got {filter!r}")
    if address not in ("wrap", "clamp"):
        raise ValueError(f"address must be wrap or clamp, got {address!r}")
    uv = np.asarray(uv, np.float64)
    if uv.shape[-1:] != (2,):
        raise ValueError(f"uv must be [..., 2], got {list(uv.shape)}")
    lod = np.broadcast_to(np.asarray(lod, np.float64), uv.shape[:-1])

    last = model.levels - 1
    used_lod = np.clip(np.where(np.isnan(lod), 0.0, lod), 0, last)
    used_uv = np.where(np.isfinite(uv), uv, 0.0)
    if address == "clamp":
        used_uv = np.clip(used_uv, 0, 1)
    unchanged = np.concatenate([used_uv == uv, (used_lod == lod)[..., None]], axis=-1)
    if address == "wrap":
        used_uv = used_uv - np.floor(used_uv)

    sizes = np.array([textures.level_size(model.size, level) for level in range(model.levels)])
    texels, weights, slopes = [], [], []
    for level, share, d_share in _levels(used_lod, last, filter):
        size = sizes[level]
        for xy, factors, d_factors in _texels(used_uv, size, filter):
            xy = xy % size if address == "wrap" else np.clip(xy, 0, size - 1)
            across, down = factors[..., 0], factors[..., 1]
            d_u, d_v = d_factors[..., 0] * down, across * d_factors[..., 1]
            texels.append(np.stack([level, xy[..., 0], xy[..., 1]], axis=-1))
            weights.append(share * across * down)
            slopes.append(np.stack([share * d_u, share * d_v, d_share * across * down], axis=-1))
    return (
        np.stack(texels, axis=-2),
        np.stack(weights, axis=-1),
        np.stack(slopes, axis=-2) * unchanged[..., None, :],
    )


def _levels(lod: Floats, last: int, filter: str) -> list[tuple[Indices, Floats, Floats]]:
    """Each level [...] that is read, its weight, and that weight's derivative by lod."""
    if filter != "trilinear":
        return [(np.floor(lod + 0.5).astype(np.intp), np.ones_like(lod), np.zeros_like(lod))]
    level = np.floor(lod).astype(np.intp)
    fraction = lod - level
    slope = np.where(level < last, 1.0, 0.0)
    return [(level, 1 - fraction, -slope), (np.minimum(level + 1, last), fraction, slope)]


def _texels(uv: Floats, size: Indices, filter: str) -> list[tuple[Indices, Floats, Floats]]:
    """Each texel [..., 2] read on a level, its weight along each axis, and their derivatives."""
    if filter == "nearest":
        return [(np.floor(uv * size).astype(np.intp), np.ones_like(uv), np.zeros_like(uv))]
    position = uv * size - 0.5
    first = np.floor(position).astype(np.intp)
    fraction = position - first
    return [
        (first + corner, np.where(corner, fraction, 1 - fraction), np.where(corner, 1, -1.0) * size)
        for corner in CORNERS
    ]
