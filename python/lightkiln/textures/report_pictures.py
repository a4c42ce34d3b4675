"""The pictures of a report, as PNG files in memory. Matplotlib is imported when one is drawn."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.textures import tones
from lightkiln.textures.tones import Picture

OVERVIEW_SIDE, CROP_SIDE = 384, 192
PLOT_WIDTH = 720  # CSS pixels
_ERROR_COLORS = "inferno"


@dataclass(frozen=True)
class Views:
    """The source, the decoded texels and their error, each whole and around the worst texel."""

    whole: tuple[bytes, bytes, bytes]
    crop: tuple[bytes, bytes, bytes]
    shrink: int  # texels on a side of one pixel of `whole`
    worst: tuple[int, int]  # (x, y)
    largest_error: float  # the top of the error's colour scale
    tone_mapped: bool


def views(source: Picture, decoded: Picture, *, hdr: bool, linear_color: bool) -> Views:
    """Of [H, W, 1 to 3]. With `hdr` the error is that of x / (1 + |x|)."""
    height, width, _ = source.shape
    tone_mapped = not tones.is_within(source)
    signed = not tones.is_within(source, np.inf)

    def shown(picture: Picture) -> Picture:
        values = tones.fractions(picture)
        if tone_mapped:
            values = tones.squashed(values)
        if linear_color:
            return tones.to_srgb(values)
        return (values + 1) / 2 if signed else values

    def error(region: Any) -> NDArray[np.float32]:
        a, b = tones.fractions(source[region]), tones.fractions(decoded[region])
        return np.asarray(abs(tones.squashed(a) - tones.squashed(b) if hdr else a - b).max(axis=2))

    # A band at a time, so that no float copy of a large texture is ever made.
    shrink = -(-max(width, height) // OVERVIEW_SIDE)
    starts = np.arange(0, width, shrink)
    widths = np.diff(starts, append=width)[:, None]
    bands = [slice(top, top + shrink) for top in range(0, height, shrink)]
    means = [
        np.stack([np.add.reduceat(shown(x[band]).mean(axis=0), starts) / widths for band in bands])
        for x in (source, decoded)
    ]
    peaks = np.stack([np.maximum.reduceat(error(band).max(axis=0), starts) for band in bands])

    band = bands[int(peaks.max(axis=1).argmax())]
    row, x = divmod(int(error(band).argmax()), width)
    y, largest = band.start + row, float(peaks.max())
    crop = tuple(
        slice(start := max(0, min(at - CROP_SIDE // 2, side - CROP_SIDE)), start + CROP_SIDE)
        for at, side in ((y, height), (x, width))
    )
    return Views(
        whole=(_png(means[0]), _png(means[1]), _heat(peaks, largest)),
        crop=(_png(shown(source[crop])), _png(shown(decoded[crop])), _heat(error(crop), largest)),
        shrink=shrink,
        worst=(x, y),
        largest_error=largest,
        tone_mapped=tone_mapped,
    )


def error_scale() -> bytes:
    return _heat(np.tile(np.linspace(0, 1, 128), (10, 1)), 1)


def rate_plot(figures: dict[str, Any]) -> bytes:
    """Of what `write_report` returns. It holds no name from a file."""
    from matplotlib.figure import Figure

    figure = Figure((PLOT_WIDTH / 100, 4), dpi=200, layout="constrained")
    axes = figure.add_subplot()
    blocks = figures["blocks"]
    series = [
        ("lightkiln, fresh runs", figures["curve"], "o-", "#2a6fbb", 5),
        ("this texture", [figures], "*", "#d1342f", 14),
    ]
    if blocks and blocks["BC1"] == blocks["BC7"]:  # no map has three channels within [0, 1]
        series.append(("block compression", [blocks["BC7"]], "D", "#222222", 7))
    elif blocks:
        series.append(("BC1", [blocks["BC1"]], "s", "#777777", 7))
        series.append(("BC7", [blocks["BC7"]], "D", "#222222", 7))
    for label, points, style, color, size in series:
        finite = [(x["file_bits_per_texel"], x["psnr"]) for x in points if x["psnr"] is not None]
        if points:
            label += "" if finite else " (exact, so off the scale)"
            rates, psnrs = np.reshape(sorted(finite), (-1, 2)).T
            axes.plot(rates, psnrs, style, color=color, markersize=size, label=label)
    axes.margins(0.08)
    axes.set_xlim(0, 1.04 * axes.get_xlim()[1])
    axes.set(xlabel="bits a texel, whole file", ylabel="PSNR, dB")
    axes.grid(alpha=0.3)
    axes.legend()
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi="figure", metadata={"Software": None})
    return file.getvalue()


def _heat(error: NDArray[Any], largest: float) -> bytes:
    from matplotlib import colormaps

    return _png(colormaps[_ERROR_COLORS](error / (largest or 1))[..., :3])


def _png(picture: Picture) -> bytes:
    """One channel is grey, and two are red and green."""
    from matplotlib.image import imsave

    rgb = np.zeros((*picture.shape[:2], 3), np.uint8)
    rgb[..., : 2 if picture.shape[2] == 2 else 3] = tones.quantized(picture, np.uint8)
    file = io.BytesIO()
    imsave(file, rgb, format="png", origin="upper", metadata={"Software": ""})
    return file.getvalue()
