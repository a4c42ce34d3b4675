"""Each texture kernel's distance from its reference."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native
from lightkiln.bench.results import Deviation, relative_error
from lightkiln.bench.texture_cases import CASES, Case, as_reference
from lightkiln.devices import CPU, device_number
from lightkiln.reference import optimizers
from lightkiln.reference import textures as reference
from lightkiln.tensors import empty, upload
from lightkiln.textures import Recipe, Texture, layout, quantization
from lightkiln.textures.training import Job, Trainer

# (CPU, GPU). The CPU rounds to float32 and the GPU to float16, at 2^-11 for each of the few dozen
# roundings on a path through the network.
_VALUE_TOLERANCE = (2e-6, 3e-3)
_GRADIENT_TOLERANCE = (1e-5, 4e-3)
# hardGELU's slope jumps at +-1.5, so a sum that is rounded across there changes a term by half.
# The backward pass is judged on texels that keep this distance. Training cannot leave texels out,
# and on the GPU about one sum in a thousand crosses, which costs up to a percent.
_KINK_MARGIN = (1e-5, 6e-3)
_LOSS_GRADIENT_TOLERANCE = (1e-5, 2e-2)
_SUM_TOLERANCE = 1e-5  # float32 sums, on either device
_SHRINK = 0.01  # weight decay in each probed step
_RELATIVE = "relative L2"


def _on(device: str, tolerances: tuple[float, float]) -> float:
    return tolerances[device_number(device) != CPU]


def decoding(case: Case, device: str) -> Iterator[Deviation]:
    model = case.model()
    decoded = Texture(model, device).decode().numpy()
    exact = reference.decode(as_reference(model), np.float64)
    if decoded.dtype.kind == "u":
        exact = exact.clip(0, 1)
        rounding = 0.5 / np.iinfo(decoded.dtype).max
    else:
        rounding = float(np.finfo(decoded.dtype).eps) / 2
    error = float(np.abs(reference.to_unit(decoded) - exact).max())
    yield Deviation(
        "textures.decode", str(case), error, rounding + _on(device, _VALUE_TOLERANCE), "largest"
    )


def loss(case: Case, device: str) -> Iterator[Deviation]:
    texture, source = Texture(case.model(), device), case.source()
    valid = [channel % 4 != 1 for channel in range(case.channels)]
    plain = texture.compare(source)
    masked = texture.compare(source, valid=valid, ignore_masked=True)
    error = max(
        relative_error(plain.mse, reference.mean_squared_error(plain.image, source)),
        relative_error(
            masked.mse,
            reference.mean_squared_error(
                masked.image, source, valid=valid, mask_channel=texture.alpha_channel
            ),
        ),
    )
    yield Deviation("textures.compare", str(case), error, _SUM_TOLERANCE, _RELATIVE)


def _parameter_error(vector: NDArray[np.float32], expected: reference.Gradients) -> float:
    exact = (expected.weights, expected.taps, expected.biases)
    return float(np.max(list(map(relative_error, layout.split_parameters(vector), exact))))


def backward(case: Case, device: str) -> Iterator[Deviation]:
    model, number = case.model(), device_number(device)
    gradient = np.random.default_rng(2).uniform(-1, 1, case.source().shape).astype(np.float32)
    gradient[reference.kink_distance(as_reference(model)) < _on(device, _KINK_MARGIN)] = 0
    grids = [quantization.unpack_latents(grid) for grid in (model.fine, model.coarse)]
    weights = quantization.real_weights(model.weights, model.weight_scales)
    inputs = (*grids, model.taps.astype(np.float32), weights, model.biases, gradient)
    shapes = (grids[0].shape, grids[1].shape, (layout.PARAMETERS,))
    outputs = [empty(shape, np.dtype(np.float32), number) for shape in shapes]
    workspace = empty((_native.texture_backward_workspace(),), np.dtype(np.uint8), number)
    tensors = (*(upload(tensor, number) for tensor in inputs), *outputs, workspace)
    _native.texture_backward(tensors, None, (*case.size, case.channels))

    fine, coarse, rest = (output.numpy() for output in outputs)
    expected = reference.backward(as_reference(model), gradient)
    errors = (
        relative_error(fine, expected.fine),
        relative_error(coarse, expected.coarse),
        _parameter_error(rest, expected),
    )
    yield Deviation(
        "textures.backward",
        str(case),
        float(np.max(errors)),
        _on(device, _GRADIENT_TOLERANCE),
        _RELATIVE,
    )


class _Probe(Recipe):
    """Two steps that can be watched from outside. The first scatters the latents and snaps them
    to levels, where their codes tell their values. The second moves each by one level."""

    def schedule(self, first: int, end: int, steps: int, epochs: float) -> NDArray[np.float32]:
        rates = (self.network_rate, self.tap_rate)
        table = [[*rates, 0.45, _SHRINK, 0, 1], [*rates, layout.LATENT_STEP, _SHRINK, 0, 0]]
        return np.array(table[first:end], np.float32)


def training(case: Case, device: str) -> Iterator[Deviation]:
    """The second step of a run: its loss gradient, and what both optimisers make of it."""
    random, number, source = np.random.default_rng(3), device_number(device), case.source()
    ranges = case.model().ranges.copy()
    ranges[:, 2:] = 0, 1
    gains = random.uniform(1, 4, case.channels).astype(np.float32)
    job = Job(
        source=upload(source, number),
        device=number,
        stream=None,
        size=case.size,
        features=case.features,
        ranges=ranges,
        gains=gains,
        mask_channel=case.channels - 1 if case.channels % 3 else -1,
        weight_format=case.weights,
        steps=2,
        seed=0,
        recipe=_Probe(network_rate=0.02, tap_rate=0.01, latent_betas=(0, 0)),
    )
    trainer = Trainer(job)
    trainer.advance(1)
    bases = np.linalg.qr(random.normal(size=trainer.basis.shape))[0].astype(np.float32)
    trainer.basis = upload(bases, number)
    before = np.concatenate([trainer.parameters.numpy()[None], trainer.moments.numpy()])
    weights, taps, biases = layout.split_parameters(before[0])
    grids = {name: getattr(trainer, name).numpy().copy() for name in ("fine", "coarse")}
    model = replace(
        as_reference(case.model()),
        **grids,
        taps=taps,
        weights=weights,
        weight_scales=np.ones(layout.NEURONS),
        biases=biases,
        ranges=ranges,
    )
    trainer.advance(2)

    mask = None if job.mask_channel < 0 else job.mask_channel
    expected = reference.backward(
        model, gains * reference.training_error(model, source, mask_channel=mask)
    )
    gradient = trainer.history.numpy()[1]
    tolerance = _on(device, _LOSS_GRADIENT_TOLERANCE)
    yield Deviation(
        "textures.loss_gradient",
        str(case),
        _parameter_error(gradient, expected),
        tolerance,
        _RELATIVE,
    )

    moved = trainer.parameters.numpy() - before[0]
    error = relative_error(moved, _network_update(before, gradient, bases, job.recipe))
    yield Deviation("textures.network_step", str(case), error, 1e-4, _RELATIVE)

    # A gradient near 0 may round to either sign, so each wrong move counts by its gradient.
    wrong = total = 0.0
    for name, grid in grids.items():
        slope = getattr(expected, name)
        move = reference.unpack_latents(getattr(trainer, name).numpy()) - reference.unpack_latents(
            grid
        )
        wrong += np.abs(slope)[move != -np.sign(slope) * layout.LATENT_STEP].sum()
        total += np.abs(slope).sum()
    yield Deviation(
        "textures.latent_step", str(case), float(wrong / (total or 1)), 1e-3, "share of wrong moves"
    )


def _network_update(
    before: NDArray[np.float32],
    gradient: NDArray[np.float32],
    bases: NDArray[np.float32],
    recipe: Recipe,
) -> NDArray[Any]:
    """The reference's change to the parameter vector; `before` holds it and both moments."""
    weights, taps, biases = layout.split_parameters(np.arange(layout.PARAMETERS))
    neurons = np.column_stack([weights, biases])
    groups = [(neurons[rows], basis) for rows, basis in zip(layout.LAYER_ROWS, bases, strict=True)]
    update = np.zeros(layout.PARAMETERS)
    for entries, basis in [*groups, (taps.reshape(-1, 1), np.eye(1))]:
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
    update[weights] -= _SHRINK * before[0, weights]
    return update


CHECKS = (decoding, loss, backward, training)


def deviations(device: str) -> Iterator[Deviation]:
    for check in CHECKS:
        for case in CASES:
            yield from check(case, device)
