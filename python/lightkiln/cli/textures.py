"""`lightkiln textures compress`, and the group of commands"""

import sys
import time
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from lightkiln import textures
from lightkiln.cli import texture_files
from lightkiln.cli.common import (
    AsJson,
    Device,
    load_quietly,
    parse_integers,
    parse_numbers,
    print_json,
    print_table,
    resolve,
)
from lightkiln.cli.texture_files import MaterialName, Source, check_output, describe
from lightkiln.textures.compression import MAX_PSNR
from lightkiln.textures.model import Labels
from lightkiln.textures.plain_names import plain_name
from lightkiln.textures.quantization import WeightFormat
from lightkiln.textures.rates import MAX_RATE
from lightkiln.textures.weighting import loss_weights

app = typer.Typer(help="Neural texture compression.")

_BITS = 5.0


@app.command()
def compress(
    path: Source,
    output: Annotated[
        str,
        typer.Option(
            "--output",
            "-o",
            help="The .lkt file to write, or a folder/. Several materials each add their name.",
        ),
    ],
    bits: Annotated[
        float | None, typer.Option(help="Bits of latents a texel, 0.625 to 20; by default 5.")
    ] = None,
    psnr: Annotated[
        str | None,
        typer.Option(
            metavar="DB|bc1|bc7",
            help="In place of --bits: the quality to reach, or that of block compression.",
        ),
    ] = None,
    max_bits: Annotated[float | None, typer.Option(help="The most that --psnr may take.")] = None,
    features: Annotated[
        str | None,
        typer.Option(
            metavar="F,G[,2]",
            help="In place of --bits: features of a fine and a coarse node. With 2, the fine "
            "ones have two bits, not four.",
        ),
    ] = None,
    cell: Annotated[int | None, typer.Option(help="Texels between fine nodes, 4 or 2.")] = None,
    mips: Annotated[
        bool | None,
        typer.Option(help="Store every level. By default, if the material supplies any."),
    ] = None,
    hdr: Annotated[
        bool | None,
        typer.Option(help="Fit float maps through the HDR curve. By default, by their values."),
    ] = None,
    material: MaterialName = None,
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
    check_one_rate(bits, psnr, max_bits, features)
    target, named_weights = parse_target(psnr), dict(map(parse_loss_weight, loss_weight or ()))
    fit = partial(
        textures.compress,
        bits_per_texel=_BITS if bits is None else bits,
        steps=steps,
        device=resolve(device),
        max_bits_per_texel=MAX_RATE if max_bits is None else max_bits,
        features=None if features is None else parse_features(features),
        cell=cell,
        hdr=hdr,
        weights=weights,
        ignore_masked=ignore_masked,
        seed=seed,
        progress=True,
    )
    files = _files(path, material, output)

    def run(name: str, file: Path) -> dict[str, Any]:
        source = load_quietly(partial(textures.load_material, name=name), path)
        print(source.describe(), file=sys.stderr if as_json else sys.stdout, flush=True)
        quality = _block_psnr(source, target) if isinstance(target, str) else target
        known = {*source.channels, *(entry.name for entry in source.maps)}
        own = {
            key: value for key, value in named_weights.items() if key in known or len(files) == 1
        }
        if lacking := named_weights.keys() - own:
            warnings.warn(f"{name} has no {', '.join(sorted(lacking))} to weigh", stacklevel=1)
        importance = loss_weights(own, source, Labels.of(source))
        start = time.perf_counter()
        texture = fit(
            source,
            mips=bool(source.mips) if mips is None else mips,
            psnr=quality,
            channel_weights=list(importance),
        )
        seconds = time.perf_counter() - start
        texture.save(file)
        weighted = np.flatnonzero(importance).tolist()
        summary = summarize(texture, source, file, seconds, ignore_masked, weighted)
        if not as_json:
            print_summary(summary)
        return summary | {"target_psnr": quality, "notes": source.notes}

    summaries, failures = {}, []
    for name, file in files.items():
        try:
            summaries[name] = run(name, file)
        except (OSError, ValueError) as error:
            if len(files) == 1:
                raise
            failures.append(f"{name}: {error}")
    if as_json:
        print_json({"materials": summaries} if len(files) > 1 else summaries.popitem()[1])
    if failures:
        raise ValueError(f"{len(failures)} of {len(files)} materials failed; {failures[0]}")


app.command()(texture_files.decompress)
app.command()(texture_files.info)
app.command()(texture_files.report)


def _block_psnr(material: textures.Material, format: str) -> float:
    """As a target. Block compression keeps flat maps exact, and so has no finite PSNR there."""
    return min(textures.block_quality(material, format).psnr, MAX_PSNR)


def _files(path: Path, chosen: str | None, output: str) -> Mapping[str, Path]:
    """Where each material goes."""
    names = list(load_quietly(textures.load_materials, path)) if chosen is None else [chosen]
    place = Path(output)
    if output.endswith("/") or place.is_dir():
        place.mkdir(parents=True, exist_ok=True)
        files = {name: place / f"{plain_name(name)}.lkt" for name in names}
    elif len(names) > 1:
        files = {
            name: place.with_name(f"{place.stem}.{name}{place.suffix or '.lkt'}") for name in names
        }
    else:
        files = {names[0]: place}
    for file in files.values():
        check_output(file, ".lkt")
    return files


def check_one_rate(
    bits: float | None, psnr: str | None, max_bits: float | None, features: str | None
) -> None:
    if sum(option is not None for option in (bits, psnr, features)) > 1:
        raise ValueError("give only one of --bits, --psnr and --features")
    if max_bits is not None and psnr is None:
        raise ValueError("--max-bits needs --psnr")


def parse_target(option: str | None) -> float | str | None:
    if option is None or option.upper() in ("BC1", "BC7"):
        return option
    if len(values := parse_numbers(option)) != 1:
        raise ValueError(f"--psnr must be a number, bc1 or bc7, got {option!r}")
    return values[0]


def parse_loss_weight(option: str) -> tuple[str, float]:
    name, _, weight = option.rpartition("=")
    try:
        return name, float(weight)
    except ValueError:
        raise ValueError(f"--loss-weight must be like normal=2, got {option!r}") from None


def summarize(
    texture: textures.Texture,
    source: textures.Material,
    file: Path,
    seconds: float,
    ignore_masked: bool = False,
    channels: list[int] | None = None,
) -> dict[str, Any]:
    """The overall figures are those of `channels`, by default all."""
    levels = list(texture.compare_levels(source, ignore_masked=ignore_masked))
    return describe(texture, file) | {
        "device": texture.device,
        "seconds": seconds,
        "psnr": levels[0].psnr(channels),
        "level_psnr": [level.psnr(channels) for level in levels],
        "maps": [asdict(entry) | {"psnr": levels[0].psnr(entry)} for entry in texture.maps],
    }


def print_summary(summary: dict[str, Any]) -> None:
    rows = [(entry["name"], entry["psnr"]) for entry in summary["maps"]]
    rows.append(("all", summary["psnr"]))
    rows += [(f"level {level}", psnr) for level, psnr in enumerate(summary["level_psnr"]) if level]
    print_table(("map", "PSNR"), ((name, f"{psnr:.2f} dB") for name, psnr in rows))
    print(
        "{file}: {bytes:,} bytes, {file_bits_per_texel:.2f} bits a texel ({bits_per_texel:g} of "
        "latents), in {seconds:.1f} s on {device}".format_map(summary)
    )


def parse_features(option: str) -> tuple[int, ...]:
    return parse_integers(option, "--features", "14,12,2" if option.count(",") > 1 else "16,16")
