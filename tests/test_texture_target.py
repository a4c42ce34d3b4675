"""A target PSNR in place of a rate."""

import math
from dataclasses import replace

import numpy as np
import pytest

from lightkiln.textures import compress, rates, search
from lightkiln.textures.synthetic import brick_wall

WALL = brick_wall(64)


@pytest.mark.parametrize("target", [34, 38, 45])
def test_the_target_is_met_in_under_twice_the_steps(target, device):
    reports = []
    texture = compress(WALL, steps=1200, psnr=target, device=device, progress=reports.append)
    assert target <= texture.compare(WALL).psnr() <= target + 0.5
    assert sum(report.steps for report in reports if report.step == report.steps) <= 2 * 1200


def test_a_map_in_large_units_counts_by_its_span(device):
    texels = (WALL.texels / 255 * ([1] * 8 + [200])).astype(np.float32)
    texture = compress(replace(WALL, texels=texels), steps=400, psnr=32, device=device)
    errors = texture.compare(texels).mse / ([1] * 8 + [np.ptp(texels[..., 8]) ** 2])
    assert 32 <= -10 * np.log10(errors.mean()) <= 32.5


def test_a_target_out_of_reach_gives_the_best_and_says_so(device):
    with pytest.warns(UserWarning, match=r"60 dB is out of reach; 3 bits give 3\d\.\d\d"):
        texture = compress(WALL, steps=200, psnr=60, max_bits_per_texel=3.1, device=device)
    assert texture.bits_per_texel == 3


@pytest.mark.parametrize(
    "texels", [WALL.texels, np.zeros((16, 16, 3), np.uint8)], ids=["easy", "flat"]
)
def test_a_target_below_the_lowest_rate_gives_that_rate(texels, device):
    assert compress(texels, steps=200, psnr=12, device=device).bits_per_texel == rates.RATES[0]


def simulated_search(random):
    """The excess and the cost, on curves like those of real materials but not those that the search
    assumes, with a bump at each rate and noise in each run."""
    base, slope, haste = random.uniform([20, 4, 5], [40, 8, 20])
    bumps = dict(zip(rates.RATES, random.normal(0, 0.12, len(rates.RATES)), strict=True))
    epochs, spent = random.choice([300, 1500]), []

    def quality(rate, length):
        return base + bumps[rate] + math.sqrt(rate) * (slope - haste / math.sqrt(length))

    def run(rate, length):
        spent.append(length)
        return quality(rate, length) + random.normal(0, 0.04), rate

    target = quality(rates.RATES[random.integers(2, len(rates.RATES) - 2)], epochs / 3)
    return search.reach(target, run, rates.RATES, epochs)[0] - target, sum(spent) / epochs


def test_the_search_lands_on_simulated_materials():
    random = np.random.default_rng(0)
    excesses, costs = np.transpose([simulated_search(random) for _ in range(500)])
    assert 0 <= excesses.min() <= excesses.max() <= search.WINDOW
    assert costs.max() <= 2
    assert costs.mean() < 1.2
