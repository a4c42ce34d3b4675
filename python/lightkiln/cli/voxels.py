"""`lightkiln voxels`"""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer
from numpy.typing import NDArray

from lightkiln import video, voxels
from lightkiln.arguments import integer
from lightkiln.camera import Camera
from lightkiln.cli import drawing
from lightkiln.cli.common import (
    AsJson,
    Device,
    load_quietly,
    parse_color,
    parse_numbers,
    print_json,
    resolve,
)
from lightkiln.cli.fitting import (
    Background,
    ScenePath,
    check_checkpoint,
    check_output,
    print_summary,
    saying_how_to_resume,
)
from lightkiln.devices import device_number
from lightkiln.files import check_writable
from lightkiln.framing import viewed_cube
from lightkiln.images import write_image
from lightkiln.layouts import load_scene
from lightkiln.metrics import over_background, psnr, ssim
from lightkiln.scene import Scene
from lightkiln.textures.naming import IMAGE_SUFFIXES
from lightkiln.voxels import Grid
from lightkiln.voxels.checkpoint import FORMAT as CHECKPOINT
from lightkiln.voxels.fitting import interrupts_deferred
from lightkiln.voxels.memory import require_room
from lightkiln.voxels.options import Triple, triple
from lightkiln.voxels.recipe import MAX_RESOLUTION, MAX_STEPS
from lightkiln.voxels.storage import DEFAULT_PRECISION

app = typer.Typer(help="Sparse voxel radiance fields.")

_RECIPES = {"default": voxels.default_recipe, "svox2": voxels.svox2_recipe}
_FPS = 30.0
_OTHER_VIDEOS = (".avi", ".m4v", ".mkv", ".mov", ".mpg")


@app.command()
def fit(
    path: ScenePath,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .lkv, or svox2's .npz, to write.")
    ],
    resolution: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=MAX_RESOLUTION,
            help="Voxels along the longest side. By default it follows the images.",
        ),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, max=MAX_STEPS, help="By default the recipe's.")
    ] = None,
    recipe: Annotated[
        Literal["default", "svox2"], typer.Option(help="Ours, or the original's.")
    ] = "default",
    background: Background = "1,1,1",
    center: Annotated[
        str | None,
        typer.Option(metavar="X,Y,Z", help="Of the box. By default where the cameras look."),
    ] = None,
    radius: Annotated[
        str | None,
        typer.Option(metavar="R|X,Y,Z", help="Half the box's sides. By default what they frame."),
    ] = None,
    seed: int = 0,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Repeat bit for bit, as every voxel fit does.")
    ] = False,
    precision: Annotated[
        float | None,
        typer.Option(help=f"A .lkv's rounding step; 0 is exact. By default {DEFAULT_PRECISION}."),
    ] = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(help="Holds an unfinished run. By default the output's name + .checkpoint."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint, with the same options.")
    ] = False,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Fit a grid to posed images."""
    device, backdrop = resolve(device), parse_color(background)
    middle, half = _parse_box(center, radius)
    integer(seed, "--seed", 0, 2**64 - 1)
    check_output(output, ".lkv")
    rounding = _rounding(precision, output)
    checkpoint = checkpoint or output.with_name(f"{output.name}.checkpoint")
    check_checkpoint(checkpoint, output, resume, CHECKPOINT)

    with saying_how_to_resume(checkpoint):
        scene = load_quietly(load_scene, path)
        if not resume:  # which follows the checkpoint's recipe, and has passed these checks
            _check_and_announce(scene, resolution, steps, device, recipe, None in (middle, half))
        began = time.perf_counter()
        grid = voxels.fit(
            scene,
            resolution,
            steps,
            device,
            background=backdrop,
            center=middle,
            radius=half,
            recipe=recipe,
            seed=seed,
            deterministic=deterministic,
            progress=True,
            checkpoint=checkpoint,
            resume=resume,
        )
        seconds = time.perf_counter() - began
    # The grid is in no file yet, so Ctrl-C must wait.
    with interrupts_deferred(), saying_how_to_resume(checkpoint):
        grid.save(output, precision=rounding)
        checkpoint.unlink(missing_ok=True)
        print(f"saved {output}", file=sys.stderr)

    test = scene.test
    summary: dict[str, Any] = {
        "file": str(output),
        "device": device,
        "shape": grid.shape,
        "voxels": grid.density.shape[0],
        "bytes": output.stat().st_size,
        "seconds": seconds,
        "test_views": len(test),
    }
    line = (
        "{file}: {voxels:,} voxels of {shape[0]}x{shape[1]}x{shape[2]}, {bytes:,} bytes, "
        "in {seconds:.1f} s on {device}"
    )
    if len(test):
        # The file is rounded, so that is what is measured. An .npz keeps no background.
        del grid
        saved = voxels.load(output, device).with_options(background=backdrop)
        pairs = zip(_draw(saved, test.cameras), test.images, strict=True)
        means = drawing.summarize_scores([_score(*pair, backdrop) for pair in pairs])
        summary |= {"psnr": means["psnr"], "ssim": means["ssim"]}
        line += "; {psnr:.2f} dB and SSIM {ssim:.4f} on {test_views} test views"
    print_summary(summary, line, as_json)


@app.command()
def render(
    file: Annotated[Path, typer.Argument(help="A .lkv, svox2's .npz, or a fit's checkpoint.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A folder for PNGs, or an .mp4, .webm or .gif. Orbits need it."
        ),
    ] = None,
    scene: drawing.SceneOption = None,
    frames: drawing.Frames = None,
    size: drawing.Size = None,
    up: drawing.Up = None,
    elevation: Annotated[
        float | None,
        typer.Option(help=f"Of the orbit, in degrees. By default {drawing.ELEVATION:g}."),
    ] = None,
    fps: Annotated[float | None, typer.Option(help=f"Of a video. By default {_FPS:g}.")] = None,
    background: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="From 0 to 1, in place of the file's.")
    ] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Draw an orbit around a grid, or score it on a scene's test views."""
    device, pixels = resolve(device), drawing.parse_size(size)
    changes = {} if background is None else {"background": parse_color(background)}
    if scene is not None:
        drawing.refuse_orbit_options(up=up, elevation=elevation)
    elif output is None:
        raise ValueError("pass -o, a video or a folder to draw an orbit to, or --scene to score")
    if elevation is not None and not -90 < elevation < 90:
        raise ValueError(f"--elevation must be between -90 and 90 degrees, got {elevation:g}")
    movie = _video_path(output, fps)
    grid = voxels.load(file, device).with_options(**changes)

    if scene is not None:
        cameras, truths = drawing.scene_views(scene, output, frames, pixels)
        if truths is None and output is None:
            raise ValueError(f"views resized to {size} cannot be scored; drop --size, or pass -o")
        if movie and len({camera.size for camera in cameras}) > 1:
            raise ValueError(f"cannot write {movie}: the views differ in size; pass --size")
    elif grid.options.ndc is not None:
        raise ValueError(f"cannot orbit {file}: it is forward-facing; pass --scene")
    else:
        ball = _bounding_ball(grid)
        cameras, truths = drawing.orbit_around(*ball, frames, pixels, up, elevation), None

    scores = []

    def pictures() -> Iterator[NDArray[np.uint8]]:
        for index, color in enumerate(_draw(grid, cameras)):
            if truths:
                scores.append(_score(color, truths.images[index], grid.options.background))
            yield drawing.as_bytes(color)

    if movie:
        files = [str(movie)]
        video.write_video(movie, pictures(), _FPS if fps is None else fps)
    else:
        files = drawing.numbered_files(output, len(cameras)) if output else []
        for index, picture in enumerate(pictures()):
            if files:
                write_image(files[index], picture)

    if as_json:
        quality = {"views": truths.names} | drawing.summarize_scores(scores) if truths else {}
        print_json({"device": device, "files": files} | quality)
    elif truths:
        drawing.print_scores(files if output and not movie else truths.names, scores)
    else:
        print(*files, sep="\n")


def _parse_box(center: str | None, radius: str | None) -> tuple[Triple | None, Triple | None]:
    middle = half = None
    if center is not None:
        if len(values := parse_numbers(center)) != 3:
            raise ValueError(f"--center must be like 0,0,0.5, got {center!r}")
        middle = triple(values, "--center")
    if radius is not None:
        if len(values := parse_numbers(radius)) not in (1, 3):
            raise ValueError(f"--radius must be like 1.5 or 1,1,0.5, got {radius!r}")
        half = triple(values * (3 // len(values)), "--radius", 1e-30)
    return middle, half


def _rounding(precision: float | None, output: Path) -> float:
    if precision is None:
        return DEFAULT_PRECISION
    if output.suffix.lower() == ".npz":
        raise ValueError("--precision is for a .lkv file; an .npz always has float16 colours")
    if precision != 0 and not 1e-6 <= precision <= 1:
        raise ValueError(f"--precision must be 0, or from 1e-6 to 1, got {precision:g}")
    return precision


def _check_and_announce(
    scene: Scene, resolution: int | None, steps: int | None, device: str, recipe: str, framed: bool
) -> None:
    """`fit` checks these too, but only after the estimate would have been printed."""
    needed = voxels.estimate_memory(scene, resolution, steps, device, recipe=recipe)
    if framed:
        viewed_cube(scene.train, "pass --center and --radius")
    if resolution is not None:
        require_room(scene.train, _RECIPES[recipe](resolution), device_number(device))
    print(
        f"fitting {len(scene.train)} views on {device}, in at most {needed / 1e9:.2f} GB of memory",
        file=sys.stderr,
    )


def _video_path(output: Path | None, fps: float | None) -> Path | None:
    """`output` if it names a video. Otherwise it must be fit for a folder of frames."""
    if output is not None and output.suffix.lower() in video.SUFFIXES:
        check_writable(output)
        return output
    suffixes = ", ".join(video.SUFFIXES)
    if fps is not None:
        raise ValueError(f"--fps is for a video, so -o must end in one of {suffixes}")
    if output is not None:
        drawing.check_folder(output)
        if not output.exists() and output.suffix.lower() in (*IMAGE_SUFFIXES, *_OTHER_VIDEOS):
            raise ValueError(f"cannot write {output}: -o is a folder, or ends in one of {suffixes}")
    return None


def _bounding_ball(grid: Grid) -> tuple[NDArray[np.float64], float]:
    """Around the part of the grid's box that has voxels, which is often a small one."""
    occupied = grid.links.numpy() >= 0
    if not occupied.any():
        return np.array(grid.center), math.hypot(*grid.radius)
    layers = (np.flatnonzero(occupied.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1)))
    # Interpolation spreads a voxel to the centres of its neighbours.
    low, high = np.array([(found[0] - 0.5, found[-1] + 1.5) for found in layers]).T
    half_voxel = np.divide(grid.radius, grid.shape)
    middle = grid.center + (low + high - grid.shape) * half_voxel
    return middle, math.hypot(*(high - low) * half_voxel)


def _draw(grid: Grid, cameras: Sequence[Camera]) -> Iterator[NDArray[np.float32]]:
    """Each camera's colours, clamped to [0, 1], with a bar if stderr is a terminal."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    for camera in track(
        cameras, "drawing", console=console, transient=True, disable=not console.is_terminal
    ):
        yield grid.render(camera).color.numpy().clip(0, 1)


def _score(
    color: NDArray[np.float32], image: NDArray[np.uint8], background: Sequence[float]
) -> dict[str, float]:
    truth = over_background(image, background)
    return {"psnr": psnr(float(np.square(color - truth).mean())), "ssim": ssim(color, truth)}
