"""How near an upscaler's frames come to the truth."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import fmean
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lightkiln.metrics import psnr
from lightkiln.reference.upsamplers import ClassicUpsampler, Tuning, lanczos
from lightkiln.tensors import Tensor, to_numpy
from lightkiln.upscaler.display import tone_map
from lightkiln.upscaler.sequence import Sequence

SCORED_FRAMES = range(16, 64)  # before them, history is still filling


class Method(Protocol):
    """From one frame's NumPy planes to linear colour [H', W', 3 or 4], not exposed."""

    def __call__(
        self,
        color: Tensor,
        depth: Tensor,
        motion: Tensor,
        /,
        *,
        jitter: tuple[float, float],
        exposure: float | None,
        reset: bool,
    ) -> Tensor: ...


@dataclass(frozen=True)
class Scores:
    psnr: float  # dB with a peak of 1, from the squared error of all scored frames together
    flicker: float  # RMS error of the change from one scored frame to the next
    flip: float | None  # mean LDR-FLIP; None if it was not measured


def encode(color: NDArray[Any], exposure: float, ldr: bool) -> NDArray[np.float32]:
    """[..., 3] as it is compared: sRGB of x / (1 + x) once exposed, or if `ldr` as it is."""
    values = color[..., :3].astype(np.float32)
    return values if ldr else tone_map(values, exposure)


def score(sequence: Sequence, method: Method, *, flip: bool = True) -> Scores:
    """Run `method` from a reset. FLIP is measured if `flip` and flip-evaluator is installed."""
    if len(sequence) < SCORED_FRAMES.start + 2:
        raise ValueError(
            f"score: sequence must have {SCORED_FRAMES.start + 2} frames or more, "
            f"got {len(sequence)}"
        )
    sequence = sequence.with_planes(to_numpy)
    flip = flip and find_spec("flip_evaluator") is not None
    errors, changes, flips, last_error = [], [], [], None
    for t in range(min(len(sequence), SCORED_FRAMES.stop)):
        (x, y), exposure = sequence.jitter[t].tolist(), float(sequence.exposure[t])
        frame = method(
            sequence.color[t],
            sequence.depth[t],
            sequence.motion[t],
            jitter=(x, y),
            exposure=None if sequence.ldr else exposure,
            reset=t == 0 or bool(sequence.reset[t]),
        )
        if t not in SCORED_FRAMES:
            continue
        result, truth = (
            encode(image, exposure, sequence.ldr) for image in (to_numpy(frame), sequence.truth[t])
        )
        if result.shape != truth.shape:
            raise ValueError(
                f"score: method must return {list(truth.shape)}, got {list(result.shape)}"
            )
        error = result - truth
        errors.append(np.square(error).mean())
        if last_error is not None:
            changes.append(np.square(error - last_error).mean())
        last_error = error
        if flip:
            flips.append(_mean_flip(result, truth))
    return Scores(psnr(fmean(errors)), fmean(changes) ** 0.5, fmean(flips) if flip else None)


def mean_scores(
    sequences: Iterable[Sequence], method_for: Callable[[Sequence], Method], *, flip: bool = True
) -> Scores:
    """Each measure's mean over `sequences`, in which every sequence counts alike."""
    each = [score(sequence, method_for(sequence), flip=flip) for sequence in sequences]
    flips = [scores.flip for scores in each if scores.flip is not None]
    return Scores(
        fmean(scores.psnr for scores in each),
        fmean(scores.flicker for scores in each),
        fmean(flips) if flips else None,
    )


def lanczos_for(sequence: Sequence) -> Method:
    def method(
        color: Tensor, *_: Tensor, jitter: tuple[float, float], exposure: float | None, reset: bool
    ) -> Tensor:
        return lanczos(color, sequence.output_size, jitter, exposure or 1, sequence.ldr)

    return method


def classic_for(sequence: Sequence, tuning: Tuning | None = None) -> Method:
    sizes = sequence.render_size, sequence.output_size
    return ClassicUpsampler(*sizes, sequence.ldr, sequence.reversed_depth, tuning or Tuning())


def _mean_flip(result: NDArray[np.float32], truth: NDArray[np.float32]) -> float:
    import flip_evaluator

    images = (np.ascontiguousarray(image.clip(0, 1)) for image in (truth, result))
    return float(flip_evaluator.evaluate(*images, "LDR", applyMagma=False)[1])
