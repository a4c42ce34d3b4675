"""Upsamplers that learn nothing, against which the upscaler is judged. They work in float32.

Positions are (x, y) in pixels, with y down. Render pixel p holds one sample, at p + 0.5 − jitter,
and its motion leads to where that point was a frame ago, in render pixels. Inside this module
images are planar, [C, H, W], on which NumPy is several times as fast.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Pair = tuple[float, float]
Size = tuple[int, int]
Kernel = Callable[[Floats], Floats]  # from an offset along one axis, in render pixels, to a weight

_BRIGHTEST = 65504.0
_SPREAD_SIGMA = 1.3  # render pixels, over which the samples' standard deviation is taken
_LEAST_SPREAD = 0.08  # of the luma; it spares thin details that this frame's samples all miss


@dataclass(frozen=True)
class Tuning:
    """All positive. Lengths are output pixels, and a sample at a pixel's centre weighs 1."""

    sample_sigma: float = 0.304  # of the Gaussian that weighs this frame's samples
    fallback_weight: float = 0.0244  # of the spatial enlargement
    still_history: float = 12.3  # the most that history can weigh, at rest
    moving_history: float = 0.607  # and in motion, where each resampling blurs it
    half_speed: float = 0.00193  # a frame; here a pixel counts as half at rest, half in motion
    still_box: float = 14  # how far history may stray, in standard deviations of nearby samples
    moving_box: float = 1.3
    motion_rejection: float = 0.606  # a change of motion of 1 / this halves the weight and the box
    history_sharpness: float = 0.595  # of the cubic that resamples it; 0.5 is Catmull-Rom
    tone: float = 0.718  # colours are blended as x / (1 + tone · x), once exposed


class _Taps(NamedTuple):
    """For each of M output pixels along an axis, the N nearest samples."""

    indices: NDArray[np.intp]  # [N, M], clamped to the edge
    offsets: Floats  # [N, M], in render pixels


class _Window:
    """The `side` × `side` samples nearest to each output pixel's centre."""

    def __init__(self, render_size: Size, output_size: Size, jitter: Pair, side: int) -> None:
        axes = []
        for render, output, shift in zip(render_size, output_size, jitter, strict=True):
            centres = (np.arange(output) + 0.5) * render / output - 0.5 + shift
            indices = np.floor(centres + 1 - side / 2).astype(np.intp) + np.arange(side)[:, None]
            axes.append(_Taps(indices.clip(0, render - 1), (indices - centres).astype(np.float32)))
        self.x, self.y = axes

    def mean(self, image: Floats, across: Kernel, down: Kernel | None = None) -> Floats:
        for axis, taps, kernel in ((-1, self.x, across), (-2, self.y, down or across)):
            weights = kernel(taps.offsets)
            weights = (weights / weights.sum(axis=0)).reshape(len(weights), -1, *[1] * (-1 - axis))
            total = image.take(taps.indices[0], axis) * weights[0]
            for indices, weight in zip(taps.indices[1:], weights[1:], strict=True):
                total += image.take(indices, axis) * weight
            image = total
        return image

    def weight(self, across: Kernel, down: Kernel) -> Floats:
        return np.outer(down(self.y.offsets).sum(axis=0), across(self.x.offsets).sum(axis=0))

    def clamp(self, values: Floats, image: Floats) -> Floats:
        """`values` held within the range of the samples of `image`."""
        for extreme, bound in ((np.minimum, np.maximum), (np.maximum, np.minimum)):
            rows = extreme.reduce(image.take(self.x.indices, -1), -2)
            values = bound(values, extreme.reduce(rows.take(self.y.indices, -2), -3))
        return values

    def at_nearest(self, image: Floats, distance: NDArray[Any]) -> Floats:
        """The sample of `image` with the least `distance`."""
        for axis, (first, *others) in ((-1, self.x.indices), (-2, self.y.indices)):
            least, chosen = distance.take(first, axis), image.take(first, axis)
            for indices in others:
                there = distance.take(indices, axis)
                chosen = np.where(there < least, image.take(indices, axis), chosen)
                least = np.minimum(there, least)
            distance, image = least, chosen
        return image


def _gaussian(sigma: float) -> Kernel:
    # The floor keeps a pixel's weights from all vanishing, however narrow the kernel.
    return lambda offsets: np.exp(-np.minimum(0.5 * np.square(offsets / sigma), 30))


def _lanczos(lobes: int) -> Kernel:
    return lambda offsets: np.sinc(offsets) * np.sinc(offsets / lobes)


def _planar(image: NDArray[Any]) -> Floats:
    return np.ascontiguousarray(np.moveaxis(image, -1, 0), np.float32)


def _compress(linear: Floats, gain: float) -> Floats:
    """A gain of 0 changes nothing."""
    return linear / (1 + gain * linear)


def _expand(compressed: Floats, gain: float) -> Floats:
    return compressed / np.maximum(1 - gain * compressed, 1e-6)


def _to_ycocg(rgb: Floats) -> Floats:
    red, green, blue = 0.5 * rgb
    magenta = 0.5 * (red + blue)
    return np.stack([green + magenta, red - blue, green - magenta])


def _to_rgb(ycocg: Floats) -> Floats:
    luma, orange, green = ycocg
    return np.stack([luma - green + orange, luma + green, luma - green - orange])


def _cubic_weights(t: Floats, sharpness: float) -> tuple[Floats, ...]:
    """Keys' cubic at offsets −1 to 2 from a fraction `t`. A sharpness of 0.5 is Catmull-Rom."""
    lobes, smooth = -sharpness * t * (1 - t), t * t * (3 - 2 * t)
    first, last = lobes * (1 - t), lobes * t
    return first, 1 - smooth - last, smooth - first, last


def _bicubic(image: Floats, x: Floats, y: Floats, sharpness: float) -> Floats:
    """At indices `x` and `y`, which lie within the image."""
    padded = np.pad(image, ((0, 0), (1, 2), (1, 2)), "edge")
    texels, pitch = padded.reshape(len(image), -1), padded.shape[2]
    left, top = np.floor(x), np.floor(y)
    corner = top.astype(np.intp) * pitch + left.astype(np.intp)
    across, result = _cubic_weights(x - left, sharpness), np.zeros_like(image)
    for row, down in enumerate(_cubic_weights(y - top, sharpness)):
        for column, weight in enumerate(across):
            tap = texels.take(corner + (row * pitch + column), 1, mode="wrap")  # the quickest mode
            tap *= weight * down
            result += tap
    return result


def _spread(ycocg: Floats, window: _Window) -> Floats:
    moments = window.mean(np.concatenate([ycocg, ycocg * ycocg]), _gaussian(_SPREAD_SIGMA))
    variance = np.maximum(moments[3:] - np.square(moments[:3]), 0)
    return np.asarray(np.sqrt(variance) + _LEAST_SPREAD * moments[0])


def lanczos(
    color: NDArray[Any],
    output_size: Size,
    jitter: Pair = (0, 0),
    exposure: float = 1,
    ldr: bool = False,
) -> Floats:
    """One frame [H, W, 3 or 4] enlarged by Lanczos-3, as linear [H', W', 3].

    It filters x / (1 + x) of the exposed colour, and holds each pixel within the range of its four
    nearest samples, so that neither highlights nor edges ring.
    """
    gain, size = 0 if ldr else float(exposure), (color.shape[1], color.shape[0])
    samples = _compress(_planar(color[..., :3]).clip(0, _BRIGHTEST), gain)
    sharp = _Window(size, output_size, jitter, 6).mean(samples, _lanczos(3))
    bounded = _Window(size, output_size, jitter, 2).clamp(sharp, samples)
    return np.moveaxis(_expand(bounded, gain), 0, -1)


class _History(NamedTuple):
    color: Floats  # [3, H', W'], compressed YCoCg
    weight: Floats  # [H', W'], of the samples behind each colour
    motion: Floats  # [2, H', W'], in output pixels
    gain: float  # of the compression


class ClassicUpsampler:
    """Temporal antialiasing with upsampling, as games do it without a network.

    Each output pixel is a weighted mean of three things: its reprojected history, clamped to the
    colours around it; this frame's samples under a narrow kernel; and a little of a spatial
    enlargement, which takes over where the other two have nothing.
    """

    def __init__(
        self,
        render_size: Size,
        output_size: Size,
        ldr: bool = False,
        reversed_depth: bool = False,
        tuning: Tuning = Tuning(),
    ) -> None:
        self.render_size, self.output_size = render_size, output_size
        self.ldr, self.reversed_depth, self.tuning = ldr, reversed_depth, tuning
        self._scale = np.divide(output_size, render_size, dtype=np.float32)
        self._history: _History | None = None

    def __call__(
        self,
        color: NDArray[Any],
        depth: NDArray[Any],
        motion: NDArray[Any],
        jitter: Pair = (0, 0),
        exposure: float | None = None,
        reset: bool = False,
    ) -> Floats:
        """From [H, W, 3 or 4], [H, W] and [H, W, 2] to linear [H', W', 3], not exposed. With no
        `exposure`, the frame's mean is taken as middle grey."""
        shapes = [list(plane.shape[:2]) for plane in (color, depth, motion)]
        if shapes != 3 * [expected := list(self.render_size[::-1])]:
            raise ValueError(f"color, depth and motion must be {expected} pixels, got {shapes}")
        tuning, linear = self.tuning, _planar(color[..., :3]).clip(0, _BRIGHTEST)
        exposure = exposure or 0.18 / max(float(linear.mean()), 1e-4)
        gain = 0 if self.ldr else tuning.tone * float(exposure)
        compressed = _compress(linear, gain)
        samples = _to_ycocg(compressed)
        window = partial(_Window, self.render_size, self.output_size, jitter)
        near, around = window(2), window(3)
        distance = -depth if self.reversed_depth else depth
        flow = near.at_nearest(_planar(motion) * self._scale[:, None, None], distance)

        spatial = near.clamp(window(4).mean(samples, _lanczos(2)), samples)
        kernels = [_gaussian(tuning.sample_sigma / scale) for scale in self._scale]
        weight = around.weight(*kernels)
        total = weight * around.mean(samples, *kernels) + tuning.fallback_weight * spatial
        weight += tuning.fallback_weight
        if self._history and not reset:
            past, past_weight, change = self._reproject(self._history, flow, gain)
            speed = np.linalg.norm(flow, axis=0)
            moving = speed / (speed + tuning.half_speed)
            # Where a pixel's motion is not what its history's was, that is likely another surface.
            trust = 1 / (1 + tuning.motion_rejection * change)
            box = trust * ((1 - moving) * tuning.still_box + moving * tuning.moving_box)
            reach = box * _spread(samples, window(5))
            cap = 1 / ((1 - moving) / tuning.still_history + moving / tuning.moving_history)
            past_weight = trust * np.minimum(past_weight, cap)
            total += past_weight * np.minimum(np.maximum(past, spatial - reach), spatial + reach)
            weight += past_weight
        self._history = _History(total / weight, weight, flow, gain)
        result = _to_rgb(self._history.color).clip(0, compressed.max())
        return np.moveaxis(_expand(result, gain), 0, -1)

    def _reproject(
        self, history: _History, flow: Floats, gain: float
    ) -> tuple[Floats, Floats, Floats]:
        """Each pixel's colour and weight a frame ago, and how much its motion has changed since."""
        (width, height), color = self.output_size, history.color
        if gain != history.gain:
            color = _to_ycocg(_compress(_expand(_to_rgb(color).clip(0), history.gain), gain))
        x = flow[0] + np.arange(width, dtype=np.float32)
        y = flow[1] + np.arange(height, dtype=np.float32)[:, None]
        on_screen = (x > -0.5) & (x < width - 0.5) & (y > -0.5) & (y < height - 0.5)
        x, y = x.clip(0, width - 1), y.clip(0, height - 1)
        planes = np.concatenate([color, history.weight[None]])
        past = _bicubic(planes, x, y, self.tuning.history_sharpness)
        source = np.rint(y).astype(np.intp) * width + np.rint(x).astype(np.intp)
        change = np.linalg.norm(history.motion.reshape(2, -1).take(source, 1) - flow, axis=0)
        return past[:3], np.maximum(past[3], 0) * on_screen, change
