"""What the commands that train share."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from lightkiln.cli.common import load_quietly, print_json
from lightkiln.container import Format
from lightkiln.files import check_writable
from lightkiln.layouts import load_scene
from lightkiln.scene import Scene

ScenePath = Annotated[
    Path,
    typer.Argument(
        help="A folder of photos, or a Blender, instant-ngp, nerfstudio, COLMAP, NSVF or LLFF set."
    ),
]
Downscale = Annotated[
    float | None, typer.Option(min=1, metavar="N", help="Make the scene's images N times smaller.")
]
TestEvery = Annotated[
    int | None,
    typer.Option(
        min=0, metavar="N", help="Hold out every Nth image; 0 for none. By default as the layout."
    ),
]
Background = Annotated[
    str, typer.Option(metavar="R,G,B", help="Behind transparent pixels, from 0 to 1.")
]


def read_scene(path: Path, downscale: float | None, test_every: int | None) -> Scene:
    """`load_scene`, with its own defaults for the options that were not given."""
    options: dict[str, Any] = {"downscale": downscale, "test_every": test_every}
    given = {name: value for name, value in options.items() if value is not None}
    return load_quietly(partial(load_scene, **given), path)


def print_summary(summary: dict[str, Any], line: str, as_json: bool) -> None:
    """As JSON, or else as `line` with the summary's values in its fields."""
    if as_json:
        print_json(summary)
    else:
        print(line.format_map(summary))


def check_output(output: Path, *suffixes: str) -> None:
    """Require a place to save to, whose suffix keeps it from being one of the input's files."""
    check_writable(output)
    if output.suffix.lower() not in suffixes:
        raise ValueError(f"cannot write {output}: its name must end in {' or '.join(suffixes)}")


def check_checkpoint(checkpoint: Path, output: Path, resume: bool, kind: Format) -> None:
    check_writable(checkpoint)
    if checkpoint.resolve() == output.resolve():
        raise ValueError(f"--checkpoint must differ from the output, {output}")
    if not checkpoint.exists():
        if resume:
            raise FileNotFoundError(f"cannot resume: there is no {checkpoint}; drop --resume")
    elif not kind.recognises(checkpoint):
        raise FileExistsError(
            f"{checkpoint} exists and is not a checkpoint; remove it, or pass another --checkpoint"
        )
    elif not resume:
        raise FileExistsError(f"{checkpoint} holds an unfinished fit; pass --resume, or remove it")


@contextmanager
def saying_how_to_resume(checkpoint: Path) -> Iterator[None]:
    advice = f"to go on from {checkpoint}, repeat the command with --resume"
    try:
        yield
    except KeyboardInterrupt:
        line = advice if checkpoint.exists() else "there is no checkpoint to resume from"
        print(f"interrupted: {line}", file=sys.stderr)
        raise typer.Exit(128 + signal.SIGINT) from None
    except MemoryError as error:
        if not checkpoint.exists():
            raise
        raise MemoryError(f"{str(error) or 'out of memory'}; {advice}") from error
