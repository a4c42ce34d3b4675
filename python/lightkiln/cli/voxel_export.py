"""`lightkiln voxels export`"""

import zipfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from lightkiln import voxels
from lightkiln.arguments import number
from lightkiln.cli.common import AsJson, Device, resolve
from lightkiln.cli.drawing import Axis
from lightkiln.cli.fitting import print_summary
from lightkiln.files import check_writable
from lightkiln.spheres import Cloud
from lightkiln.voxels import Grid, SurfaceSpheres
from lightkiln.voxels.meshing import require_marching_cubes

_PRODUCTS = {".ply": "mesh", ".glb": "mesh", ".gltf": "mesh", ".npz": "density", ".lks": "spheres"}
_SOFTNESS = 1.0  # the depth over which a sphere's weight falls by e, in median radii
_MOST_ROUNDING = 0.25  # of a sphere's centre, in its radii


def export(
    file: Annotated[Path, typer.Argument(help="A .lkv, svox2's .npz, or a fit's checkpoint.")],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="A mesh (.ply, .glb, .gltf), density (.npz) or spheres (.lks)."
        ),
    ],
    resolution: Annotated[
        int | None,
        typer.Option(min=2, help="Voxels along the longest side. By default the grid's."),
    ] = None,
    level: Annotated[
        float | None, typer.Option(help="The surface's density. By default found from the grid.")
    ] = None,
    min_piece: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="Drop a mesh's pieces below this share of the largest, like 0.01."
        ),
    ] = None,
    up: Annotated[
        Axis | None, typer.Option(help="The axis that becomes glTF's +y. By default z.")
    ] = None,
    spheres: Annotated[
        bool, typer.Option("--spheres", help="Write spheres to a .ply, in place of a mesh.")
    ] = False,
    centered: Annotated[
        bool, typer.Option("--centered", help="Move the spheres to the origin, and say how far.")
    ] = False,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Turn a grid into a coloured mesh, a density array or a sphere cloud."""
    device, suffix = resolve(device), output.suffix.lower()
    if suffix not in _PRODUCTS:
        raise ValueError(f"cannot write {output}: -o must end in one of {', '.join(_PRODUCTS)}")
    product = "spheres" if spheres else _PRODUCTS[suffix]
    for name, given, applies, use in (
        ("--spheres", spheres, suffix in (".ply", ".lks"), "a .ply or .lks"),
        ("--level", level is not None, product != "density", "a mesh or spheres"),
        ("--min-piece", min_piece is not None, product == "mesh", "a mesh"),
        ("--up", up is not None, suffix in (".glb", ".gltf"), "a .glb or .gltf"),
        ("--centered", centered, product == "spheres", "spheres"),
    ):
        if given and not applies:
            raise ValueError(f"{name} is for {use}, and {output} would not be that")
    level = None if level is None else number(level, "--level", 1e-30)
    min_piece = number(min_piece or 0, "--min-piece", 0, 1)
    _check_files(file, output)
    if product == "mesh":
        require_marching_cubes()
    grid = voxels.load(file, device)

    summary: dict[str, Any] = {"file": str(output), "device": device, "product": product}
    if product == "mesh":
        mesh = voxels.extract_mesh(grid, resolution, level=level, min_piece=min_piece)
        mesh.save(output, up=up or "z")
        counts = {"vertices": len(mesh.vertices), "triangles": len(mesh.triangles)}
        summary |= counts | {"level": mesh.level}
        line = "{file}: {vertices:,} vertices and {triangles:,} triangles at a level of {level:.4g}"
    elif product == "density":
        volume = voxels.density_volume(grid, resolution)
        volume.save(output)
        summary |= {"shape": volume.density.shape, "index_to_world": volume.index_to_world.tolist()}
        line = "{file}: {shape[0]}x{shape[1]}x{shape[2]} densities"
    else:
        cover = voxels.extract_spheres(grid, resolution, level=level)
        origin = np.median(cover.centers, axis=0) if centered else np.zeros(3)
        _cloud(cover._replace(centers=cover.centers - origin), grid).save(output)
        summary |= {"spheres": len(cover.radii), "level": cover.level, "origin": origin.tolist()}
        line = "{file}: {spheres:,} spheres at a level of {level:.4g}"
        line += "; their origin is the world's {origin}" if centered else ""
    print_summary(summary, line, as_json)


def _check_files(file: Path, output: Path) -> None:
    """svox2's grids and density arrays share a suffix, so only their contents tell them apart."""
    check_writable(output)
    if output.exists() and file.exists() and output.samefile(file):
        raise ValueError(f"cannot write {output}: it is the grid to export")
    if output.exists() and output.suffix.lower() == ".npz" and not _is_density_array(output):
        raise FileExistsError(
            f"cannot write {output}: it is not an earlier export, and may be a grid; "
            "remove it, or choose another name"
        )
    if _is_density_array(file):
        raise ValueError(f"cannot load {file}: it is an exported density array, not a grid")


def _is_density_array(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "index_to_world.npy" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def _cloud(cover: SurfaceSpheres, grid: Grid) -> Cloud:
    centers = cover.centers.astype(np.float32)
    if (abs(centers - cover.centers) > _MOST_ROUNDING * cover.radii[:, None]).any():
        raise ValueError(
            "the grid is too far from the origin for a cloud's float32 centres; pass --centered"
        )
    # With a range from 0, drawing finds its own and keeps the softness in the world's units.
    radius = float(np.median(cover.radii))
    far = float(np.linalg.norm(np.ptp(cover.centers, axis=0))) + 2 * radius
    arrays = (centers, cover.radii, cover.colors, np.ones_like(cover.radii))
    return Cloud(*arrays, _SOFTNESS * radius / far, 0.0, far, grid.options.background)
