"""What a texture must decode to."""

from dataclasses import replace
from typing import Any

import numpy as np

from lightkiln.devices import CPU, device_number
from lightkiln.reference import texture_sampling
from lightkiln.reference import textures as reference
from lightkiln.tensors import Tensor, numpy_dtype, to_numpy
from lightkiln.testing.expected import Expected, Floats
from lightkiln.textures import Model, Texture
from lightkiln.textures.sampling import Address, Filter, sampler

# (CPU, GPU). The CPU rounds to float32 and the GPU to float16, at 2^-11 for each of the few dozen
# roundings on a path through the network.
VALUE_TOLERANCE = (2e-6, 3e-3)
SRGB_SLOPE = 2.5  # the steepest that the curve gets
_PLACE_ROUNDING = 2**-21  # of a coordinate of about 1, a few times over


def as_reference(model: Model) -> reference.Model:
    return reference.Model(
        model.size,
        model.layout.cell,
        model.layout.features,
        **model.operands(),
        hdr=model.hdr,
        srgb=model.labels.srgb_channels,
    )


def for_device(device: str, tolerances: tuple[float, float]) -> float:
    """The first on the CPU, and the second on a GPU."""
    return tolerances[device_number(device) != CPU]


def decode_texture(
    texture: Texture, level: int = 0, dtype: Any = None, *, linear: bool = False
) -> Expected:
    """As `texture.decode`, with the tolerance of the texture's device."""
    texture.level_size(level)  # which checks the level
    dtype = numpy_dtype((np.float32 if linear else texture.dtype) if dtype is None else dtype)
    exact = reference.decode(as_reference(texture.model), np.float64, level, linear)
    if dtype.kind == "u":
        white = np.iinfo(dtype).max
        return Expected(exact.clip(0, 1) * white, _tolerance(texture, linear) * white + 0.5)
    return _floats(texture, exact, linear, float(np.finfo(dtype).eps) / 2)


def sample_texture(
    texture: Texture,
    uv: Tensor,
    lod: float | Tensor = 0.0,
    *,
    filter: Filter = "nearest",
    address: Address = "wrap",
    linear: bool = False,
) -> Expected:
    """As `texture.sample`, to float32. The filter "stochastic" has no one answer."""
    sampler(0, filter, address, 0)  # which checks them
    if filter == "stochastic":
        raise ValueError("sample_texture: compare the mean of 'stochastic' with 'trilinear'")
    model, places = as_reference(texture.model), to_numpy(uv).astype(np.float64)
    nudge = _PLACE_ROUNDING * np.maximum(abs(places), 1)
    exact, *beside = (
        texture_sampling.sample(
            model, places + sign * nudge, to_numpy(lod), filter, address, linear
        )
        for sign in (0, -1, 1)
    )
    expected = _floats(texture, exact, linear, 2**-24)
    # Rounding a coordinate moves a filtered sample a little, and a nearest one to another texel.
    shifts = np.maximum(*map(expected.errors, beside))
    if filter == "nearest":
        return replace(expected, judged=shifts.max(axis=-1) == 0)
    return replace(expected, tolerance=expected.tolerance + float(shifts.max(initial=0)))


def _tolerance(texture: Texture, linear: bool) -> float:
    """The network's error, times the steepest slope from there to a channel."""
    slope = max(1, float(abs(texture.model.ranges[:, 0]).max()))
    return for_device(texture.device, VALUE_TOLERANCE) * slope * (SRGB_SLOPE if linear else 1)


def _floats(texture: Texture, exact: Floats, linear: bool, rounding: float) -> Expected:
    def toned(values: Floats) -> Floats:
        return np.where(texture.hdr, values / (1 + abs(values)), values)

    tolerance = _tolerance(texture, linear) + rounding * abs(toned(exact)).max(initial=1)
    return Expected(exact, float(tolerance), curve=toned)
