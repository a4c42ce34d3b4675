"""Rows of density and colour as compressed integers. docs/file-formats.md describes the bytes.

Densities are [rows, layers, 1] and colours [rows, layers, 3B]. A grid has one layer, and a cell is
one layer of a row.
"""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lightkiln.voxels.packing import (
    MAX_INFLATION,
    MAX_PREDICTED_CODES,
    pack_cells,
    pack_column,
    unpack_cells,
    unpack_column,
)

Floats: TypeAlias = NDArray[np.float32]
Codes: TypeAlias = NDArray[np.int32]

# Both are part of the format. A grid's chunks span many slabs, as each is predicted from the last.
_CHUNK_CELLS, _PREDICTED_GRID_ROWS = 2**16, 2**18
_PIECE_CELLS = 8192  # that are rounded at once, in float64
_MAX_THREADS = 8  # each works in about 40 MB
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Quantizer:
    """Between n cells and their int32 codes [n, 1 + 3B], density first."""

    sh_step: float
    density_step: float
    density_knee: float
    basis: NDArray[np.float64]

    def encode(self, density: Floats, sh: Floats) -> Codes:
        # Rounding up must not take a density past float32.
        top = math.floor(math.asinh(_FLOAT32_MAX / self.density_knee) / self.density_step)
        companded = np.arcsinh(density.astype(np.float64) / self.density_knee) / self.density_step
        codes = np.hstack([companded.clip(-top, top), sh @ (self.basis.T / self.sh_step)])
        np.rint(codes, out=codes)
        if max(codes.max(), -codes.min()) >= 2**31:
            raise ValueError(
                f"a colour coefficient reaches {np.abs(sh).max():g}, too far for a precision of "
                f"{self.sh_step:g}; use a precision of 0"
            )
        return codes.astype(np.int32)

    def decode(self, codes: Codes) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        density = self.density_knee * np.sinh(self.density_step * codes[:, :1])
        return density, codes[:, 1:] @ (self.sh_step * self.basis)


class Exact:
    """The codes are the bits of each float32."""

    def encode(self, density: Floats, sh: Floats) -> Codes:
        return np.hstack([density, sh]).view(np.int32)

    def decode(self, codes: Codes) -> tuple[Floats, Floats]:
        cells = codes.view(np.float32)
        return cells[:, :1], cells[:, 1:]


class Deflated:
    """A zlib stream for each column of a chunk's codes, which are [rows, layers, columns]."""

    codes_per_byte = MAX_INFLATION

    def __init__(self, layers: int, columns: int) -> None:
        self.chunk_rows, self.chunk_streams = _CHUNK_CELLS // layers, columns

    def pack(self, codes: Codes, rows: slice) -> list[bytes]:
        return [pack_column(column.ravel()) for column in codes.T]

    def unpack(self, streams: list[NDArray[np.uint8]], codes: Codes, rows: slice) -> None:
        for stream, column in zip(streams, codes.T, strict=True):
            column[...] = unpack_column(stream, column.size).reshape(column.shape)


class Predicted:
    """One stream for a chunk, in which each cell is predicted from its neighbours."""

    codes_per_byte, chunk_streams = MAX_PREDICTED_CODES, 1

    def __init__(self, occupied: NDArray[np.bool_], layers: int) -> None:
        self.chunk_rows = _PREDICTED_GRID_ROWS if layers == 1 else _CHUNK_CELLS // layers
        self._layers = layers
        _, lines, length = (*occupied.shape, layers)[:3]
        self._strides, self._occupied = (lines * length, length, 1), occupied

    @cached_property
    def _offsets(self) -> NDArray[np.int64]:
        """Not found until the streams are known to be long enough for so many rows."""
        return np.flatnonzero(self._occupied)

    def pack(self, codes: Codes, rows: slice) -> list[bytes]:
        return [pack_cells(codes.reshape(-1, codes.shape[2]), self._cells(rows), self._strides)]

    def unpack(self, streams: list[NDArray[np.uint8]], codes: Codes, rows: slice) -> None:
        cells = codes.reshape(-1, codes.shape[2])
        unpack_cells(streams[0], cells, self._cells(rows), self._strides)

    def _cells(self, rows: slice) -> NDArray[np.int64]:
        return (self._offsets[rows, None] * self._layers + np.arange(self._layers)).ravel()


Packer: TypeAlias = Deflated | Predicted


@dataclass(frozen=True)
class Streams:
    """Streams end to end, and the bytes in each."""

    data: NDArray[np.uint8]
    lengths: NDArray[np.uint32]

    def may_hold(self, rows: int, codes_per_row: int, packer: Packer) -> bool:
        """Whether they are as many as these rows need, and long enough."""
        return (
            self.lengths.shape == (math.ceil(rows / packer.chunk_rows) * packer.chunk_streams,)
            and self.data.shape == (self.lengths.sum(),)
            and rows * codes_per_row <= packer.codes_per_byte * len(self.data)
        )


def pack_rows(
    density: Floats, sh: Floats, order: NDArray[np.int32], coder: Quantizer | Exact, packer: Packer
) -> Streams:
    """Compress the rows that `order` lists."""
    _, layers, colors = sh.shape

    def pack(chunk: slice) -> list[bytes]:
        rows = order[chunk]
        codes = np.empty((len(rows), layers, 1 + colors), np.int32)
        for piece in _slices(len(rows), _PIECE_CELLS // layers):
            cells = (part[rows[piece]].reshape(-1, part.shape[2]) for part in (density, sh))
            codes[piece] = coder.encode(*cells).reshape(-1, layers, 1 + colors)
        return packer.pack(codes, chunk)

    data, lengths = bytearray(), []
    with _pool() as pool:
        for streams in pool.map(pack, _slices(len(order), packer.chunk_rows)):
            data += b"".join(streams)
            lengths += [len(stream) for stream in streams]
    return Streams(np.frombuffer(data, np.uint8), np.array(lengths, np.uint32))


def unpack_rows(
    streams: Streams, coder: Quantizer | Exact, packer: Packer, density: Floats, sh: Floats
) -> None:
    """Fill `density` and `sh` from streams that `may_hold` them."""
    count, layers, colors = sh.shape
    starts = np.concatenate([[0], streams.lengths.cumsum(dtype=np.int64)])

    def unpack(chunk: slice) -> None:
        first = chunk.start // packer.chunk_rows * packer.chunk_streams
        ends = pairwise(starts[first : first + packer.chunk_streams + 1])
        codes = np.empty((len(sh[chunk]), layers, 1 + colors), np.int32)
        packer.unpack([streams.data[start:end] for start, end in ends], codes, chunk)
        for piece in _slices(len(codes), _PIECE_CELLS // layers):
            with np.errstate(all="ignore"):  # HostGrid names what is not finite.
                cells: tuple[NDArray[Any], ...] = coder.decode(codes[piece].reshape(-1, 1 + colors))
                for part, values in zip((density, sh), cells, strict=True):
                    part[chunk][piece] = values.reshape(-1, layers, part.shape[2])

    with _pool() as pool:
        list(pool.map(unpack, _slices(count, packer.chunk_rows)))


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
