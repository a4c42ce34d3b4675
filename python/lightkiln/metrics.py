"""Measures of image quality."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_SSIM_TAPS = 11
_SSIM_SIGMA = 1.5  # pixels
_SSIM_C1, _SSIM_C2 = 0.01**2, 0.03**2


def psnr(mse: float) -> float:
    """Decibels for a mean squared error, with a peak of 1."""
    return math.inf if mse == 0 else -10 * math.log10(mse)


def ssim(
    a: NDArray[np.floating[Any]],
    b: NDArray[np.floating[Any]],
    mask: NDArray[np.bool_] | None = None,
) -> float:
    """Structural similarity of float images [H, W, C], with a peak of 1. Neither is clipped.

    It is the mean over every pixel and channel, with an 11-tap Gaussian window of 1.5 pixels
    that reads zeros beyond the edges. Pixels where `mask` [H, W] is False read as zeros too, and
    are left out of the mean.
    """
    a, b = np.asarray(a), np.asarray(b)
    if a.shape != b.shape or a.ndim != 3 or a.size == 0 or {a.dtype.kind, b.dtype.kind} != {"f"}:
        raise ValueError(
            "ssim: expected non-empty float [H, W, C] images of one shape, "
            f"got {a.dtype} {list(a.shape)} and {b.dtype} {list(b.shape)}"
        )
    counted, scores = _counted(mask, a.shape[:2]), []
    for channel in range(a.shape[2]):
        # Variances are differences of near equals, which float32 would spoil.
        x, y = (np.where(counted, image[..., channel], 0).astype(np.float64) for image in (a, b))
        mean_x, mean_y = _blur(x), _blur(y)
        product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
        covariance, variances = _blur(x * y) - product, _blur(x * x + y * y) - squares
        luminance = (2 * product + _SSIM_C1) / (squares + _SSIM_C1)
        structure = (2 * covariance + _SSIM_C2) / (variances + _SSIM_C2)
        scores.append((luminance * structure)[counted].mean())
    return float(np.mean(scores))


def score_view(
    color: NDArray[np.floating[Any]],
    image: NDArray[np.uint8],
    background: float | Sequence[float],
    mask: NDArray[np.bool_] | None = None,
    *,
    with_ssim: bool = True,
) -> dict[str, float]:
    """The "psnr" and "ssim" of `color` [H, W, 1 or 3], clipped to [0, 1], against an RGBA `image`
    laid over `background`. Pixels where `mask` [H, W] is False have no effect on either."""
    truth = over_background(image, background)
    shown = np.broadcast_to(color.clip(0, 1), truth.shape)
    errors = np.square(shown - truth)[_counted(mask, truth.shape[:2])]
    scores = {"psnr": psnr(float(errors.mean()))}
    return scores | {"ssim": ssim(shown, truth, mask)} if with_ssim else scores


def over_background(
    image: NDArray[np.uint8], background: float | Sequence[float]
) -> NDArray[np.float64]:
    """Lay uint8 [..., 4] with straight alpha over a colour, giving [..., 3] with a peak of 1."""
    if image.dtype != np.uint8 or image.shape[-1:] != (4,):
        raise ValueError(f"image must be uint8 [..., 4], got {image.dtype} {list(image.shape)}")
    alpha = image[..., 3:] / 255
    color: NDArray[np.float64] = image[..., :3] / 255 * alpha + np.asarray(background) * (1 - alpha)
    return color


def _counted(mask: NDArray[np.bool_] | None, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    counted = np.ones(shape, bool) if mask is None else np.asarray(mask, bool)
    if counted.shape != shape:
        raise ValueError(f"mask must be {list(shape)} like its image, got {list(counted.shape)}")
    if not counted.any():
        raise ValueError("cannot score a view whose mask leaves no pixel")
    return counted


def _blur(plane: NDArray[np.float64]) -> NDArray[np.float64]:
    reach = _SSIM_TAPS // 2
    window = np.exp(-0.5 * (np.arange(-reach, reach + 1) / _SSIM_SIGMA) ** 2)
    window /= window.sum()
    plane = np.pad(plane, reach)
    for _ in range(2):  # down the columns, which is the fast way, then the same transposed
        plane = np.ascontiguousarray((sliding_window_view(plane, _SSIM_TAPS, axis=0) @ window).T)
    return plane
