"""A compressed texture on a device."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from lightkiln import _native, arguments, previews
from lightkiln.devices import CPU, device_name, device_number
from lightkiln.metrics import psnr
from lightkiln.tensors import (
    FLOAT,
    Stream,
    Tensor,
    allocator,
    empty,
    numpy_dtype,
    require_tensor,
    to_numpy,
    upload,
)
from lightkiln.textures import layout, mipmaps, storage
from lightkiln.textures.material import Map, Material
from lightkiln.textures.model import Model, channel_bits
from lightkiln.textures.preview import texture_thumbnails
from lightkiln.textures.sampling import Address, Filter, sampler

_FLOAT64 = np.dtype(np.float64)
_WORD_BYTES = 8  # the GPU reads codes in such words


@dataclass(frozen=True)
class Comparison:
    image: Tensor  # [H, W, C]: the decoded texels
    mse: Tensor  # float64 [C]; integer texels are fractions, and HDR values x / (1 + |x|)
    valid: tuple[bool, ...]  # the channels that were measured

    def __repr__(self) -> str:
        quality = f"{self.psnr():.2f} dB" if any(self.valid) else "nothing measured"
        return f"<Comparison: {quality}, image {previews.outline(self.image)}>"

    def _repr_html_(self) -> str:
        errors = zip(to_numpy(self.mse).tolist(), self.valid, strict=True)
        scores = ", ".join(f"{psnr(mse):.1f}" if valid else "none" for mse, valid in errors)
        image = previews.sliceable(self.image)
        thumbnails = () if image is None else previews.by_channels("image", previews.sampled(image))
        return previews.card(self, thumbnails, f"dB by channel: {scores}")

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
        self._layout = model.layout
        self._used = tuple(c in model.labels.used_channels for c in range(model.layout.channels))
        hdr, srgb = channel_bits(model.hdr), channel_bits(model.labels.srgb_channels)
        self._curves = {False: (hdr, 0), True: (hdr, srgb)}  # by `linear`
        operands = model.operands()
        operands["latents"] = np.pad(model.latents, (0, -len(model.latents) % _WORD_BYTES))
        self._tensors = tuple(
            upload(tensor, self._device) if tensor.size else None for tensor in operands.values()
        )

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
        return self.size[1], self.size[0], self._layout.channels

    @property
    def levels(self) -> int:
        """1 without mips."""
        return self._layout.levels

    def level_size(self, level: int) -> tuple[int, int]:
        """(width, height)"""
        return layout.level_size(self.size, self._level("level_size", level))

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
    def hdr(self) -> tuple[bool, ...]:
        """For each channel, whether it is stored through the HDR curve."""
        return tuple(channel in self._model.hdr for channel in range(self._layout.channels))

    @property
    def bits_per_texel(self) -> float:
        """The rate of level 0's latents alone."""
        return self._layout.rate

    @property
    def nbytes(self) -> int:
        """The size of the saved file, weights and header included."""
        return len(storage.serialize(self._model))

    def __repr__(self) -> str:
        height, width, channels = self.shape
        levels = f"{self.levels} levels, " if self.levels > 1 else ""
        return (
            f"Texture({width}x{height}, {levels}{channels} channels of {self.dtype}, "
            f"{self.bits_per_texel:g} bits a texel, {self._model.weight_format} weights, "
            f"device={self.device!r})"
        )

    def _repr_html_(self) -> str:
        return previews.card(self, texture_thumbnails(self))

    def __reduce__(self) -> tuple[type["Texture"], tuple[Model, str]]:
        return Texture, (self._model, self.device)

    def to(self, device: object) -> "Texture":
        """The same texture on another device."""
        return Texture(self._model, device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .lkt file. A failure leaves an existing file as it was."""
        storage.write_model(self._model, path)

    def decode(
        self,
        level: int = 0,
        dtype: Any = None,
        *,
        region: tuple[int, int, int, int] | None = None,
        linear: bool = False,
        out: Tensor = None,
        stream: Stream = None,
    ) -> Tensor:
        """Decode a level to [H, W, C] of uint8, uint16, float16 or float32.

        region: (x, y, width, height) in that level's texels, in place of all of it.
        linear: convert sRGB channels to linear values, by default as float32.

        Returns `out`, whose rows may lie at any pitch, or else a new `lightkiln.Array`.
        """
        area = self._region("decode", level, region)
        dtype = _result_dtype("decode", dtype, out, FLOAT if linear else self.dtype)
        if out is None:
            out = empty((area[4], area[3], self._layout.channels), dtype, self._device, stream)
        tensors, curves = (*self._tensors, None, out, None), self._curves[bool(linear)]
        _native.texture_decode(tensors, stream, self._layout.native, area, curves, "decode")
        return out

    def sample(
        self,
        uv: Tensor,
        lod: float | Tensor = 0.0,
        *,
        filter: Filter = "nearest",
        address: Address = "wrap",
        seed: int = 0,
        linear: bool = False,
        dtype: Any = None,
        out: Tensor = None,
        stream: Stream = None,
    ) -> Tensor:
        """The texture at `uv` [..., 2], as [..., C]: by default float32, with white at 1.

        uv: float32. (0, 0) is the outer corner of the first texel, and u runs along x.
        lod: a number, or float32 [...]. It is clamped to the levels that exist.
        filter: "nearest" and "stochastic" decode one texel a sample, "bilinear" four and
            "trilinear" eight. The mean of "stochastic" over seeds is "trilinear".
        linear: convert sRGB channels to linear values before filtering.

        Results are in the framework of `out`, or else of `uv`. NumPy arrays are converted and
        copied to the texture's device; any other tensor must be there already.
        """
        require_tensor(uv, "sample: uv")
        dtype = _result_dtype("sample", dtype, out, FLOAT)
        lods = lod if getattr(lod, "shape", ()) else None
        options = sampler(lod if lods is None else 0, filter, address, seed)
        uploaded = type(uv) is np.ndarray and self._device != CPU and out is None
        uv, lods = self._coordinates(uv), self._coordinates(lods)
        if out is None:
            out = allocator(uv, stream)((*uv.shape[:-1], self._layout.channels), dtype)
        tensors, curves = (*self._tensors, uv, lods, out), self._curves[bool(linear)]
        _native.texture_sample(tensors, stream, self._layout.native, options, curves)
        return out.numpy() if uploaded else out

    def _coordinates(self, values: Tensor) -> Tensor:
        if type(values) is not np.ndarray or values.dtype.kind not in "fiu":
            return values.contiguous() if hasattr(values, "contiguous") else values
        values = np.asarray(values, np.float32, order="C")
        return values if self._device == CPU else upload(values, self._device)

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
        """Decode a level, and measure each channel's error against `source` [H, W, C].

        `source` is that level's image, or else a material or the image of level 0, whose mips are
        then made as `compress` makes them.

        The image has the type of `out`, or `dtype`, or the source's, and the error is that of the
        image as written. Channels that `valid` marks False report 0. With `ignore_masked`, texels
        whose source alpha is 0 count in the alpha channel alone.

        Results are in the framework of `out`, or else of `source`. A material or NumPy array is
        copied to the texture's device; any other tensor must be there already.
        """
        level = self._level("compare", level)
        return next(self._comparisons(source, [level], dtype, valid, ignore_masked, out, stream))

    def compare_levels(
        self,
        source: Material | Tensor,
        *,
        dtype: Any = None,
        valid: Sequence[bool] | None = None,
        ignore_masked: bool = False,
        stream: Stream = None,
    ) -> Iterator[Comparison]:
        """`compare` for each level in turn, against a material or the image of level 0."""
        levels = range(self.levels)
        return self._comparisons(source, levels, dtype, valid, ignore_masked, None, stream)

    def _comparisons(
        self,
        source: Material | Tensor,
        levels: Sequence[int],
        dtype: Any,
        valid: Sequence[bool] | None,
        ignore_masked: bool,
        out: Tensor,
        stream: Stream,
    ) -> Iterator[Comparison]:
        texels, supplied = (
            (source.texels, source.mips) if isinstance(source, Material) else (source, ())
        )
        require_tensor(texels, "compare: source")
        if dtype is None and out is None:
            dtype = _texel_dtype(texels.dtype, "compare: source's dtype")
        dtype = _result_dtype("compare", dtype, out, self.dtype)
        count = self._layout.channels
        valid = self._used if valid is None else tuple(valid)
        if len(valid) != count or not all(flag in (True, False) for flag in valid):
            raise ValueError(f"compare: valid must be {count} booleans, got {valid}")
        if ignore_masked and self.alpha_channel is None:
            raise ValueError("compare: ignore_masked needs a texture with an alpha channel")
        mask = self.alpha_channel if ignore_masked and self.alpha_channel is not None else -1
        bits = channel_bits(channel for channel in range(count) if valid[channel])

        uploaded = type(texels) is np.ndarray and self._device != CPU
        if uploaded:
            _texel_dtype(texels.dtype, "compare: source's dtype")
            texels = upload(texels, self._device)
        allocate, expected = allocator(texels, stream), [texels] * self.levels
        if levels[-1] > 0 and tuple(texels.shape) == self.shape:
            below = mipmaps.levels_below(texels, self._model.labels.srgb_channels, supplied, stream)
            expected[1:] = islice(below, levels[-1])
        for level in levels:
            area = self._region("compare", level, None)
            image = allocate((area[4], area[3], count), dtype) if out is None else out
            mse = allocator(image, stream)((count,), _FLOAT64)
            tensors = (*self._tensors, expected[level], image, mse)
            _native.texture_decode(
                tensors,
                stream,
                self._layout.native,
                area,
                self._curves[False],
                "compare",
                bits,
                mask,
            )
            if uploaded and out is None:
                image, mse = image.numpy(), mse.numpy()
            yield Comparison(image, mse, tuple(map(bool, valid)))

    def _level(self, operation: str, level: int) -> int:
        if self.levels == 1 and level != 0:
            raise ValueError(f"{operation}: level must be 0, as there are no mips, got {level!r}")
        return arguments.integer(level, f"{operation}: level", 0, self.levels - 1)

    def _region(
        self, operation: str, level: int, region: Sequence[int] | None
    ) -> tuple[int, int, int, int, int]:
        level = self._level(operation, level)
        width, height = layout.level_size(self.size, level)
        if region is None:
            return level, 0, 0, width, height
        if np.shape(region) != (4,):
            raise ValueError(f"{operation}: region must be (x, y, width, height), got {region!r}")
        name = f"{operation}: in a level of {width}x{height}, region's"
        x = arguments.integer(region[0], f"{name} x", 0, width - 1)
        y = arguments.integer(region[1], f"{name} y", 0, height - 1)
        return (
            level,
            x,
            y,
            arguments.integer(region[2], f"{name} width", 1, width - x),
            arguments.integer(region[3], f"{name} height", 1, height - y),
        )


def _result_dtype(operation: str, dtype: Any, out: Tensor, default: np.dtype[Any]) -> np.dtype[Any]:
    if out is not None:
        require_tensor(out, f"{operation}: out")
    if dtype is None:
        return default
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
