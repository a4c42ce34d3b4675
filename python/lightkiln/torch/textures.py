"""Neural textures with gradients to their latents and weights."""

from dataclasses import asdict
from operator import index
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from lightkiln import _native
from lightkiln.textures import layout, quantization
from lightkiln.textures.model import Labels, Model, check_dimensions
from lightkiln.textures.quantization import WeightFormat
from lightkiln.textures.texture import Texture

Rounding = Literal["nearest", "noise", "none"]
_UNIT_SCALE = 0.25  # suits texels in [0, 1]


def _plain(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.detach().contiguous() for tensor in tensors)


@torch.library.custom_op("lightkiln::texture_decode", mutates_args=())
def decode(
    fine: Tensor,
    coarse: Tensor,
    taps: Tensor,
    weights: Tensor,
    biases: Tensor,
    width: int,
    height: int,
    channels: int,
) -> Tensor:
    """The network's output at every texel, float32 [H, W, C], with non-finite values zeroed.

    The tensors are float32 and shaped as in docs/texture-model.md; latents are values, not codes.
    """
    check_dimensions((width, height), channels)
    if not (fine.is_floating_point() and weights.is_floating_point()):
        raise ValueError(
            f"decode: fine and weights must be float32, got {fine.dtype} and {weights.dtype}"
        )
    out = fine.new_empty((height, width, channels), dtype=torch.float32)
    tensors = (*_plain(fine, coarse, taps, weights), None, *_plain(biases), None, None, out, None)
    _native.texture_decode(tensors, None, (width, height, channels), "decode")
    return out


@decode.register_fake
def _(
    fine: Tensor,
    coarse: Tensor,
    taps: Tensor,
    weights: Tensor,
    biases: Tensor,
    width: int,
    height: int,
    channels: int,
) -> Tensor:
    return fine.new_empty((height, width, channels), dtype=torch.float32)


@torch.library.custom_op("lightkiln::texture_decode_backward", mutates_args=())
def _decode_backward(
    gradient: Tensor, fine: Tensor, coarse: Tensor, taps: Tensor, weights: Tensor, biases: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    height, width, channels = gradient.shape
    results = _empty_gradients(gradient, fine, coarse)
    workspace = fine.new_empty(_native.texture_backward_workspace(), dtype=torch.uint8)
    gradient = gradient.detach()
    # The GPU works in float16, where the gradient of a mean over millions of texels would vanish.
    peak = torch.linalg.vector_norm(gradient, torch.inf).clamp_min(torch.finfo(torch.float32).tiny)
    tensors = (*_plain(fine, coarse, taps, weights, biases), gradient / peak, *results, workspace)
    _native.texture_backward(tensors, None, (width, height, channels))
    for result in results:
        result.mul_(peak)
    return results


@_decode_backward.register_fake
def _(
    gradient: Tensor, fine: Tensor, coarse: Tensor, taps: Tensor, weights: Tensor, biases: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_gradients(gradient, fine, coarse)


def _empty_gradients(
    gradient: Tensor, fine: Tensor, coarse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        gradient.new_empty(fine.shape),
        gradient.new_empty(coarse.shape),
        gradient.new_empty(layout.PARAMETERS),
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    fine, coarse, rest = _decode_backward(gradient, *ctx.saved_tensors)
    weights = rest[: layout.TAPS_AT].view(layout.NEURONS, layout.WIDTH)
    taps = rest[layout.TAPS_AT : layout.BIASES_AT].view(layout.TAPS_SHAPE)
    return fine, coarse, taps, weights, rest[layout.BIASES_AT :], None, None, None


decode.register_autograd(_backward, setup_context=_remember)


class NeuralTexture(nn.Module):
    """A texture to train with any loss. Calling it gives float32 [H, W, C].

    `size` is (width, height). `rounding` says how latents reach 4 bits: "nearest" rounds them and
    passes gradients straight through; "noise" adds uniform noise in training mode instead; "none"
    leaves them as they are.

    >>> texture = NeuralTexture((64, 64), channels=3)
    >>> texture().square().mean().backward()
    >>> texture.to_texture().shape
    (64, 64, 3)
    """

    ranges: Tensor  # [C, 4]: scale, bias, low and high

    def __init__(
        self,
        size: tuple[int, int],
        channels: int,
        bits_per_texel: float = 5.0,
        *,
        features: tuple[int, int] | None = None,
        rounding: Rounding = "nearest",
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        size, channels = (index(size[0]), index(size[1])), index(channels)
        check_dimensions(size, channels)
        features = layout.features_for(bits_per_texel) if features is None else features
        layout.check_features(features)
        if rounding not in ("nearest", "noise", "none"):
            raise ValueError(f"rounding must be 'nearest', 'noise' or 'none', got {rounding!r}")
        self.size = size
        self.channels = channels
        self.rounding = rounding
        self.labels = Labels.numbered(channels)
        self.texel_dtype: np.dtype[Any] = np.dtype(np.float32)

        def grid(cell: int, depth: int) -> nn.Parameter:
            values = torch.rand(layout.grid_shape(size, cell, depth), device=device) - 0.5
            return nn.Parameter(values * layout.LATENT_STEP)

        self.fine = grid(layout.FINE_CELL, features[0])
        self.coarse = grid(layout.COARSE_CELL, features[1])
        vector = layout.first_parameters(channels, seed=int(torch.randint(2**31, (), device="cpu")))
        self.weights, self.taps, self.biases = (
            nn.Parameter(torch.tensor(part, device=device))
            for part in layout.split_parameters(vector)
        )
        unit_interval = [_UNIT_SCALE, 0.5, -torch.inf, torch.inf]
        self.register_buffer("ranges", torch.tensor([unit_interval] * channels, device=device))

    @classmethod
    def from_texture(
        cls, texture: Texture, *, rounding: Rounding = "nearest", keep_ranges: bool = False
    ) -> Self:
        """Continue from a compressed texture, on its device.

        A texture clamps each channel to the range of its source. That is lifted, to [0, 1] for
        integer texels, so that new values can be learnt, unless `keep_ranges` is set.
        """
        model = texture.model
        module = cls(
            model.size,
            len(texture.channels),
            features=model.features,
            rounding=rounding,
            device=texture.device,
        )
        module.labels, module.texel_dtype = model.labels, texture.dtype
        state = {
            "fine": quantization.unpack_latents(model.fine),
            "coarse": quantization.unpack_latents(model.coarse),
            "taps": model.taps,
            "weights": quantization.real_weights(model.weights, model.weight_scales),
            "biases": model.biases,
            "ranges": model.ranges,
        }
        with torch.no_grad():
            for name, values in state.items():
                getattr(module, name).copy_(torch.tensor(values))
            if not keep_ranges:
                module._lift_ranges()
        return module

    def _lift_ranges(self) -> None:
        # A constant channel has scale 0. With its neuron silenced, any scale gives the same value.
        constant = self.ranges[:, 0] == 0
        rows = layout.LAYER_ROWS[-1].start + constant.nonzero()[:, 0]
        self.weights[rows] = self.biases[rows] = 0
        self.ranges[constant, 0] = _UNIT_SCALE
        bounds = (0, 1) if self.texel_dtype.kind == "u" else (-torch.inf, torch.inf)
        self.ranges[:, 2], self.ranges[:, 3] = bounds

    def get_extra_state(self) -> dict[str, Any]:
        return {"dtype": self.texel_dtype.name, **asdict(self.labels)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.texel_dtype, self.labels = np.dtype(state["dtype"]), Labels.from_fields(state)

    def to_texture(self, weights: WeightFormat = "float16") -> Texture:
        """Round the latents and the weights, for saving or fast decoding."""
        quantization.check_weight_format(weights)
        state = {
            name: getattr(self, name).detach().float().cpu().numpy().copy()
            for name in ("fine", "coarse", "taps", "weights", "biases", "ranges")
        }
        for name, values in state.items():
            if name != "ranges" and not np.isfinite(values).all():
                raise ValueError(f"to_texture: {name} holds values that are not finite")
        scales = quantization.row_scales(state["weights"], weights)
        model = Model(
            self.size,
            self.texel_dtype,
            self.labels,
            fine=quantization.pack_latents(state["fine"]),
            coarse=quantization.pack_latents(state["coarse"]),
            taps=state["taps"].astype(np.float16),
            weights=quantization.store_weights(state["weights"], scales, weights),
            weight_scales=scales,
            biases=state["biases"],
            ranges=state["ranges"],
        )
        return Texture(model, self.fine.device)

    def forward(self) -> Tensor:
        latents = (self._rounded(self.fine.float()), self._rounded(self.coarse.float()))
        network = (self.taps.float(), self.weights.float(), self.biases.float())
        output: Tensor = decode(*latents, *network, *self.size, self.channels)
        scale, bias, low, high = self.ranges.float().unbind(1)
        values = output * scale + bias
        # Straight through, or a texel that overshoots could never come back.
        return values.detach().clamp(low, high) + (values - values.detach())

    def _rounded(self, latents: Tensor) -> Tensor:
        if self.rounding == "none":
            return latents
        step, limit = layout.LATENT_STEP, layout.LATENT_LIMIT
        values = latents.detach().clamp(-limit, limit)
        if self.rounding == "noise" and self.training:
            values = values + (torch.rand_like(values) - 0.5) * step
        else:
            values = ((values + limit) / step).round() * step - limit
        return values + (latents - latents.detach())

    def extra_repr(self) -> str:
        rate = layout.rate_of((self.fine.shape[2], self.coarse.shape[2]))
        return f"size={self.size}, channels={self.channels}, bits_per_texel={rate:g}"
