"""Measures of image quality."""

import math


def psnr(mse: float) -> float:
    """Decibels for a mean squared error, with a peak of 1."""
    return math.inf if mse == 0 else -10 * math.log10(mse)
