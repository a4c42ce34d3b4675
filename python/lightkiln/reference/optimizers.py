"""Adam along an orthonormal basis, and RMSProp on some rows of a table, in float64."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

EPSILON = 1e-10  # gradients well below this size move nothing


@dataclass(frozen=True)
class AdamState:
    """Each array is [rows, N]. The variance is kept along the basis, the rest along the axes."""

    parameters: NDArray[np.float64]
    momentum: NDArray[np.float64]
    variance: NDArray[np.float64]


def adam_step(
    state: AdamState,
    gradient: NDArray[np.float64],
    basis: NDArray[np.float64],
    *,
    rate: float,
    betas: tuple[float, float],
    update: int,
) -> AdamState:
    """One step for every row. The columns of `basis` [N, N] are the directions that Adam scales
    on their own, so the identity gives plain Adam. No step along one exceeds `rate`.
    `update` counts from 1."""
    momentum = betas[0] * state.momentum + (1 - betas[0]) * gradient
    variance = betas[1] * state.variance + (1 - betas[1]) * ((gradient @ basis) ** 2 + EPSILON**2)
    correction = np.sqrt(1 - betas[1] ** update) / (1 - betas[0] ** update)
    step = correction * (momentum @ basis) / (np.sqrt(variance) + EPSILON)
    return AdamState(state.parameters - rate * step.clip(-1, 1) @ basis.T, momentum, variance)


def rmsprop(
    parameters: ArrayLike,
    variance: ArrayLike,
    gradient: ArrayLike,
    touched: ArrayLike,
    *,
    rate: float,
    beta: float = 0.95,
    epsilon: float = 1e-8,
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
    """The parameters, variance and gradient, each [rows, N], after one step.

    The step uses up the gradient of the rows where `touched` [rows] is true, leaving zeros. The
    other rows keep everything, and their variance does not decay.
    """
    x, v, g = (np.array(values, np.float64) for values in (parameters, variance, gradient))
    rows = np.asarray(touched, np.bool_)
    # Starting the average from the first gradient spares a count of each row's steps.
    v[rows] = np.where(v == 0, g**2, beta * v + (1 - beta) * g**2)[rows]
    x[rows] -= rate * g[rows] / (np.sqrt(v[rows]) + epsilon)
    g[rows] = 0
    return x, v, g
