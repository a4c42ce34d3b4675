"""Pictures for the page."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import images
from lightkiln.textures.tones import quantized

_EMBERS = np.array([(18, 20, 33), (48, 52, 140), (190, 70, 110), (250, 160, 60), (255, 245, 210)])


def data_uri(picture: NDArray[Any], quality: int = 92) -> str:
    """A JPEG of [H, W, 3], which is uint8 or from 0 to 1."""
    return images.data_uri(quantized(picture, np.uint8), quality)


def heat(values: NDArray[Any]) -> NDArray[Any]:
    """[H, W] from 0 to 1, as colours from dark to bright."""
    stops = np.linspace(0, 1, len(_EMBERS))
    return np.dstack([np.interp(values, stops, each) for each in _EMBERS.T / 255])


def depth_colors(depth: NDArray[Any], alpha: NDArray[Any]) -> NDArray[Any]:
    """Of a rendering, whose depth is a distance times alpha. The nearest is the brightest."""
    distance = depth / np.maximum(alpha, 1e-6)
    stops = np.percentile(distance[alpha >= alpha.max() / 2], (1, 25, 50, 75, 99))
    return heat(alpha * np.interp(distance, stops, np.linspace(0.95, 0.25, len(stops))))


def motion_colors(motion: NDArray[Any], alpha: NDArray[Any]) -> NDArray[Any]:
    """The hue is the direction, and the brightness the speed. The sky is dimmed."""
    x, y = motion.astype(np.float32).transpose(2, 0, 1)
    hue = 0.55 + 0.45 * np.cos(np.arctan2(y, x)[..., None] + np.array([0, 2.1, 4.2]))
    speed = np.hypot(x, y)
    speed /= np.percentile(speed[alpha >= alpha.max() / 2], 90) + 1e-6
    return np.asarray(hue * (np.sqrt(speed.clip(0, 1)) * (0.12 + 0.88 * alpha))[..., None])


def middle(picture: NDArray[Any], share: float = 1.0) -> NDArray[Any]:
    """The square in the middle, whose side is that share of the height."""
    height, width = picture.shape[:2]
    side = round(share * height)
    top, left = (height - side) // 2, (width - side) // 2
    return picture[top : top + side, left : left + side]


def before_and_after(small: NDArray[Any], large: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The left half of a frame in its own large pixels, and the right half upscaled."""
    rows, columns = (
        (2 * np.arange(many) + 1) * few // (2 * many)
        for few, many in zip(small.shape[:2], large.shape[:2], strict=True)
    )
    half = len(columns) // 2
    return np.hstack([quantized(small, np.uint8)[rows[:, None], columns[:half]], large[:, half:]])


def mosaic(pictures: list[NDArray[Any]], side: int) -> NDArray[Any]:
    """`side`² pictures of one size, in reading order."""
    return np.vstack([np.hstack(pictures[row * side :][:side]) for row in range(side)])
