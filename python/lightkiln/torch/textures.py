"""Neural textures with gradients to their latents, weights and coordinates."""

import math
from dataclasses import asdict
from operator import index
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lightkiln import arguments, previews
from lightkiln.textures import layout, quantization, rates
from lightkiln.textures.model import Labels, Model, channel_bits
from lightkiln.textures.preview import texture_thumbnails
from lightkiln.textures.quantization import WeightFormat
from lightkiln.textures.sampling import Address, Filter
from lightkiln.textures.texture import Texture
from lightkiln.torch.texture_operators import decode, sample

__all__ = ["NeuralTexture", "decode", "sample"]

Rounding = Literal["nearest", "noise", "none"]
_UNIT_SCALE = 0.25  # suits texels in [0, 1]
_HDR_SCALE = 1.0  # curved values: 1 is about 2.3, and each doubling from there adds 1
_MOST_PREVIEWED = 2**25  # latents; a 4096² texture at 5 bits has 21 million


class NeuralTexture(nn.Module):
    """A texture to train with any loss. Calling it gives a level, as float32 [H, W, C].

    `size` is (width, height). `rounding` says how latents become codes: "nearest" rounds them and
    passes gradients straight through; "noise" adds uniform noise in training mode instead; "none"
    leaves them as they are. With `hdr`, every channel passes through the HDR curve.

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
        features: layout.Features | None = None,
        cell: int | None = None,
        mips: bool = False,
        hdr: bool = False,
        rounding: Rounding = "nearest",
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        size, channels = (index(size[0]), index(size[1])), index(channels)
        if rounding not in ("nearest", "noise", "none"):
            raise ValueError(f"rounding must be 'nearest', 'noise' or 'none', got {rounding!r}")
        self.size = size
        self.channels = channels
        self.rounding = rounding
        self.labels = Labels.numbered(channels)
        self.hdr = tuple(range(channels if hdr else 0))
        self.texel_dtype: np.dtype[Any] = np.dtype(np.float32)
        # Narrow latents need the annealing that `compress` does.
        shape = rates.plan(size, channels, bits_per_texel, features, cell, mips, narrow=False)
        self._allocate(shape, device)
        scale, bias = (_HDR_SCALE, _HDR_SCALE) if hdr else (_UNIT_SCALE, 0.5)
        unbounded = [scale, bias, -torch.inf, torch.inf]
        self.register_buffer("ranges", torch.tensor([unbounded] * channels, device=device))

    def _set_layout(self, shape: layout.Layout) -> None:
        self.layout = shape
        self._shape = [*shape.native[:6], *shape.native[6]]  # as the operator takes it

    def _allocate(self, shape: layout.Layout, device: torch.device | str | None) -> None:
        """Parameters at their first values. Without mips, those of the mips are None."""

        def latents(*sizes: int) -> nn.Parameter:
            return nn.Parameter((torch.rand(sizes, device=device) - 0.5) * layout.LATENT_STEP)

        def parameter(values: NDArray[np.float32]) -> nn.Parameter:
            return nn.Parameter(torch.tensor(values, device=device))

        self._set_layout(shape)
        self.fine, self.coarse = latents(*shape.grids[0]), latents(*shape.grids[1])
        vector = layout.first_parameters(shape, seed=int(torch.randint(2**31, (), device="cpu")))
        weights, taps, offsets, biases = layout.split_parameters(vector)
        self.weights, self.biases = parameter(weights), parameter(biases)
        self.taps = parameter(taps[: shape.cell**2])
        mips = shape.levels > 1
        self.mip_latents = latents(sum(map(math.prod, shape.grids[2:]))) if mips else None
        self.mip_taps = parameter(taps[shape.cell**2 : shape.tap_rows]) if mips else None
        self.mip_offsets = parameter(offsets[: shape.levels - 1]) if mips else None

    @classmethod
    def from_texture(
        cls, texture: Texture, *, rounding: Rounding = "nearest", keep_ranges: bool = False
    ) -> Self:
        """Continue from a compressed texture, on its device.

        A texture clamps each channel to the range of its source. That is lifted, to [0, 1] for
        integer texels and the mask, so that new values can be learnt, unless `keep_ranges` is set.
        """
        model = texture.model
        shape, stored = model.layout, model.operands()
        module = cls((1, 1), shape.channels, rounding=rounding, device=texture.device)
        module._allocate(shape, texture.device)
        module.size, module.labels, module.hdr = model.size, model.labels, model.hdr
        module.texel_dtype = texture.dtype
        ends = np.cumsum([math.prod(grid) for grid in shape.grids[:2]])
        fine, coarse, mip_latents = np.split(
            quantization.unpack_latents(model.latents, shape), ends
        )
        state: dict[str, NDArray[Any]] = {
            "fine": fine.reshape(shape.grids[0]),
            "coarse": coarse.reshape(shape.grids[1]),
            "mip_latents": mip_latents,
            "taps": model.taps,
            "mip_taps": stored["taps"][shape.cell**2 :],
            "mip_offsets": stored["offsets"],
            "weights": quantization.real_weights(model.weights, model.weight_scales),
            "biases": model.biases,
            "ranges": model.ranges,
        }
        with torch.no_grad():
            for name, values in state.items():
                if values.size:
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
        if (mask := self.labels.alpha_channel) is not None:
            self.ranges[mask, 2], self.ranges[mask, 3] = 0, 1

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "dtype": self.texel_dtype.name,
            "hdr": self.hdr,
            "layout": asdict(self.layout),
            **asdict(self.labels),
        }

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes on the stored grids, which a module's arguments do not settle."""
        if stored := state_dict.get(f"{prefix}_extra_state", {}).get("layout"):
            shape = layout.Layout(**stored)
            own, theirs = (
                (x.size, x.channels, x.cell, x.rate, x.levels) for x in (self.layout, shape)
            )
            if own != theirs:
                raise ValueError(f"the state is that of {shape}, and the module has {self.layout}")
            self._set_layout(shape)
            for name in ("fine", "coarse", *(("mip_latents", "mip_taps") * (shape.levels > 1))):
                parameter, wanted = getattr(self, name), state_dict.get(prefix + name)
                if wanted is not None and wanted.shape != parameter.shape:
                    parameter.data, parameter.grad = parameter.new_empty(wanted.shape), None
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.texel_dtype, self.labels = np.dtype(state["dtype"]), Labels.from_fields(state)
        self.hdr = tuple(state.get("hdr", ()))

    def to_texture(self, weights: WeightFormat = "float16") -> Texture:
        """Round the latents and the weights, for saving or fast decoding."""
        quantization.check_weight_format(weights)
        for name, values in self.named_parameters():
            if not values.isfinite().all():
                raise ValueError(f"to_texture: {name} holds values that are not finite")
        latents, taps, offsets, network, biases, ranges = (
            tensor.detach().cpu().numpy().copy() for tensor in self._operands()
        )
        scales = quantization.row_scales(network, weights)
        model = Model(
            self.layout,
            self.texel_dtype,
            self.labels,
            self.hdr,
            latents=quantization.pack_latents(latents, self.layout),
            **quantization.store_inputs(taps, offsets, self.layout.cell),
            weights=quantization.store_weights(network, scales, weights),
            weight_scales=scales,
            biases=biases,
            ranges=ranges,
        )
        return Texture(model, self.fine.device)

    def forward(self, level: int = 0) -> Tensor:
        level = arguments.integer(level, "level", 0, self.layout.levels - 1)
        if level > 0 or self.layout.cell != 4 or self.hdr:
            width, height = layout.level_size(self.size, level)
            u, v = ((torch.arange(n, device=self.fine.device) + 0.5) / n for n in (width, height))
            return self.sample(torch.stack(torch.meshgrid(u, v, indexing="xy"), dim=-1), level)
        latents = (self._rounded(self.fine, self.layout.bits), self._rounded(self.coarse))
        network = (self.taps.float(), self.weights.float(), self.biases.float())
        output: Tensor = decode(*latents, *network, *self.size, self.channels)
        scale, bias, low, high = self.ranges.float().unbind(1)
        values = output * scale + bias
        # Straight through, or a texel that overshoots could never come back.
        return values.detach().clamp(low, high) + (values - values.detach())

    def sample(
        self,
        uv: Tensor,
        lod: float | Tensor = 0.0,
        *,
        filter: Filter = "nearest",
        address: Address = "wrap",
        seed: int = 0,
        linear: bool = False,
    ) -> Tensor:
        """As `Texture.sample`, with `lod` broadcast to [...]. "bilinear" and "trilinear" have
        gradients for `uv`, and "trilinear" for `lod`."""
        if not isinstance(uv, Tensor) or uv.shape[-1:] != (2,):
            got = list(uv.shape) if isinstance(uv, Tensor) else type(uv)
            raise ValueError(f"sample: uv must be a tensor [..., 2], got {got}")
        uv = uv.float()
        if not isinstance(lod, Tensor | int | float | np.number):
            raise TypeError(f"sample: lod must be a number or a tensor, got {type(lod)}")
        lods = lod.to(uv) if isinstance(lod, Tensor) else uv.new_full((), float(lod))
        try:
            places = uv, lods.expand(uv.shape[:-1])
        except RuntimeError:
            raise ValueError(
                f"sample: lod must broadcast to {list(uv.shape[:-1])}, got {list(lods.shape)}"
            ) from None
        operands = self._operands(rounded=True)
        curves = channel_bits(self.hdr), channel_bits(self.labels.srgb_channels if linear else ())
        values: Tensor = sample(*operands, *places, self._shape, filter, address, seed, *curves)
        return values

    def _operands(self, rounded: bool = False) -> list[Tensor]:
        """The latents, taps, offsets, weights, biases and ranges."""

        def joined(*parts: Tensor | None) -> Tensor:
            return torch.cat([part for part in parts if part is not None])

        fine, rest = self.fine.flatten(), joined(self.coarse.flatten(), self.mip_latents)
        if rounded:
            fine, rest = self._rounded(fine, self.layout.bits), self._rounded(rest)
        tensors = (
            joined(fine, rest),
            joined(self.taps, self.mip_taps),
            joined(self.taps.new_empty(0, layout.WIDTH), self.mip_offsets),
            *(self.weights, self.biases, self.ranges),
        )
        return [tensor.float() for tensor in tensors]

    def _rounded(self, latents: Tensor, bits: int = layout.CODE_BITS) -> Tensor:
        latents = latents.float()
        if self.rounding == "none":
            return latents
        low, high, step = quantization.latent_levels(bits)
        values = latents.detach().clamp(low, high)
        if self.rounding == "noise" and self.training:
            values = values + (torch.rand_like(values) - 0.5) * step
        else:
            values = ((values - low) / step).round() * step + low
        return values + (latents - latents.detach())

    def _repr_html_(self) -> str:
        """The texture that would be saved. Unlike a forward pass, that draws no random numbers."""
        if self.layout.latents > _MOST_PREVIEWED:
            return previews.card(self, text="It is too large to round for a picture.")
        try:
            return previews.card(self, texture_thumbnails(self.to_texture()))
        except ValueError as error:  # training has diverged
            return previews.card(self, text=str(error))

    def extra_repr(self) -> str:
        return (
            f"size={self.size}, channels={self.channels}, bits_per_texel={self.layout.rate:g}, "
            f"levels={self.layout.levels}"
        )
