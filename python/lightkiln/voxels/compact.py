"""The .lkv file. docs/file-formats.md describes it."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lightkiln.container import Format, Header, Tensors
from lightkiln.voxels.host_grid import SH_COLUMNS, HostGrid, check_shape
from lightkiln.voxels.options import Options
from lightkiln.voxels.packing import (
    MAX_INFLATION,
    pack_column,
    pack_mask,
    unpack_column,
    unpack_mask,
)

_FORMAT = Format("lightkiln.voxels", 1, "voxel grid")
_TENSORS = {"occupancy": np.uint8, "streams": np.uint8, "lengths": np.uint32, "basis": np.float64}
_CHUNK = 65536  # rows; part of the format
_MAX_THREADS = 8  # each works in about 40 MB
_KNEE = 0.01  # the optical depth of one voxel, below which density has even steps
_FLOAT32_MAX = float(np.finfo(np.float32).max)

# Brightness and two colour differences, orthonormal. A grid's own principal axes save about a
# tenth more, but they turn once it is rounded, so each further save would lose as much again.
_COLOR_AXES = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])


@dataclass(frozen=True)
class _Quantizer:
    """Between n rows and their int32 codes [1 + 3B, n], density first."""

    sh_step: float
    density_step: float
    density_knee: float
    basis: NDArray[np.float64]

    def encode(self, density: NDArray[np.float32], sh: NDArray[np.float32]) -> NDArray[np.int32]:
        codes = np.empty((1 + len(self.basis), len(sh)))
        # Rounding up must not take a density past float32.
        top = math.floor(math.asinh(_FLOAT32_MAX / self.density_knee) / self.density_step)
        companded = np.arcsinh(density[:, 0].astype(np.float64) / self.density_knee)
        codes[0] = (companded / self.density_step).clip(-top, top)
        np.matmul(self.basis / self.sh_step, sh.T, out=codes[1:])
        np.rint(codes, out=codes)
        if max(codes.max(), -codes.min()) >= 2**31:
            raise ValueError(
                f"sh reaches {np.abs(sh).max():g}, too far for a precision of {self.sh_step:g}; "
                "use a precision of 0"
            )
        return codes.astype(np.int32)

    def decode(self, codes: NDArray[np.int32]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        density = self.density_knee * np.sinh(self.density_step * codes[:1].T)
        return density, codes[1:].T @ (self.sh_step * self.basis)


class _Exact:
    """The codes are the bits of each float32."""

    def encode(self, density: NDArray[np.float32], sh: NDArray[np.float32]) -> NDArray[np.int32]:
        return np.ascontiguousarray(np.hstack([density, sh]).T).view(np.int32)

    def decode(self, codes: NDArray[np.int32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        rows = codes.view(np.float32).T
        return rows[:, :1], rows[:, 1:]


def write_compact(path: Path, grid: HostGrid, precision: float) -> None:
    """A `precision` of 0 is exact."""
    occupied = grid.links >= 0
    functions = grid.sh.shape[1] // 3
    tensors: Tensors = {"occupancy": pack_mask(occupied)}
    steps = None
    coder: _Quantizer | _Exact = _Exact()
    if precision:
        voxel = max(2 * r / n for r, n in zip(grid.radius, grid.links.shape, strict=True))
        steps = {"sh_step": precision, "density_step": 2 * precision, "density_knee": _KNEE / voxel}
        tensors["basis"] = np.kron(_COLOR_AXES, np.eye(functions))
        coder = _Quantizer(**steps, basis=tensors["basis"])
    order = grid.links[occupied]
    del occupied

    def pack(start: int) -> list[bytes]:
        rows = order[start : start + _CHUNK]
        return [pack_column(codes) for codes in coder.encode(grid.density[rows], grid.sh[rows])]

    streams, lengths = bytearray(), []
    with _pool() as pool:
        for columns in pool.map(pack, range(0, len(order), _CHUNK)):
            streams += b"".join(columns)
            lengths += [len(column) for column in columns]
    tensors["streams"] = np.frombuffer(streams, np.uint8)
    tensors["lengths"] = np.array(lengths, np.uint32)
    header = {
        "shape": grid.links.shape,
        "basis_functions": functions,
        "center": grid.center,
        "radius": grid.radius,
        "options": asdict(grid.options),
        "quantization": steps,
    }
    _FORMAT.write(path, header, tensors)


def read_compact(path: Path) -> HostGrid:
    return _FORMAT.read(path, _grid)


def _grid(header: Header, tensors: Tensors) -> HostGrid:
    _check_contents(header, tensors)
    columns = 3 * header["basis_functions"]
    if columns not in SH_COLUMNS:
        raise ValueError(f"basis_functions must be 1, 4 or 9, got {header['basis_functions']!r}")
    steps = header["quantization"]
    coder = _Exact() if steps is None else _Quantizer(**steps, basis=tensors["basis"])
    if steps is not None and tensors["basis"].shape != (columns, columns):
        raise ValueError(f"basis must be {[columns] * 2}, got {list(tensors['basis'].shape)}")
    check_shape(header["shape"])
    occupied = unpack_mask(tensors["occupancy"], header["shape"])
    count = int(np.count_nonzero(occupied))
    density, sh = _unpack_rows(tensors["streams"], tensors["lengths"], count, columns, coder)
    links = np.full(occupied.shape, -1, np.int32)
    links[occupied] = np.arange(count, dtype=np.int32)
    options = Options(**header["options"])
    return HostGrid(links, density, sh, header["center"], header["radius"], options)


def _check_contents(header: Header, tensors: Tensors) -> None:
    # What a later release adds may change the picture, so it is not passed over.
    unknown = set(tensors) - set(_TENSORS)
    unknown |= set(header["options"]) - {field.name for field in fields(Options)}
    if unknown:
        raise ValueError(
            f"it holds {', '.join(sorted(unknown))}, which this lightkiln does not read; "
            "upgrade lightkiln"
        )
    for name, tensor in tensors.items():
        if tensor.dtype != _TENSORS[name]:
            raise ValueError(f"{name} must be {np.dtype(_TENSORS[name])}, got {tensor.dtype}")


def _unpack_rows(
    streams: NDArray[np.uint8],
    lengths: NDArray[np.uint32],
    count: int,
    columns: int,
    coder: _Quantizer | _Exact,
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    per_chunk = 1 + columns
    chunks = math.ceil(count / _CHUNK)
    if (
        lengths.shape != (chunks * per_chunk,)
        or streams.shape != (lengths.sum(),)
        or count * per_chunk > MAX_INFLATION * len(streams)
    ):
        raise ValueError(f"it does not hold the {count} rows that its occupancy calls for")
    pieces = np.split(streams, lengths.cumsum(dtype=np.int64))
    density = np.empty((count, 1), np.float32)
    sh = np.empty((count, columns), np.float32)

    def unpack(chunk: int) -> None:
        rows = slice(chunk * _CHUNK, (chunk + 1) * _CHUNK)
        packed = pieces[chunk * per_chunk : (chunk + 1) * per_chunk]
        codes = np.stack([unpack_column(piece, len(sh[rows])) for piece in packed])
        with np.errstate(all="ignore"):  # HostGrid names what is not finite.
            density[rows], sh[rows] = coder.decode(codes)

    with _pool() as pool:
        list(pool.map(unpack, range(chunks)))
    return density, sh


def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
