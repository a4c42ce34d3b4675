"""A run's record as one HTML page that loads nothing else."""

import json
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

from numpy.typing import NDArray

from lightkiln.demo import folder, theme
from lightkiln.demo.pictures import before_and_after, data_uri, heat, middle
from lightkiln.demo.record import Record

_ERROR_SPAN = 32  # the 8-bit levels of error that show as white
_CROP = 0.4  # of a frame's height


def page(record: Record, film: Sequence[tuple[str, str]], summary: dict[str, Any]) -> str:
    """`film` has the addresses of each frame as rendered and as upscaled."""
    sections = (_textures, _spheres, _voxels, _upscaler, _pixels, _times)
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="data:,">',
        f"<title>lightkiln demo</title>\n<style>{theme.STYLE}</style>",
        *_opening(record, film, summary),
        *("<section>" + "\n".join(each(record, summary)) + "</section>" for each in sections),
        f"<script>{{\nconst frames = {json.dumps(film)};{theme.SCRIPT}}}</script>",
    ]
    return "\n".join(parts) + "\n"


def duration(seconds: float) -> str:
    value, unit = (seconds, "s") if seconds >= 1 else (1000 * seconds, "ms")
    return f"{value:.{(value < 100) + (value < 10)}f} {unit}"


def _opening(
    record: Record, film: Sequence[tuple[str, str]], summary: dict[str, Any]
) -> Iterator[str]:
    shown, flight = record.pictures, summary["upscaler"]
    halves = before_and_after(shown["small"], shown["upscaled"])
    small, large = _sides(flight["render_size"]), _sides(flight["output_size"])
    yield f"""<h1>light<span>kiln</span></h1>
<p>Five families of kernels, one scene. Every picture and figure here was made in this run, which
took <b>{duration(summary["seconds"])}</b> on <b>{escape(summary["hardware"])}</b>.</p>
<div id="film"><img id="large" alt="The upscaled flight" src="{film[0][1]}">
<img id="small" class="blocky" alt="The flight as rendered" src="{film[0][0]}"><i></i>
<span style="left: 0.7rem">rendered at {small}</span>
<span style="right: 0.7rem">upscaled to {large}</span></div>
<div id="controls"><button id="play">Play</button>
<input id="seek" type="range" aria-label="Frame" max="{len(film) - 1}" value="0"></div>"""
    yield _row(
        _figure(shown["decoded"][..., :3], "Textures", "compress a material"),
        _figure(shown["spheres"], "Spheres", "colour a cloud with it"),
        _figure(shown["depth"], "Voxels", "fit a grid to its views"),
        _figure(middle(halves, 0.6), "Upscaler", "fly through, and upscale"),
        _figure(middle(shown["rgb9e5"][..., :3]), "Pixels", "pack the frames"),
    )


def _textures(record: Record, summary: dict[str, Any]) -> Iterator[str]:
    result = summary["textures"]
    source, decoded = record.pictures["texels"], record.pictures["decoded"]
    yield f"""<h2><span>1</span> Compress a material</h2>
<p>Glazed tiles of {_sides(result["size"])} texels, with colour, normal, occlusion, roughness and
height. All {result["channels"]} channels and their mips become latents and a small network, in
{_link(folder.TEXTURE)}.</p>"""
    yield _figures(
        (f"{result['psnr']:.1f} dB", "over all channels"),
        (_bytes(result["bytes"]), f"from {_bytes(result['source_bytes'])} without mips"),
        (_time(record, "compress"), "to compress"),
    )
    error = abs(decoded.astype(int) - source).max(axis=2)
    yield _row(
        _figure(source[..., :3], "Source", "its colour"),
        _figure(decoded[..., :3], "Decoded", "its colour"),
        _figure(decoded[..., 3:6], "Decoded", "its normals"),
        _figure(heat(error / _ERROR_SPAN), "Error", f"worst channel; white is {_ERROR_SPAN}/255"),
    )


def _spheres(record: Record, summary: dict[str, Any]) -> Iterator[str]:
    result, shown = summary["spheres"], record.pictures
    yield f"""<h2><span>2</span> Tile a kiln of spheres</h2>
<p>Each sphere samples the compressed texture, and is lit once by sun, sky and fire. The cloud,
{_link(folder.CLOUD)}, is then rendered from all around.</p>"""
    yield _figures(
        (f"{result['count']:,}", "spheres"),
        (_time(record, "sample"), "to sample the texture for all"),
        (_time(record, "render a view"), f"for a view of {_sides(result['view_size'])}"),
    )
    yield _row(
        _figure(shown["spheres"], "The cloud"),
        _figure(shown["beads"], "Up close", "with the spheres drawn smaller"),
        _figure(shown["views"], "Posed views", f"nine of the {result['views']}"),
    )


def _voxels(record: Record, summary: dict[str, Any]) -> Iterator[str]:
    result, shown = summary["voxels"], record.pictures
    yield f"""<h2><span>3</span> Fit a voxel grid</h2>
<p>From {result["training_views"]} of those views and their cameras, with no sight of the spheres,
comes a sparse grid of {_sides(result["shape"])}: {_link(folder.GRID)}.</p>"""
    yield _figures(
        (f"{result['psnr']:.1f} dB", f"on {result['test_views']} held-out views"),
        (f"{result['occupied']:,}", f"voxels, in {_bytes(result['bytes'])}"),
        (_time(record, "fit"), "to fit"),
    )
    yield _row(
        _figure(shown["held out"], "A held-out view", "of the spheres"),
        _figure(shown["fitted"], "The grid", "through the same camera"),
        _figure(shown["depth"], "Its depth", "the nearer, the brighter"),
    )


def _upscaler(record: Record, summary: dict[str, Any]) -> Iterator[str]:
    result, shown = summary["upscaler"], record.pictures
    yield f"""<h2><span>4</span> Fly through it, and upscale</h2>
<p>The film's {result["frames"]} frames are rendered at {_sides(result["render_size"])}, each
shifted by a part of a pixel. With depth and motion, the upscaler gathers them into
{_sides(result["output_size"])}. The score is that of {result["scored_frames"]} frames, against the
grid rendered at that size.</p>"""
    yield _figures(
        (f"{result['psnr']:.1f} dB", f"where bilinear has {result['bilinear_psnr']:.1f}"),
        (_time(record, "render a small frame"), "to render a small frame"),
        (_time(record, "upscale it"), "to upscale it"),
    )
    yield _row(
        _figure(shown["small"], "Colour", "jittered", blocky=True),
        _figure(shown["small depth"], "Depth", "the nearer, the brighter", blocky=True),
        _figure(
            shown["motion"], "Motion", "the hue is its direction; the sky is dimmed", blocky=True
        ),
    )
    titles = {"small": "Rendered", "stretched": "Bilinear", "upscaled": "Upscaled"}
    yield _row(
        *(
            _figure(middle(shown[name], _CROP), title, blocky=name == "small")
            for name, title in (titles | {"full": "Rendered at full size"}).items()
        )
    )


def _pixels(record: Record, summary: dict[str, Any]) -> Iterator[str]:
    yield """<h2><span>5</span> Pack the frames</h2>
<p>The film is packed as rgba8, ready for a swap chain. Here is one frame in four formats of
graphics APIs. Each picture shows a pixel's first three bytes as red, green and blue, and each PSNR
is that of the colour once unpacked.</p>"""
    yield _figures((_time(record, "pack it as rgba8"), "to pack a frame"))
    yield _row(
        *(
            _figure(
                middle(record.pictures[name][..., :3]),
                name,
                f"{_bytes(result['bytes'])}, {result['psnr']:.1f} dB",
            )
            for name, result in summary["pixels"].items()
        )
    )


def _times(record: Record, summary: dict[str, Any]) -> Iterator[str]:
    total, timings = summary["seconds"], record.timings()
    yield """<h2>Where the time went</h2>
<p>These are wall times, from an idle device until it is idle again, first calls included. The
rest is chiefly the host's: making and lighting the scene, copies, files, scores and JPEGs.</p>
<div class="table"><table><tr><th>family<th>step<th>calls<th>median<th>in all<th>"""
    rows = [
        ((each.family, each.step, str(each.calls), duration(each.median_seconds)), each.seconds)
        for each in timings
    ]
    rows.append((("", "the rest", "", ""), total - sum(each.seconds for each in timings)))
    longest = max(seconds for _, seconds in rows)
    for cells, seconds in rows:
        bar = f'<div class="bar" style="width: {seconds / longest:.1%}"></div>'
        yield "<tr>" + "".join(f"<td>{cell}" for cell in (*cells, duration(seconds), bar))
    yield "</table></div>"


def _time(record: Record, step: str) -> str:
    return duration(next(each.median_seconds for each in record.timings() if each.step == step))


def _sides(size: Iterable[int]) -> str:
    return "×".join(map(str, size))


def _bytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def _link(name: str) -> str:
    return f'<a href="{name}">{name}</a>'


def _figures(*figures: tuple[str, str]) -> str:
    cells = (f"<div><dt>{value}</dt><dd>{meaning}</dd></div>" for value, meaning in figures)
    return f"<dl>{''.join(cells)}</dl>"


def _row(*figures: str) -> str:
    return f'<div class="row">{"".join(figures)}</div>'


def _figure(picture: NDArray[Any], title: str, note: str = "", *, blocky: bool = False) -> str:
    style = ' class="blocky"' * blocky
    return (
        f'<figure><img{style} alt="{title}" src="{data_uri(picture)}">'
        f"<figcaption><b>{title}</b>{note}</figcaption></figure>"
    )
