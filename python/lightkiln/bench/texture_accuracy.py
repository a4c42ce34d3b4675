"""Each texture kernel's distance from its reference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import _native
from lightkiln.bench.results import Deviation, relative_error
from lightkiln.bench.texture_cases import CASES, RELATIVE, Case, parameter_error
from lightkiln.bench.texture_training_accuracy import training
from lightkiln.devices import device_number
from lightkiln.reference import texture_sampling
from lightkiln.reference import textures as reference
from lightkiln.tensors import BYTE, FLOAT, empty, upload
from lightkiln.testing.textures import SRGB_SLOPE, VALUE_TOLERANCE, as_reference, for_device
from lightkiln.textures import Model, Texture, layout, quantization
from lightkiln.textures.mipmaps import levels_below
from lightkiln.textures.model import channel_bits
from lightkiln.textures.sampling import Address, Filter, sampler

_GRADIENT_TOLERANCE = (1e-5, 4e-3)  # (CPU, GPU), which rounds to float16
# hardGELU's slope jumps at +-1.5, so a sum that is rounded across there changes a term by half.
# The backward pass is judged on texels that keep this distance.
_KINK_MARGIN = (1e-5, 6e-3)
_SUM_TOLERANCE = 1e-5  # float32 sums, on either device
_SAMPLERS: tuple[tuple[Filter, Address, bool], ...] = (
    ("nearest", "wrap", False),
    ("nearest", "clamp", True),
    ("bilinear", "clamp", False),
    ("trilinear", "wrap", True),
    ("trilinear", "clamp", False),
)


def decoding(case: Case, device: str) -> Iterator[Deviation]:
    model, errors = case.model(), []
    texture, dtype = Texture(model, device), np.dtype(case.dtype)
    for level in range(texture.levels):
        exact = reference.decode(as_reference(model), np.float64, level)
        exact = exact.clip(0, 1) if dtype.kind == "u" else exact
        errors.append(np.abs(reference.to_unit(texture.decode(level).numpy()) - exact).max())
    rounding = 0.5 / np.iinfo(dtype).max if dtype.kind == "u" else float(np.finfo(dtype).eps) / 2
    tolerance = rounding + for_device(device, VALUE_TOLERANCE)
    yield Deviation("textures.decode", str(case), float(np.max(errors)), tolerance, "largest")


def loss(case: Case, device: str) -> Iterator[Deviation]:
    texture, errors = Texture(case.model(), device), []
    valid, hdr = [channel % 4 != 1 for channel in range(case.channels)], texture.model.hdr
    for level in range(texture.levels):
        source = case.source(level=level)
        plain = texture.compare(source, level)
        masked = texture.compare(source, level, valid=valid, ignore_masked=True)
        expected = reference.mean_squared_error(
            masked.image, source, valid=valid, mask_channel=texture.alpha_channel, hdr=hdr
        )
        errors += [
            relative_error(plain.mse, reference.mean_squared_error(plain.image, source, hdr=hdr)),
            relative_error(masked.mse, expected),
        ]
    yield Deviation("textures.compare", str(case), float(np.max(errors)), _SUM_TOLERANCE, RELATIVE)


def mipmapping(case: Case, device: str) -> Iterator[Deviation]:
    above, srgb, worst = case.source(), case.model().labels.srgb_channels, 0.0
    for level in levels_below(upload(above, device_number(device)), srgb, (), None):
        difference = reference.to_unit(level.numpy()) - reference.to_unit(
            reference.next_mip(above, srgb)
        )
        above, worst = level.numpy(), max(worst, float(np.abs(difference).max()))
    # Integer means are exact. Floats and sRGB values may round either way.
    spacing = {"uint8": 1 / 255, "uint16": 1 / 65535, "float16": 2**-11, "float32": 0}[case.dtype]
    tolerance = spacing + 1e-6 if srgb or above.dtype.kind == "f" else 0
    yield Deviation("textures.mips", str(case), worst, tolerance, "largest")


def _places(case: Case) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Coordinates and levels of detail, some outside their ranges. They have few enough bits for
    float32 to find the same texels and weights as float64."""
    random = np.random.default_rng(4)
    uv = random.integers(-300, 812, (3, 111, 2)) / 512
    lod = random.integers(-8, 8 * case.layout().levels, (3, 111)) / 8
    return uv.astype(np.float32), lod.astype(np.float32)


def sampling(case: Case, device: str) -> Iterator[Deviation]:
    model, (uv, lod) = case.model(), _places(case)
    texture = Texture(model, device)
    errors = [
        texture.sample(uv, lod, filter=filter, address=address, linear=linear)
        - texture_sampling.sample(as_reference(model), uv, lod, filter, address, linear)
        for filter, address, linear in _SAMPLERS
    ]
    tolerance = for_device(device, VALUE_TOLERANCE) * (SRGB_SLOPE if case.curves else 1)
    yield Deviation("textures.sample", str(case), float(np.abs(errors).max()), tolerance, "largest")


def _differentiate(
    model: Model,
    device: str,
    inputs: Sequence[NDArray[Any]],
    call: Callable[[tuple[Any, ...]], None],
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The gradients of the latents and parameters, from a binding that takes `inputs` last."""
    number, given = device_number(device), model.operands()
    given["latents"] = quantization.unpack_latents(model.latents, model.layout)
    given["weights"] = quantization.real_weights(model.weights, model.weight_scales)
    texture = [
        None if name == "weight_scales" else upload(each, number) for name, each in given.items()
    ]
    outputs = [
        empty((count,), FLOAT, number) for count in (model.layout.latents, layout.PARAMETERS)
    ]
    workspace = empty((_native.texture_backward_workspace(),), BYTE, number)
    call((*texture, *outputs, workspace, *(upload(each, number) for each in inputs)))
    return outputs[0].numpy(), outputs[1].numpy()


def backward(case: Case, device: str) -> Iterator[Deviation]:
    model = replace(case, cell=4).model()
    gradient = np.random.default_rng(2).uniform(-1, 1, case.source().shape).astype(np.float32)
    gradient[reference.kink_distance(as_reference(model)) < for_device(device, _KINK_MARGIN)] = 0
    latents, rest = _differentiate(
        model,
        device,
        [gradient],
        lambda tensors: _native.texture_backward(tensors, None, model.layout.native),
    )
    expected = reference.backward(as_reference(model), gradient)
    error = np.max([relative_error(latents, expected.latents), parameter_error(rest, expected)])
    yield Deviation(
        "textures.backward",
        str(case),
        float(error),
        for_device(device, _GRADIENT_TOLERANCE),
        RELATIVE,
    )


def sampling_backward(case: Case, device: str) -> Iterator[Deviation]:
    model, (uv, lod) = case.model(), _places(case)
    twin = as_reference(model)
    kinks = [reference.kink_distance(twin, level) for level in range(twin.levels)]
    to_places = empty((*lod.shape, 3), FLOAT, device_number(device))

    def differentiate(filter: str, address: str, linear: bool) -> list[float]:
        gradient = np.random.default_rng(2).uniform(-1, 1, (*lod.shape, case.channels))
        texels, _ = texture_sampling.footprint(twin, uv, lod, filter, address)
        distances = np.apply_along_axis(lambda at: kinks[at[0]][at[2], at[1]], -1, texels)
        gradient[distances.min(axis=-1) < for_device(device, _KINK_MARGIN)] = 0
        curves = channel_bits(twin.hdr), channel_bits(twin.srgb if linear else ())
        latents, rest = _differentiate(
            model,
            device,
            [uv, lod, gradient.astype(np.float32), model.ranges[:, 0]],
            lambda tensors: _native.texture_sample_backward(
                (*tensors, to_places),
                None,
                model.layout.native,
                sampler(0, filter, address, 0),
                curves,
            ),
        )
        expected, to_uv, to_lod = texture_sampling.sample_backward(
            twin, uv, lod, gradient, filter, address, linear
        )
        # Those of a place are differences between texels, so their error is that of the texels.
        span = np.array([*case.size, 1]) * np.sqrt(case.channels)
        place_error = np.abs(to_places.numpy() - np.dstack([to_uv, to_lod])) / span
        return [
            relative_error(latents, expected.latents),
            parameter_error(rest, expected),
            place_error.max(),
        ]

    errors = [differentiate(*options) for options in _SAMPLERS]
    tolerance = for_device(device, _GRADIENT_TOLERANCE)
    yield Deviation(
        "textures.sample_backward", str(case), float(np.max(errors)), tolerance, RELATIVE
    )


CHECKS = (decoding, loss, mipmapping, sampling, backward, sampling_backward, training)


def deviations(device: str) -> Iterator[Deviation]:
    for check in CHECKS:
        for case in CASES:
            yield from check(case, device)
