import math

import numpy as np
import pytest

from lightkiln.metrics import over_background, psnr, score_view, ssim


def ssim_by_definition(a, b):
    taps = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))
    window = np.outer(taps, taps) / taps.sum() ** 2
    padded = [np.pad(image.astype(float), [(5, 5), (5, 5), (0, 0)]) for image in (a, b)]
    scores = []
    for row, column, channel in np.ndindex(a.shape):
        x, y = (image[row : row + 11, column : column + 11, channel] for image in padded)
        mean_x, mean_y = (window * x).sum(), (window * y).sum()
        variances = (window * ((x - mean_x) ** 2 + (y - mean_y) ** 2)).sum()
        covariance = (window * (x - mean_x) * (y - mean_y)).sum()
        luminance = (2 * mean_x * mean_y + 1e-4) / (mean_x**2 + mean_y**2 + 1e-4)
        scores.append(luminance * (2 * covariance + 9e-4) / (variances + 9e-4))
    return np.mean(scores)


def test_psnr_has_a_peak_of_1():
    assert (psnr(1), psnr(0.01), psnr(0)) == (0, 20, math.inf)


@pytest.mark.parametrize("shape", [(1, 1, 1), (4, 13, 2), (19, 14, 3)])
def test_ssim_follows_its_definition(shape):
    rng = np.random.default_rng(0)
    a = rng.random(shape, np.float32)
    b = a + rng.normal(0, 0.2, shape)
    assert ssim(a, b) == pytest.approx(ssim_by_definition(a, b), abs=1e-12)
    assert ssim(a, a) == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.zeros((4, 4, 3)), np.zeros((4, 4, 1))),
        (np.zeros((4, 4, 3)), np.zeros((4, 4, 3), np.uint8)),
        (np.zeros((4, 4)), np.zeros((4, 4))),
        (np.zeros((0, 4, 3)), np.zeros((0, 4, 3))),
    ],
)
def test_ssim_refuses_other_arrays(a, b):
    with pytest.raises(ValueError, match=r"float \[H, W, C\]"):
        ssim(a, b)


def test_the_background_shows_through_alpha():
    image = np.uint8([[[255, 0, 51, 255], [255, 0, 51, 0], [255, 0, 0, 51]]])
    expected = [[[1, 0, 0.2], [0, 0.5, 1], [0.2, 0.4, 0.8]]]
    np.testing.assert_allclose(over_background(image, (0, 0.5, 1)), expected)
    np.testing.assert_array_equal(over_background(image, 1), over_background(image, (1, 1, 1)))
    for other in (image[..., :3], image / 255):
        with pytest.raises(ValueError, match="image must be uint8"):
            over_background(other, 1)


def test_masked_pixels_have_no_effect_on_a_score():
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (20, 30, 4), np.uint8)
    color = (over_background(image, 1) + rng.normal(0, 0.1, (20, 30, 3))).astype(np.float32)
    mask = np.broadcast_to(np.arange(30) < 18, (20, 30))
    cropped = score_view(color[:, :18], image[:, :18], 1)
    color[~mask] = np.nan
    assert score_view(color, image, 1, mask) == pytest.approx(cropped)
    assert 19 < cropped["psnr"] < 22
    for bad, cause in ((mask.T, "mask must be"), (mask & False, "leaves no pixel")):
        with pytest.raises(ValueError, match=cause):
            score_view(color, image, 1, bad)
