"""Frames for the upscaler's tests. A frame is the arguments of one call."""

from functools import cache

import numpy as np

from lightkiln.bench.upscaler_frame_accuracy import Case
from lightkiln.bench.upscaler_scores import encode
from lightkiln.tensors import to_numpy
from lightkiln.upscaler.scenes import render_sequence, texture_atlas

PLANES = "color", "depth", "motion"
SIZES = (37, 21), (74, 42)  # of `patches`

_atlas = cache(texture_atlas)


@cache
def rendered(seed, count, render_size=(48, 32), output_size=(96, 64), **options):
    options = {"atlas": _atlas(), "samples": 16, "device": "cpu"} | options
    return render_sequence(seed, render_size, output_size, count, **options)


def frames_of(clip):
    return [
        {name: getattr(clip, name)[t] for name in PLANES}
        | {"jitter": tuple(clip.jitter[t].tolist()), "exposure": float(clip.exposure[t])}
        for t in range(len(clip))
    ]


def patches(channels=3, size=SIZES[0]):
    """Six frames with motion, jitter, changing exposure, and a reset at the fifth."""
    return Case(size, SIZES[1], channels=channels).frames()


def placed(frame, put):
    return frame | {name: put(frame[name]) for name in PLANES}


def run(upscale, frames, put):
    """[T, ...], on the host."""
    return np.array([to_numpy(upscale(**placed(frame, put))) for frame in frames])


def decibels(found, expected, exposure=1.0, ldr=False):
    """The PSNR by which upscalers are scored."""
    error = encode(found, exposure, ldr) - encode(expected, exposure, ldr)
    return -10 * np.log10(np.square(error).mean() + 1e-20)
