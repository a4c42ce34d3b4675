"""The .lkv file. docs/file-formats.md describes it."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lightkiln.container import Format, Header, Tensors
from lightkiln.voxels.background import Background
from lightkiln.voxels.host_grid import (
    SH_COLUMNS,
    HostGrid,
    check_background_links,
    check_background_size,
    check_shape,
    numbered,
)
from lightkiln.voxels.json_values import (
    frame_from_json,
    frame_to_json,
    options_from_json,
    options_to_json,
    refuse_unknown,
)
from lightkiln.voxels.options import Triple
from lightkiln.voxels.packing import pack_mask, unpack_mask
from lightkiln.voxels.row_codes import (
    Deflated,
    Exact,
    Floats,
    Packer,
    Predicted,
    Quantizer,
    Streams,
    pack_rows,
    unpack_rows,
)

_FORMAT = Format("lightkiln.voxels", 3, "voxel grid", older=(1, 2))
_TENSORS = {"occupancy": np.uint8, "streams": np.uint8, "lengths": np.uint32, "basis": np.float64}
_BACKGROUND = "background_"  # starts the names of its own tensors of those kinds
_KNEE = 0.01  # the optical depth of one voxel or layer, below which density has even steps

# Brightness and two colour differences, orthonormal. A grid's own principal axes save about a
# tenth more, but they turn once it is rounded, so each further save would lose as much again.
_COLOR_AXES = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])


def write_compact(path: Path, grid: HostGrid, precision: float) -> None:
    """A `precision` of 0 is exact."""
    background = None
    tensors: Tensors = {}
    if grid.background is not None:
        background, tensors = _pack_background(grid.background, grid.radius, precision)
    voxel = max(2 * r / n for r, n in zip(grid.radius, grid.links.shape, strict=True))
    steps = _steps(precision, voxel)
    header = {
        "shape": grid.links.shape,
        "basis_functions": grid.sh.shape[1] // 3,
        "center": grid.center,
        "radius": grid.radius,
        "options": options_to_json(grid.options),
        "quantization": steps,
        "background": background,
    }
    tensors |= _pack(grid.links, grid.density[:, None], grid.sh[:, None], steps)
    _FORMAT.write(path, header, tensors)


def _pack_background(
    background: Background, radius: Triple, precision: float
) -> tuple[Header, Tensors]:
    links, data, frame = np.asarray(background.links), np.asarray(background.data), background.frame
    layers = data.shape[1]
    check_background_size(int(np.count_nonzero(links >= 0)), layers)  # Shared rows are repeated.
    longest = max(radius if frame is None else [math.hypot(*axis) for axis in frame.axes])
    steps = _steps(precision, longest / layers)
    header = {
        "shape": links.shape,
        "layers": layers,
        "frame": frame_to_json(frame),
        "quantization": steps,
    }
    tensors = _pack(links, data[..., 3:], data[..., :3], steps)
    return header, {_BACKGROUND + name: tensor for name, tensor in tensors.items()}


def _steps(precision: float, thickness: float) -> dict[str, float] | None:
    if not precision:
        return None
    return {"sh_step": precision, "density_step": 2 * precision, "density_knee": _KNEE / thickness}


def _pack(
    links: NDArray[np.int32], density: Floats, sh: Floats, steps: dict[str, float] | None
) -> Tensors:
    occupied = links >= 0
    tensors: Tensors = {"occupancy": pack_mask(occupied)}
    order = links[occupied]
    coder: Quantizer | Exact = Exact()
    if steps is not None:
        tensors["basis"] = np.kron(_COLOR_AXES, np.eye(sh.shape[2] // 3))
        coder = Quantizer(**steps, basis=tensors["basis"])
    packer = _packer(_FORMAT.version, steps, occupied, *sh.shape[1:])
    streams = pack_rows(density, sh, order, coder, packer)
    return tensors | {"streams": streams.data, "lengths": streams.lengths}


def _packer(
    version: int, steps: Header | None, occupied: NDArray[np.bool_], layers: int, colors: int
) -> Packer:
    if version < 3 or steps is None:
        return Deflated(layers, 1 + colors)
    return Predicted(occupied, layers)


def read_compact(path: Path) -> HostGrid:
    return _FORMAT.read(path, _grid)


def _grid(header: Header, tensors: Tensors) -> HostGrid:
    described = header["background"] if header["version"] > 1 else None
    _check_tensors(tensors, ("",) if described is None else ("", _BACKGROUND))
    options = options_from_json(header["options"])
    colors = 3 * header["basis_functions"]
    if colors not in SH_COLUMNS:
        raise ValueError(f"basis_functions must be 1, 4 or 9, got {header['basis_functions']!r}")
    check_shape(header["shape"])
    background = None if described is None else _background(described, tensors, header["version"])
    occupied = unpack_mask(tensors["occupancy"], header["shape"])
    rows = int(np.count_nonzero(occupied))
    packer = _packer(header["version"], header["quantization"], occupied, 1, colors)
    streams = _streams(tensors, "", rows, 1 + colors, packer)
    coder = _coder(header, tensors, "basis", colors)
    density, sh = np.empty((rows, 1), np.float32), np.empty((rows, colors), np.float32)
    unpack_rows(streams, coder, packer, density[:, None], sh[:, None])
    box = header["center"], header["radius"]
    return HostGrid(numbered(occupied), density, sh, *box, options, background)


def _background(header: Header, tensors: Tensors, version: int) -> Background:
    check_background_links(header["shape"])
    frame = frame_from_json(header["frame"])
    occupied = unpack_mask(tensors[_BACKGROUND + "occupancy"], header["shape"])
    rows, layers = int(np.count_nonzero(occupied)), header["layers"]
    check_background_size(rows, layers)
    packer = _packer(version, header["quantization"], occupied, layers, 3)
    streams = _streams(tensors, _BACKGROUND, rows, 4 * layers, packer)
    coder = _coder(header, tensors, _BACKGROUND + "basis", 3)
    data = np.empty((rows, layers, 4), np.float32)
    unpack_rows(streams, coder, packer, data[..., 3:], data[..., :3])
    return Background(numbered(occupied), data, frame)


def _check_tensors(tensors: Tensors, prefixes: tuple[str, ...]) -> None:
    types = {prefix + name: dtype for prefix in prefixes for name, dtype in _TENSORS.items()}
    refuse_unknown(tensors, types)
    for name, tensor in tensors.items():
        if tensor.dtype != types[name]:
            raise ValueError(f"{name} must be {np.dtype(types[name])}, got {tensor.dtype}")


def _streams(
    tensors: Tensors, prefix: str, rows: int, codes_per_row: int, packer: Packer
) -> Streams:
    streams = Streams(tensors[prefix + "streams"], tensors[prefix + "lengths"])
    if not streams.may_hold(rows, codes_per_row, packer):
        raise ValueError(f"it does not hold the {rows} rows that its {prefix}occupancy calls for")
    return streams


def _coder(header: Header, tensors: Tensors, basis: str, colors: int) -> Quantizer | Exact:
    if header["quantization"] is None:
        return Exact()
    if tensors[basis].shape != (colors, colors):
        raise ValueError(f"{basis} must be {[colors] * 2}, got {list(tensors[basis].shape)}")
    return Quantizer(**header["quantization"], basis=tensors[basis])
