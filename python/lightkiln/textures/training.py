"""One training run: its buffers on the device, and the stages between batches of steps."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native
from lightkiln.metrics import psnr
from lightkiln.progress import Progress, Reporter
from lightkiln.tensors import BYTE, empty, upload
from lightkiln.textures import layout, quantization
from lightkiln.textures.conditioning import Conditioner
from lightkiln.textures.layout import Layout
from lightkiln.textures.quantization import WeightFormat
from lightkiln.textures.recipe import Recipe
from lightkiln.textures.source import Source

_BATCH_SECONDS = 0.2  # between progress reports, and chances for Ctrl-C
_BASIS_UPDATES = 10  # evenly spaced, after a doubling series at the start
_ROUNDING_STAGES = 4
# Under a larger weight, gradients saturate their fixed-point range and the level gets worse.
_MOST_MIP_WEIGHT = 8
_BALANCING_STARTS = 0.35  # of the run; before, small levels lag by their noise alone
_NEGLIGIBLE_ERROR = 1e-6  # 60 dB: no level is held to more


@dataclass(frozen=True, kw_only=True)
class Job:
    source: Source
    layout: Layout
    gains: NDArray[np.float32]  # [C]: gradient at the network's output per unit of error
    mask_channel: int  # or -1
    ignore_masked: bool
    weight_format: WeightFormat
    steps: int
    steps_per_epoch: int
    seed: int
    recipe: Recipe


class Trainer:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.step = 0
        self._conditioner = Conditioner(job.weight_format)
        self._measured = max(1, int(np.count_nonzero(job.gains)))  # channels
        self._workspace = self._bytes((_native.texture_train_workspace(job.layout.native),))
        self.latents = self._bytes((job.layout.code_bytes,))
        self._ranges, self._gains = self._upload(job.source.ranges), self._upload(job.gains)
        self.parameters = self._upload(layout.first_parameters(job.layout, job.seed))
        self.moments = self._upload(np.zeros((2, layout.PARAMETERS), np.float32))
        self.basis = self._upload(Conditioner.first_basis())
        self.history = self._upload(
            np.zeros((_native.GRADIENT_HISTORY, layout.PARAMETERS), np.float32)
        )
        # Each level's squared error and texels, then skipped steps and scratch.
        self.totals = self._upload(np.zeros((layout.MAX_LEVELS + 1, 2)))
        self._balanced_totals = self.totals.numpy().copy()
        self.mip_weights = np.ones((1, layout.MAX_LEVELS - 1), np.float32)
        self._caution = 1.0  # scales the rates of the network and the taps
        self._checkpoint = (0, 0.0, self.parameters.numpy().copy())  # step, skipped, parameters

    def _bytes(self, shape: tuple[int, ...]) -> _native.Array:
        return empty(shape, BYTE, self.job.source.device, self.job.source.stream)

    def _upload(self, values: NDArray[Any]) -> _native.Array:
        return upload(values, self.job.source.device)

    def advance(self, end: int) -> None:
        """Enqueue the steps up to `end`."""
        job, recipe, per_epoch = self.job, self.job.recipe, self.job.steps_per_epoch
        schedule = recipe.schedule(self.step, end, job.steps, job.steps / per_epoch)
        schedule[:, :2] *= self._caution
        tensors = (
            *(self.latents, job.source.texels, job.source.mips, self._ranges, self._gains),
            *(self.parameters, self.moments, self.basis, self.history),
            *(self.totals, self._workspace),
        )
        _native.texture_train(
            tensors,
            job.source.stream,
            job.layout.native,
            (job.mask_channel, job.ignore_masked, recipe.mask_margin),
            self.mip_weights,
            job.seed,
            self.step,
            per_epoch,
            schedule,
            recipe.network_betas,
        )
        self.step = end

    def recondition(self, frozen: int) -> None:
        """Renew the optimiser's basis, having rounded the weights of `frozen` inputs.

        If the network has diverged, it returns to the last stage and goes on at a lower rate.
        """
        parameters, moments = self.parameters.numpy(), self.moments.numpy()
        skipped = self.totals.numpy()[-1, 0]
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

    def level_lags(self) -> NDArray[np.float64]:
        """How many dB levels 1 and on have been below level 0 since they were last balanced. It is
        empty if some level has not been visited."""
        errors, texels = (self.totals.numpy() - self._balanced_totals)[: self.job.layout.levels].T
        if not texels.all():
            return np.zeros(0)
        decibels = 10 * np.log10(errors / (texels * self._measured) + _NEGLIGIBLE_ERROR)
        return np.asarray(decibels[1:] - decibels[0])

    def balance_levels(self) -> None:
        """Shift the loss toward the levels that lag."""
        if not len(lags := self.level_lags()):
            return
        self._balanced_totals = self.totals.numpy().copy()
        if self.step >= _BALANCING_STARTS * self.job.steps:
            factors = np.clip(10 ** ((lags - self.job.recipe.mip_lag) / 10), 0.5, 2)
            # Level l has 1 / 4^l of the texels, so at these weights none outweighs level 0.
            most = np.minimum(4.0 ** np.arange(1, len(lags) + 1), _MOST_MIP_WEIGHT)
            self.mip_weights[0, : len(lags)] = np.clip(
                self.mip_weights[0, : len(lags)] * factors, 1, most
            )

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
        started, batch, reported = time.perf_counter(), 1, self.totals.numpy().copy()
        while self.step < steps:
            first, before = self.step, time.perf_counter()
            self.advance(min(first + batch, steps, *(mark for mark in stages if mark > first)))
            totals = self.totals.numpy().copy()
            now = time.perf_counter()
            batch = 1 + int(_BATCH_SECONDS * (self.step - first) / max(now - before, 1e-6))
            error, texels = totals[0] - reported[0]
            reported = totals
            quality = psnr(error / (texels * self._measured)) if texels else float("nan")
            report(Progress(self.step, steps, quality, now - started, int(totals[-1, 0])))
            if self.step in stages:
                self.recondition(stages[self.step])
                self.balance_levels()
        return int(reported[-1, 0])

    def tensors(self) -> dict[str, NDArray[Any]]:
        """The trained tensors of a `Model`."""
        weights, taps, offsets, biases = layout.split_parameters(self.parameters.numpy())
        scales, shape = self._conditioner.scales, self.job.layout
        return {
            "latents": self.latents.numpy(),
            **quantization.store_inputs(
                taps[: shape.tap_rows], offsets[: shape.levels - 1], shape.cell
            ),
            "weights": quantization.store_weights(weights, scales, self.job.weight_format),
            "weight_scales": scales,
            "biases": biases.copy(),
            "ranges": self.job.source.ranges,
        }
