"""`lightkiln spheres`"""

import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from lightkiln import spheres
from lightkiln.cli import drawing
from lightkiln.cli.common import AsJson, Device, parse_color, print_json, resolve
from lightkiln.cli.fitting import (
    Background,
    Downscale,
    ScenePath,
    TestEvery,
    check_output,
    print_summary,
    read_scene,
)
from lightkiln.cli.view import Host, Port, View, fit_progress, fit_viewer
from lightkiln.images import write_image
from lightkiln.spheres import Cloud
from lightkiln.spheres.ply import has_radii
from lightkiln.spheres.views import mean_score, score
from lightkiln.viewer import orbits

app = typer.Typer(help="Differentiable sphere rendering.")


@app.command()
def fit(
    path: ScenePath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .lks or .ply to write.")],
    start: Annotated[
        Path | None,
        typer.Option(metavar="CLOUD", help="A .lks or PLY. By default found from the scene."),
    ] = None,
    steps: Annotated[int | None, typer.Option(help="By default chosen for the device.")] = None,
    max_spheres: Annotated[
        int | None, typer.Option(help="By default 0.5 a pixel of an image; 1.5 on a GPU.")
    ] = None,
    background: Background = "1,1,1",
    downscale: Downscale = None,
    test_every: TestEvery = None,
    seed: int = 0,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Repeat bit for bit, as every sphere fit does.")
    ] = False,
    device: Device = None,
    as_json: AsJson = False,
    view: View = False,
    host: Host = None,
    port: Port = None,
) -> None:
    """Fit spheres to posed images."""
    device, backdrop = resolve(device), parse_color(background)
    check_output(output, ".lks", ".ply")
    if output.suffix.lower() == ".ply" and output.exists() and not has_radii(output):
        raise FileExistsError(
            f"cannot write {output}: it is not an earlier fit, and may hold a scene's points; "
            "remove it, or choose another name"
        )
    with fit_viewer(view, host, port, device) as viewer:
        first = None if start is None else spheres.load(start)
        scene = read_scene(path, downscale, test_every)

        began = time.perf_counter()
        with fit_progress(viewer, scene) as progress:
            cloud = spheres.fit(
                scene,
                first,
                steps,
                device,
                max_spheres=max_spheres,
                background=backdrop,
                seed=seed,
                deterministic=deterministic,
                progress=progress,
            )
        seconds = time.perf_counter() - began
        cloud.save(output)

        test = scene.test
        summary: dict[str, Any] = {
            "file": str(output),
            "device": device,
            "spheres": len(cloud.radii),
            "seconds": seconds,
            "test_views": len(test),
        }
        line = "{file}: {spheres:,} spheres, in {seconds:.1f} s on {device}"
        if len(test):
            # A PLY keeps no render settings, so it is measured as it will be drawn.
            saved = replace(spheres.load(output), background=cloud.background)
            summary["psnr"] = mean_score(saved, test, device)
            line += "; {psnr:.2f} dB on {test_views} test views"
        print_summary(summary, line, as_json)


@app.command()
def render(
    file: Annotated[Path, typer.Argument(help="A .lks fit or a PLY point cloud.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write PNGs to.")],
    scene: drawing.SceneOption = None,
    downscale: Downscale = None,
    test_every: TestEvery = None,
    frames: drawing.Frames = None,
    size: drawing.Size = None,
    up: drawing.Up = None,
    gamma: Annotated[
        float | None, typer.Option(min=1e-5, max=1, help="Softness, in place of the file's.")
    ] = None,
    radius: Annotated[
        float | None, typer.Option(help="One radius for all spheres, in place of the file's.")
    ] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Draw a fit or a point cloud as numbered PNGs."""
    device, pixels = resolve(device), drawing.parse_size(size)
    if scene is not None:
        drawing.refuse_orbit_options(up=up)
    else:
        drawing.refuse_scene_options(downscale=downscale, test_every=test_every)
    drawing.check_folder(output)
    cloud = _load_drawable(file, gamma, radius)

    truths = None
    if scene is None:
        ball = orbits.cloud_ball(cloud)
        cameras = orbits.orbit_around(*ball, frames or drawing.FRAMES, pixels or drawing.SIZE, up)
        cloud = orbits.as_orbited(cloud, *ball)
    else:
        cameras, truths = drawing.scene_views(scene, output, frames, pixels, downscale, test_every)

    files, scores = drawing.numbered_files(output, len(cameras)), []
    for index, color in enumerate(spheres.draw(cloud, cameras, device)):
        write_image(files[index], drawing.as_bytes(color))
        if truths:
            scores.append({"psnr": score(color, truths, index, cloud.background)})

    if as_json:
        print_json({"device": device, "files": files} | drawing.summarize_scores(scores))
    elif scores:
        drawing.print_scores(files, scores)
    else:
        print(*files, sep="\n")


def _load_drawable(file: Path, gamma: float | None, radius: float | None) -> Cloud:
    if radius is not None and not 1e-6 < radius < 1e15:
        raise ValueError(f"--radius must be between 1e-6 and 1e15, got {radius}")
    cloud = spheres.load(file)
    if (channels := cloud.features.shape[1]) not in (1, 3):
        raise ValueError(f"cannot draw {file}: it has {channels} features, and a PNG needs 1 or 3")
    if radius is not None:
        cloud = replace(cloud, radii=np.full_like(cloud.radii, radius))
    return cloud if gamma is None else replace(cloud, gamma=gamma)
