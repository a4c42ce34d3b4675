"""A compressed texture on a device."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightkiln import _native
from lightkiln.devices import CPU, device_name, device_number
from lightkiln.metrics import psnr
from lightkiln.tensors import (
    Stream,
    Tensor,
    allocator,
    empty,
    numpy_dtype,
    require_tensor,
    to_numpy,
    upload,
)
from lightkiln.textures import layout, storage
from lightkiln.textures.material import Map, Material
from lightkiln.textures.model import Model

_FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True)
class Comparison:
    image: Tensor  # [H, W, C]: the decoded texels
    mse: Tensor  # float64 [C]; integer texels count as fractions of 255 or 65535
    valid: tuple[bool, ...]  # the channels that were measured

    def psnr(self, channels: Map | Sequence[int] | None = None) -> float:
        """Decibels with a peak of 1, over a map, some channels or all valid ones. It waits for
        the GPU."""
        if isinstance(channels, Map):
            channels = range(channels.first, channels.first + channels.count)
        chosen = [
            c for c in (range(len(self.valid)) if channels is None else channels) if self.valid[c]
        ]
        if not chosen:
            raise ValueError("psnr: none of these channels was measured")
        return psnr(float(np.mean(to_numpy(self.mse)[chosen])))


class Texture:
    """A `Model` ready to decode on one device. `compress` and `load` make them."""

    def __init__(self, model: Model, device: object = None) -> None:
        self._model = model
        self._device = device_number(device)
        self._dimensions = (*model.size, len(model.labels.channels))
        tensors = model.tensors() | {"taps": model.taps.astype(np.float32)}
        self._tensors = tuple(upload(tensor, self._device) for tensor in tensors.values())

    @property
    def model(self) -> Model:
        """The latents and weights, on the host."""
        return self._model

    @property
    def device(self) -> str:
        return device_name(self._device)

    @property
    def size(self) -> tuple[int, int]:
        """(width, height)"""
        return self._model.size

    @property
    def shape(self) -> tuple[int, int, int]:
        """[H, W, C] of the decoded texels."""
        width, height, channels = self._dimensions
        return height, width, channels

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the source, and by default of the decoded texels."""
        return np.dtype(self._model.dtype)

    @property
    def channels(self) -> tuple[str, ...]:
        return self._model.labels.channels

    @property
    def maps(self) -> tuple[Map, ...]:
        return self._model.labels.maps

    @property
    def alpha_channel(self) -> int | None:
        return self._model.labels.alpha_channel

    @property
    def bits_per_texel(self) -> float:
        """The rate of the latents alone."""
        return layout.rate_of(self._model.features)

    @property
    def nbytes(self) -> int:
        """The size of the saved file, weights and header included."""
        return len(storage.serialize(self._model))

    def __repr__(self) -> str:
        width, height, channels = self._dimensions
        return (
            f"Texture({width}x{height}, {channels} channels of {self.dtype}, "
            f"{self.bits_per_texel:g} bits a texel, {self._model.weight_format} weights, "
            f"device={self.device!r})"
        )

    def __reduce__(self) -> tuple[type["Texture"], tuple[Model, str]]:
        return Texture, (self._model, self.device)

    def to(self, device: object) -> "Texture":
        """The same texture on another device."""
        return Texture(self._model, device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .lkt file. A failure leaves an existing file as it was."""
        storage.write_model(self._model, path)

    def decode(
        self, level: int = 0, dtype: Any = None, *, out: Tensor = None, stream: Stream = None
    ) -> Tensor:
        """Decode to [H, W, C] of uint8, uint16, float16 or float32.

        Returns `out`, whose rows may lie at any pitch, or else a new `lightkiln.Array`.
        """
        dtype = self._result_dtype("decode", level, dtype, out)
        if out is None:
            out = empty(self.shape, dtype, self._device, stream)
        _native.texture_decode(
            (*self._tensors, None, out, None), stream, self._dimensions, "decode"
        )
        return out

    def compare(
        self,
        source: Material | Tensor,
        level: int = 0,
        *,
        dtype: Any = None,
        valid: Sequence[bool] | None = None,
        ignore_masked: bool = False,
        out: Tensor = None,
        stream: Stream = None,
    ) -> Comparison:
        """Decode, and in the same pass measure each channel's error against `source` [H, W, C].

        The image has the type of `out`, or `dtype`, or the source's, and the error is that of the
        image as written. Channels that `valid` marks False report 0. With `ignore_masked`, texels
        whose source alpha is 0 count in the alpha channel alone.

        Results are in the framework of `out`, or else of `source`. A material or NumPy array is
        copied to the texture's device; any other tensor must be there already.
        """
        source = source.texels if isinstance(source, Material) else source
        require_tensor(source, "compare: source")
        if dtype is None and out is None:
            dtype = _texel_dtype(source.dtype, "compare: source's dtype")
        dtype = self._result_dtype("compare", level, dtype, out)
        count = len(self.channels)
        valid = (True,) * count if valid is None else tuple(valid)
        if len(valid) != count or not all(flag in (True, False) for flag in valid):
            raise ValueError(f"compare: valid must be {count} booleans, got {valid}")
        if ignore_masked and self.alpha_channel is None:
            raise ValueError("compare: ignore_masked needs a texture with an alpha channel")
        mask_channel = (
            self.alpha_channel if ignore_masked and self.alpha_channel is not None else -1
        )

        uploaded = type(source) is np.ndarray and self._device != CPU
        if uploaded:
            _texel_dtype(source.dtype, "compare: source's dtype")
            source = upload(source, self._device)
        image = allocator(source, stream)(self.shape, dtype) if out is None else out
        mse = allocator(image, stream)((count,), _FLOAT64)
        bits = sum(1 << channel for channel in range(count) if valid[channel])
        tensors = (*self._tensors, source, image, mse)
        _native.texture_decode(tensors, stream, self._dimensions, "compare", bits, mask_channel)
        if uploaded and out is None:
            image, mse = image.numpy(), mse.numpy()
        return Comparison(image, mse, tuple(map(bool, valid)))

    def _result_dtype(self, operation: str, level: int, dtype: Any, out: Tensor) -> np.dtype[Any]:
        if level != 0:
            raise ValueError(f"{operation}: level must be 0, as there are no mips, got {level!r}")
        if out is not None:
            require_tensor(out, f"{operation}: out")
        if dtype is None:
            return self.dtype
        asked = _texel_dtype(dtype, f"{operation}: dtype")
        if out is not None and numpy_dtype(out.dtype, f"{operation}: out's dtype") != asked:
            raise ValueError(f"{operation}: out must be {asked}, as dtype says, got {out.dtype}")
        return asked


def _texel_dtype(dtype: Any, argument: str) -> np.dtype[Any]:
    result = numpy_dtype(dtype, argument)
    if result not in layout.TEXEL_DTYPES:
        raise ValueError(f"{argument} must be uint8, uint16, float16 or float32, got {dtype}")
    return result


def load(path: str | os.PathLike[str], device: object = None) -> Texture:
    """Read a .lkt file onto `device`, by default the GPU if there is one."""
    return Texture(storage.read_model(path), device)
