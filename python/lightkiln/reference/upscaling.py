"""The temporal upscaler of docs/upscaler-model.md, in float64.

Values are rounded only where the page says that they are stored. Images are [rows, columns, C], and
pixels and positions are [..., 2], as (x, y).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightkiln.reference import upscaler as stage
from lightkiln.reference.fp8 import from_e4m3, to_e4m3
from lightkiln.reference.upscaler import HISTORY_SCALE, Floats, Pair, _grid, _read, bilinear

LARGEST_COLOR = 32752
LARGEST_MOTION = 20000  # in render pixels
LARGEST_WEIGHT = 8
TAPS = np.array([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)])
NEIGHBOURS = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])


def compress(linear: ArrayLike) -> Floats:
    return np.asarray(0.36 * np.log10(100 * np.asarray(linear) + 1))


def expand(compressed: ArrayLike) -> Floats:
    return np.asarray((10 ** (np.asarray(compressed) / 0.36) - 1) / 100)


def luma(color: Floats) -> Floats:
    return np.asarray(color[..., :3] @ [0.25, 0.5, 0.25])


def chroma(color: Floats) -> Floats:
    """[..., 2]: red and blue, less green."""
    return color[..., [0, 2]] - color[..., 1:2]


def squash(difference: Floats) -> Floats:
    return np.asarray(2 * difference / np.sqrt(abs(difference) + 0.02))


def logistic(x: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


def spline_weights(fraction: Floats) -> Floats:
    """[..., 6]: of points at -2 to 3, for the natural cubic spline's value between 0 and 1."""
    bends = np.zeros((6, 6))  # each point's second derivative, from the six values
    continuity = 4 * np.eye(4) + np.eye(4, k=1) + np.eye(4, k=-1)
    bends[1:5] = np.linalg.solve(continuity, 6 * np.diff(np.eye(6), 2, axis=0))
    ends = np.stack([1 - fraction, fraction], -1)
    return np.asarray(ends @ np.eye(6)[2:4] + (ends**3 - ends) @ bends[2:4] / 6)


def spline(image: Floats, positions: Floats) -> Floats:
    first = np.floor(positions - 0.5).astype(np.int64)
    along_x, along_y = np.moveaxis(spline_weights(positions - 0.5 - first), -2, 0)
    return np.asarray(
        sum(
            along_x[..., [x]] * along_y[..., [y]] * _read(image, first + np.array([x, y]) - 2)
            for y, x in np.ndindex(6, 6)
        )
    )


def _down(image: Floats) -> Floats:
    return np.asarray(np.mean([image[y::2, x::2] for y, x in np.ndindex(2, 2)], axis=0))


def _up(image: Floats) -> Floats:
    return image.repeat(2, axis=0).repeat(2, axis=1)


def _relu(x: Floats) -> Floats:
    return np.maximum(x, 0)


class Upscaler:
    """`tensors` is `Weights.tensors`, `noise` is `dither_table()`, and sizes are (width, height).
    Motion is in render pixels."""

    def __init__(
        self,
        render_size: tuple[int, int],
        output_size: tuple[int, int],
        tensors: Mapping[str, NDArray[Any]],
        noise: NDArray[np.uint16],
        ldr: bool = False,
        reversed_depth: bool = False,
    ) -> None:
        self.render_size, self.output_size = render_size, output_size
        self.tensors, self.noise = tensors, noise
        self.ldr, self.reversed_depth = ldr, reversed_depth
        self.scale: Floats = np.divide(output_size, render_size)
        self.frame = 0
        self.history = np.zeros((*output_size[::-1], 4))
        self.weight = np.zeros((*output_size[::-1], 1))
        self.state = np.zeros((*render_size[::-1], 4))
        self.previous_motion = np.zeros((*render_size[::-1], 2))
        self.previous_jitter: Pair = (0, 0)
        self.previous_exposure = 1.0

    def __call__(
        self,
        color: ArrayLike,
        depth: ArrayLike,
        motion: ArrayLike,
        jitter: Pair = (0, 0),
        exposure: float | None = None,
        reset: bool = False,
    ) -> Floats:
        """The next frame at the output's size, with the 3 or 4 channels of `color`."""
        if reset:
            self.frame = 0
        exposure = 1.0 if self.ldr else float(np.clip(exposure or 1, 1e-12, 1e12))
        inputs = stage.Inputs(
            color=self._prepare_color(np.asarray(color, np.float64), exposure),
            depth=np.asarray(depth, np.float64),
            motion=_half(_prepare_motion(np.asarray(motion, np.float64))),
            output_size=self.output_size,
            history=self.history,
            state=self.state,
            previous_motion=self.previous_motion,
            reversed_depth=self.reversed_depth,
            previous_exposure=self.previous_exposure / exposure,
            jitter=jitter,
            previous_jitter=self.previous_jitter,
            reset=self.frame == 0,
            change_scale=4 * self.render_size[1] / 540,
            frame=self.frame,
            ldr=self.ldr,
        )
        embedding = self.tensors["embedding.weights"], self.tensors["embedding.bias"]
        tokens, candidates, _ = stage.embed(inputs, *embedding, self.noise, exact=False)
        guides, state = np.split(self._network(from_e4m3(tokens)), [8], axis=-1)
        state = _half(np.tanh(state))
        result, weight = self._filter(inputs, np.concatenate([guides, state], -1), candidates)

        stored = result if self.ldr else result / [HISTORY_SCALE, HISTORY_SCALE, HISTORY_SCALE, 1]
        self.history, self.weight = _half(stored), _half(np.minimum(weight, LARGEST_WEIGHT))
        self.state, self.previous_motion = state, candidates[0].astype(np.float64)
        self.previous_jitter, self.previous_exposure = jitter, exposure
        self.frame += 1
        result[..., :3] = np.minimum(self._expand(result[..., :3]) / exposure, 65504)
        return result[..., : np.shape(color)[-1]]

    def _compress(self, linear: Floats) -> Floats:
        return linear if self.ldr else compress(linear)

    def _expand(self, compressed: Floats) -> Floats:
        return compressed if self.ldr else expand(compressed)

    def _prepare_color(self, color: Floats, exposure: float) -> Floats:
        color = np.where(np.isfinite(color), color, 0)
        exposed = (exposure * color[..., :3]).clip(0, 1 if self.ldr else LARGEST_COLOR)
        alpha = color[..., 3] if color.shape[-1] == 4 else np.ones(color.shape[:2])
        return _half(np.dstack([exposed, alpha.clip(-LARGEST_COLOR, LARGEST_COLOR)]))

    def _dense(self, name: str, x: Floats) -> Floats:
        return np.asarray(x @ self._tensor(f"{name}.weights") + self._tensor(f"{name}.bias"))

    def _tensor(self, name: str) -> Floats:
        return np.asarray(self.tensors[name], np.float64)

    def _block(self, i: int, image: Floats) -> Floats:
        """Without its last ReLU."""
        rows, columns, _ = image.shape
        padded, kernel = np.pad(image, ((1, 1), (1, 1), (0, 0))), self._tensor(f"wide.{i}.weights")
        kernel = from_e4m3(to_e4m3(kernel)) if i == 0 else kernel
        wide = sum(
            padded[y : y + rows, x : x + columns] @ kernel[y, x] for y, x in np.ndindex(3, 3)
        )
        return self._dense(f"narrow.{i}", _relu(wide + self._tensor(f"wide.{i}.bias")))

    def _network(self, tokens: Floats) -> Floats:
        """[H, W, 12]."""
        fine = _relu(self._block(0, tokens))
        middle = _relu(self._block(1, _down(fine)))
        coarse = _relu(self._block(3, _relu(self._block(2, _down(middle)))))
        last = self._block(5, fine + _up(_relu(self._block(4, middle + _up(coarse)))))
        rows, columns, _ = last.shape
        padded = last.reshape(rows, columns, 2, 2, 12).swapaxes(1, 2).reshape(2 * rows, -1, 12)
        return padded[: self.render_size[1], : self.render_size[0]]

    def _fetch(self, inputs: stage.Inputs, motion: Floats, own_sample: Floats) -> Floats:
        """[h, w, 5]: the history's colour, alpha and weight along `motion`."""
        positions = _grid(self.output_size) + 0.5 + motion
        usable = ((positions >= 0) & (positions <= self.output_size)).all(-1, keepdims=True)
        positions = np.where(usable, positions, 0)
        past = spline(self.history, positions)
        color = past[..., :3].clip(0, 1)
        if not self.ldr:
            color = compress(np.divide(*inputs.exposures) * expand(HISTORY_SCALE * color))
        fetched = np.dstack([color, past[..., 3], bilinear(self.weight, positions)])
        unseen = np.dstack([own_sample, np.zeros(self.weight.shape)])
        return np.where(usable & (not inputs.reset), fetched, unseen)

    def _filter(
        self, inputs: stage.Inputs, guides: Floats, candidates: NDArray[np.float16]
    ) -> tuple[Floats, Floats]:
        """Steps 4 to 7: the compressed colour with its alpha, and the weight."""
        samples = np.dstack([self._compress(inputs.color[..., :3]), inputs.color[..., 3]])
        pixels = _grid(self.output_size)
        among_samples = (pixels + 0.5) / self.scale + inputs.jitter
        half_pixel = np.floor(2 * among_samples + 0.006).astype(np.int64)
        own = (half_pixel // 2).clip(0, inputs.size - 1)
        side = 2 * (half_pixel % 2) - 1
        distance = np.minimum(abs(among_samples - own - 0.5), 1)
        guides = _read(guides, own)
        nearest_motion, _, motion = (_read(candidate, own) for candidate in candidates)
        taps = np.stack([_read(samples, own + side * tap) for tap in TAPS], -2)
        own_sample = taps[..., 4, :]

        differ = abs(nearest_motion - motion).sum(-1, keepdims=True) > 0.2
        share = np.where(differ, logistic(guides[..., :1]), 0)
        fetches = [self._fetch(inputs, along, own_sample) for along in (motion, nearest_motion)]
        past, count = np.split((1 - share) * fetches[0] + share * fetches[1], [4], axis=-1)

        seen_at = (_grid(self.render_size) + 0.5 - inputs.jitter) * self.scale
        residual = samples - bilinear(past, seen_at)
        residuals = np.stack([_read(residual, own + side * tap) for tap in TAPS], -2)
        slopes = np.stack([_read(past, pixels + side * step) - past for step in NEIGHBOURS], -2)
        blur = 4 * (motion % 1) * (1 - motion % 1)

        features = [
            guides,
            squash(luma(taps - past[..., None, :])),
            squash(luma(residuals)),
            squash(luma(slopes)),
            squash(chroma(own_sample - past)),
            squash(abs(chroma(residuals.mean(-2))).sum(-1)),
            luma(past) - 0.5,
            np.log2(count + 0.02) / 3,
            4 * distance - 1,
            np.maximum(2 - 4 * (distance * self.scale).max(-1), -2),
            side / 2,
            blur.sum(-1) - 1,
            np.log2(1 + np.minimum(abs(motion).sum(-1), 63)) / 3,
            np.full(count.shape, (2 / self.scale).sum() - 2),
            np.full(count.shape, float(self.ldr)),
        ]
        hidden = _relu(self._dense("filter.1", _relu(self._dense("filter.0", np.dstack(features)))))
        z = self._dense("filter.2", hidden)
        gate, keep, to_spatial, to_sample = np.split(logistic(z[..., 20:]), 4, axis=-1)

        spatial = own_sample + _weighted(z[..., :9], taps - own_sample[..., None, :]) / 4
        second_differences = slopes[..., ::2, :] + slopes[..., 1::2, :]
        correction = gate * _weighted(z[..., 9:18], residuals) / 4
        correction -= _weighted(z[..., 18:20] * blur, second_differences) / 8
        correction[..., 3] = 0
        to_past, to_spatial = count * keep, to_spatial + 1e-4
        weight = to_past + to_spatial + to_sample
        prior = (to_past * (past + correction) + to_spatial * spatial) / (to_past + to_spatial)

        fresh, brightest = to_sample / weight, 1 if self.ldr else compress(LARGEST_COLOR)
        light = (1 - fresh) * self._expand(prior[..., :3].clip(0, brightest))
        color = self._compress(light + fresh * self._expand(own_sample[..., :3]))
        alpha = ((1 - fresh) * prior + fresh * own_sample)[..., 3]
        return np.dstack([color, alpha.clip(taps[..., 3].min(-1), taps[..., 3].max(-1))]), weight


def _prepare_motion(motion: Floats) -> Floats:
    return np.where(np.isnan(motion), -LARGEST_MOTION, motion.clip(-LARGEST_MOTION, LARGEST_MOTION))


def _half(values: Floats) -> Floats:
    return values.astype(np.float16).astype(np.float64)


def _weighted(weights: Floats, colors: Floats) -> Floats:
    """The sum of `colors` [..., n, 4] by `weights` [..., n]."""
    return np.asarray((weights[..., None] * colors).sum(-2))
