"""`lightkiln textures decompress`, `info` and `report`: the commands that read a .lkt file"""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from lightkiln import textures
from lightkiln.cli.common import (
    AsJson,
    Device,
    load_quietly,
    parse_integers,
    parse_numbers,
    print_json,
    print_table,
)
from lightkiln.files import check_writable
from lightkiln.textures import naming
from lightkiln.textures.export import FileFormat

File = Annotated[Path, typer.Argument(help="A .lkt file.")]
Source = Annotated[
    Path, typer.Argument(help="A folder of maps, an image, a manifest, or a .gltf or .glb file.")
]
MaterialName = Annotated[
    str | None,
    typer.Option("--material", metavar="NAME", help="One of several materials or UDIM tiles."),
]


def decompress(
    file: File,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write maps to.")],
    format: Annotated[
        FileFormat | None,
        typer.Option(case_sensitive=False, help="By default PNG, or EXR for a float source."),
    ] = None,
    bc: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[MAP=]BCn",
            help="Write DDS, with this block format for one map or all. Repeatable.",
        ),
    ] = None,
    level: Annotated[int | None, typer.Option(help="One level, in place of all.")] = None,
    region: Annotated[
        str | None,
        typer.Option(metavar="X,Y,W,H", help="A rectangle of that level, or of level 0."),
    ] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Decode a file to one image per map."""
    texture, formats = textures.load(file, device), _block_formats(bc or [])
    area = None if region is None else parse_integers(region, "--region", "0,0,64,64")
    levels = range(texture.levels) if level is None and area is None else [level or 0]
    top, *mips = (texture.decode(each, region=area).numpy() for each in levels)
    paths = textures.save_maps(
        top,
        texture.maps,
        output,
        mips=mips,
        format=format or ("dds" if bc else None),
        block_formats=formats,
    )
    if as_json:
        print_json(
            {"device": texture.device, "size": top.shape[1::-1], "files": list(map(str, paths))}
        )
    else:
        print(*paths, sep="\n")


def _block_formats(options: list[str]) -> str | dict[str, str] | None:
    by_map = {name: format for name, _, format in (option.rpartition("=") for option in options)}
    if "" in by_map and len(options) > 1:
        raise ValueError("--bc must be one format for all maps, or else each like normal=BC5")
    return by_map.get("", by_map or None)


def info(file: File, device: Device = None, as_json: AsJson = False) -> None:
    """Describe a file without decoding it."""
    facts = describe(textures.load(file, device or "cpu"), file)
    if as_json:
        print_json(facts)
        return
    print(
        "{file}: {bytes:,} bytes, {file_bits_per_texel:.2f} bits a texel\n"
        "{size[0]}x{size[1]} texels of {dtype} in {levels} level{s}\n"
        "latents: {bits_per_texel:g} bits a texel, with a cell of {cell} and "
        "{features[0]}+{features[1]} features{narrow}\n"
        "weights: {weights}".format(
            **facts,
            s="s" * (facts["levels"] > 1),
            narrow=", the fine ones of 2 bits" * (len(facts["features"]) > 2),
        )
    )
    print_table(
        ("map", "channels", "encoding", "source", ""),
        (_map_row(entry, facts) for entry in facts["maps"]),
    )


def _map_row(entry: dict[str, Any], facts: dict[str, Any]) -> list[str]:
    span = range(entry["first"], entry["first"] + entry["count"])
    mask = [f"mask in channel {facts['alpha_channel']}"] * (facts["alpha_channel"] in span)
    cells = (
        entry["name"],
        ",".join(map(str, span)),
        "sRGB" if entry["srgb"] else "HDR" if any(facts["hdr"][c] for c in span) else "linear",
        entry["source"],
        " ".join([entry["bc_format"], *mask]).strip(),
    )
    # They come from the file.
    return [cell if cell.isprintable() else ascii(cell) for cell in cells]


def report(
    file: File,
    source: Source,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML page to write.")],
    rates: Annotated[
        str, typer.Option(help="Bits a texel of the plot's curve, each a fresh run; or none.")
    ] = "1.25,2.5,5,10",
    steps: Annotated[int | None, typer.Option(help="Of each fresh run.")] = None,
    ignore_masked: Annotated[
        bool, typer.Option("--ignore-masked", help="Judge nothing but the mask where it is 0.")
    ] = False,
    material: MaterialName = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Judge a file against its source: PSNR, error images, and a plot beside BC1 and BC7."""
    curve = parse_numbers(rates)
    if not curve and rates.lower() != "none":
        raise ValueError(f"--rates must be like 2.5,5 or none, got {rates!r}")
    texture = textures.load(file, device)
    check_output(output, ".html")
    if output.exists() and output.samefile(file):
        raise ValueError(f"cannot write {output}: it would replace the texture")
    original = load_quietly(partial(textures.load_material, name=material), source)
    figures = textures.write_report(
        texture,
        original,
        output,
        rates=curve,
        steps=steps,
        ignore_masked=ignore_masked,
        progress=True,
    )
    if as_json:
        print_json({"file": str(output), **figures})
    else:
        print(output)


def check_output(path: Path, suffix: str) -> None:
    """Refuse a path that cannot be written, or that may be part of a material."""
    check_writable(path)
    is_image = naming.reason_to_skip(path) is None
    if path.exists() and (is_image or path.suffix.lower() in (".json", ".gltf", ".glb", ".bin")):
        kind = "an image" if is_image else "a material's file"
        raise ValueError(f"cannot write {path}: it would replace {kind}; choose a {suffix} name")


def describe(texture: textures.Texture, file: Path) -> dict[str, Any]:
    size = file.stat().st_size
    return {
        "file": str(file),
        "size": texture.size,
        "levels": texture.levels,
        "dtype": texture.dtype.name,
        "channels": texture.channels,
        "hdr": texture.hdr,
        "alpha_channel": texture.alpha_channel,
        "bytes": size,
        "bits_per_texel": texture.bits_per_texel,
        "file_bits_per_texel": 8 * size / (texture.size[0] * texture.size[1]),
        "cell": texture.model.layout.cell,
        "features": texture.model.features,
        "weights": texture.model.weight_format,
        "maps": [asdict(entry) for entry in texture.maps],
    }
