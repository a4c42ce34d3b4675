"""`lightkiln textures`"""

import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from lightkiln import textures
from lightkiln.cli.common import AsJson, Device, load_quietly, print_json, print_table, resolve
from lightkiln.files import check_writable
from lightkiln.textures import naming
from lightkiln.textures.quantization import WeightFormat

app = typer.Typer(help="Neural texture compression.")


@app.command()
def compress(
    path: Annotated[Path, typer.Argument(help="A folder of maps, or one image.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .lkt file to write.")],
    bits: Annotated[float, typer.Option(help="Bits of latents a texel, 0.625 to 13.")] = 5.0,
    steps: Annotated[
        int | None, typer.Option(help="By default chosen for the size and device.")
    ] = None,
    weights: Annotated[WeightFormat, typer.Option(help="How the network is stored.")] = "int8",
    loss_weight: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=W", help="Weight of a map or channel in the loss. Repeatable."),
    ] = None,
    ignore_masked: Annotated[
        bool, typer.Option("--ignore-masked", help="Fit nothing but the mask where it is 0.")
    ] = False,
    seed: int = 0,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Compress a material into one file."""
    device, channel_weights = resolve(device), dict(map(_loss_weight, loss_weight or ()))
    check_writable(output)
    if output.exists() and naming.reason_to_skip(output) is None:
        raise ValueError(f"cannot write {output}: it would replace an image; choose a .lkt name")
    material = load_quietly(textures.load_material, path)
    print(material.describe(), file=sys.stderr if as_json else sys.stdout, flush=True)

    start = time.perf_counter()
    texture = textures.compress(
        material,
        bits,
        steps,
        device=device,
        weights=weights,
        channel_weights=channel_weights,
        ignore_masked=ignore_masked,
        seed=seed,
        progress=True,
    )
    seconds = time.perf_counter() - start
    texture.save(output)
    summary = summarize(
        texture, texture.compare(material, ignore_masked=ignore_masked), output, seconds
    )
    if as_json:
        print_json(summary | {"notes": material.notes})
    else:
        print_summary(summary)


@app.command()
def decompress(
    file: Annotated[Path, typer.Argument(help="A .lkt file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write maps to.")],
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Decode a file to one image per map: PNG, or EXR for a float source."""
    texture = textures.load(file, device)
    paths = textures.save_maps(texture.decode().numpy(), texture.maps, output)
    if as_json:
        print_json({"device": texture.device, "size": texture.size, "files": list(map(str, paths))})
    else:
        print(*paths, sep="\n")


def _loss_weight(option: str) -> tuple[str, float]:
    name, _, weight = option.rpartition("=")
    try:
        return name, float(weight)
    except ValueError:
        raise ValueError(f"--loss-weight must be like normal=2, got {option!r}") from None


def summarize(
    texture: textures.Texture, comparison: textures.Comparison, file: Path, seconds: float
) -> dict[str, Any]:
    return {
        "file": str(file),
        "device": texture.device,
        "size": texture.size,
        "channels": texture.channels,
        "bytes": texture.nbytes,
        "bits_per_texel": texture.bits_per_texel,
        "file_bits_per_texel": 8 * texture.nbytes / (texture.size[0] * texture.size[1]),
        "seconds": seconds,
        "psnr": comparison.psnr(),
        "maps": [asdict(entry) | {"psnr": comparison.psnr(entry)} for entry in texture.maps],
    }


def print_summary(summary: dict[str, Any]) -> None:
    rows = [*summary["maps"], {"name": "all", "psnr": summary["psnr"]}]
    print_table(("map", "PSNR"), ((row["name"], f"{row['psnr']:.2f} dB") for row in rows))
    print(
        "{file}: {bytes:,} bytes, {file_bits_per_texel:.2f} bits a texel ({bits_per_texel:g} of "
        "latents), in {seconds:.1f} s on {device}".format_map(summary)
    )
