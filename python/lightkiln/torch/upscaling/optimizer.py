"""Adam in the eigenbasis of each axis of the gradient: SOAP, by Vyas et al. (2024)."""

import torch
from torch import Tensor

_MOMENTUM, _MEMORY = 0.9, 0.99
_REFRESH = 40  # steps between eigendecompositions


class Soap:
    """For one parameter. Its moments are kept in the rotated basis."""

    def __init__(self, parameter: Tensor, decay: float) -> None:
        self.parameter, self.decay = parameter, decay
        shape = parameter.shape
        self.shape = (*shape[:2], shape[2:].numel()) if shape[2:].numel() > 1 else shape[:2]
        sides = self.shape if len(self.shape) > 1 else ()  # a bias gets plain Adam
        self.first, self.second = (parameter.new_zeros(self.shape) for _ in range(2))
        self.covariances = [parameter.new_zeros(side, side) for side in sides]
        self.bases = [torch.eye(side, device=parameter.device) for side in sides]

    def state(self) -> list[Tensor]:
        return [self.first, self.second, *self.covariances, *self.bases]

    @torch.no_grad()
    def update(self, gradient: Tensor, step: int, rate: float) -> None:
        """`step` counts from 0."""
        gradient = gradient.reshape(self.shape)
        for axis, covariance in enumerate(self.covariances):
            rows = gradient.movedim(axis, 0).flatten(1)
            covariance.addmm_(rows, rows.T, beta=_MEMORY)
        if self.bases and (step % _REFRESH == 0 or step in (2, 5, 10, 20)):
            self._refresh()
        rotated = _rotate(gradient, self.bases)
        self.first.lerp_(rotated, 1 - _MOMENTUM)
        self.second.lerp_(rotated.square(), 1 - _MEMORY)
        change = _rotate(self.first / self.second.sqrt().add_(1e-7), self.bases, back=True)
        unbiasing = (1 - _MEMORY ** (step + 1)) ** 0.5 / (1 - _MOMENTUM ** (step + 1))
        self.parameter.mul_(1 - rate * self.decay)
        self.parameter.sub_(change.reshape(self.parameter.shape), alpha=rate * unbiasing)

    def _refresh(self) -> None:
        """On the host, which decomposes such small matrices sooner than a GPU does."""
        turns = []
        for basis, covariance in zip(self.bases, self.covariances, strict=True):
            vectors = torch.linalg.eigh(covariance.cpu().double()).eigenvectors.to(basis)
            turns.append(basis.T @ vectors)
            basis.copy_(vectors)
        self.first.copy_(_rotate(self.first, turns))
        self.second.copy_(_rotate(self.second, [turn.square() for turn in turns]))


def _rotate(tensor: Tensor, bases: list[Tensor], back: bool = False) -> Tensor:
    for basis in bases:  # each product moves the first axis to the end
        tensor = torch.tensordot(tensor, basis, ([0], [int(back)]))
    return tensor
