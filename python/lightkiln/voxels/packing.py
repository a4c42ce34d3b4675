"""Lossless packing of occupancy masks, and of integers by column or by cell."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native

MAX_INFLATION = 1032  # deflate spends at least 2 bits on 258 bytes
MAX_PREDICTED_CODES = 4096  # in a byte: no odds of `pack_cells` are longer than 516 to 1


def pack_mask(mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Compress booleans of any shape to a vector of bytes. The shape is not stored."""
    if mask.dtype != np.bool_:
        raise ValueError(f"mask must be bool, got {mask.dtype}")
    return np.frombuffer(zlib.compress(np.packbits(mask).data), np.uint8)


def unpack_mask(packed: NDArray[np.uint8], shape: Sequence[int]) -> NDArray[np.bool_]:
    """Undo `pack_mask`. Raises ValueError unless `packed` holds as many bytes as `shape` needs."""
    count = math.prod(shape)
    size = (count + 7) // 8
    bits = _inflate(packed, size)
    if len(bits) != size:
        raise ValueError(f"the mask has {len(bits)} bytes, and {list(shape)} needs {size}")
    return np.unpackbits(bits, count=count).view(np.bool_).reshape(shape)


def pack_column(codes: NDArray[np.int32]) -> bytes:
    """Compress at least one integer. Those near 0, or near the one before, take the least room."""
    plain = _zigzag(codes)
    differences = _zigzag(np.diff(codes, prepend=np.int32(0)))  # these wrap, as the sums will
    differenced = bool(differences.sum() < plain.sum())
    values = differences if differenced else plain
    width = max(1, (int(values.max()).bit_length() + 7) // 8)
    planes = values.astype("<u4").view(np.uint8).reshape(-1, 4).T[:width]
    # Noisy codes repeat no strings, and not searching for any is four times as fast.
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)
    return deflater.compress(bytes([differenced]) + planes.tobytes()) + deflater.flush()


def unpack_column(packed: NDArray[np.uint8], count: int) -> NDArray[np.int32]:
    """Undo `pack_column`. Raises ValueError unless `packed` holds `count` integers."""
    data = _inflate(packed, 1 + 4 * count)
    if len(data) - 1 not in range(count, 4 * count + 1, count) or data[0] > 1:
        raise ValueError(f"a compressed column does not hold {count} values")
    values = np.zeros(count, np.uint32)
    for index, plane in enumerate(data[1:].reshape(-1, count)):
        values |= plane.astype(np.uint32) << (8 * index)
    codes = (values >> 1).view(np.int32) ^ -(values & 1).view(np.int32)
    return codes.cumsum(dtype=np.int32) if data[0] else codes


def pack_cells(
    codes: NDArray[np.int32], offsets: NDArray[np.int64], strides: Sequence[int]
) -> bytes:
    """Compress `codes` [cells, columns], which lie at rising `offsets` in a volume with those three
    `strides`. Those near their neighbours' take the least room."""
    packed = np.empty(codes.size // 2 + 4, np.uint8)
    while (used := _code_cells(codes, offsets, strides, packed, decoding=False)) > len(packed):
        packed = np.empty(4 * len(packed), np.uint8)
    return packed[:used].tobytes()


def unpack_cells(
    packed: NDArray[np.uint8],
    codes: NDArray[np.int32],
    offsets: NDArray[np.int64],
    strides: Sequence[int],
) -> None:
    """Undo `pack_cells`. Raises ValueError unless `packed` holds just enough to fill `codes`."""
    if _code_cells(codes, offsets, strides, packed, decoding=True) != len(packed):
        raise ValueError(f"a compressed chunk does not hold {len(codes)} values of each column")


def _code_cells(
    codes: NDArray[np.int32],
    offsets: NDArray[np.int64],
    strides: Sequence[int],
    packed: NDArray[np.uint8],
    *,
    decoding: bool,
) -> int:
    used = np.empty(1, np.int64)
    workspace = np.empty(codes.shape[1] * _native.CODEC_COLUMN_BYTES, np.uint8)
    _native.voxels_code_cells((codes, offsets, packed, used, workspace), strides, decoding)
    return int(used[0])


def _zigzag(codes: NDArray[Any]) -> NDArray[np.uint32]:
    """0, -1, 1, -2... become 0, 1, 2, 3..."""
    folded: NDArray[np.int32] = (codes << 1) ^ (codes >> 31)
    return folded.view(np.uint32)


def _inflate(packed: NDArray[np.uint8], most: int) -> NDArray[np.uint8]:
    """Memory follows what the stream holds, and stops just past `most` bytes."""
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(packed.data, most + 1)
    except zlib.error as error:
        raise ValueError(f"compressed data is damaged ({error})") from error
    if len(data) > most or not inflater.eof:
        raise ValueError(f"compressed data is cut short, or holds more than {most} bytes")
    return np.frombuffer(data, np.uint8)
