"""Thumbnails of what goes into the upscaler."""

from collections.abc import Iterator

import numpy as np

from lightkiln import previews
from lightkiln.pixels import from_fp8
from lightkiln.previews import Thumbnail
from lightkiln.tensors import Tensor
from lightkiln.upscaler.display import tone_map


def frame_thumbnails(
    color: Tensor, depth: Tensor, motion: Tensor, truth: Tensor, exposure: float | None
) -> Iterator[Thumbnail]:
    """Without an `exposure`, colours are ready for display."""
    for caption, plane in (("color", color), ("truth", truth)):
        picture = previews.sampled(plane[..., :3])
        yield caption, picture if exposure is None else tone_map(picture, exposure)
    depths = previews.sampled(depth)
    yield previews.depth_thumbnail(depths, depths > 0)
    yield previews.motion_thumbnail("motion", motion)


def embedding_thumbnails(tokens: Tensor, candidates: Tensor) -> Iterator[Thumbnail]:
    """`tokens` are e4m3 codes, or their values."""
    tokens, candidates = previews.sliceable(tokens), previews.sliceable(candidates)
    if tokens is not None:
        values = previews.sampled((tokens[0] if len(tokens.shape) == 4 else tokens)[..., :3])
        if "uint8" in str(tokens.dtype):
            values = from_fp8(np.rint(255 * values).astype(np.uint8, order="C"), np.float32)
        yield previews.fitted("tokens [0:3]", values)
    if candidates is not None:
        yield previews.motion_thumbnail("nearest motion", candidates[0])
