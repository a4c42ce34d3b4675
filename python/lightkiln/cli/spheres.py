"""`lightkiln spheres`"""

import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from lightkiln import spheres
from lightkiln.camera import Camera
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
from lightkiln.images import write_image
from lightkiln.spheres import Cloud
from lightkiln.spheres.ply import has_radii
from lightkiln.spheres.views import mean_score, score

app = typer.Typer(help="Differentiable sphere rendering.")

_STRAY = 3  # times the distance within which nine points in ten lie
_HORIZON = 100  # in radii of the framed ball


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
        int | None, typer.Option(help="By default half the pixels of an image.")
    ] = None,
    background: Background = "1,1,1",
    downscale: Downscale = None,
    test_every: TestEvery = None,
    seed: int = 0,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Repeat bit for bit on a GPU too.")
    ] = False,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Fit spheres to posed images."""
    device, backdrop = resolve(device), parse_color(background)
    check_output(output, ".lks", ".ply")
    if output.suffix.lower() == ".ply" and output.exists() and not has_radii(output):
        raise FileExistsError(
            f"cannot write {output}: it is not an earlier fit, and may hold a scene's points; "
            "remove it, or choose another name"
        )
    first = None if start is None else spheres.load(start)
    scene = read_scene(path, downscale, test_every)

    began = time.perf_counter()
    cloud = spheres.fit(
        scene,
        first,
        steps,
        device,
        max_spheres=max_spheres,
        background=backdrop,
        seed=seed,
        deterministic=deterministic,
        progress=True,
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
        cloud, cameras = _on_orbit(cloud, frames, pixels, up)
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


def _bounding_ball(cloud: Cloud) -> tuple[NDArray[np.float64], float]:
    """The centre and radius of a ball around all spheres but strays."""
    centers = cloud.centers.astype(np.float64)
    if len(centers) == 0:
        return np.zeros(3), 1.0
    extents = np.linalg.norm(centers - np.median(centers, axis=0), axis=1) + cloud.radii
    kept = extents <= _STRAY * np.quantile(extents, 0.9, method="lower")
    centers, radii = centers[kept], cloud.radii[kept]
    middle = (centers.min(axis=0) + centers.max(axis=0)) / 2
    return middle, float((np.linalg.norm(centers - middle, axis=1) + radii).max()) or 1.0


def _on_orbit(
    cloud: Cloud, frames: int | None, size: tuple[int, int] | None, up: drawing.Axis | None
) -> tuple[Cloud, list[Camera]]:
    """Cameras that frame the cloud, and the cloud as they should draw it."""
    middle, reach = _bounding_ball(cloud)
    cameras = drawing.orbit_around(middle, reach, frames, size, up)

    # Softness is a share of the depth range, so one distant stray would blur everything else.
    if cloud.near is None:
        distance, depth = drawing.orbit_distance(reach), drawing.ORBIT_MARGIN * reach
        cloud = replace(cloud, near=distance - depth, far=distance + depth)
    kept = np.linalg.norm(cloud.centers - middle, axis=1) <= _HORIZON * reach
    names = ("centers", "radii", "features", "opacity")
    return replace(cloud, **{name: getattr(cloud, name)[kept] for name in names}), cameras
