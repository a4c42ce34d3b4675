"""Spheres to and from the vertices of a PLY file."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln.files import replacing
from lightkiln.spheres.spacing import estimate_radii
from lightkiln.stored_arrays import read_vertices

_POSITION = ("x", "y", "z")
_COLOR = ("red", "green", "blue")
_COLOR_SPELLINGS = (_COLOR, ("r", "g", "b"), ("diffuse_red", "diffuse_green", "diffuse_blue"))
_GREY = 0.5


class Spheres(NamedTuple):
    centers: NDArray[np.float32]
    radii: NDArray[np.float32]
    colors: NDArray[np.float32]
    opacity: NDArray[np.float32]


def is_ply(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"ply\n", b"ply\r") or path.suffix.lower() == ".ply"


def has_radii(path: Path) -> bool:
    try:
        return "radius" in read_vertices(path)
    except ValueError:
        return False


def read_ply(path: Path) -> Spheres:
    """Raises ValueError with the cause alone, for the caller to add the file's name."""
    columns = read_vertices(path)
    if "f_dc_0" in columns and "opacity" in columns:
        raise ValueError("it holds Gaussian splats, not points or spheres")
    if not all(name in columns for name in _POSITION):
        raise ValueError(f"its vertices need x, y and z, and have {', '.join(columns) or 'none'}")
    centers = _floats(columns, _POSITION)
    count = len(centers)
    colors = _fractions(columns, _COLOR_SPELLINGS)
    opacity = _fractions(columns, (("opacity",), ("alpha",), ("diffuse_alpha",)))
    return Spheres(
        centers,
        _floats(columns, ("radius",))[:, 0] if "radius" in columns else estimate_radii(centers),
        np.full((count, 3), _GREY, np.float32) if colors is None else colors,
        np.ones(count, np.float32) if opacity is None else opacity[:, 0],
    )


def write_ply(
    path: Path,
    centers: NDArray[np.float32],
    radii: NDArray[np.float32],
    colors: NDArray[np.float32],
    opacity: NDArray[np.float32],
) -> None:
    import plyfile  # type: ignore[import-untyped]

    if colors.shape[1] not in (1, 3):
        raise ValueError(
            f"cannot write {path}: PLY holds 1 or 3 features, got {colors.shape[1]}; use .lks"
        )
    # Bytes are the one colour type that every viewer reads.
    codes = np.broadcast_to(np.rint(colors.clip(0, 1) * 255).astype(np.uint8), centers.shape)
    vertices = np.rec.fromarrays(
        [*centers.T, *codes.T, radii, opacity], names=[*_POSITION, *_COLOR, "radius", "opacity"]
    )
    element = plyfile.PlyElement.describe(np.asarray(vertices), "vertex")
    with replacing(path) as temporary:
        plyfile.PlyData([element], byte_order="<").write(str(temporary))


def _floats(columns: dict[str, NDArray[Any]], names: tuple[str, ...]) -> NDArray[np.float32]:
    """[N, len(names)], as a copy that outlives the mapped file."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.stack([np.asarray(columns[name]) for name in names], 1, dtype=np.float32)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise ValueError(f"{names[column]} of vertex {row} is not finite: {values[row, column]}")
    return values


def _fractions(
    columns: dict[str, NDArray[Any]], spellings: tuple[tuple[str, ...], ...]
) -> NDArray[np.float32] | None:
    """The first of `spellings` that the file has, scaled so that full intensity is 1."""
    names = next((names for names in spellings if all(name in columns for name in names)), None)
    if names is None:
        return None
    values = _floats(columns, names)
    stored = columns[names[0]].dtype
    largest = values.max(initial=0)
    if stored.kind == "f":
        # Some exporters write bytes into float properties.
        holds_bytes = 1 < largest <= 255 and (values == np.rint(values)).all()
        full = 255 if holds_bytes else 1
    else:
        full = 65535 if (stored.kind, stored.itemsize) == ("u", 2) or largest > 255 else 255
    return values / np.float32(full)
