"""Plenoxels' optimiser and its prior on alpha."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lightkiln import voxels
from lightkiln.arguments import number

_LEAST_LIGHT = 2.0**-24  # the gap between 1 and the float32 below it


def beta_loss(alpha: Tensor) -> Tensor:
    """The mean of log(1 - alpha) + log(alpha + 0.001), which pushes each alpha to 0 or 1.

    It is finite from 0 to 1: an alpha of 1 counts as the nearest float32 below, in the first term.
    """
    if not isinstance(alpha, Tensor):
        raise TypeError(f"beta_loss: alpha must be a torch.Tensor, got {type(alpha)}")
    alpha = alpha.to(torch.promote_types(alpha.dtype, torch.float32))
    return ((1 - alpha).clamp_min(_LEAST_LIGHT).log() + (alpha + 1e-3).log()).mean()


class RMSProp(torch.optim.Optimizer):
    """RMSProp on the rows of float32 [M, C] parameters that have any gradient but zero.

    Unlike `torch.optim.RMSprop`, the moments of other rows do not decay, a moment starts at its
    first squared gradient, and `step` leaves the gradients zero.

    In a background, [rows, layers, 4], each layer counts as a row, and the density learns at
    `density_scale` times `lr`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        alpha: float = 0.95,
        eps: float = 1e-8,
        density_scale: float = 1.0,
    ):
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "density_scale": density_scale}
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        settings = self.defaults | param_group
        number(settings["lr"], "RMSProp: lr", 0)
        number(settings["alpha"], "RMSProp: alpha", 0, 1)
        number(settings["eps"], "RMSProp: eps", 1e-30)
        number(settings["density_scale"], "RMSProp: density_scale", 0)
        super().add_param_group(param_group)
        for values in param_group["params"]:
            if values.dtype != torch.float32 or not (values.ndim == 2 or values.shape[2:] == (4,)):
                self.param_groups.pop()
                raise ValueError(
                    "RMSProp: parameters must be float32 [M, C] or [rows, layers, 4], "
                    f"got {values.dtype} {list(values.shape)}"
                )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for values in group["params"]:
                if values.grad is not None:
                    self._update(values, values.grad.detach(), group)
        return loss

    def _update(self, values: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[values]
        if not state:
            state["square_avg"] = values.new_zeros(values.shape)
        moments = state["square_avg"]
        if moments.shape != values.shape:
            raise ValueError(
                f"RMSProp: a parameter is {list(values.shape)} but its moments are "
                f"{list(moments.shape)}; make a new optimiser, or load the matching state"
            )
        tensors, touched = (values.detach(), moments, gradient), gradient.any(dim=-1)
        scale = group.get("density_scale", 1)  # A loaded state may lack it.
        if values.ndim == 2:
            _step(tensors, touched, group["lr"], group)
        elif scale == 1:
            _step([each.view(-1, 4) for each in tensors], touched, group["lr"], group)
        else:
            # The kernel has one rate, so each value becomes a row, and there are two passes.
            column = [each.view(-1, 1) for each in tensors]
            is_density = torch.arange(4, device=values.device) == 3
            _step(column, touched[..., None] & ~is_density, group["lr"], group)
            _step(column, touched[..., None] & is_density, scale * group["lr"], group)


def _step(tensors: Sequence[Tensor], touched: Tensor, rate: float, group: dict[str, Any]) -> None:
    values, moments, gradient = tensors
    decay, epsilon = group["alpha"], group["eps"]
    voxels.rmsprop(
        values, moments, gradient, touched.view(-1), rate=rate, decay=decay, epsilon=epsilon
    )
