"""A scene's points as a PLY file. Positions keep float64, as a world may lie far from 0."""

from pathlib import Path

import numpy as np

from lightkiln.container import loading
from lightkiln.scene import Points

_POSITION, _COLOR = ("x", "y", "z"), ("red", "green", "blue")
_GREY = 128
_DAMAGE = (LookupError, TypeError, ValueError, OverflowError, MemoryError)


def read_points(file: Path) -> Points | None:
    """Those that are finite, or None if there are none."""
    import plyfile  # type: ignore[import-untyped]

    with loading(file):
        try:
            rows = plyfile.PlyData.read(str(file))["vertex"].data
            positions = np.stack([rows[name] for name in _POSITION], 1, dtype=np.float64)
            colors = np.full(positions.shape, _GREY)
            if set(_COLOR) <= set(rows.dtype.names):
                colors = np.stack([rows[name] for name in _COLOR], 1)
        except (plyfile.PlyParseError, *_DAMAGE) as error:
            raise ValueError(f"it is not a whole PLY file of vertices ({error})") from error
    kept = np.isfinite(positions).all(axis=1) & np.isfinite(colors).all(axis=1)
    if not kept.any():
        return None
    largest = colors[kept].max()
    full = 1 if colors.dtype.kind == "f" and largest <= 1 else 65535 if largest > 255 else 255
    codes = np.rint(colors[kept] * (255 / full)).clip(0, 255).astype(np.uint8)
    return Points(np.asarray(positions[kept]), codes)


def write_points(file: Path, points: Points) -> None:
    import plyfile

    rows = np.rec.fromarrays([*points.positions.T, *points.colors.T], names=[*_POSITION, *_COLOR])
    element = plyfile.PlyElement.describe(np.asarray(rows), "vertex")
    plyfile.PlyData([element], byte_order="<").write(str(file))
