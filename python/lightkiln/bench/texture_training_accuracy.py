"""A training step's distance from its reference."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln.bench.results import Deviation, relative_error
from lightkiln.bench.texture_cases import RELATIVE, Case, parameter_error
from lightkiln.devices import device_number
from lightkiln.reference import optimizers
from lightkiln.reference import textures as reference
from lightkiln.tensors import upload
from lightkiln.testing.textures import as_reference, for_device
from lightkiln.textures import Recipe, layout, quantization
from lightkiln.textures.source import Source
from lightkiln.textures.training import Job, Trainer

# (CPU, GPU). hardGELU's slope jumps at +-1.5, and training cannot leave out the texels near there.
# On the GPU about one sum in a thousand is rounded across, which costs up to a percent.
_LOSS_GRADIENT_TOLERANCE = (1e-5, 2e-2)
_MASK_WEIGHT = 2.0
_SHRINK = 0.01  # weight decay in each probed step


class _Probe(Recipe):
    """Two steps that can be watched from outside. The first scatters the latents and snaps them
    to levels, where their codes tell their values. The second moves each by one level."""

    def schedule(self, first: int, end: int, steps: int, epochs: float) -> NDArray[np.float32]:
        rates = (self.network_rate, self.tap_rate)
        scatter = [(0, 0, rate, 0, 0, 0, 1) for rate in (0.45, 0.1)]
        moves = [(0, 0, rate, 0, 0, 0, 0) for rate in (layout.LATENT_STEP, 4 * layout.LATENT_STEP)]
        table = [
            [*rates, _SHRINK, 1, *scatter[0], *scatter[1]],
            [*rates, _SHRINK, _MASK_WEIGHT, *moves[0], *moves[1]],
        ]
        return np.array(table[first:end], np.float32)


def training(case: Case, device: str) -> Iterator[Deviation]:
    """The second step of a run: its loss gradient, and what both optimisers make of it."""
    random, number, shape = np.random.default_rng(3), device_number(device), case.layout()
    sources = [case.source(level=level) for level in range(shape.levels)]
    mips = np.concatenate([each.reshape(-1, case.channels) for each in sources])[
        sources[0][..., 0].size :
    ]
    ranges = case.model().ranges.copy()
    ranges[:, 2:] = 0, 1
    gains = random.uniform(1, 4, case.channels).astype(np.float32)
    steps = np.full(shape.latents, layout.LATENT_STEP)  # between levels
    steps[: np.prod(shape.grids[0])] = quantization.latent_levels(shape.bits)[2]
    job = Job(
        source=Source(
            upload(sources[0], number),
            upload(mips, number) if mips.size else None,
            ranges,
            (),
            number,
            None,
        ),
        layout=shape,
        gains=gains,
        mask_channel=case.channels - 1 if case.channels % 3 else -1,
        ignore_masked=case.channels % 3 == 1,
        weight_format=case.weights,
        steps=2,
        steps_per_epoch=1,
        seed=0,
        recipe=_Probe(network_rate=0.02, tap_rate=0.01),
    )
    trainer = Trainer(job)
    trainer.mip_weights[:] = random.uniform(1, 2, trainer.mip_weights.shape)
    trainer.advance(1)
    bases = np.linalg.qr(random.normal(size=trainer.basis.shape))[0].astype(np.float32)
    trainer.basis = upload(bases, number)
    before = np.concatenate([trainer.parameters.numpy()[None], trainer.moments.numpy()])
    weights, taps, offsets, biases = layout.split_parameters(before[0])
    model = replace(
        as_reference(case.model()),
        latents=trainer.latents.numpy().copy(),
        taps=taps[: shape.tap_rows],
        offsets=offsets[: shape.levels - 1],
        weights=weights,
        weight_scales=np.ones(layout.NEURONS),
        biases=biases,
        ranges=ranges,
    )
    trainer.advance(2)

    level_weights = [1, *trainer.mip_weights[0]]
    by_level = [
        reference.backward(
            model, level_weights[level] * gains * _pull(model, source, level, job), level
        )
        for level, source in enumerate(sources)
    ]
    expected = sum(by_level[1:], by_level[0])
    gradient = trainer.history.numpy()[1]
    tolerance = for_device(device, _LOSS_GRADIENT_TOLERANCE)
    yield Deviation(
        "textures.loss_gradient",
        str(case),
        parameter_error(gradient, expected),
        tolerance,
        RELATIVE,
    )

    moved = trainer.parameters.numpy() - before[0]
    error = relative_error(moved, _network_update(before, gradient, bases, job))
    yield Deviation("textures.network_step", str(case), error, 1e-4, RELATIVE)

    # A gradient near 0 may round to either sign, so each wrong move counts by its gradient.
    after = replace(model, latents=trainer.latents.numpy())
    move = reference.latent_values(after) - reference.latent_values(model)
    wrong = np.abs(expected.latents)[move != -np.sign(expected.latents) * steps].sum()
    total = np.abs(expected.latents).sum()
    yield Deviation(
        "textures.latent_step", str(case), float(wrong / (total or 1)), 1e-3, "share of wrong moves"
    )


def _pull(model: reference.Model, source: NDArray[Any], level: int, job: Job) -> NDArray[Any]:
    """The training error, with the mask's own in its channel."""
    hiding = job.mask_channel if job.ignore_masked else None
    pull = reference.training_error(model, source, level, mask_channel=hiding)
    if job.mask_channel >= 0:
        pull[..., job.mask_channel] = reference.mask_error(
            model, source, level, job.mask_channel, job.recipe.mask_margin, _MASK_WEIGHT
        )
    return pull


def _network_update(
    before: NDArray[np.float32],
    gradient: NDArray[np.float32],
    bases: NDArray[np.float32],
    job: Job,
) -> NDArray[Any]:
    """The reference's change to the parameter vector; `before` holds it and both moments."""
    recipe = job.recipe
    weights, _, offsets, biases = layout.split_parameters(np.arange(layout.PARAMETERS))
    neurons = np.column_stack([weights, biases])
    groups = [(neurons[rows], basis) for rows, basis in zip(layout.LAYER_ROWS, bases, strict=True)]
    update = np.zeros(layout.PARAMETERS)
    for entries, basis in [
        *groups,
        (np.arange(layout.TAPS_AT, layout.BIASES_AT)[:, None], np.eye(1)),
    ]:
        state = optimizers.AdamState(*before[:, entries].astype(np.float64))
        after = optimizers.adam_step(
            state,
            gradient[entries].astype(np.float64),
            basis.astype(np.float64),
            rate=recipe.network_rate if len(basis) > 1 else recipe.tap_rate,
            betas=recipe.network_betas,
            update=2,
        )
        update[entries] = after.parameters - state.parameters
    for level in range(1, job.layout.levels):
        blocks = np.prod(layout.grid_shape(layout.level_size(job.layout.size, level), 4, 1))
        update[offsets[level - 1]] *= min(blocks / job.steps_per_epoch / 16, 1)
    update[weights] -= _SHRINK * before[0, weights]
    return update
