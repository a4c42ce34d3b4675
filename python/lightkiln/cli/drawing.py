"""What the `render` commands share: which views to draw, where they go, and the report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.cli.common import print_table
from lightkiln.cli.fitting import read_scene
from lightkiln.images import MAX_SIDE
from lightkiln.scene import Scene
from lightkiln.viewer.orbits import Axis as Axis

FRAMES, _MOST_FRAMES, SIZE = 60, 100_000, (800, 800)
_SCORE_FORMATS = {"psnr": "{:.2f} dB", "ssim": "{:.4f}"}

SceneOption = Annotated[
    Path | None, typer.Option(help="Draw this scene's test views, not an orbit.")
]
Frames = Annotated[
    int | None,
    typer.Option(min=1, max=_MOST_FRAMES, help=f"By default {FRAMES}, or all of the scene's."),
]
Size = Annotated[
    str | None, typer.Option(metavar="WxH", help="By default 800x800, or the scene's.")
]
Up = Annotated[Axis | None, typer.Option(help="The orbit's axis. By default z.")]


def parse_size(option: str | None) -> tuple[int, int] | None:
    if option is None:
        return None
    try:
        width, height = map(int, option.lower().split("x"))
    except ValueError:
        width = height = 0
    if not (1 <= width <= MAX_SIDE and 1 <= height <= MAX_SIDE):
        raise ValueError(f"--size must be like 800x600, each from 1 to {MAX_SIDE}, got {option!r}")
    return width, height


def refuse_orbit_options(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"--{name} turns the orbit, so it cannot go with --scene")


def refuse_scene_options(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"--{name.replace('_', '-')} is for a scene, so it needs --scene")


def scene_views(
    path: Path,
    output: Path | None,
    frames: int | None,
    size: tuple[int, int] | None,
    downscale: float | None = None,
    test_every: int | None = None,
) -> tuple[list[Camera], Scene | None]:
    """Cameras spread evenly over a scene's test views, or else over all of it, and those views
    unless `size` makes them incomparable."""
    scene = read_scene(path, downscale, test_every)
    root = path if path.is_dir() else path.parent
    # A scene's own images may be numbered like the frames.
    if output and output.resolve() in {(root / name).parent.resolve() for name in scene.names}:
        raise ValueError(f"cannot write to {output}: it holds the scene's images")
    views = scene.test or scene
    count = min(frames or len(views), len(views))
    chosen = [index * len(views) // count for index in range(count)]
    cameras = [views.cameras[index] for index in chosen]
    if size is not None and any(camera.size != size for camera in cameras):
        return [camera.resized(size) for camera in cameras], None
    images, names = [views.images[at] for at in chosen], [views.names[at] for at in chosen]
    return cameras, Scene(cameras, images, names, masks=[views.masks[at] for at in chosen])


def check_folder(output: Path) -> None:
    if output.exists() and not output.is_dir():
        raise NotADirectoryError(f"cannot write to {output}: it is not a folder")


def numbered_files(folder: Path, count: int) -> list[str]:
    """The names of the frames. It makes their folder."""
    folder.mkdir(parents=True, exist_ok=True)
    digits = max(4, len(str(count - 1)))
    return [str(folder / f"{index:0{digits}}.png") for index in range(count)]


def as_bytes(color: NDArray[np.float32]) -> NDArray[np.uint8]:
    return np.asarray(np.rint(255 * color.clip(0, 1)), np.uint8)


def summarize_scores(scores: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """The mean of each measure, and its value for each frame."""
    summary: dict[str, Any] = {}
    for measure in scores[0] if scores else ():
        values = [score[measure] for score in scores]
        summary |= {measure: float(np.mean(values)), f"{measure}_by_file": values}
    return summary


def print_scores(names: Sequence[str], scores: Sequence[Mapping[str, float]]) -> None:
    measures, rows = list(scores[0]), [*scores, summarize_scores(scores)]
    print_table(
        ("frame", *map(str.upper, measures)),
        (
            (name, *(_SCORE_FORMATS[measure].format(row[measure]) for measure in measures))
            for name, row in zip([*names, "mean"], rows, strict=True)
        ),
    )
