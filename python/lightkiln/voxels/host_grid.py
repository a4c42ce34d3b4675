"""A voxel grid in NumPy arrays: what the files hold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.voxels.background import Background
from lightkiln.voxels.options import Frame, Options, Triple, box, box_frame

MAX_SIDE = 16384
MAX_BACKGROUND_RESOLUTION = 8192
MAX_LAYERS = 1024
SH_COLUMNS = (3, 12, 27)  # three channels of 1, 4 or 9 basis functions


@dataclass(frozen=True, eq=False)
class HostGrid:
    """A grid that fills the box `center ± radius`. Making one checks it.

    `links` is int32 [X, Y, Z]. A negative link is empty, and any other is a row of `density`
    [M, 1] and `sh` [M, 3B]. Rows are in any order, and may be shared or unused. They are finite,
    and held as float32. The same goes for the rows of `background`.
    """

    links: NDArray[np.int32]
    density: NDArray[np.float32]
    sh: NDArray[np.float32]
    center: Triple
    radius: Triple
    options: Options
    background: Background | None = None  # in NumPy arrays

    def __post_init__(self) -> None:
        links = np.asarray(self.links)
        if links.dtype.name != "int32" or links.ndim != 3:
            raise ValueError(f"links must be int32 [X, Y, Z], got {_describe(links)}")
        check_shape(links.shape)
        density = _rows(self.density, "density", (1,))
        sh = _rows(self.sh, "sh", SH_COLUMNS)
        if len(sh) != len(density):
            raise ValueError(f"sh must have the {len(density)} rows of density, got {len(sh)}")
        if links.max() >= len(density):
            raise ValueError(f"links must be below the {len(density)} rows, got {links.max()}")
        if not isinstance(self.options, Options):
            raise TypeError(f"options must be an Options, got {self.options!r}")
        if self.background is not None and self.options.ndc is not None:
            raise ValueError("a grid in NDC reaches infinity, so it cannot have a background")
        center, radius = box(self.center, self.radius)
        fields = {
            "links": np.ascontiguousarray(links, np.int32),
            "density": density,
            "sh": sh,
            "center": center,
            "radius": radius,
            "background": None if self.background is None else _background(self.background),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        if self.background is not None and self.background.frame is None:
            box_frame(center, radius)  # the background's by default, for its checks


def numbered(occupied: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Links that give the occupied places their rows in C order, and the others -1."""
    links = np.full(occupied.shape, -1, np.int32)
    links[occupied] = np.arange(np.count_nonzero(occupied), dtype=np.int32)
    return links


def check_shape(shape: Sequence[int]) -> None:
    """Require a grid that can be interpolated, and whose voxels an int32 can number."""
    if len(shape) != 3 or not all(isinstance(n, int) and 2 <= n <= MAX_SIDE for n in shape):
        raise ValueError(f"a grid must have three sides from 2 to {MAX_SIDE}, got {list(shape)}")
    if math.prod(shape) >= 2**31:
        raise ValueError(f"a grid must have fewer than 2^31 voxels, got {list(shape)}")


def check_background_links(shape: Sequence[int]) -> None:
    if not (
        len(shape) == 2
        and all(isinstance(n, int) for n in shape)
        and 1 <= shape[1] <= MAX_BACKGROUND_RESOLUTION
        and shape[0] == 2 * shape[1]
    ):
        raise ValueError(
            f"background links must be [2R, R] with R from 1 to {MAX_BACKGROUND_RESOLUTION}, "
            f"got {list(shape)}"
        )


def check_background_size(rows: int, layers: int) -> None:
    """Require layers that can be interpolated, and cells that an int32 can number."""
    if not isinstance(layers, int) or not 2 <= layers <= MAX_LAYERS:
        raise ValueError(f"a background must have 2 to {MAX_LAYERS} layers, got {layers!r}")
    if rows * layers >= 2**31:
        raise ValueError(
            f"a background must have fewer than 2^31 cells, got {rows} rows of {layers} layers"
        )


def _background(background: Background) -> Background:
    if not isinstance(background, Background):
        raise TypeError(f"background must be a Background, got {type(background).__name__}")
    if not isinstance(background.frame, Frame | None):
        raise TypeError(f"background frame must be a Frame, got {background.frame!r}")
    links, data = np.asarray(background.links), np.asarray(background.data)
    if links.dtype.name != "int32":
        raise ValueError(f"background links must be int32 [2R, R], got {_describe(links)}")
    check_background_links(links.shape)
    if data.dtype.kind != "f" or data.ndim != 3 or data.shape[2] != 4:
        raise ValueError(f"background data must be floats [rows, layers, 4], got {_describe(data)}")
    check_background_size(*data.shape[:2])
    if links.max() >= len(data):
        raise ValueError(f"background links must be below the {len(data)} rows, got {links.max()}")
    return Background(
        np.ascontiguousarray(links, np.int32), _finite(data, "background data"), background.frame
    )


def _rows(values: NDArray[Any], name: str, columns: tuple[int, ...]) -> NDArray[np.float32]:
    values = np.asarray(values)
    if values.dtype.kind != "f" or values.ndim != 2 or values.shape[1] not in columns:
        shapes = " or ".join(f"[M, {count}]" for count in columns)
        raise ValueError(f"{name} must be floats {shapes}, got {_describe(values)}")
    return _finite(values, name)


def _finite(values: NDArray[Any], name: str) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        rows = np.ascontiguousarray(values, np.float32)
    # A NaN shows in the extremes too, and finding them allocates nothing.
    if not np.isfinite([rows.min(initial=0), rows.max(initial=0)]).all():
        place = np.unravel_index(np.isfinite(rows).argmin(), rows.shape)
        raise ValueError(f"{name} must be finite, got {rows[place]} in row {place[0]}")
    return rows


def _describe(array: NDArray[Any]) -> str:
    return f"{array.dtype} {list(array.shape)}"
