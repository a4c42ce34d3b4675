"""Texels made ready for training: on the device, in range, with mips and through the HDR curve."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native
from lightkiln.tensors import Stream, Tensor, device_of, empty, numpy_dtype, to_numpy, upload
from lightkiln.textures.layout import level_count, level_size
from lightkiln.textures.material import HALF_MAX, LIGHT_MAPS, SuppliedMip
from lightkiln.textures.mipmaps import levels_below
from lightkiln.textures.model import Labels, channel_bits

_HDR_CONTRAST = 8  # peak over typical value, past which any float map counts as HDR


@dataclass(frozen=True)
class Source:
    texels: Tensor  # [H, W, C], on `device`
    mips: Tensor  # [texels of levels 1 and on, C], or None
    ranges: NDArray[np.float32]  # [C, 4]
    hdr: tuple[int, ...]  # the channels that hold curved values
    device: int
    stream: Stream

    def planes(self, channel: int) -> Iterator[NDArray[Any]]:
        """One channel of each level, on the host."""
        top = to_numpy(self.texels)[..., channel]
        yield top
        if self.mips is not None:
            size, rest = (top.shape[1], top.shape[0]), self.mips.numpy()[:, channel]
            for level in range(1, level_count(size)):
                width, height = level_size(size, level)
                yield rest[: width * height].reshape(height, width)
                rest = rest[width * height :]


class _Summary(NamedTuple):
    """Of each channel."""

    low: NDArray[np.float64]
    high: NDArray[np.float64]
    mean: NDArray[np.float64]
    mean_square: NDArray[np.float64]

    def fits_float16(self) -> bool:
        peak = max(-self.low.min(), self.high.max())
        return bool(np.isfinite(self.mean_square).all() and peak <= HALF_MAX)


def prepare(
    texels: Tensor,
    labels: Labels,
    mips: Sequence[SuppliedMip] | None,
    hdr: bool | None,
    device: int,
    stream: Stream,
) -> Source:
    """`mips` is None for level 0 alone. The caller's texels are never written."""
    given, dtype, home = texels, numpy_dtype(texels.dtype), device_of(texels, "material")
    summaries = [_summarize(texels, home, stream if home == device else None)]
    if home != device:
        texels = upload(
            texels if isinstance(texels, np.ndarray) else np.from_dlpack(texels), device
        )
    levels = [texels]
    if mips is not None:
        levels += levels_below(texels, labels.srgb_channels, mips, stream)
        summaries += [_summarize(level, device, stream) for level in levels[1:]]

    def rewrite(number: int, curved: Sequence[int] = (), count: Tensor = None) -> None:
        level = levels[number]
        out = empty(level.shape, dtype, device, stream) if level is given else level
        _native.texture_prepare((level, out, count), stream, (channel_bits(curved), 0), False, 0)
        levels[number], summaries[number] = out, _summarize(out, device, stream)

    if unfit := [number for number, each in enumerate(summaries) if not each.fits_float16()]:
        count = upload(np.zeros(1, np.int64), device)
        for number in unfit:
            rewrite(number, count=count)
        warnings.warn(
            f"compress: clamped {count.numpy()[0]:,} values that were beyond float16's ±65504 or "
            "not finite; NaN became 0",
            stacklevel=3,
        )
    if (mask := labels.alpha_channel) is not None:
        low, high = summaries[0].low[mask], summaries[0].high[mask]
        if low < 0 or high > 1:
            message = f"the mask runs from {low:g} to {high:g}, and decodes clamped to [0, 1]"
            warnings.warn(f"compress: {message}", stacklevel=3)
    curved = _hdr_channels(summaries[0], labels, hdr, dtype)
    for number in range(len(levels) if curved else 0):
        rewrite(number, curved)
    ranges = _ranges(summaries, labels.alpha_channel)
    return Source(levels[0], _pack(levels[1:], device, stream), ranges, curved, device, stream)


def _summarize(texels: Tensor, device: int, stream: Stream) -> _Summary:
    height, width, channels = map(int, texels.shape)
    bands = empty((_native.STATISTICS_BANDS, channels, 4), np.dtype(np.float64), device, stream)
    _native.texture_statistics((texels, bands), stream)
    lows, highs, sums, squares = np.moveaxis(bands.numpy(), 2, 0)
    with np.errstate(invalid="ignore"):  # infinities of both signs
        means = (sums.sum(axis=0) / (width * height), squares.sum(axis=0) / (width * height))
    return _Summary(lows.min(axis=0), highs.max(axis=0), *means)


def _hdr_channels(
    summary: _Summary, labels: Labels, wanted: bool | None, dtype: np.dtype[Any]
) -> tuple[int, ...]:
    if wanted not in (None, False, True):
        raise TypeError(f"compress: hdr must be True, False or None, got {wanted!r}")
    if wanted and dtype.kind != "f":
        raise ValueError(f"compress: hdr needs float texels, got {dtype}")
    peak = np.maximum(-summary.low, summary.high)
    typical = np.where(summary.low >= 0, summary.mean, np.sqrt(summary.mean_square))
    chosen: list[int] = []
    for entry in labels.maps:
        span = [
            c for c in range(entry.first, entry.first + entry.count) if c != labels.alpha_channel
        ]
        lit = entry.name in LIGHT_MAPS
        found = any(peak[c] > 1 and (lit or peak[c] > _HDR_CONTRAST * typical[c]) for c in span)
        if not entry.srgb and (found if wanted is None else wanted):
            # A constant would not come back through the curve exactly.
            chosen += [c for c in span if summary.low[c] < summary.high[c]]
    return tuple(sorted(chosen))


def _ranges(summaries: Sequence[_Summary], mask_channel: int | None) -> NDArray[np.float32]:
    """Scale, bias, low and high that give level 0's channels zero mean and about unit spread."""
    low = np.min([each.low for each in summaries], axis=0)
    high = np.max([each.high for each in summaries], axis=0)
    _, _, mean, mean_square = summaries[0]
    spread = np.sqrt(np.maximum(mean_square - mean**2, 0))
    # Rare outliers must stay within the network's reach. A constant channel gets scale 0.
    scale = np.clip(spread, (high - low) / 16, high - low)
    ranges = np.stack([scale, mean, low, high], axis=1).astype(np.float32)
    if mask_channel is not None:
        ranges[mask_channel, 2:] = ranges[mask_channel, 2:].clip(0, 1)
    return ranges


def _pack(levels: Sequence[Tensor], device: int, stream: Stream) -> Tensor:
    if not levels:
        return None
    starts = np.cumsum([0, *(level.shape[0] * level.shape[1] for level in levels)]).tolist()
    packed = empty((starts[-1], levels[0].shape[2]), levels[0].dtype, device, stream)
    for level, start in zip(levels, starts[:-1], strict=True):
        _native.texture_prepare((level, packed, None), stream, (0, 0), False, start)
    return packed
