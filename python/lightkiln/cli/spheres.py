"""`lightkiln spheres`"""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer
from numpy.typing import NDArray

from lightkiln import spheres
from lightkiln.camera import Camera, orbit
from lightkiln.cli.common import AsJson, Device, load_quietly, print_json, print_table, resolve
from lightkiln.files import check_writable
from lightkiln.images import MAX_SIDE, write_image
from lightkiln.scene import Scene, load_scene
from lightkiln.spheres import Cloud
from lightkiln.spheres.views import mean_score, score
from lightkiln.textures.naming import IMAGE_SUFFIXES

app = typer.Typer(help="Differentiable sphere rendering.")

Axis = Literal["x", "y", "z", "-x", "-y", "-z"]
_FRAMES, _MOST_FRAMES, _SIZE = 60, 100_000, (800, 800)
_NARROW_FOV = math.radians(40)  # across the shorter side of an orbit's frames
_STRAY = 3  # times the distance within which nine points in ten lie
_HORIZON = 100  # in radii of the framed ball


@app.command()
def fit(
    path: Annotated[Path, typer.Argument(help="A scene in the Blender layout.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .lks or .ply to write.")],
    start: Annotated[
        Path | None, typer.Option(metavar="CLOUD", help="A .lks or PLY. By default random points.")
    ] = None,
    steps: Annotated[int | None, typer.Option(help="By default chosen for the device.")] = None,
    max_spheres: Annotated[
        int | None, typer.Option(help="By default half the pixels of an image.")
    ] = None,
    background: Annotated[
        str, typer.Option(metavar="R,G,B", help="Behind transparent pixels, from 0 to 1.")
    ] = "1,1,1",
    seed: int = 0,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Repeat bit for bit on a GPU too.")
    ] = False,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Fit spheres to posed images."""
    device, backdrop = resolve(device), _color(background)
    check_writable(output)
    if output.exists() and (suffix := output.suffix.lower()) in (*IMAGE_SUFFIXES, ".json"):
        victim = "a JSON file" if suffix == ".json" else "an image"
        raise ValueError(f"cannot write {output}: it would replace {victim}; choose a .lks name")
    first = None if start is None else spheres.load(start)
    scene = load_quietly(load_scene, path)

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
        summary["psnr"] = mean_score(saved, test.cameras, test.images, device)
        line += "; {psnr:.2f} dB on {test_views} test views"
    if as_json:
        print_json(summary)
    else:
        print(line.format_map(summary))


@app.command()
def render(
    file: Annotated[Path, typer.Argument(help="A .lks fit or a PLY point cloud.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write PNGs to.")],
    scene: Annotated[
        Path | None, typer.Option(help="Draw this scene's test views, not an orbit.")
    ] = None,
    frames: Annotated[
        int | None,
        typer.Option(min=1, max=_MOST_FRAMES, help=f"By default {_FRAMES}, or all of the scene's."),
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="WxH", help="By default 800x800, or the scene's.")
    ] = None,
    up: Annotated[Axis | None, typer.Option(help="The orbit's axis. By default z.")] = None,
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
    device, pixels = resolve(device), None if size is None else _size(size)
    if scene is not None and up is not None:
        raise ValueError("--up turns the orbit, so it cannot go with --scene")
    if output.exists() and not output.is_dir():
        raise NotADirectoryError(f"cannot write to {output}: it is not a folder")
    cloud = _load_drawable(file, gamma, radius)

    truths: list[NDArray[np.uint8]] = []
    if scene is None:
        cloud, cameras = _on_orbit(cloud, frames or _FRAMES, pixels or _SIZE, up or "z")
    else:
        views = load_quietly(load_scene, scene)
        _refuse_image_folder(output, scene, views)
        cameras, truths = _test_views(views, frames, pixels)

    output.mkdir(parents=True, exist_ok=True)
    digits = max(4, len(str(len(cameras) - 1)))
    files = [str(output / f"{index:0{digits}}.png") for index in range(len(cameras))]
    scores = []
    for index, color in enumerate(spheres.draw(cloud, cameras, device)):
        write_image(files[index], np.rint(255 * color.clip(0, 1)).astype(np.uint8))
        if truths:
            scores.append(score(color, truths[index], cloud.background))

    quality = {"psnr": float(np.mean(scores)), "psnr_by_file": scores} if scores else {}
    if as_json:
        print_json({"device": device, "files": files} | quality)
    elif scores:
        rows = zip([*files, "mean"], [*scores, quality["psnr"]], strict=True)
        print_table(("frame", "PSNR"), ((name, f"{value:.2f} dB") for name, value in rows))
    else:
        print(*files, sep="\n")


def _color(option: str) -> list[float]:
    try:
        values = [float(part) for part in option.split(",")]
    except ValueError:
        values = []
    if len(values) != 3 or not all(0 <= value <= 1 for value in values):
        raise ValueError(f"--background must be like 1,0.5,0, each from 0 to 1, got {option!r}")
    return values


def _size(option: str) -> tuple[int, int]:
    try:
        width, height = map(int, option.lower().split("x"))
    except ValueError:
        width = height = 0
    if not (1 <= width <= MAX_SIDE and 1 <= height <= MAX_SIDE):
        raise ValueError(f"--size must be like 800x600, each from 1 to {MAX_SIDE}, got {option!r}")
    return width, height


def _load_drawable(file: Path, gamma: float | None, radius: float | None) -> Cloud:
    if radius is not None and not 1e-6 < radius < 1e15:
        raise ValueError(f"--radius must be between 1e-6 and 1e15, got {radius}")
    cloud = spheres.load(file)
    if (channels := cloud.features.shape[1]) not in (1, 3):
        raise ValueError(f"cannot draw {file}: it has {channels} features, and a PNG needs 1 or 3")
    if radius is not None:
        cloud = replace(cloud, radii=np.full_like(cloud.radii, radius))
    return cloud if gamma is None else replace(cloud, gamma=gamma)


def _refuse_image_folder(output: Path, path: Path, scene: Scene) -> None:
    """A scene's own images may be numbered like the frames."""
    root = path if path.is_dir() else path.parent
    if output.resolve() in {(root / name).parent.resolve() for name in scene.names}:
        raise ValueError(f"cannot write to {output}: it holds the scene's images")


def _test_views(
    scene: Scene, frames: int | None, size: tuple[int, int] | None
) -> tuple[list[Camera], list[NDArray[np.uint8]]]:
    """Evenly spread cameras, and their images unless `size` makes them incomparable."""
    views = scene.test or scene
    count = min(frames or len(views), len(views))
    chosen = [index * len(views) // count for index in range(count)]
    cameras = [views.cameras[index] for index in chosen]
    if size is not None and any(camera.size != size for camera in cameras):
        return [camera.resized(size) for camera in cameras], []
    return cameras, [views.images[index] for index in chosen]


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
    cloud: Cloud, frames: int, size: tuple[int, int], up: Axis
) -> tuple[Cloud, list[Camera]]:
    """Cameras that frame the cloud, and the cloud as they should draw it."""
    middle, reach = _bounding_ball(cloud)
    distance = 1.05 * reach / math.sin(_NARROW_FOV / 2)
    fov = 2 * math.atan(math.tan(_NARROW_FOV / 2) * size[0] / min(size))
    pole = np.eye(3)["xyz".index(up[-1])] * (-1 if up.startswith("-") else 1)
    cameras = orbit(middle, distance, frames, size=size, up=pole, fov_degrees=math.degrees(fov))

    # Softness is a share of the depth range, so one distant stray would blur everything else.
    if cloud.near is None:
        cloud = replace(cloud, near=distance - 1.05 * reach, far=distance + 1.05 * reach)
    kept = np.linalg.norm(cloud.centers - middle, axis=1) <= _HORIZON * reach
    names = ("centers", "radii", "features", "opacity")
    return replace(cloud, **{name: getattr(cloud, name)[kept] for name in names}), cameras
