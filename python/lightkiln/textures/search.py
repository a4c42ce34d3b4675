"""Finding a rate that reaches a PSNR, in less than twice the time of one run.

PSNR is nearly straight against the square root of the rate. Where runs are long enough, two short
pilots give that line. Candidates of a third of the full length then close in, and the first to land
is the result. Where two neighbouring rates straddle the window, or time is short, the length of the
run makes up the difference.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from lightkiln.textures.rates import LEAST_SLOW_RATE

WINDOW = 0.5  # dB above the target

_Result = TypeVar("_Result")

# In runs of full length. Each also has a fixed cost, for which the budget leaves room.
_PILOT, _CANDIDATE, _BUDGET = 1 / 16, 1 / 3, 1.7
_SLOW_COST = 1.7  # of a run with a cell of 2
_MOST_CANDIDATES = 8
_PILOT_EPOCHS = 60  # the fewest from which a longer run can be foretold
_FIRST_RATE = 5.0
# Real materials give about sqrt(rate) * (_SLOPE - _HASTE * epochs^-_FADING) dB, plus a constant.
_SLOPE, _HASTE, _FADING = 6.0, 55.0, 0.75
_NOISY_SPAN = 0.2  # in sqrt(rate): two runs this far apart say as much as the expected slope
_EXACT = 200.0  # dB that stand in for infinity


class _Trial(NamedTuple):
    rate: float
    epochs: float
    psnr: float


def reach(
    target: float,
    run: Callable[[float, float], tuple[float, _Result]],
    rates: Sequence[float],
    epochs: float,
) -> tuple[float, _Result]:
    """The PSNR and result of the `run(rate, epochs)` that lands in the window. Failing that, of the
    leanest that passes it, or else of the best. `rates` rise, and `epochs` are a full run's."""
    aim, length = target + WINDOW / 2, _CANDIDATE * epochs
    trials: list[_Trial] = []
    results: list[tuple[float, _Result]] = []

    def attempt(rate: float, length: float) -> _Trial:
        results.append(run(rate, length))
        trials.append(_Trial(rate, length, min(results[-1][0], _EXACT)))
        return trials[-1]

    def pilot(rate: float) -> _Trial:
        """As the candidate that it foretells."""
        short = attempt(rate, max(_PILOT * epochs, _PILOT_EPOCHS))
        gain = _HASTE * math.sqrt(rate) * (short.epochs**-_FADING - length**-_FADING)
        return _Trial(rate, length, short.psnr + gain)

    rate = min(rates, key=lambda rate: abs(rate - _FIRST_RATE))
    slope = max(_SLOPE - _HASTE * length**-_FADING, _SLOPE / 2)
    if length >= 3 * _PILOT_EPOCHS:
        first = pilot(rate)
        rate = _rate_for(aim, first, slope, rates)
        second = first if rate == first.rate else pilot(rate)
        slope = _slope(first, second, slope)
        rate = _rate_for(aim, second, slope, rates)

    pilots = len(trials)
    plan: tuple[float, float] | None = rate, length
    while plan and len(trials) < pilots + _MOST_CANDIDATES:
        if target <= attempt(*plan).psnr <= target + WINDOW:
            return results[-1]
        spent = sum(trial.epochs * _cost(trial.rate) for trial in trials) / _cost(plan[0])
        plan = _next(aim, trials[pilots:], slope, rates, _BUDGET * epochs - spent)

    passing = [n for n in range(pilots, len(trials)) if trials[n].psnr >= target]
    if passing:
        return results[min(passing, key=lambda n: (trials[n].rate, trials[n].psnr))]
    return max(results, key=lambda result: result[0])


def _cost(rate: float) -> float:
    return _SLOW_COST if rate >= LEAST_SLOW_RATE else 1


def _slope(a: _Trial, b: _Trial, expected: float) -> float:
    """Between runs of one length. The closer their rates, the more their noise would decide it, so
    the more the `expected` slope counts."""
    span = math.sqrt(b.rate) - math.sqrt(a.rate)
    slope = (span * (b.psnr - a.psnr) + _NOISY_SPAN**2 * expected) / (span**2 + _NOISY_SPAN**2)
    return min(max(slope, 1), 30)


def _rate_for(psnr: float, known: _Trial, slope: float, rates: Sequence[float]) -> float:
    root = math.sqrt(known.rate) + (psnr - known.psnr) / slope
    return min(rates, key=lambda rate: abs(math.sqrt(rate) - root))


def _epochs_for(psnr: float, rate: float, candidates: Sequence[_Trial]) -> float:
    """At a rate that has been tried. It is infinite if no run is long enough."""
    best, *others = sorted(
        (trial for trial in candidates if trial.rate == rate), key=lambda t: abs(t.psnr - psnr)
    )
    haste = _HASTE * math.sqrt(rate)
    if others and (span := others[0].epochs ** -_FADING - best.epochs**-_FADING):
        haste = max((best.psnr - others[0].psnr) / span, haste / 3)
    faded = best.epochs**-_FADING - (psnr - best.psnr) / haste
    return float(faded ** (-1 / _FADING)) if faded > 0 else math.inf


def _next(
    aim: float, candidates: Sequence[_Trial], slope: float, rates: Sequence[float], spare: float
) -> tuple[float, float] | None:
    """The rate and epochs to try after `candidates`, which all missed, with `spare` epochs left."""
    length = candidates[0].epochs
    even = sorted((t for t in candidates if t.epochs == length), key=lambda t: abs(t.psnr - aim))
    below = max((t.rate for t in even if t.psnr < aim), default=0)
    above = min((t.rate for t in even if t.psnr > aim), default=math.inf)
    between = [rate for rate in rates if below < rate < above]
    if above == rates[0]:
        return None  # the lowest rate is already too good
    # Another rate saves bytes, but a shorter run saves time.
    pressed = spare < 2 * length and any(0 < t.psnr - aim < 3 * WINDOW for t in even)
    longer = _epochs_for(aim, below, candidates) if below else math.inf
    # So does a longer one, where any higher rate would take the slow cell.
    affordable = longer <= max(spare, *(trial.epochs for trial in candidates))
    stretched = affordable and below == max(rate for rate in rates if rate < LEAST_SLOW_RATE)
    if between and not pressed and not stretched:
        slope = _slope(even[0], even[1], slope) if len(even) > 1 else slope
        return _rate_for(aim, even[0], slope, between), length

    if above == math.inf or stretched or longer <= spare / 2:
        plan = below, min(longer, length / _CANDIDATE)
    else:
        plan = above, min(_epochs_for(aim, above, candidates), length / _CANDIDATE)
    return None if plan in [trial[:2] for trial in candidates] else plan
