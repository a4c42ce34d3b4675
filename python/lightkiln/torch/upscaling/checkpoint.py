"""An unfinished training run as a file. docs/file-formats.md describes it."""

from pathlib import Path
from typing import Any

import torch

from lightkiln.arguments import integer
from lightkiln.container import Format, Header, Tensors
from lightkiln.torch.upscaling.optimizer import Soap

FORMAT = Format("lightkiln.upscaler-training", 1, "checkpoint of upscaler training")
_CHECKSUMS = {"sequences": "sequences", "start": "weights at its start"}
_SECOND_MOMENT = ".2"  # ends its name
_LARGEST = 65504  # weights are exported as float16, and the rest follow gradients of length 1


def _state(optimizers: dict[str, Soap]) -> dict[str, torch.Tensor]:
    return {
        f"{name}.{i}": tensor.detach()
        for name, optimizer in optimizers.items()
        for i, tensor in enumerate([optimizer.parameter, *optimizer.state()])
    }


def write(path: Path, request: dict[str, Any], step: int, optimizers: dict[str, Soap]) -> None:
    tensors = {name: tensor.cpu().numpy() for name, tensor in _state(optimizers).items()}
    FORMAT.write(path, {"request": request, "step": step}, tensors)


def restore(path: Path, request: dict[str, Any], optimizers: dict[str, Soap]) -> int:
    """Fill the parameters and their optimizers, and give the next step."""

    def build(header: Header, tensors: Tensors) -> int:
        for name, value in dict(header["request"]).items():
            if request.get(name) != value:
                difference = (
                    f"other {_CHECKSUMS[name]}"
                    if name in _CHECKSUMS
                    else f"{name}={value}, and this one has {request.get(name)}"
                )
                raise ValueError(
                    f"it belongs to a run with {difference}; match that, or name another checkpoint"
                )
        step, state = integer(header["step"], "its step", 0, request["steps"]), _state(optimizers)
        if step % request["round_steps"] and step != request["steps"]:
            raise ValueError(f"its step, {step}, is not the end of a round")
        for name, tensor in state.items():
            stored, least = tensors[name], 0 if name.endswith(_SECOND_MOMENT) else -_LARGEST
            if (stored.dtype.name, stored.shape) != ("float32", tensor.shape) or not (
                least <= stored.min() <= stored.max() <= _LARGEST
            ):
                raise ValueError(f"its tensor {name} is damaged")
        for name, tensor in state.items():
            tensor.copy_(torch.from_numpy(tensors[name]))
        return step

    return FORMAT.read(path, build)
