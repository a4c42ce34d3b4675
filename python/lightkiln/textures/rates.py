"""Choosing a texture's grids: those of level 0 from a bit rate, and the mips' from what is left."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from lightkiln import arguments
from lightkiln.textures import layout
from lightkiln.textures.layout import Features, Layout

MAX_RATE = 20.0
# Below both of these rates the fine grid is narrow. Past the first, so many latents would slow
# sampling and swell training's memory. Past the second, precision is worth more than their number.
_WIDE_RATE, _WIDE_RATE_A_CHANNEL = 5.0, 0.6
_NARROW_SHARE = 0.9  # of the least wide rate, at which narrow latents are about as good
_MIP_SHARE = 0.08  # of the file without mips
_LEAST_HEADER, _MIP_HEADER = 800, 330  # bytes: of any file, and the most that mips add
_OWN_TAPS_FROM = 16_000  # bytes for the mips, from which later pairs get taps of their own
_PAIR_GROWTH = 2  # in rate, from one later pair to the next: small levels hold more detail a texel


@cache
def _ladder(cell: int, narrow: bool = False) -> dict[float, Features]:
    """For each rate in rising order, the feature counts that are as even as can be."""
    ranked = sorted(layout.FEATURE_COUNTS, key=lambda pair: -abs(pair[0] - pair[1]) + pair[0] / 100)
    shapes = [(*pair, layout.NARROW_BITS) if narrow else pair for pair in ranked]
    return dict(sorted({layout.rate_of(cell, shape): shape for shape in shapes}.items()))


# A cell of 4 trains and decodes faster, so it serves as far as it reaches.
RATES = [*_ladder(4), *(rate for rate in _ladder(2) if max(_ladder(4)) < rate <= MAX_RATE)]
LEAST_SLOW_RATE = RATES[len(_ladder(4))]


def _least_wide_rate(channels: int) -> float:
    return min(_WIDE_RATE, _WIDE_RATE_A_CHANNEL * channels)


def rising_rates(channels: int) -> list[float]:
    """Those along which quality rises."""
    wide = _least_wide_rate(channels)
    return [rate for rate in RATES if not _NARROW_SHARE * wide < rate < wide]


def _within(rate: float, cell: int, narrow: bool = False) -> Features:
    """The most that fit `rate`, or else the fewest."""
    rates = list(_ladder(cell, narrow))
    return _ladder(cell, narrow)[rates[max(bisect_right(rates, rate) - 1, 0)]]


def check_rate(rate: float, name: str = "bits_per_texel") -> None:
    arguments.number(rate, name, RATES[0], MAX_RATE)


def plan(
    size: tuple[int, int],
    channels: int,
    bits_per_texel: float,
    features: Sequence[Any] | None = None,
    cell: int | None = None,
    mips: bool = False,
    narrow: bool = True,
) -> Layout:
    """The layout with the highest rate up to `bits_per_texel`, or else with those `features`.
    Without `narrow`, a rate always gives 4-bit latents."""
    if cell not in (None, *layout.CELLS):
        raise ValueError(f"cell must be 2 or 4, got {cell!r}")
    if features is None:
        check_rate(bits_per_texel)
        cell = cell or (4 if bits_per_texel < LEAST_SLOW_RATE else 2)
        if bits_per_texel < (least := min(_ladder(cell))):
            raise ValueError(f"a cell of {cell} takes at least {least} bits, got {bits_per_texel}")
        narrow = narrow and cell == 4 and bits_per_texel < _least_wide_rate(channels)
        features = _within(bits_per_texel, cell, narrow)
    cell = int(cell or 4)
    pair: Any = tuple(features) if np.iterable(features) else features
    if type(pair) is tuple and pair[:2] in layout.FEATURE_COUNTS and pair[2:] in ((), (2,)):
        pair = tuple(map(int, pair))
    plain = Layout(size, channels, cell, (pair,), 1, cell**2)
    return _with_mips(plain) if mips and size != (1, 1) else plain


def _with_mips(plain: Layout) -> Layout:
    """The richest later pairs that keep within the mips' share, or else the leanest."""
    levels, tap_row = layout.level_count(plain.size), math.prod(layout.TAP_ROW)
    network = layout.NEURONS * (layout.WIDTH + 8)  # at its smallest
    file = plain.code_bytes + network + 2 * tap_row * plain.tap_rows + _LEAST_HEADER
    budget = _MIP_SHARE * file - _MIP_HEADER - layout.WIDTH * (levels - 1)
    tap_rows = layout.shared_tap_rows(plain.cell)
    tap_rows += layout.LATER_TAP_ROWS if budget >= _OWN_TAPS_FROM else 0
    most_latents = plain.latents + 2 * (budget - tap_row * (tap_rows - plain.tap_rows))

    later = range(len(layout.pair_levels(plain.cell, levels)) - 1)
    for rate in reversed(_ladder(layout.LATER_CELL)):
        pairs = [_within(rate * _PAIR_GROWTH**n, layout.LATER_CELL) for n in later]
        chosen = replace(
            plain, features=(*plain.features, *pairs), levels=levels, tap_rows=tap_rows
        )
        if chosen.latents <= most_latents:
            break
    return chosen
