"""Reading and writing voxel grids. docs/file-formats.md describes both formats."""

import os
from pathlib import Path

from lightkiln.arguments import number
from lightkiln.container import loading
from lightkiln.voxels.compact import read_compact, write_compact
from lightkiln.voxels.host_grid import HostGrid
from lightkiln.voxels.svox2 import is_npz, read_npz, write_npz

DEFAULT_PRECISION = 0.04
_FINEST_PRECISION = 1e-6  # keeps the code of any density within an int32


def read(path: str | os.PathLike[str]) -> HostGrid:
    """Read a .lkv file or an svox2 checkpoint, whatever its suffix.

    Negative links mean only that a voxel is empty: they are not skip codes to be trusted.
    """
    path = Path(path)
    with loading(path):
        if is_npz(path):
            return read_npz(path)
    return read_compact(path)


def write(
    path: str | os.PathLike[str], grid: HostGrid, *, precision: float | None = DEFAULT_PRECISION
) -> None:
    """Write a .lkv file, or an svox2 checkpoint if the suffix is .npz.

    In a .lkv file, colour coefficients are rounded in steps of `precision`, and a large density
    moves by at most that share of itself. 0 or None keeps every value exactly. A background
    is rounded likewise.

    A checkpoint has float16 coefficients whatever the `precision`, and none of the options. Its
    links are written as they are, and svox2 trusts the negative ones as skip codes. A grid with
    an `ndc_frame`, or a background with a `frame`, is refused.
    """
    step = 0.0 if precision is None or precision == 0 else _step(precision)
    path = Path(path)
    if path.suffix.lower() == ".npz":
        write_npz(path, grid)
    else:
        write_compact(path, grid, step)


def _step(precision: float) -> float:
    return number(precision, "precision, unless 0,", _FINEST_PRECISION, 1)
