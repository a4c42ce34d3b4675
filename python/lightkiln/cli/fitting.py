"""What the `fit` commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lightkiln.cli.common import print_json
from lightkiln.files import check_writable
from lightkiln.textures.naming import IMAGE_SUFFIXES

ScenePath = Annotated[Path, typer.Argument(help="A scene in the Blender layout.")]
Background = Annotated[
    str, typer.Option(metavar="R,G,B", help="Behind transparent pixels, from 0 to 1.")
]


def print_summary(summary: dict[str, Any], line: str, as_json: bool) -> None:
    """As JSON, or else as `line` with the summary's values in its fields."""
    if as_json:
        print_json(summary)
    else:
        print(line.format_map(summary))


def check_output(output: Path, own_suffix: str) -> None:
    """Require a place to save to that cannot be one of a scene's files."""
    check_writable(output)
    if output.exists() and (suffix := output.suffix.lower()) in (*IMAGE_SUFFIXES, ".json"):
        victim = "a JSON file" if suffix == ".json" else "an image"
        raise ValueError(
            f"cannot write {output}: it would replace {victim}; choose a {own_suffix} name"
        )
