"""`lightkiln voxels`"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer
from numpy.typing import NDArray

from lightkiln import video, voxels
from lightkiln.arguments import integer
from lightkiln.batch.stopping import stopping_gently
from lightkiln.camera import Camera
from lightkiln.cli import drawing
from lightkiln.cli.common import (
    AsJson,
    Device,
    parse_color,
    parse_numbers,
    print_json,
    resolve,
)
from lightkiln.cli.fitting import (
    Downscale,
    ScenePath,
    TestEvery,
    check_checkpoint,
    check_output,
    print_summary,
    read_scene,
    saying_how_to_resume,
)
from lightkiln.cli.view import Host, Port, View, fit_progress, fit_viewer
from lightkiln.cli.voxel_paths import path_for
from lightkiln.devices import device_number
from lightkiln.files import check_writable
from lightkiln.images import write_image
from lightkiln.layouts import save_cameras
from lightkiln.layouts.saving import points_file
from lightkiln.metrics import score_view
from lightkiln.textures.naming import IMAGE_SUFFIXES
from lightkiln.viewer.orbits import ELEVATION
from lightkiln.voxels import Grid, Rendering
from lightkiln.voxels.checkpoint import FORMAT as CHECKPOINT
from lightkiln.voxels.domain import Kind
from lightkiln.voxels.fitting import interrupts_deferred, plan_fit
from lightkiln.voxels.memory import peak_bytes, require_room
from lightkiln.voxels.options import Triple, triple
from lightkiln.voxels.recipe import MAX_RESOLUTION, MAX_STEPS
from lightkiln.voxels.storage import DEFAULT_PRECISION

app = typer.Typer(help="Sparse voxel radiance fields.")

_KINDS = {"bounded": "a bounded", "unbounded": "an unbounded", "forward": "a forward-facing"}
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
    kind: Annotated[
        Kind | None, typer.Option(help="Of scene. By default it follows from the views.")
    ] = None,
    downscale: Downscale = None,
    test_every: TestEvery = None,
    refine_poses: Annotated[
        bool, typer.Option("--refine-poses", help="Also fit the training views' poses.")
    ] = False,
    refine_exposure: Annotated[
        bool, typer.Option("--refine-exposure", help="Also fit a gain for each training view.")
    ] = False,
    cameras: Annotated[
        Path | None,
        typer.Option("--save-cameras", help="A new .json for the cameras, refined if they were."),
    ] = None,
    background: Annotated[
        str | None,
        typer.Option(
            metavar="R,G,B", help="Behind everything, from 0 to 1. By default the backdrop's."
        ),
    ] = None,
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
    view: View = False,
    host: Host = None,
    port: Port = None,
) -> None:
    """Fit a grid to photos or posed images."""
    device, backdrop = resolve(device), None if background is None else parse_color(background)
    middle, half = parse_box(center, radius)
    integer(seed, "--seed", 0, 2**64 - 1)
    check_output(output, ".lkv", ".npz")
    rounding = parse_precision(precision, output)
    if cameras is not None:
        _check_camera_file(cameras)
    checkpoint = checkpoint or output.with_name(f"{output.name}.checkpoint")
    check_checkpoint(checkpoint, output, resume, CHECKPOINT)

    with stopping_gently(), fit_viewer(view, host, port, device) as viewer:
        with saying_how_to_resume(checkpoint):
            scene, number = read_scene(path, downscale, test_every), device_number(device)
            domain, plan = plan_fit(
                scene, resolution, steps, number, kind, backdrop, middle, half, recipe
            )
            if domain.kind != "bounded" and output.suffix.lower() == ".npz":
                raise ValueError(
                    f"svox2's .npz cannot hold {_KINDS[domain.kind]} fit; write a .lkv"
                )
            if not resume:  # which follows the checkpoint's recipe
                require_room(scene.train, plan, number)
                print(
                    f"fitting {len(scene.train)} views on {device} as {_KINDS[domain.kind]} scene, "
                    f"in at most {peak_bytes(scene.train, plan) / 1e9:.2f} GB of memory",
                    file=sys.stderr,
                )
            began = time.perf_counter()
            with fit_progress(viewer, scene) as progress:
                grid = voxels.fit(
                    scene,
                    resolution,
                    steps,
                    device,
                    kind=domain.kind,
                    background=backdrop,
                    center=middle,
                    radius=half,
                    recipe=recipe,
                    refine_poses=refine_poses,
                    refine_exposure=refine_exposure,
                    seed=seed,
                    deterministic=deterministic,
                    progress=progress,
                    checkpoint=checkpoint,
                    resume=resume,
                )
            seconds = time.perf_counter() - began
        # The grid is in no file yet, so Ctrl-C must wait.
        with interrupts_deferred(), saying_how_to_resume(checkpoint):
            grid.save(output, precision=rounding)
            checkpoint.unlink(missing_ok=True)
            print(f"saved {output}", file=sys.stderr)
            if cameras is not None:
                refined = iter((grid.calibration or scene.train).cameras)
                pairs = zip(scene.cameras, scene.is_test, strict=True)
                save_cameras(
                    scene, cameras, [own if held else next(refined) for own, held in pairs]
                )

        test = scene.test
        summary: dict[str, Any] = {
            "file": str(output),
            "device": device,
            "kind": domain.kind,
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
            color = grid.options.background
            del grid
            saved = voxels.load(output, device).with_options(background=color)
            colors = map(_clamped_color, _draw(saved, test.cameras))
            views = zip(colors, test.images, test.masks, strict=True)
            means = drawing.summarize_scores(
                [score_view(a, b, color, mask) for a, b, mask in views]
            )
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
        typer.Option(help=f"Of the orbit, in degrees. By default {ELEVATION:g}."),
    ] = None,
    arc: Annotated[
        float | None,
        typer.Option(min=1, max=360, help="Swing over so many degrees before an unbounded scene."),
    ] = None,
    downscale: Downscale = None,
    test_every: TestEvery = None,
    show: Annotated[
        Literal["color", "depth"], typer.Option(help="Depth is grey, and brighter when nearer.")
    ] = "color",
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
        drawing.refuse_orbit_options(up=up, elevation=elevation, arc=arc)
    elif output is None:
        raise ValueError("pass -o, a video or a folder to draw an orbit to, or --scene to score")
    else:
        drawing.refuse_scene_options(downscale=downscale, test_every=test_every)
    if show == "depth" and output is None:
        raise ValueError("--show depth needs -o, a video or a folder to draw to")
    if elevation is not None and not -90 < elevation < 90:
        raise ValueError(f"--elevation must be between -90 and 90 degrees, got {elevation:g}")
    movie = _video_path(output, fps)
    grid = voxels.load(file, device).with_options(**changes)

    if scene is not None:
        cameras, truths = drawing.scene_views(scene, output, frames, pixels, downscale, test_every)
        if truths is None and output is None:
            raise ValueError(f"views resized to {size} cannot be scored; drop --size, or pass -o")
        if movie and len({camera.size for camera in cameras}) > 1:
            raise ValueError(f"cannot write {movie}: the views differ in size; pass --size")
    else:
        cameras, truths = path_for(grid, frames, pixels, up, elevation, arc), None

    scores, nearness = [], _depth_painter()

    def pictures() -> Iterator[NDArray[np.uint8]]:
        for index, seen in enumerate(_draw(grid, cameras)):
            color = _clamped_color(seen)
            if truths:
                image, mask = truths.images[index], truths.masks[index]
                scores.append(score_view(color, image, grid.options.background, mask))
            yield drawing.as_bytes(color if show == "color" else nearness(seen))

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


def parse_box(center: str | None, radius: str | None) -> tuple[Triple | None, Triple | None]:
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


def parse_precision(precision: float | None, output: Path) -> float:
    if precision is None:
        return DEFAULT_PRECISION
    if output.suffix.lower() == ".npz":
        raise ValueError("--precision is for a .lkv file; an .npz always has float16 colours")
    if precision != 0 and not 1e-6 <= precision <= 1:
        raise ValueError(f"--precision must be 0, or from 1e-6 to 1, got {precision:g}")
    return precision


def _check_camera_file(path: Path) -> None:
    check_writable(path)
    if path.suffix.lower() != ".json":
        raise ValueError(f"--save-cameras must name a .json file, got {path}")
    for file in (path, points_file(path)):
        if file.exists():
            raise FileExistsError(f"{file} exists; remove it, or pass another --save-cameras")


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


def _draw(grid: Grid, cameras: Sequence[Camera]) -> Iterator[Rendering]:
    """Each camera's view, with a bar if stderr is a terminal."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    for camera in track(
        cameras, "drawing", console=console, transient=True, disable=not console.is_terminal
    ):
        yield grid.render(camera)


def _clamped_color(seen: Rendering) -> NDArray[np.float32]:
    return np.asarray(seen.color.numpy().clip(0, 1))


def _depth_painter() -> Callable[[Rendering], NDArray[np.float32]]:
    """Inverse depth times alpha, on the first frame's scale so that a video does not flicker."""
    scale = 0.0

    def paint(seen: Rendering) -> NDArray[np.float32]:
        nonlocal scale
        alpha, depth = seen.alpha.numpy(), seen.depth.numpy()
        nearness = np.divide(alpha * alpha, depth, out=np.zeros_like(depth), where=depth > 0)
        if not scale and nearness.any():
            scale = 0.9 / float(np.quantile(nearness[nearness > 0], 0.99))
        return np.repeat(nearness[..., None] * np.float32(scale), 3, axis=2)

    return paint
