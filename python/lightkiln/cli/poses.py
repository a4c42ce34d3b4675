"""`lightkiln poses`"""

import os
import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from lightkiln.cli.common import AsJson, load_quietly, print_json
from lightkiln.files import check_writable
from lightkiln.layouts import photos, save_cameras, transforms
from lightkiln.layouts.assembly import assemble
from lightkiln.layouts.capture import listed
from lightkiln.layouts.finder import Finder
from lightkiln.layouts.saving import points_file
from lightkiln.scene import Scene

_DOWNSCALE = 16  # no pixels are saved, so few need be held


def poses(
    folder: Annotated[Path, typer.Argument(help="Photos, or a folder with them in images/.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The .json to write. By default FOLDER/transforms.json."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find where photos were taken, with COLMAP, and save their cameras and points."""
    if not folder.is_dir():
        raise NotADirectoryError(f"cannot load {folder}: no such folder")
    finder = Finder()
    if not (found := photos.find(folder, finder)):
        raise ValueError(f"cannot load {folder}: looked for {photos.LOOKED_FOR}")
    output = output or finder.path(folder, transforms.NAME)
    _check_new(output)
    start = time.perf_counter()
    scene = load_quietly(lambda path: _pose(path, found, finder), folder)
    _check_new(output)  # much time has passed
    save_cameras(scene, output)
    placed = {file.name for file in scene.files if file}
    left = [photo.name for photo in found if photo.name not in placed]
    points = len(scene.points.positions) if scene.points else 0
    seconds = time.perf_counter() - start
    if as_json:
        counts = {"photos": len(found), "placed": len(scene), "left_out": left, "points": points}
        print_json({"output": str(output), **counts, "seconds": seconds})
        return
    if left:
        warnings.warn(f"could not place {listed(left)}", stacklevel=1)
    print(f"{output}: {len(scene)} of {len(found)} photos and {points} points in {seconds:.0f} s")


def _pose(folder: Path, found: list[Path], finder: Finder) -> Scene:
    capture = replace(photos.pose(folder, found, finder), notices=())
    return assemble(folder, capture, _DOWNSCALE, None)


def _check_new(output: Path) -> None:
    for file in (output, points_file(output)):
        if os.path.lexists(file):
            raise FileExistsError(f"cannot write {file}: it exists; remove it or choose another -o")
        check_writable(file)
