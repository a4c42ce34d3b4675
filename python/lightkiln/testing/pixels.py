"""What the pixel codecs must give, which is exact."""

from lightkiln.reference import pixels as reference
from lightkiln.tensors import Tensor, to_numpy
from lightkiln.testing.expected import Expected


def decode_pixels(packed: Tensor, format: str, plane: str = "color") -> Expected:
    """As `pixels.decode`, for rows with no padding."""
    return Expected(reference.decode(to_numpy(packed), _known(format), plane), 0)


def encode_pixels(color: Tensor, format: str) -> Expected:
    """As `pixels.encode`."""
    return Expected(reference.encode(to_numpy(color), _known(format)), 0)


def _known(format: str) -> str:
    if format not in reference.LAYOUTS:
        raise ValueError(f"format must be one of {', '.join(reference.LAYOUTS)}, got {format!r}")
    return format
