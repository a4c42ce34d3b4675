"""Finding, before a batch starts, the options for which every item would fail.

Each function takes the single command's options by their names, and the suffix of its output.
"""

from pathlib import Path
from typing import Any

from lightkiln import spheres
from lightkiln.arguments import integer, number
from lightkiln.cli.common import parse_color
from lightkiln.cli.textures import check_one_rate, parse_features, parse_loss_weight, parse_target
from lightkiln.cli.voxels import parse_box, parse_precision
from lightkiln.layouts.loading import check_options
from lightkiln.spheres.fitting import INTEGER_RANGES
from lightkiln.textures import rates
from lightkiln.textures.compression import MAX_PSNR
from lightkiln.textures.recipe import MAX_STEPS

_MOST_SEED = 2**64 - 1


def check_textures(values: dict[str, Any], suffix: str) -> None:
    bits, features, cell = values["bits"], values["features"], values["cell"]
    check_one_rate(bits, values["psnr"], values["max_bits"], features)
    if isinstance(target := parse_target(values["psnr"]), float):
        number(target, "--psnr", 1, MAX_PSNR)
    if target is not None and cell is not None:
        raise ValueError("--psnr chooses the latents, so it takes no --cell")
    for flag, rate in ("--bits", bits), ("--max-bits", values["max_bits"]):
        if rate is not None:
            rates.check_rate(rate, flag)
    features = None if features is None else parse_features(features)
    rates.plan((1, 1), 1, rates.MAX_RATE if bits is None else bits, features, cell)
    for _, weight in map(parse_loss_weight, values["loss_weight"] or ()):
        number(weight, "--loss-weight", 0)
    _check_counts(values, steps=(1, MAX_STEPS), seed=(0, _MOST_SEED))


def check_spheres(values: dict[str, Any], suffix: str) -> None:
    check_options(values["downscale"], values["test_every"])
    parse_color(values["background"])
    _check_counts(values, **INTEGER_RANGES)
    if values["start"] is not None:
        spheres.load(values["start"])


def check_voxels(values: dict[str, Any], suffix: str) -> None:
    check_options(values["downscale"], values["test_every"])
    if values["background"] is not None:
        parse_color(values["background"])
    parse_box(values["center"], values["radius"])
    parse_precision(values["precision"], Path(f"grid{suffix}"))
    _check_counts(values, seed=(0, _MOST_SEED))
    if values["kind"] not in (None, "bounded") and (
        suffix == ".npz" or values["recipe"] == "svox2"
    ):
        raise ValueError(
            f"svox2's recipe and its .npz are for bounded scenes, not --kind {values['kind']}"
        )


def _check_counts(values: dict[str, Any], **ranges: tuple[int, int]) -> None:
    for name, limits in ranges.items():
        if values[name] is not None:
            integer(values[name], f"--{name.replace('_', '-')}", *limits)
