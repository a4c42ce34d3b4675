"""Tuning the classic upsampler on training scenes, so that it is a fair rival.

Run `python -m lightkiln.bench.upscaler_tuning [material folders]`, and make the `Tuning` that it
prints the defaults.
"""

import argparse
import math
import multiprocessing
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lightkiln.bench.upscaler_scores import classic_for, score
from lightkiln.reference.upsamplers import Tuning
from lightkiln.tensors import to_numpy
from lightkiln.upscaler.sequence import Sequence

Points = NDArray[np.float64]

_FIRST_STEP, _LAST_STEP, _LONGEST_STEP = 0.25, 0.01, 0.7  # in natural logarithms


def tune(
    sequences: Iterable[Sequence],
    start: Tuning | None = None,
    *,
    evaluations: int = 500,
    seconds: float = math.inf,
    workers: int | None = None,
    report: Callable[[int, float, Tuning], object] = lambda *_: None,
) -> Tuning:
    """The constants with the best mean PSNR that a search from `start` finds.

    An evaluation scores one `Tuning` on every sequence, and none begins after `seconds`. `report`
    receives the evaluations so far, the best PSNR and its `Tuning`, whenever that improves. The
    workers are spawned, one a core by default, so a script must guard its `__main__`.
    """
    deadline = time.monotonic() + seconds
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool,
    ):
        # As arguments, the frames would cross a pipe once for every evaluation.
        paths = []
        for index, sequence in enumerate(sequences):
            paths.append(Path(folder, str(index)))
            paths[-1].write_bytes(pickle.dumps(sequence.with_planes(to_numpy)))
        if not paths:
            raise ValueError("tune: sequences must not be empty")

        best, best_psnr, spent = np.log(astuple(start or Tuning())), -math.inf, 0

        def exhausted() -> bool:
            return spent >= evaluations or time.monotonic() > deadline

        def improves(*points: Points) -> bool:
            """Score `points` side by side, and keep the best so far."""
            nonlocal best, best_psnr, spent
            points, before = points[: 0 if exhausted() else evaluations - spent], best_psnr
            jobs = [[pool.submit(_psnr, path, _tuning(p)) for path in paths] for p in points]
            spent += len(points)
            for point, row in zip(points, jobs, strict=True):
                if (psnr := float(np.mean([job.result() for job in row]))) > best_psnr:
                    best, best_psnr = point, psnr
                    report(spent, psnr, _tuning(best))
            return best_psnr > before

        # A pattern search: each constant in turn, with a step of its own, then onward along the
        # whole sweep's move, which follows the ridges where constants trade against each other.
        improves(best)
        steps = np.full(len(best), _FIRST_STEP)
        while not exhausted() and steps.max() > _LAST_STEP:
            origin = best
            for axis, move in enumerate(np.diag(steps)):
                growth = 1.5 if improves(best + move, best - move) else 0.5
                steps[axis] = min(growth * steps[axis], _LONGEST_STEP)
            if (stride := best - origin).any():
                improves(best + 0.5 * stride, best + 1.5 * stride)
        return _tuning(best)


def _tuning(logarithms: Points) -> Tuning:
    """Rounded before it is scored, so that what is printed is what was measured."""
    return Tuning(*(float(f"{value:.3g}") for value in np.exp(logarithms)))


@cache
def _sequence(path: Path) -> Sequence:
    sequence: Sequence = pickle.loads(path.read_bytes())
    return sequence


def _psnr(path: Path, tuning: Tuning) -> float:
    return score(_sequence(path), classic_for(_sequence(path), tuning), flip=False).psnr


def main() -> None:
    from lightkiln.upscaler.scenes import render_sequence, texture_atlas

    parser = argparse.ArgumentParser(description="Tune the classic upsampler on training scenes.")
    parser.add_argument("materials", nargs="*", type=Path, help="folders to texture scenes with")
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--evaluations", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=700, help="the search's time limit")
    options = parser.parse_args()
    atlas = texture_atlas(options.materials)
    best = tune(
        (
            render_sequence(seed, (96, 96), (192, 192), 64, atlas=atlas)
            for seed in range(options.sequences)
        ),
        evaluations=options.evaluations,
        seconds=options.seconds,
        report=lambda spent, psnr, tuning: print(f"{spent}: {psnr:.3f} dB, {tuning}", flush=True),
    )
    print(best)


if __name__ == "__main__":
    main()
