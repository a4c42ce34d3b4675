"""One training run: its buffers on the device, and the stages between batches of steps."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native
from lightkiln.metrics import psnr
from lightkiln.progress import Progress, Reporter
from lightkiln.tensors import Stream, Tensor, empty, upload
from lightkiln.textures import layout, quantization
from lightkiln.textures.conditioning import Conditioner
from lightkiln.textures.quantization import WeightFormat
from lightkiln.textures.recipe import Recipe

_BYTES = np.dtype(np.uint8)
_BATCH_SECONDS = 0.2  # between progress reports, and chances for Ctrl-C
_BASIS_UPDATES = 10  # evenly spaced, after a doubling series at the start
_ROUNDING_STAGES = 4


@dataclass(frozen=True, kw_only=True)
class Job:
    source: Tensor  # [H, W, C], on `device`
    device: int
    stream: Stream
    size: tuple[int, int]
    features: tuple[int, int]
    ranges: NDArray[np.float32]  # [C, 4]
    gains: NDArray[np.float32]  # [C]: gradient at the network's output per unit of error
    mask_channel: int  # or -1
    weight_format: WeightFormat
    steps: int
    seed: int
    recipe: Recipe


class Trainer:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.step = 0
        self._conditioner = Conditioner(job.weight_format)
        self._workspace = self._bytes((_native.texture_train_workspace(*job.size, *job.features),))
        self.fine = self._bytes(layout.grid_shape(job.size, layout.FINE_CELL, job.features[0] // 2))
        self.coarse = self._bytes(
            layout.grid_shape(job.size, layout.COARSE_CELL, job.features[1] // 2)
        )
        self._ranges, self._gains = self._upload(job.ranges), self._upload(job.gains)
        self.parameters = self._upload(layout.first_parameters(len(job.gains), job.seed))
        self.moments = self._upload(np.zeros((2, layout.PARAMETERS), np.float32))
        self.basis = self._upload(Conditioner.first_basis())
        self.history = self._upload(
            np.zeros((_native.GRADIENT_HISTORY, layout.PARAMETERS), np.float32)
        )
        self.totals = self._upload(np.zeros(4))  # squared error, texels, skipped steps, scratch
        self._caution = 1.0  # scales the rates of the network and the taps
        self._checkpoint = (0, 0.0, self.parameters.numpy().copy())  # step, skipped, parameters

    def _bytes(self, shape: tuple[int, ...]) -> _native.Array:
        return empty(shape, _BYTES, self.job.device, self.job.stream)

    def _upload(self, values: NDArray[Any]) -> _native.Array:
        return upload(values, self.job.device)

    def advance(self, end: int) -> None:
        """Enqueue the steps up to `end`."""
        job, recipe = self.job, self.job.recipe
        per_epoch = recipe.steps_per_epoch(job.size, job.steps)
        schedule = recipe.schedule(self.step, end, job.steps, job.steps / per_epoch)
        schedule[:, :2] *= self._caution
        tensors = (
            *(self.fine, self.coarse, job.source, self._ranges, self._gains, self.parameters),
            *(self.moments, self.basis, self.history, self.totals, self._workspace),
        )
        _native.texture_train(
            tensors,
            job.stream,
            (*job.size, len(job.gains)),
            job.mask_channel,
            job.seed,
            self.step,
            per_epoch,
            schedule,
            recipe.network_betas,
            recipe.latent_betas,
        )
        self.step = end

    def recondition(self, frozen: int) -> None:
        """Renew the optimiser's basis, having rounded the weights of `frozen` inputs.

        If the network has diverged, it returns to the last stage and goes on at a lower rate.
        """
        parameters, moments = self.parameters.numpy(), self.moments.numpy()
        skipped = self.totals.numpy()[2]
        last_step, last_skipped, last_parameters = self._checkpoint
        if skipped - last_skipped > (self.step - last_step) / 10:
            # A network that overflows has no gradient to lead it back.
            parameters, moments = last_parameters, np.zeros_like(moments)
            self._caution /= 4
        else:
            self._conditioner.observe(self.history.numpy()[: self.step])
        if frozen > self._conditioner.frozen:
            self._conditioner.round_weights(parameters, frozen)
        self._checkpoint = (self.step, skipped, parameters.copy())
        self.parameters = self._upload(parameters)
        weight = 1 - self.job.recipe.network_betas[1] ** self.step
        self.basis = self._upload(self._conditioner.basis(moments[1], weight))
        self.moments = self._upload(moments)

    def stages(self) -> dict[int, int]:
        """The steps after which to recondition, and how many inputs are frozen from then on."""
        steps, history = self.job.steps, _native.GRADIENT_HISTORY
        spacing = max(steps // _BASIS_UPDATES, history)
        begin, end = self.job.recipe.weight_rounding
        marks = [history << n for n in range((spacing // history).bit_length() - 1)]
        stages = dict.fromkeys([*marks, *range(spacing, int(begin * steps), spacing)], 0)
        for stage, done in enumerate(np.linspace(begin, end, _ROUNDING_STAGES), start=1):
            stages[max(1, int(done * steps))] = layout.WIDTH * stage // _ROUNDING_STAGES
        return dict(sorted(stages.items()))

    def run(self, report: Reporter) -> int:
        """Train to the end, and return the number of skipped steps.

        Batches are cut by the clock, which does not change the result.
        """
        steps, stages = self.job.steps, self.stages()
        measured = max(1, np.count_nonzero(self.job.gains))
        started, batch, reported = time.perf_counter(), 1, np.zeros(4)
        while self.step < steps:
            first, before = self.step, time.perf_counter()
            self.advance(min(first + batch, steps, *(mark for mark in stages if mark > first)))
            totals = self.totals.numpy().copy()
            now = time.perf_counter()
            batch = 1 + int(_BATCH_SECONDS * (self.step - first) / max(now - before, 1e-6))
            error, texels, _, _ = totals - reported
            reported = totals
            quality = psnr(error / (texels * measured)) if texels else float("nan")
            report(Progress(self.step, steps, quality, now - started, int(totals[2])))
            if self.step in stages:
                self.recondition(stages[self.step])
        return int(reported[2])

    def tensors(self) -> dict[str, NDArray[Any]]:
        """The trained tensors of a `Model`."""
        weights, taps, biases = layout.split_parameters(self.parameters.numpy())
        scales = self._conditioner.scales
        return {
            "fine": self.fine.numpy(),
            "coarse": self.coarse.numpy(),
            "taps": taps.astype(np.float16),
            "weights": quantization.store_weights(weights, scales, self.job.weight_format),
            "weight_scales": scales,
            "biases": biases.copy(),
            "ranges": self.job.ranges,
        }
