"""Image files to and from [H, W, C] arrays, with no colour conversion.

OpenImageIO is slow to load, so each function imports it when called.
"""

import base64
import math
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightkiln.files import check_regular, replacing
from lightkiln.limits import most_bytes_from

MAX_SIDE = 16384
MAX_BYTES = MAX_SIDE**2 * 16  # decoded: four channels of float32

# How PNG, TIFF and OpenEXR files start. These are decoded a band at a time, and compress flat
# colour so well that only decoding them tells whether they hold what they claim.
_BANDED = (b"\x89PNG", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"v/1\x01")
_BAND_ROWS = 256  # the most that OpenEXR compresses together
_SIZE_LIMIT, _SIZE_LIMIT_LOCK = "limits:imagesize_MB", threading.Lock()

_PIXEL_TYPES = {
    np.dtype(np.uint8): "uint8",
    np.dtype(np.uint16): "uint16",
    np.dtype(np.float16): "half",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
}
_EXIF_TURNS = {8: 1, 3: 2, 6: 3}  # the other orientations are upright or mirrored


class Header(NamedTuple):
    size: tuple[int, int]  # (width, height), as stored
    turns: int  # anticlockwise quarter turns that make the stored pixels upright


class StoredImage(NamedTuple):
    pixels: NDArray[Any]
    channels: tuple[str, ...]
    type: str  # in the file, as OpenImageIO names it


def read_image(path: str | os.PathLike[str]) -> NDArray[Any]:
    """Read an image as [H, W, C]: uint8 or uint16 where stored so, otherwise float32.

    Palettes and CMYK become RGB, and 1, 2 and 4 bits are stretched to 8. Colour is not
    multiplied by alpha. Raises OSError if the file cannot be opened, and ValueError if it is
    not an image, is damaged, or exceeds the limits of docs/limits.md.
    """
    return read_stored_image(path).pixels


def read_stored_image(path: str | os.PathLike[str]) -> StoredImage:
    """What `read_image` gives, with how the file holds it."""
    with _opened(Path(path)) as reader:
        spec = reader.spec()
        if _decoded_bytes(spec) > most_bytes_from(os.path.getsize(path)):
            _decode_and_discard(reader)
        pixels = _checked(reader.read_image(_decoded_type(spec)), reader)
        shape = spec.height, spec.width, spec.nchannels
        return StoredImage(pixels.reshape(shape), tuple(spec.channelnames), str(spec.format))


def read_header(path: str | os.PathLike[str]) -> Header:
    """What an image file says of itself, without decoding it. It fails as `read_image` does."""
    with _opened(Path(path)) as reader:
        spec = reader.spec()
        turns = _EXIF_TURNS.get(spec.get_int_attribute("Orientation", 1), 0)
        return Header((spec.width, spec.height), turns)


def write_image(path: str | os.PathLike[str], array: NDArray[Any]) -> None:
    """Write [H, W, C] or [H, W] atomically, in the format that the suffix names.

    The second of two channels, or the fourth, is unassociated alpha. A format that lacks the
    array's type gets the nearest it has, with floats in [0, 1] spanning the integer range.
    """
    import OpenImageIO as oiio

    path = Path(path)
    array = np.asarray(array)
    if array.ndim not in (2, 3) or array.size == 0 or array.dtype not in _PIXEL_TYPES:
        raise ValueError(
            f"cannot write {path}: expected a non-empty uint8, uint16 or float [H, W, C], "
            f"got {array.dtype} {list(array.shape)}"
        )
    pixels = np.ascontiguousarray(np.atleast_3d(array))
    height, width, count = pixels.shape
    spec = oiio.ImageSpec(width, height, count, _PIXEL_TYPES[pixels.dtype])
    spec.attribute("oiio:UnassociatedAlpha", 1)
    if count == 2:
        spec.channelnames = ("Y", "A")
        spec.alpha_channel = 1

    with replacing(path) as temporary:
        name = _utf8_name(temporary)
        writer = oiio.ImageOutput.create(name)
        if writer is None:
            oiio.geterror()  # An error left unread is printed at exit.
            raise ValueError(f"cannot write {path}: no image format has the suffix {path.suffix!r}")
        if spec.alpha_channel >= 0 and not writer.supports("alpha"):
            raise ValueError(f"cannot write {path}: the format cannot hold {count} channels")
        if not (writer.open(name, spec) and writer.write_image(pixels) and writer.close()):
            raise OSError(f"cannot write {path}: {_first_line(writer.geterror())}")
        # close() reports success even if its last flush failed, as on a full disk.
        written = oiio.ImageInput.open(name)
        if written is None or written.read_image(spec.format) is None or written.has_error:
            cause = _first_line(written.geterror() if written else oiio.geterror())
            raise OSError(f"cannot write {path}: the file does not read back ({cause})")
        written.close()


def data_uri(pixels: NDArray[np.uint8], jpeg_quality: int | None = None) -> str:
    """[H, W, 3 or 4] for an HTML page: a PNG with straight alpha, or a JPEG of that quality."""
    import OpenImageIO as oiio

    image, kind = oiio.ImageBuf(np.ascontiguousarray(pixels)), "jpeg" if jpeg_quality else "png"
    image.specmod().attribute("oiio:UnassociatedAlpha", 1)
    if jpeg_quality:
        image.specmod().attribute("Compression", f"jpeg:{jpeg_quality}")
        image.specmod().attribute("jpeg:subsampling", "4:4:4")
    with tempfile.TemporaryDirectory() as folder:  # from Python, OpenImageIO writes only to files
        file = Path(folder, f"picture.{kind}")
        if not image.write(str(file)):
            raise OSError(f"cannot write {file}: {_first_line(image.geterror())}")
        return f"data:image/{kind};base64,{base64.b64encode(file.read_bytes()).decode()}"


def resize_image(pixels: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    """Resample uint8, uint16 or float32 [H, W, C] to `size`, which is (width, height).

    The filter is a triangle, so values stay within the source's range.
    """
    import OpenImageIO as oiio

    if size[0] * pixels.shape[0] > size[1] * pixels.shape[1]:
        # OpenImageIO takes the filter's height from its width, and so minutes to stretch along x.
        return np.ascontiguousarray(resize_image(pixels.swapaxes(0, 1), size[::-1]).swapaxes(0, 1))
    region = oiio.ROI(0, size[0], 0, size[1], 0, 1, 0, pixels.shape[2])
    source = oiio.ImageBuf(np.ascontiguousarray(pixels))
    resized = oiio.ImageBufAlgo.resize(source, "triangle", roi=region)
    result = resized.get_pixels(_PIXEL_TYPES[pixels.dtype])
    if result is None or resized.has_error:
        raise ValueError(f"cannot resize to {size[0]}x{size[1]}: {_first_line(resized.geterror())}")
    return result


def as_rgba(image: ArrayLike, name: str) -> NDArray[np.uint8]:
    """Grey or colour, with or without alpha, as uint8 [H, W, 4]."""
    pixels = np.asarray(image)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4:
        raise ValueError(f"{name} must be [H, W] or [H, W, 1 to 4], got {list(pixels.shape)}")
    if pixels.dtype == np.uint16:
        pixels = np.rint(pixels / np.float32(257)).astype(np.uint8)
    elif pixels.dtype.kind == "f":
        if not ((pixels >= 0) & (pixels <= 1)).all():
            raise ValueError(f"{name} must lie in [0, 1], got {pixels.min()} to {pixels.max()}")
        pixels = np.rint(pixels * np.float32(255)).astype(np.uint8)
    elif pixels.dtype != np.uint8:
        raise ValueError(f"{name} must be uint8, uint16 or float, got {pixels.dtype}")
    channels = pixels.shape[2]
    if channels == 4:
        return np.ascontiguousarray(pixels)
    rgba = np.empty((*pixels.shape[:2], 4), np.uint8)
    rgba[..., :3] = pixels if channels == 3 else pixels[..., :1]
    rgba[..., 3] = pixels[..., 1] if channels == 2 else 255
    return rgba


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """A reader of an image within the limits. The block's ValueErrors gain the file's name."""
    check_regular(path)
    with path.open("rb") as file:  # OpenImageIO does not say why a file cannot be opened.
        is_banded = file.read(4) in _BANDED
    name, size = _utf8_name(path), path.stat().st_size
    most = MAX_BYTES if is_banded else min(MAX_BYTES, most_bytes_from(size))
    try:
        reader = _open(name, most)
        try:
            _check_claims(reader.spec(), most, size)
            yield reader
        finally:
            reader.close()
    except UnicodeDecodeError as error:  # from a name in the file, or a message that quotes one
        text = _first_line(error.object.decode(errors="replace"))
        raise ValueError(f"cannot read {path}: it is damaged ({text})") from None
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def _open(name: str, most_bytes: int) -> Any:
    """Some formats are decoded whole as they are opened, and only a global setting stops that."""
    import OpenImageIO as oiio

    options = oiio.ImageSpec()
    options.attribute("oiio:UnassociatedAlpha", 1)
    with _SIZE_LIMIT_LOCK:
        usual = oiio.get_int_attribute(_SIZE_LIMIT)
        oiio.attribute(_SIZE_LIMIT, math.ceil(most_bytes / 2**20))
        try:
            reader = oiio.ImageInput.open(name, options)
        finally:
            oiio.attribute(_SIZE_LIMIT, usual)
    if reader is None:
        raise ValueError(_first_line(oiio.geterror()))
    return reader


def _check_claims(spec: Any, most_bytes: int, file_size: int) -> None:
    size = f"{spec.width}x{spec.height}"
    if max(spec.width, spec.height) > MAX_SIDE:
        raise ValueError(f"it is {size}, and the limit is {MAX_SIDE} on a side")
    if spec.deep or spec.depth > 1:
        raise ValueError("it is a deep or volume image")
    if min(spec.width, spec.height, spec.nchannels) < 1:
        raise ValueError("it has no pixels")
    if (needed := _decoded_bytes(spec)) > most_bytes:
        raise ValueError(
            f"{size} pixels of {spec.nchannels} channels take {needed:,} bytes, and the limit for "
            f"this file is {most_bytes:,}"
        )
    band = spec.tile_bytes() if spec.tile_width else _BAND_ROWS * spec.scanline_bytes()
    if min(band, math.inf if spec.tile_width else needed) > most_bytes_from(file_size):
        raise ValueError(f"it is damaged: {file_size} bytes cannot hold its rows or tiles")


def _decoded_type(spec: Any) -> str:
    return str(spec.format) if str(spec.format) in ("uint8", "uint16") else "float"


def _decoded_bytes(spec: Any) -> int:
    each = {"uint8": 1, "uint16": 2, "float": 4}[_decoded_type(spec)]
    return int(spec.width * spec.height * spec.nchannels * each)


def _decode_and_discard(reader: Any) -> None:
    spec = reader.spec()
    right, bottom, rows = spec.x + spec.width, spec.y + spec.height, spec.tile_height or _BAND_ROWS
    for top in range(spec.y, bottom, rows):
        if spec.tile_width:
            for left in range(spec.x, right, spec.tile_width):
                _checked(reader.read_tile(left, top, spec.z, spec.format), reader)
        else:
            band = top, min(top + rows, bottom), spec.z, 0, spec.nchannels
            _checked(reader.read_scanlines(0, 0, *band, spec.format), reader)


def _checked(pixels: NDArray[Any] | None, reader: Any) -> NDArray[Any]:
    # A truncated JPEG comes back padded with grey; only the error tells.
    if pixels is None or reader.has_error:
        raise ValueError(_first_line(reader.geterror()))
    return pixels


def _utf8_name(path: Path) -> str:
    try:
        return os.fsencode(path).decode()
    except UnicodeDecodeError:
        raise ValueError(f"cannot open {str(path)!r}: the path is not valid UTF-8") from None


def _first_line(error: str) -> str:
    return error.strip().partition("\n")[0] or "unknown error"
