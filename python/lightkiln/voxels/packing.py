"""Lossless packing of occupancy masks and columns of integers into zlib streams."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_INFLATION = 1032  # deflate spends at least 2 bits on 258 bytes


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
