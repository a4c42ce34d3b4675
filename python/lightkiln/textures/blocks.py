"""One picture to and from the texel data of a DDS format.

Intel's ISPC Texture Compressor encodes and OpenImageIO decodes. Each is imported when first needed.
"""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native
from lightkiln.images import read_image
from lightkiln.textures import dds, tones
from lightkiln.textures.material import HALF_MAX
from lightkiln.textures.tones import Picture

_BATCH = 4096  # blocks that a thread takes at a time


def encode(picture: Picture, name: str, *, exact_opacity: bool = True) -> bytes:
    """Encode [H, W, C] of any size and texel type, clipped to the format's range.

    In a colour format one channel becomes grey, and two become red and green. Without
    `exact_opacity`, BC7 of a picture with no alpha has closer colours, and alphas of 254 or 255.
    """
    format = dds.FORMATS[name]
    values: Picture
    if name == "BC6H" or format.block == 1:
        least = 0 if name == "BC6H" else -HALF_MAX
        # Adding 0 clears the sign of -0, which BC6H's encoder would take for a huge value.
        values = np.nan_to_num(tones.fractions(picture).clip(least, HALF_MAX), copy=False) + 0
        values, opaque = values.astype(np.float16), 1
    else:
        values, opaque = tones.quantized(picture, np.uint8), 255
    values = values[..., : format.channels]
    has_alpha = values.shape[2] == 4
    if format.channels >= 3 and not has_alpha:
        rgba = np.full((*values.shape[:2], 4), (0, 0, 0, opaque), values.dtype)
        rgba[..., : 2 if values.shape[2] == 2 else 3] = values
        values = rgba
    if format.block == 1:
        return values.tobytes()

    size, tiles = (values.shape[1], values.shape[0]), _tiles(values)
    encoder = "BC7 with alpha" if name == "BC7" and has_alpha else name
    blocks = _compress(tiles, encoder, format.nbytes(4, 4))
    if name == "BC7" and (has_alpha or exact_opacity):
        _restore_mask(blocks, tiles, size)
    elif name == "BC1":
        _improve_flat_blocks(blocks, tiles, size)
    return blocks.tobytes()


def decode(data: bytes, name: str, size: tuple[int, int]) -> Picture:
    """The channels of a block format as uint8, or as float32 for BC6H."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "blocks.dds")
        path.write_bytes(dds.header(name, size) + data)
        return read_image(path)


def _tiles(picture: Picture) -> NDArray[Any]:
    """[blocks, 4, 4, C], with the last row and column repeated to fill them."""
    height, width, count = picture.shape
    padded = np.pad(picture, ((0, -height % 4), (0, -width % 4), (0, 0)), "edge")
    return padded.reshape(-(-height // 4), 4, -1, 4, count).swapaxes(1, 2).reshape(-1, 4, 4, count)


def _decoded_tiles(blocks: NDArray[np.uint8], name: str, size: tuple[int, int]) -> NDArray[Any]:
    return _tiles(decode(blocks.tobytes(), name, size))


def _compress(tiles: NDArray[Any], encoder: str, block_bytes: int) -> NDArray[np.uint8]:
    import ispc_texcomp as ispc

    # On real maps "fast" gains 0.1 dB in 1.6 times as long, and "basic" 1 dB in 3.6 times.
    rgb = ispc.BC7EncSettings.from_profile("veryfast")
    rgba = ispc.BC7EncSettings.from_profile("alpha_fast")
    # Modes 1 and 3 are opaque. Modes 4 and 5, if neither rotated nor refined, take a block's least
    # and greatest alpha as endpoints. Positional, as the binding's keywords differ from its stub's.
    mask = ispc.BC7EncSettings([False, True, True, False], [2] * 8, True, 3, 1, 0, 3, 0, 4)
    hdr = ispc.BC6HEncSettings.from_profile("fast")
    encoders: dict[str, Callable[[ispc.RGBASurface], bytes]] = {
        "BC1": ispc.compress_blocks_bc1,
        "BC3": ispc.compress_blocks_bc3,
        "BC4": ispc.compress_blocks_bc4,
        "BC5": ispc.compress_blocks_bc5,
        "BC6H": lambda surface: ispc.compress_blocks_bc6h(surface, hdr),
        "BC7": lambda surface: ispc.compress_blocks_bc7(surface, rgb),
        "BC7 with alpha": lambda surface: ispc.compress_blocks_bc7(surface, rgba),
        "BC7 with a mask": lambda surface: ispc.compress_blocks_bc7(surface, mask),
    }
    blocks = np.empty((len(tiles), block_bytes), np.uint8)

    def compress_batch(start: int) -> None:
        batch = tiles[start : start + _BATCH]
        row = batch.swapaxes(0, 1).tobytes()  # side by side, as the encoder's SIMD lanes lie
        data = encoders[encoder](ispc.RGBASurface(row, 4 * len(batch), 4, len(row) // 4))
        # The binding returns BC1 in a buffer of twice its size.
        blocks[start : start + _BATCH] = np.ndarray((len(batch), block_bytes), np.uint8, data)

    with ThreadPoolExecutor(_native.cpu_state()[2]) as pool:
        list(pool.map(compress_batch, range(0, len(tiles), _BATCH)))
    return blocks


def _restore_mask(
    blocks: NDArray[np.uint8], tiles: NDArray[np.uint8], size: tuple[int, int]
) -> None:
    """Encode again, in modes that keep them, the BC7 blocks that lost an alpha of 0 or 255."""
    alpha, decoded = tiles[..., 3], _decoded_tiles(blocks, "BC7", size)[..., 3]
    lost = (((alpha == 0) | (alpha == 255)) & (decoded != alpha)).any(axis=(1, 2))
    blocks[lost] = _compress(tiles[lost], "BC7 with a mask", 16)


def _improve_flat_blocks(
    blocks: NDArray[np.uint8], tiles: NDArray[np.uint8], size: tuple[int, int]
) -> None:
    """Make a BC1 block one colour where that is closer.

    The encoder rounds a flat block to 5:6:5 bits, but a point a third of the way between two such
    colours comes within a level of any.
    """
    decoded = _decoded_tiles(blocks, "BC1", size)
    first, second, gain = np.zeros((3, len(tiles)), np.int32)
    for channel, (bits, shift) in enumerate([(5, 11), (6, 5), (5, 0)]):
        values = tiles[..., channel].reshape(-1, 16).astype(np.int32)
        near, far, value = _thirds(bits)[:, (values.sum(axis=1) + 8) // 16]
        first |= near << shift
        second |= far << shift
        gain += np.square(decoded[..., channel].reshape(-1, 16) - values).sum(axis=1)
        gain -= np.square(value[:, None] - values).sum(axis=1)
    # Thirds need the greater endpoint first. Index 2 then lies nearer to it, and 3 to the other.
    indices = np.where(first >= second, 0xAAAA, 0xFFFF)
    flat = np.stack([np.maximum(first, second), np.minimum(first, second), indices, indices], 1)
    blocks[gain > 0] = flat[gain > 0].astype("<u2").view(np.uint8)


@cache
def _thirds(bits: int) -> NDArray[np.int32]:
    """[3, 256]: for each 8-bit value, the nearer and the farther endpoint and what they give."""
    codes = np.arange(1 << bits)
    levels = codes << (8 - bits) | codes >> (2 * bits - 8)
    near, far = np.divmod(np.arange(1 << 2 * bits), 1 << bits)
    value = (2 * levels[near] + levels[far]) / 3
    # GPUs may interpolate 3% of the endpoints' distance off, so close ones are safer.
    error = abs(value - np.arange(256)[:, None]) + 0.03 * abs(levels[near] - levels[far])
    return np.stack([near, far, np.rint(value)]).astype(np.int32)[:, error.argmin(axis=1)]
