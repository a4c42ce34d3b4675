"""The whole upscaler as a module, for training. Its twin in kernels is `lk.upscaler.Upscaler`."""

import itertools
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightkiln.arguments import number
from lightkiln.pixels import from_fp8
from lightkiln.torch.rays import Device
from lightkiln.torch.upscaler import InputStage
from lightkiln.torch.upscaling.reconstruction import (
    BRIGHTEST,
    HISTORY_GAIN,
    Moment,
    compress,
    expand,
    reconstruct,
)
from lightkiln.upscaler.frame import SLOTS
from lightkiln.upscaler.weights import (
    BLOCKS,
    FILTER,
    GUIDES,
    STATES,
    WIDE,
    Weights,
    load_weights,
)

_CHANGE_PER_PIXEL = 4.0  # of the input stage's motion change, whatever the frame's height
_FARTHEST = 20000.0  # render pixels of motion: off any screen, and within float16 at a ratio of 3
_COLOUR_SLOTS = [[0, 1, 4], [5, 8, 9], [12, 13, 16], [17, 20, 21], [24, 25, 28]]
_CHANGE_SLOT, _STATE_SLOTS = 29, [2, 3, 6, 7]


class Memory(NamedTuple):
    """What one frame leaves to the next."""

    history: Tensor  # [4, H', W']: colour as the input stage reads it, and weight
    state: Tensor  # [H, W, 4]
    motion: Tensor  # float16 [H, W, 2]: candidate A
    jitter: Tensor
    exposure: Tensor
    frame: Tensor  # how many frames have passed since the last reset
    scale: Tensor  # [2]: output pixels to a render pixel
    ldr: Tensor

    @staticmethod
    def blank(
        render_size: tuple[int, int], output_size: tuple[int, int], device: Device = None
    ) -> "Memory":
        """That of no frame, so that the next one resets."""
        (width, height), (output_width, output_height) = render_size, output_size
        return Memory(
            torch.zeros(4, output_height, output_width, device=device),
            torch.zeros(height, width, STATES, device=device),
            torch.zeros(height, width, 2, dtype=torch.float16, device=device),
            torch.zeros(2, device=device),
            torch.ones((), device=device),
            torch.zeros((), dtype=torch.int32, device=device),
            torch.tensor([output_width / width, output_height / height], device=device),
            torch.zeros((), dtype=torch.bool, device=device),
        )

    def compressed(self) -> Tensor:
        """The last frame's exposed colour, [3, H', W']."""
        return self.history[:3] * torch.where(self.ldr, 1, HISTORY_GAIN)

    def color(self) -> Tensor:
        """The last frame as `Upscaler` gives it, [H', W', 3]."""
        image = self.compressed().permute(1, 2, 0)
        return image.where(self.ldr, expand(image) / self.exposure)


class UpscalerModel(nn.Module):
    """Float32 master weights. A call takes a frame and a `Memory`, and gives the next `Memory`.

    It starts untrained: `UpscalerModel.load()` has the weights that ship with lightkiln.
    """

    def __init__(self) -> None:
        super().__init__()
        self.embedding = InputStage((1, 1))
        self.wide = nn.ModuleList(nn.Conv2d(inputs, WIDE, 3, padding=1) for inputs, _ in BLOCKS)
        self.narrow = nn.ModuleList(nn.Conv2d(WIDE, outputs, 1) for _, outputs in BLOCKS)
        self.filter = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(FILTER))
        self.most_weight = 8.0  # of a pixel's history, as in the kernels
        self.reconstruct: Callable[..., Tensor] = reconstruct
        layers = self._layers()
        with torch.no_grad():
            for weights, bias in layers.values():
                nn.init.kaiming_normal_(weights, nonlinearity="relu")
                bias.zero_()
            self.embedding.weights.copy_(_first_embedding())
            layers[f"narrow.{len(BLOCKS) - 1}"][0].mul_(0.2)
            weights, bias = layers[f"filter.{len(FILTER) - 2}"]
            weights.mul_(0.05)
            bias[20:24] = torch.tensor([0.0, 2.0, -2.0, -1.0])  # a plain running mean

    def _layers(self) -> dict[str, tuple[Tensor, Tensor]]:
        kinds = nn.Conv2d, nn.Linear
        return {
            name: (layer.weight, layer.bias)
            for name, layer in self.named_modules()
            if isinstance(layer, kinds) and layer.bias is not None
        }

    @classmethod
    def load(cls, source: Weights | str | os.PathLike[str] | None = None) -> "UpscalerModel":
        stored, model = load_weights(source), cls()
        with torch.no_grad():
            codes, bias = map(torch.tensor, stored.layer("embedding"))
            model.embedding.weights.copy_(from_fp8(codes, torch.float32))
            model.embedding.bias.copy_(bias)
            for name, (weights, bias) in model._layers().items():
                matrix, offsets = map(torch.tensor, stored.layer(name))
                _outputs_last(weights).copy_(matrix)
                bias.copy_(offsets)
        return model

    def export(self, origin: str = "") -> Weights:
        """The weights, rounded as the kernels take them."""
        layers = {
            name: (_outputs_last(weights).half(), bias.half())
            for name, (weights, bias) in self._layers().items()
        } | {"embedding": self.embedding.quantized()}
        tensors = {
            f"{name}.{part}": tensor.detach().contiguous().cpu().numpy()
            for name, layer in layers.items()
            for part, tensor in zip(("weights", "bias"), layer, strict=True)
        }
        return Weights(tensors, origin)

    def forward(
        self,
        memory: Memory,
        color: Tensor,
        depth: Tensor,
        motion: Tensor,
        jitter: Tensor | tuple[float, float] = (0.0, 0.0),
        exposure: Tensor | float = 1.0,
        reset: Tensor | bool = False,
        *,
        ldr: bool = False,
        reversed_depth: bool = False,
    ) -> Memory:
        """One frame as `Upscaler` takes it, but alpha is ignored, exposure is a positive number or
        tensor, and another size needs a blank `Memory`."""
        _check_frame(memory, color, exposure)
        device = color.device
        jitter = torch.as_tensor(jitter, dtype=torch.float32, device=device)
        exposure = torch.as_tensor(exposure, dtype=torch.float32, device=device)
        frame = memory.frame * ~torch.as_tensor(reset, dtype=torch.bool, device=device)
        flag = torch.full((), ldr, device=device)
        now = Moment(jitter, memory.scale, exposure / memory.exposure, frame == 0, flag)

        exposed = color[..., :3].float().nan_to_num(0, 0, 0) * (1 if ldr else exposure)
        exposed = functional.pad(exposed.clamp(0, 1 if ldr else BRIGHTEST).half(), (0, 1))
        height, width = depth.shape
        tokens, candidates = self.embedding(
            color=exposed,
            depth=depth,
            motion=motion.nan_to_num(-_FARTHEST).clamp(-_FARTHEST, _FARTHEST).half(),
            history=memory.history.detach().permute(1, 2, 0),
            state=memory.state,
            previous_motion=memory.motion,
            output_size=(memory.history.shape[2], memory.history.shape[1]),
            jitter=jitter,
            previous_jitter=memory.jitter,
            previous_exposure=1 / now.exposure_ratio,
            reset=now.reset,
            frame=frame,
            change_scale=_CHANGE_PER_PIXEL * height / 540,
            ldr=ldr,
            reversed_depth=reversed_depth,
        )
        outputs = self._network(tokens)[:, :height, :width].float()
        guides = torch.cat([outputs[:GUIDES], outputs[GUIDES:].tanh()]).contiguous()

        samples = exposed[..., :3].permute(2, 0, 1).float().contiguous()
        motions = candidates[::2].permute(0, 3, 1, 2).float().contiguous()
        autocast = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if autocast else torch.float32
        layers = [
            (weights.to(dtype), bias.to(dtype))
            for name, (weights, bias) in self._layers().items()
            if name.startswith("filter")
        ]
        with torch.autocast(device.type, enabled=False):
            result = self.reconstruct(
                samples if ldr else compress(samples), guides, motions, memory.history, now, layers
            )
        colour = result[:3] if ldr else result[:3] / HISTORY_GAIN
        stored = torch.cat([colour, result[3:].clamp(max=self.most_weight)])
        history = stored + (stored.half() - stored).detach()  # small updates are lost to float16
        state = guides[GUIDES:].permute(1, 2, 0)
        return Memory(
            history, state, candidates[0], jitter, exposure, frame + 1, memory.scale, flag
        )

    def _network(self, tokens: Tensor) -> Tensor:
        """[rows, columns, 64] to [12, 2·rows, 2·columns]."""

        def block(i: int, image: Tensor) -> Tensor:
            result: Tensor = self.narrow[i](self.wide[i](image).relu_())
            return result

        def doubled(image: Tensor) -> Tensor:
            return functional.interpolate(image, scale_factor=2.0)

        fine = block(0, tokens[None].permute(0, 3, 1, 2)).relu_()
        middle = block(1, functional.avg_pool2d(fine, 2)).relu_()
        coarse = block(3, block(2, functional.avg_pool2d(middle, 2)).relu_()).relu_()
        middle = block(4, middle + doubled(coarse)).relu_()
        places = block(5, fine + doubled(middle)).view(2, 2, -1, *tokens.shape[:2])
        return places.permute(2, 3, 0, 4, 1).flatten(3, 4).flatten(1, 2)


def _check_frame(memory: Memory, color: Tensor, exposure: Tensor | float) -> None:
    """The input stage checks the other planes."""
    height, width, _ = memory.state.shape
    if color.shape not in ((height, width, 3), (height, width, 4)) or not color.is_floating_point():
        raise ValueError(
            f"UpscalerModel: color must be floats [{height}, {width}, 3 or 4] to fit the memory, "
            f"got {color.dtype} {list(color.shape)}"
        )
    if not isinstance(exposure, Tensor):
        number(exposure, "UpscalerModel: exposure", 1e-12, 1e12)


def _first_embedding() -> Tensor:
    """Sixteen channels for each position, most of them differences that are exact in FP8."""
    colour, first, second, third, fourth = torch.eye(SLOTS)[torch.tensor(_COLOUR_SLOTS)]
    luma, chroma = torch.tensor([[1.0, 2.0, 1.0]]), torch.tensor([[1.0, 0, -1], [-1, 2, -1]])
    channels = [
        luma / 4 @ colour,
        chroma @ colour,
        4 * (colour - first),
        *(2 * luma @ (colour - other) for other in (second, third)),
        *(2 * chroma[:1] @ (colour - other) for other in (second, third)),
        2 * luma @ (fourth - second),
        4 * torch.eye(SLOTS)[[_CHANGE_SLOT]],
        torch.eye(SLOTS)[_STATE_SLOTS],
    ]
    return torch.block_diag(*[torch.cat(channels).T] * 4)  # type: ignore[no-untyped-call,no-any-return]


def _outputs_last(weights: Tensor) -> Tensor:
    """A view of a layer's weights, as files hold them."""
    if weights.ndim == 2:
        return weights.T
    return weights.permute(2, 3, 1, 0).squeeze((0, 1))
