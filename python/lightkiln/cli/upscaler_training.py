"""`lightkiln upscaler train`"""

import shlex
import sys
import time
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from lightkiln.cli.common import AsJson, Device, load_quietly, resolve
from lightkiln.cli.fitting import (
    check_checkpoint,
    check_output,
    print_summary,
    saying_how_to_resume,
)
from lightkiln.ranks import launched, local_device, may_restart
from lightkiln.upscaler import Recipe, load_sequence, load_weights

_SHIPPED = "shipped"


def train(
    output: Annotated[Path, typer.Option("--output", "-o", help="The .lku file to write.")],
    folders: Annotated[
        list[Path] | None,
        typer.Argument(help="Sequences with truth/. Without any, scenes are generated."),
    ] = None,
    materials: Annotated[
        list[Path] | None,
        typer.Option("--material", help="Images to texture generated scenes with; repeatable."),
    ] = None,
    start: Annotated[
        str | None, typer.Option(metavar=f"FILE|{_SHIPPED}", help="Weights to refine.")
    ] = None,
    steps: Annotated[int, typer.Option(help="Updates of the weights.")] = Recipe.steps,
    rate: Annotated[float, typer.Option(help="The highest learning rate.")] = Recipe.rate,
    size: Annotated[int, typer.Option(help="The side of a step, in output pixels.")] = Recipe.size,
    unroll: Annotated[int, typer.Option(help="The frames of a step.")] = Recipe.unroll,
    clips: Annotated[int, typer.Option(help="How many sequences to generate.")] = Recipe.clips,
    seed: Annotated[int, typer.Option(help="Of weights, scenes and their order.")] = Recipe.seed,
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            help=f"Saved every {Recipe.round_steps} steps. By default the output's name "
            "+ .checkpoint."
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint, with the same options.")
    ] = False,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Train the upscaler's weights, with PyTorch. Under torchrun, all ranks train them together."""
    if find_spec("torch") is None:
        raise ModuleNotFoundError("training needs PyTorch: pip install 'lightkiln[torch]'")
    from lightkiln.torch import upscaling

    folders, materials = folders or [], materials or []
    recipe = Recipe(steps=steps, rate=rate, size=size, unroll=unroll, clips=clips, seed=seed)
    checkpoint = checkpoint or output.parent / f"{output.name}.checkpoint"
    with launched() as ranks, saying_how_to_resume(checkpoint):
        with ranks.together():
            device = local_device(device) if ranks.group else resolve(device)
            if ranks.leads:
                check_output(output, ".lku")
                if may_restart():  # with the very same arguments
                    resume = checkpoint.exists()
                check_checkpoint(checkpoint, output, resume, upscaling.checkpoint.FORMAT)
                if resume:
                    print(f"going on from {checkpoint}", file=sys.stderr)
            first = None if start is None else load_weights(None if start == _SHIPPED else start)
            began = time.perf_counter()
            sequences = [load_quietly(load_sequence, folder) for folder in folders]
        weights = upscaling.train(
            sequences or None,
            recipe=recipe,
            materials=materials,
            start=first,
            checkpoint=checkpoint,
            resume=resume,
            device=device,
            progress=True,
        )
        with ranks.together():
            if ranks.leads:
                origin = _origin(folders, materials, start, recipe, ranks.size)
                replace(weights, origin=origin).save(output)
    if not ranks.leads:
        return
    checkpoint.unlink()
    summary = {
        "file": str(output),
        "device": device,
        "ranks": ranks.size,
        "steps": steps,
        "bytes": output.stat().st_size,
        "seconds": time.perf_counter() - began,
    }
    line = "{file}: {steps:,} steps, {bytes:,} bytes, in {seconds:.1f} s on "
    print_summary(summary, line + ("{device}" if ranks.size == 1 else "{ranks} ranks"), as_json)


def _origin(
    folders: list[Path], materials: list[Path], start: str | None, recipe: Recipe, ranks: int
) -> str:
    """The command, with names but not their folders, as weights get passed around."""
    words = [folder.resolve().name for folder in folders]
    words += [f"--material={path.resolve().name}" for path in materials]
    words += [] if start is None else [f"--start={Path(start).name}"]
    settings = asdict(recipe)
    words += [f"--{name}={settings[name]}" for name in ("steps", "rate", "size", "unroll")]
    words += [f"--clips={recipe.clips}"] * (not folders) + [f"--seed={recipe.seed}"]
    return f"lightkiln upscaler train {shlex.join(words)}" + f"  # on {ranks} ranks" * (ranks > 1)
