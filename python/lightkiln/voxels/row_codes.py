"""Rows of density and colour as compressed integers. docs/file-formats.md describes the bytes.

Densities are [rows, layers, 1] and colours [rows, layers, 3B]. A grid has one layer.
"""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lightkiln.voxels.packing import MAX_INFLATION, pack_column, unpack_column

Floats: TypeAlias = NDArray[np.float32]

_CHUNK = 65536  # the most codes in a stream; part of the format
_MAX_THREADS = 8  # each works in about 40 MB
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Quantizer:
    """Between n cells and their int32 codes [1 + 3B, n], density first."""

    sh_step: float
    density_step: float
    density_knee: float
    basis: NDArray[np.float64]

    def encode(self, density: Floats, sh: Floats) -> NDArray[np.int32]:
        codes = np.empty((1 + len(self.basis), len(sh)))
        # Rounding up must not take a density past float32.
        top = math.floor(math.asinh(_FLOAT32_MAX / self.density_knee) / self.density_step)
        companded = np.arcsinh(density[:, 0].astype(np.float64) / self.density_knee)
        codes[0] = (companded / self.density_step).clip(-top, top)
        np.matmul(self.basis / self.sh_step, sh.T, out=codes[1:])
        np.rint(codes, out=codes)
        if max(codes.max(), -codes.min()) >= 2**31:
            raise ValueError(
                f"a colour coefficient reaches {np.abs(sh).max():g}, too far for a precision of "
                f"{self.sh_step:g}; use a precision of 0"
            )
        return codes.astype(np.int32)

    def decode(self, codes: NDArray[np.int32]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        density = self.density_knee * np.sinh(self.density_step * codes[:1].T)
        return density, codes[1:].T @ (self.sh_step * self.basis)


class Exact:
    """The codes are the bits of each float32."""

    def encode(self, density: Floats, sh: Floats) -> NDArray[np.int32]:
        return np.ascontiguousarray(np.hstack([density, sh]).T).view(np.int32)

    def decode(self, codes: NDArray[np.int32]) -> tuple[Floats, Floats]:
        cells = codes.view(np.float32).T
        return cells[:, :1], cells[:, 1:]


@dataclass(frozen=True)
class Streams:
    """zlib streams end to end, and the bytes in each."""

    data: NDArray[np.uint8]
    lengths: NDArray[np.uint32]

    def may_hold(self, rows: int, layers: int, colors: int) -> bool:
        """Whether they are as many as these rows need, and long enough."""
        return (
            self.lengths.shape == (math.ceil(rows / (_CHUNK // layers)) * (1 + colors),)
            and self.data.shape == (self.lengths.sum(),)
            and rows * layers * (1 + colors) <= MAX_INFLATION * len(self.data)
        )


def pack_rows(
    density: Floats, sh: Floats, order: NDArray[np.int32], coder: Quantizer | Exact
) -> Streams:
    """Compress the rows that `order` lists."""
    per_chunk = _CHUNK // density.shape[1]

    def pack(start: int) -> list[bytes]:
        rows = order[start : start + per_chunk]
        # Layer by layer, so that neighbours in a stream are neighbours on a sphere.
        cells = (part[rows].swapaxes(0, 1).reshape(-1, part.shape[2]) for part in (density, sh))
        return [pack_column(codes) for codes in coder.encode(*cells)]

    data, lengths = bytearray(), []
    with _pool() as pool:
        for columns in pool.map(pack, range(0, len(order), per_chunk)):
            data += b"".join(columns)
            lengths += [len(column) for column in columns]
    return Streams(np.frombuffer(data, np.uint8), np.array(lengths, np.uint32))


def unpack_rows(streams: Streams, coder: Quantizer | Exact, density: Floats, sh: Floats) -> None:
    """Fill `density` and `sh` from streams that `may_hold` them."""
    count, layers, colors = sh.shape
    per_chunk, columns = _CHUNK // layers, 1 + colors
    pieces = np.split(streams.data, streams.lengths.cumsum(dtype=np.int64))

    def unpack(chunk: int) -> None:
        rows = slice(chunk * per_chunk, (chunk + 1) * per_chunk)
        packed = pieces[chunk * columns : (chunk + 1) * columns]
        codes = np.stack([unpack_column(piece, density[rows].size) for piece in packed])
        with np.errstate(all="ignore"):  # HostGrid names what is not finite.
            decoded: tuple[NDArray[Any], ...] = coder.decode(codes)
            for part, cells in zip((density, sh), decoded, strict=True):
                part[rows] = cells.reshape(layers, -1, part.shape[2]).swapaxes(0, 1)

    with _pool() as pool:
        list(pool.map(unpack, range(math.ceil(count / per_chunk))))


def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
