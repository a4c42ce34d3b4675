"""The loss of a window of frames, and its gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightkiln.torch.upscaling.model import Memory, UpscalerModel
from lightkiln.torch.upscaling.reconstruction import BRIGHTEST, compress, expand, reconstruct
from lightkiln.torch.upscaling.windows import Window

_BLOCK = 32  # output pixels
_HIGHLIGHTS = 0.02  # the weight of the compressed error, which sees what the display curve hides
_QUIETEST = 5e-4  # errors well below this are not worth capacity


def frame_losses(
    image: Tensor, truth: Tensor, exposure: Tensor, last_error: Tensor, ldr: Tensor
) -> tuple[Tensor, Tensor]:
    """The spatial loss, the temporal loss and the mean squared error; and the error itself.

    The losses are means of each block's RMS error. Squares keep the estimate unbiased, and the
    root keeps a few hard blocks from drowning the rest.
    """
    truth = truth.permute(2, 0, 1).float().nan_to_num(0, 0, 0)
    exposed = (truth * exposure).clamp(0, BRIGHTEST)
    error = torch.where(ldr, image - truth, _displayed(expand(image)) - _displayed(exposed))
    hidden = torch.where(ldr, 0, image - compress(exposed))
    squares = [error.square() + _HIGHLIGHTS * hidden.square(), (error - last_error).square()]
    losses = [(_block_means(each) + _QUIETEST**2).sqrt().mean() for each in squares]
    return torch.stack([*losses, error.detach().square().mean()]), error


def _block_means(squares: Tensor) -> Tensor:
    height, width = squares.shape[1:]
    padded = functional.pad(squares.mean(0), (0, -width % _BLOCK, 0, -height % _BLOCK))
    return padded.view(-1, _BLOCK, padded.shape[1] // _BLOCK, _BLOCK).mean((1, 3))


def _displayed(exposed: Tensor) -> Tensor:
    x = exposed / (1 + exposed)
    return torch.where(x < 0.0031308, 12.92 * x, 1.055 * x.clamp(min=0.003) ** (1 / 2.4) - 0.055)


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: tuple[Memory, Tensor]


class Unroller:
    """Leaves a window's gradient in `gradient`, of which each parameter's `grad` is a view.

    On a GPU it compiles the work on output pixels, and captures a graph for each shape of window.
    """

    def __init__(self, model: UpscalerModel, flicker: float) -> None:
        self.model, self.flicker = model, flicker
        parameters = list(model.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        self.gradient = parameters[0].new_zeros(sum(sizes))
        for parameter, part in zip(parameters, self.gradient.split_with_sizes(sizes), strict=True):
            parameter.grad = part.as_strided(parameter.shape, parameter.stride())
        self.losses: Callable[..., tuple[Tensor, Tensor]] = frame_losses
        self.graphs: dict[Any, _Graph] = {}
        if self.gradient.is_cuda:
            self.pool = torch.cuda.graph_pool_handle()
            self.losses = torch.compile(frame_losses)
            model.reconstruct = _for_any_ratio(torch.compile(reconstruct))

    def __call__(self, memory: Memory, window: Window, ldr: bool) -> tuple[Memory, Tensor]:
        """The memory after the window, and its mean squared error."""
        if not self.gradient.is_cuda:
            with _ordered_sums():
                return self._run(memory, window, ldr)
        key = window.color.shape, window.truth.shape, ldr
        if key not in self.graphs:
            self.graphs[key] = self._capture(memory, window, ldr)
        captured = self.graphs[key]
        for frozen, tensor in zip(captured.inputs, (*memory, *window), strict=True):
            frozen.copy_(tensor)
        captured.graph.replay()
        memory, mse = captured.outputs
        return Memory(*(tensor.clone() for tensor in memory)), mse.clone()

    def _capture(self, memory: Memory, window: Window, ldr: bool) -> _Graph:
        memory = Memory(*map(_copy, memory))
        window = Window(*map(_copy, window))
        self._run(memory, Window(*(tensor[:2] for tensor in window)), ldr)  # compiles and tunes
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread polls events, which would spoil a capture in the global mode.
        with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
            outputs = self._run(memory, window, ldr)
        return _Graph(graph, [*memory, *window], outputs)

    def _run(self, memory: Memory, window: Window, ldr: bool) -> tuple[Memory, Tensor]:
        device = self.gradient.device
        # Every frame's arguments need a gradient, so that all share one compilation.
        memory = memory._replace(history=memory.history.detach().requires_grad_())
        error = torch.zeros_like(memory.history[:3]).requires_grad_()
        terms = []
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            for *frame, truth in zip(*window, strict=True):
                memory = self.model(memory, *frame, ldr=ldr)
                each, error = self.losses(
                    memory.compressed(), truth, memory.exposure, error, memory.ldr
                )
                terms.append(each)
        spatial, temporal, mse = torch.stack(terms).unbind(1)
        loss = spatial.mean() + self.flicker * (temporal * ~window.reset)[1:].mean()
        self.gradient.zero_()
        torch.autograd.backward(loss)
        return Memory(*(tensor.detach() for tensor in memory)), mse.detach().mean()


@contextmanager
def _ordered_sums() -> Iterator[None]:
    """Outside PyTorch's deterministic mode, threads add a gather's gradient in any order."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _for_any_ratio(compiled: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(*arguments: Any) -> Tensor:
        for plane in arguments[:3]:  # those of the render size
            torch._dynamo.maybe_mark_dynamic(plane, [plane.ndim - 2, plane.ndim - 1])
        return compiled(*arguments)

    return call
