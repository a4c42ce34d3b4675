"""The host's share of optimising the network: its preconditioner, and the rounding of weights.

The inputs of a layer are strongly correlated, which slows Adam. So the kernels run Adam in the
eigenbasis of each layer's gradient covariance over its inputs, a one-sided form of SOAP (Vyas et
al. 2024). The same covariance stands in for the Hessian when weights are rounded: the weights still
free absorb the error, as in GPTQ (Frantar et al. 2022).
"""

import threading
from functools import cache
from typing import Any

import numpy as np
import threadpoolctl
from numpy.typing import NDArray

from lightkiln.textures import layout, quantization
from lightkiln.textures.quantization import WeightFormat

_INPUTS = layout.WIDTH + 1  # the bias is the weight of a last, constant input
_DAMPING = 1e-3  # of the mean variance
_BLAS_LIMIT = threading.Lock()  # the limit is the whole process's, so it must be undone in order


@cache
def _thread_pools() -> Any:
    return threadpoolctl.ThreadpoolController()


def _eigenvectors(matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    """On one thread. With BLAS's own, a busy machine takes fifty times as long."""
    with _BLAS_LIMIT, _thread_pools().limit(limits=1, user_api="blas"):
        return np.asarray(np.linalg.eigh(matrix)[1], np.float64)


def _neurons(vectors: NDArray[np.float32]) -> NDArray[np.float64]:
    """[..., NEURONS, _INPUTS] from parameter vectors."""
    weights, _, _, biases = layout.split_parameters(vectors)
    return np.concatenate([weights, biases[..., None]], axis=-1, dtype=np.float64)


def _set_neurons(vector: NDArray[np.float32], neurons: NDArray[np.float64]) -> None:
    weights, _, _, biases = layout.split_parameters(vector)
    weights[:], biases[:] = neurons[:, :-1], neurons[:, -1]


class Conditioner:
    def __init__(self, weight_format: WeightFormat) -> None:
        self._format = weight_format
        self._covariances = np.zeros((len(layout.LAYER_ROWS), _INPUTS, _INPUTS))
        self._gradients = np.zeros((layout.NEURONS, 1, _INPUTS))  # recent ones, by neuron
        self.frozen = 0  # the weights of this many inputs are rounded, in every layer
        self.scales = np.ones(layout.NEURONS, np.float32)

    @staticmethod
    def first_basis() -> NDArray[np.float32]:
        return np.tile(np.eye(_INPUTS, dtype=np.float32), (len(layout.LAYER_ROWS), 1, 1))

    def observe(self, history: NDArray[np.float32]) -> None:
        """Take in recent gradients, [steps, PARAMETERS]. Older ones fade."""
        self._gradients = np.ascontiguousarray(_neurons(history).swapaxes(0, 1))
        for covariance, rows in zip(self._covariances, layout.LAYER_ROWS, strict=True):
            # Many small products, as a large one would wake BLAS's threads, which then spin
            # against the kernels' own.
            recent = (self._gradients[rows].swapaxes(1, 2) @ self._gradients[rows]).sum(axis=0)
            covariance += recent / max(np.trace(recent), 1e-30)
            covariance /= 2

    def round_weights(self, parameters: NDArray[np.float32], frozen: int) -> None:
        """Round, in place, the weights of the inputs up to `frozen`."""
        neurons = _neurons(parameters)
        if self.frozen == 0:
            self.scales = quantization.row_scales(neurons[:, :-1], self._format)
        for covariance, rows in zip(self._covariances, layout.LAYER_ROWS, strict=True):
            free, scales = neurons[rows, self.frozen :], self.scales[rows]
            hessian = covariance[self.frozen :, self.frozen :]
            hessian = hessian + np.eye(len(hessian)) * (
                _DAMPING * np.trace(covariance) / _INPUTS + 1e-12
            )
            spread = np.linalg.cholesky(np.linalg.inv(hessian)).T
            for i in range(frozen - self.frozen):
                stored = quantization.store_weights(free[:, i, None], scales, self._format)
                error = free[:, i, None] - quantization.real_weights(stored, scales)
                free -= error * spread[i] / spread[i, i]
        _set_neurons(parameters, neurons)
        self.frozen = frozen

    def basis(self, variance: NDArray[np.float32], weight: float) -> NDArray[np.float32]:
        """A new basis, whose rows for frozen inputs are zero.

        Adam's `variance` is rewritten along it, times the `weight` that Adam's bias correction
        expects it to have reached.
        """
        basis = np.zeros_like(self._covariances)
        squares = np.empty((layout.NEURONS, _INPUTS))
        free = slice(self.frozen, None)
        for layer, rows in enumerate(layout.LAYER_ROWS):
            basis[layer, free, free] = _eigenvectors(self._covariances[layer, free, free])
            along = self._gradients[rows] @ basis[layer]
            squares[rows] = np.einsum("nsk,nsk->nk", along, along) / along.shape[1]
        _set_neurons(variance, weight * squares)
        return basis.astype(np.float32)
