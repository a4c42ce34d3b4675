"""A compressed texture's quality, as one HTML page."""

import base64
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.util import find_spec
from typing import Any

import numpy as np

from lightkiln.files import check_writable, replacing
from lightkiln.progress import Reporter
from lightkiln.tensors import to_numpy
from lightkiln.textures import report_pictures, tones
from lightkiln.textures.block_choice import has_alpha
from lightkiln.textures.block_rates import block_quality
from lightkiln.textures.compression import compress
from lightkiln.textures.material import Map, Material
from lightkiln.textures.rates import check_rate
from lightkiln.textures.texture import Comparison, Texture
from lightkiln.textures.tones import Picture

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Texture report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; margin: 2em; }
h2 { margin: 1.6em 0 0.4em; overflow-wrap: anywhere; }
p { max-width: 60em; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.2em 1.2em 0.2em 0; text-align: right; border-bottom: 1px solid #ddd; }
th:first-child, td:first-child { text-align: left; }
.views th, .views td { padding: 0 8px 4px 0; text-align: left; border: 0; }
.views img { display: block; image-rendering: pixelated; }
</style>
<h1>Texture report</h1>"""


def write_report(
    texture: Texture,
    material: Material,
    path: str | os.PathLike[str],
    *,
    rates: Sequence[float] = (1.25, 2.5, 5.0, 10.0),
    steps: int | None = None,
    ignore_masked: bool = False,
    progress: Reporter | bool | None = None,
) -> dict[str, Any]:
    """Write one self-contained HTML file that judges `texture` against its source.

    rates: bits of latents a texel for the plot's curve. Each is a fresh run of `compress` on the
        texture's device, which takes `steps` and `progress`.
    ignore_masked: as in `compress`, for all but the figures of block compression.

    Returns the page's figures, ready for JSON: the PSNR of an exact result is None. Needs the
    `report` extra. That, the material's shape, the rates and the path are checked before any run.
    """
    if not isinstance(material, Material):
        raise TypeError(f"write_report: material must be a Material, got {type(material).__name__}")
    if material.texels.shape != texture.shape:
        raise ValueError(
            f"write_report: material must be {list(texture.shape)}, as the texture is, "
            f"got {list(material.texels.shape)}"
        )
    rates = sorted(set(map(float, rates)))
    for rate in rates:
        check_rate(rate)
    check_writable(path)
    if find_spec("matplotlib") is None:
        raise ModuleNotFoundError(
            f"cannot write {path}: it needs Matplotlib; pip install 'lightkiln[report]'",
            name="matplotlib",
        )
    levels, hdr = texture.levels, texture.hdr

    comparisons = list(texture.compare_levels(material, ignore_masked=ignore_masked))
    comparison = comparisons[0]
    figures: dict[str, Any] = {"size": list(texture.size), "channels": list(texture.channels)}
    figures |= _point(texture, comparison)
    figures["levels"] = [
        {"size": list(texture.level_size(level)), **_quality(texture, each)}
        for level, each in enumerate(comparisons)
    ]
    figures["curve"] = []
    for rate in rates:
        run = compress(
            material,
            rate,
            steps,
            mips=levels > 1,
            device=texture.device,
            hdr=None if any(hdr) else False,
            weights=texture.model.weight_format,
            alpha_channel=texture.alpha_channel,
            ignore_masked=ignore_masked,
            progress=progress,
        )
        figures["curve"].append(_point(run, run.compare(material, ignore_masked=ignore_masked)))
    try:
        figures["blocks"] = {x: _block_point(material, x, hdr, levels) for x in ("BC1", "BC7")}
        figures["notes"] = []
    except ValueError as error:
        figures |= {"blocks": {}, "notes": [str(error)]}

    decoded = to_numpy(comparison.image)
    if ignore_masked:
        figures["notes"].append("where the mask is 0, lightkiln's other channels count as exact")
        hidden = material.texels[..., texture.alpha_channel, None] == 0
        others = np.arange(decoded.shape[2]) != texture.alpha_channel
        decoded = np.where(hidden & others, material.texels, decoded)
    parts = [_HEAD, *_summary(figures, any(hdr))]
    for entry in texture.maps:
        source, result = tones.picture_of(material.texels, entry), tones.picture_of(decoded, entry)
        parts.append(f"<h2>{escape(entry.name)}: {_decibels(figures['maps'][entry.name])}</h2>")
        parts += _map_views(entry, source, result, hdr[entry.first : entry.first + entry.count])
    with replacing(path) as temporary:
        temporary.write_text("\n".join(parts) + "\n", "utf-8", "backslashreplace")
    return figures


def _finite(psnr: float) -> float | None:
    return psnr if math.isfinite(psnr) else None


def _quality(texture: Texture, comparison: Comparison) -> dict[str, Any]:
    maps = {entry.name: _finite(comparison.psnr(entry)) for entry in texture.maps}
    return {"psnr": _finite(comparison.psnr()), "maps": maps}


def _point(texture: Texture, comparison: Comparison) -> dict[str, Any]:
    nbytes = texture.nbytes
    return {
        "bytes": nbytes,
        "bits_per_texel": texture.bits_per_texel,
        "file_bits_per_texel": 8 * nbytes / math.prod(texture.size),
    } | _quality(texture, comparison)


def _block_point(
    material: Material, format: str, hdr: Sequence[bool], levels: int
) -> dict[str, Any]:
    quality = block_quality(material, format, hdr=hdr, levels=levels)
    return {
        "file_bits_per_texel": quality.bits_per_texel,
        "psnr": _finite(quality.psnr),
        "maps": {name: _finite(psnr) for name, psnr in quality.map_psnr.items()},
        "formats": quality.map_formats,
    }


def _summary(figures: dict[str, Any], has_hdr: bool) -> Iterator[str]:
    names, levels = list(figures["maps"]), figures["levels"]

    def psnrs(point: dict[str, Any]) -> list[str]:
        by_map = [_decibels(point["maps"][x]) if x in point["maps"] else "" for x in names]
        return [_decibels(point["psnr"]), *by_map]

    yield (
        "<p>{size[0]}×{size[1]} texels, {count}{mips}. The file is {bytes:,} bytes: "
        "{file_bits_per_texel:.2f} bits a texel, {bits_per_texel:g} of them level 0's latents. "
        "PSNR: <b>{quality}</b>.</p>"
    ).format(
        **figures,
        count=f"{len(figures['channels'])} channel{'s' * (len(figures['channels']) > 1)}",
        mips=f", {len(levels)} levels" if len(levels) > 1 else "",
        quality=_decibels(figures["psnr"]),
    )

    yield "<h2>Rate and quality</h2>"
    plot = report_pictures.rate_plot(figures)
    yield _image(plot, "PSNR against bits a texel", f' width="{report_pictures.PLOT_WIDTH}"')
    points = [("this texture", figures)]
    points += [(f"fresh run at {run['bits_per_texel']:g}", run) for run in figures["curve"]]
    blocks = {_block_label(*pair): pair[1] for pair in figures["blocks"].items()}
    yield _table(
        ["", "bits a texel", "all maps", *names],
        (
            [label, f"{point['file_bits_per_texel']:.2f}", *psnrs(point)]
            for label, point in (*points, *blocks.items())
        ),
    )
    remarks = ["PSNR has a peak of 1 and counts every texel of level 0."]
    if has_hdr:
        remarks.append("An HDR value x counts as x / (1 + |x|).")
    if len(levels) > 1:
        remarks.append("Every rate includes the mips.")
    if figures["curve"]:
        remarks.append("Fresh runs may differ from this texture in their steps and options.")
    remarks += [f"{note[0].upper()}{note[1:]}." for note in figures["notes"]]
    yield f"<p>{escape(' '.join(remarks))}</p>"

    if len(levels) > 1:
        yield "<h2>Levels</h2>"
        yield _table(
            ["level", "size", "all maps", *names],
            ([str(n), "{}×{}".format(*x["size"]), *psnrs(x)] for n, x in enumerate(levels)),
        )


def _map_views(entry: Map, source: Picture, decoded: Picture, hdr: Sequence[bool]) -> Iterator[str]:
    # Alpha is shown on its own, as it would hide the colour beneath it.
    spans = [slice(0, -1), slice(-1, None)] if has_alpha(entry) else [slice(None)]
    for is_alpha, span in enumerate(spans):
        is_hdr = any(hdr[span])
        linear_color = tones.is_linear_color(entry, source.dtype) and not is_alpha
        views = report_pictures.views(
            source[..., span], decoded[..., span], hdr=is_hdr, linear_color=linear_color
        )
        largest = f"{views.largest_error:.3g}" + (" on x / (1 + |x|)" if is_hdr else "")
        if source.dtype.kind == "u":
            white = tones.white(source)
            largest = f"{views.largest_error * white:.0f} of {white}"
        scale = _image(report_pictures.error_scale(), "black through red to yellow")
        square = f" in {views.shrink}×{views.shrink} texels" if views.shrink > 1 else ""
        titles = ("source", "decoded", "error")
        whole, crop = (
            "".join(f"<td>{_image(*pair)}" for pair in zip(row, titles, strict=True))
            for row in (views.whole, views.crop)
        )
        yield (
            f"{'<h3>Alpha</h3>' * is_alpha}"
            f"<p>Error: 0 {scale} {largest}. A pixel shows the largest of any channel{square}."
            f"{' The pictures are tone-mapped by x / (1 + |x|).' * views.tone_mapped}</p>\n"
            f'<table class="views"><tr><th>{"<th>".join(titles)}<tr>{whole}\n'
            f'<tr><td colspan="3">At 1:1, around the worst texel, {views.worst}:<tr>{crop}</table>'
        )


def _block_label(format: str, point: dict[str, Any]) -> str:
    """The formats in use, led by the one that names the point."""
    return " + ".join(sorted(set(point["formats"].values()), key=lambda x: (x != format, x)))


def _decibels(psnr: float | None) -> str:
    return "exact" if psnr is None else f"{psnr:.2f} dB"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["".join(f"<th>{escape(cell)}" for cell in header)]
    lines += ["".join(f"<td>{escape(cell)}" for cell in row) for row in rows]
    return "<table><tr>" + "\n<tr>".join(lines) + "</table>"


def _image(png: bytes, text: str, attributes: str = "") -> str:
    data = base64.b64encode(png).decode()
    return f'<img alt="{text}"{attributes} src="data:image/png;base64,{data}">'
