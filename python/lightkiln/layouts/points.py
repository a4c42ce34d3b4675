"""A scene's points as a PLY file. Positions keep float64, as a world may lie far from 0."""

from pathlib import Path

import numpy as np

from lightkiln.container import loading
from lightkiln.scene import Points
from lightkiln.stored_arrays import read_vertices

_POSITION, _COLOR = ("x", "y", "z"), ("red", "green", "blue")
_GREY = 128


def read_points(file: Path) -> Points | None:
    """Those that are finite, or None if there are none."""
    with loading(file):
        columns = read_vertices(file)
        if not columns.keys() >= set(_POSITION):
            raise ValueError(
                f"its vertices need x, y and z, and have {', '.join(columns) or 'none'}"
            )
    positions = np.stack([columns[name] for name in _POSITION], 1, dtype=np.float64)
    colors = np.full(positions.shape, _GREY)
    if columns.keys() >= set(_COLOR):
        colors = np.stack([columns[name] for name in _COLOR], 1)
    kept = np.isfinite(positions).all(axis=1) & np.isfinite(colors).all(axis=1)
    if not kept.any():
        return None
    largest = colors[kept].max()
    full = 1 if colors.dtype.kind == "f" and largest <= 1 else 65535 if largest > 255 else 255
    codes = np.rint(colors[kept] * (255 / full)).clip(0, 255).astype(np.uint8)
    return Points(np.asarray(positions[kept]), codes)


def write_points(file: Path, points: Points) -> None:
    import plyfile  # type: ignore[import-untyped]

    rows = np.rec.fromarrays([*points.positions.T, *points.colors.T], names=[*_POSITION, *_COLOR])
    element = plyfile.PlyElement.describe(np.asarray(rows), "vertex")
    plyfile.PlyData([element], byte_order="<").write(str(file))
