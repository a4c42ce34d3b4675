"""From a shot's files to an upright image and mask of the wanted size, with their camera."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightkiln.camera import Camera
from lightkiln.images import Header, as_rgba, read_header, read_image
from lightkiln.layouts.calibration import turned
from lightkiln.layouts.capture import Shot, blaming
from lightkiln.layouts.finder import Finder
from lightkiln.layouts.shrinking import shrink_image, shrink_mask

_Size = tuple[int, int]


class View(NamedTuple):
    camera: Camera
    image: NDArray[np.uint8]
    mask: NDArray[np.bool_] | None


def decode(shot: Shot, header: Header, downscale: float, finder: Finder) -> View:
    assert shot.camera
    with blaming(shot.origin):
        camera = turned(shot.camera, _turns_due(shot.camera.size, header, "its camera"))
        file, size = _source(shot, header, downscale)
        pixels = read_image(file)
        if pixels.dtype.kind == "f":
            raise ValueError("floating-point images are not supported; save 8 or 16 bits")
        image = np.rot90(shrink_image(as_rgba(pixels, "the image"), size), header.turns)
        size = image.shape[1], image.shape[0]
        masks = []
        if shot.mask:
            masks.append(shrink_mask(_read_mask(shot.mask, header), size))
        if dynamic := finder.dynamic_mask(shot.file):
            masks.append(shrink_mask(~_read_mask(dynamic, header), size))
        mask = np.logical_and.reduce(masks) if masks else None
        return View(camera.resized(size), np.ascontiguousarray(image), mask)


def same_shape(one: _Size, other: _Size) -> bool:
    """Whether one is the other resized, with each side rounded either way."""
    return abs(one[0] * other[1] - one[1] * other[0]) < max(sum(one), sum(other))


def _turns_due(size: _Size, header: Header, subject: str) -> int:
    """What makes a camera or a mask upright. Most programs ignore EXIF, but some obey it."""
    if same_shape(size, header.size):
        return header.turns
    sideways = same_shape(size[::-1], header.size)
    if sideways and header.turns % 2:
        return 0
    cause = "rotated, perhaps by its EXIF orientation," if sideways else "cropped or stretched"
    raise ValueError(
        f"the image is {header.size[0]}x{header.size[1]} but {subject} is {size[0]}x{size[1]}; "
        f"one was {cause} without the other"
    )


def _source(shot: Shot, header: Header, downscale: float) -> tuple[Path, _Size]:
    """The file to decode, and the size to bring its stored pixels to."""
    width, height = (side / downscale for side in header.size)
    if downscale > 1 and downscale % 1 == 0 and (copy := shot.copies.get(int(downscale))):
        size, turns = read_header(copy)
        if turns == header.turns and abs(size[0] - width) < 1 and abs(size[1] - height) < 1:
            return copy, size
    return shot.file, (max(1, round(width)), max(1, round(height)))


def _read_mask(file: Path, image: Header) -> NDArray[np.bool_]:
    """Upright, and False where the file is black or transparent."""
    if not file.is_file():
        raise FileNotFoundError(f"there is no mask at {file}")
    pixels = read_image(file)
    noise = 127 if file.suffix.lower() in (".jpg", ".jpeg") else 0
    has_alpha = pixels.shape[2] in (2, 4)
    lit = np.asarray((pixels[..., : pixels.shape[2] - has_alpha] > noise).any(axis=2))
    if has_alpha and not (opaque := pixels[..., -1] > 0).all():
        lit = lit & opaque if lit.any() else opaque
    return np.rot90(lit, _turns_due((lit.shape[1], lit.shape[0]), image, f"its mask {file}"))
