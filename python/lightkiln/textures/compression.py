"""From texels to a trained texture."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightkiln import arguments, metrics
from lightkiln.devices import CPU, device_name, device_number
from lightkiln.progress import Reporter, reporting
from lightkiln.tensors import Stream, Tensor, device_of, numpy_dtype, to_numpy
from lightkiln.textures import masks, mipmaps, quantization, rates, search
from lightkiln.textures.layout import Features, Layout, check_dimensions
from lightkiln.textures.material import Material, SuppliedMip
from lightkiln.textures.model import Labels, Model
from lightkiln.textures.quantization import WeightFormat
from lightkiln.textures.recipe import MAX_STEPS, Recipe
from lightkiln.textures.source import prepare
from lightkiln.textures.texture import Texture
from lightkiln.textures.training import Job, Trainer
from lightkiln.textures.weighting import channel_extents, loss_weights, output_gains

MAX_PSNR = 200.0  # dB, which only an exact result reaches
_FEW_EPOCHS = 20
_JUDGED_MIPS, _MOST_LAG = 5, 3.0  # dB


def compress(
    material: Material | Tensor,
    bits_per_texel: float = 5.0,
    steps: int | None = None,
    mips: bool | Sequence[Tensor | None] = False,
    device: object = None,
    *,
    psnr: float | None = None,
    max_bits_per_texel: float = rates.MAX_RATE,
    features: Features | None = None,
    cell: int | None = None,
    hdr: bool | None = None,
    weights: WeightFormat = "int8",
    channel_weights: Sequence[float] | Mapping[str, float] | None = None,
    alpha_channel: int | None = None,
    ignore_masked: bool = False,
    seed: int = 0,
    deterministic: bool = True,
    progress: Reporter | bool | None = None,
    recipe: Recipe | None = None,
    stream: Stream = None,
) -> Texture:
    """Fit a neural texture to a material, or to [H, W, C] of uint8, uint16, float16 or float32.

    bits_per_texel: the most that level 0's latents may take, 0.625 to 20.
    steps: optimiser steps. By default, a few seconds' worth on a GPU and minutes' on a CPU.
    mips: True for every level down to 1x1, or the images of levels 1, 2 and so on. Levels that
        neither these nor the material supply are generated.
    device: by default the GPU that holds the texels, or else the GPU if there is one.
    psnr: in place of a rate, the decibels that level 0 is to reach, and pass by at most 0.5.
        The search usually takes under twice as long as one run, and stops at `max_bits_per_texel`.
    features: (fine, coarse) features a node, in place of a rate. They have 4 bits, or with
        (fine, coarse, 2) the fine ones have 2, as at low rates.
    cell: texels from one fine node to the next, 4 or 2. By default 4, up to 13 bits.
    hdr: whether to fit float maps through a logarithmic curve. By default, those past 1 that are
        colour or emissive, or whose peak is over 8 times their typical value.
    weights: how the network is stored.
    channel_weights: each channel's weight in the loss, or weights by map or channel name, with the
        material's own or 1 for the rest. 0 leaves a channel out.
    alpha_channel: the mask, in place of the material's own. Its 0 and 1 decode exactly.
    ignore_masked: spend nothing on the other channels where the mask is 0.
    seed: a run repeats bit for bit on one device and build. That costs nothing, so it holds
        whatever `deterministic` says.
    progress: True for a bar on stderr, or a function that takes a `Progress`.
    """
    texels = material.texels if isinstance(material, Material) else material
    home = device_of(texels, "compress: material")
    if len(texels.shape) != 3:
        raise ValueError(f"compress: material must be [H, W, C], got {list(texels.shape)}")
    height, width, channels = map(int, texels.shape)
    size = (width, height)
    check_dimensions(size, channels)
    labels = _labels(material, channels, alpha_channel)
    importance = loss_weights(channel_weights, material, labels)
    if ignore_masked and labels.alpha_channel is None:
        raise ValueError("compress: ignore_masked needs an opacity map or an alpha_channel")
    quantization.check_weight_format(weights)
    supplied = _supplied_mips(material, mips, channels)

    def layout_at(rate: float) -> Layout:
        return rates.plan(size, channels, rate, features, cell, supplied is not None)

    if psnr is not None:
        psnr = arguments.number(psnr, "compress: psnr", 1, MAX_PSNR)
        rates.check_rate(max_bits_per_texel, "max_bits_per_texel")
        if features is not None or cell is not None:
            raise ValueError("compress: psnr chooses the latents, so it takes no features or cell")
    layout = layout_at(bits_per_texel if psnr is None else rates.RATES[0])
    target = home if device is None and home != CPU else device_number(device)
    if home not in (CPU, target):
        raise ValueError(
            f"compress: material must be on the CPU or on device={device_name(target)!r}, "
            f"got {device_name(home)}"
        )
    recipe = recipe or Recipe()
    steps = recipe.default_steps(size, target != CPU) if steps is None else steps
    _check_integer("steps", steps, 1, MAX_STEPS)
    _check_integer("seed", seed, 0, 2**64 - 1)

    source = prepare(texels, labels, supplied, hdr, target, stream)
    per_epoch = recipe.steps_per_epoch(size, steps)
    if per_epoch > 1 and steps < _FEW_EPOCHS * per_epoch:
        warnings.warn(
            f"compress: {steps} steps will leave {width}x{height} texels blurred or flat, as "
            f"latents move once in {per_epoch} steps; take at least {_FEW_EPOCHS * per_epoch}",
            stacklevel=2,
        )
    extents = channel_extents(source, labels, isinstance(material, Material))
    job = Job(
        source=source,
        layout=layout,
        gains=output_gains(source.ranges, importance / extents**2),
        mask_channel=-1 if labels.alpha_channel is None else labels.alpha_channel,
        ignore_masked=bool(ignore_masked),
        weight_format=weights,
        steps=int(steps),
        steps_per_epoch=int(per_epoch),
        seed=int(seed),
        recipe=recipe,
    )

    def errors_of(texture: Texture, original: Tensor) -> NDArray[np.float64]:
        return to_numpy(texture.compare(original, ignore_masked=ignore_masked, stream=stream).mse)

    def trial(rate: float, epochs: float) -> tuple[float, tuple[Texture, list[Warning]]]:
        length = max(round(epochs * per_epoch), 1)
        fitted = _fit(replace(job, layout=layout_at(rate), steps=length), labels, progress)
        errors = errors_of(fitted[0], source.texels)
        if source.hdr:  # The source holds those channels curved, but only it is free of NaN.
            linear = texels if home == target else to_numpy(texels)  # only NumPy's are uploaded
            errors = np.where(fitted[0].hdr, errors_of(fitted[0], linear), errors)
        peaks = np.where(fitted[0].hdr, 1, extents)
        return metrics.psnr(float(np.mean((errors / peaks**2)[importance > 0]))), fitted

    if psnr is None:
        texture, notices = _fit(job, labels, progress)
    else:
        offered = [rate for rate in rates.rising_rates(channels) if rate <= max_bits_per_texel]
        reached, (texture, notices) = search.reach(psnr, trial, offered, steps / per_epoch)
        if reached < psnr:
            missed = (
                f"{psnr:g} dB is out of reach; {texture.bits_per_texel:g} bits give {reached:.2f}"
            )
            notices.append(UserWarning(f"compress: {missed}"))
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    return texture


def _fit(
    job: Job, labels: Labels, progress: Reporter | bool | None
) -> tuple[Texture, list[Warning]]:
    """One run, and what to say of it."""
    trainer, source = Trainer(job), job.source
    notices: list[Warning] = []
    with reporting(progress, f"compressing at {job.layout.rate:g} bits") as report:
        if skipped := trainer.run(report):
            message = f"skipped {skipped} of {job.steps} steps whose gradient was not finite"
            notices.append(RuntimeWarning(f"compress: {message}"))
    if (lags := trainer.level_lags()[:_JUDGED_MIPS]).max(initial=0) > _MOST_LAG:
        message = f"level {lags.argmax() + 1} is {lags.max():.1f} dB below level 0"
        notices.append(UserWarning(f"compress: {message}"))
    dtype = numpy_dtype(source.texels.dtype)
    model = Model(job.layout, dtype, labels, source.hdr, **trainer.tensors())
    del trainer  # and its workspace
    if job.mask_channel >= 0 and job.gains[job.mask_channel]:
        model, missed = masks.make_exact(model, source, job.mask_channel)
        if missed:
            message = f"{missed:,} of the mask's texels of 0 and 1 are not exact"
            notices.append(UserWarning(f"compress: {message}; take more steps or bits"))
    return Texture(model, device_name(source.device)), notices


def _supplied_mips(
    material: Material | Tensor, mips: bool | Sequence[Tensor | None], channels: int
) -> list[SuppliedMip] | None:
    own = list(material.mips) if isinstance(material, Material) else []
    if isinstance(mips, list | tuple):
        return own + mipmaps.supplied_levels(mips, channels)
    if not isinstance(mips, int | np.bool_) or mips not in (False, True):
        raise TypeError(f"compress: mips must be True, False or a list of images, got {mips!r}")
    return own if mips else None


def _check_integer(name: str, value: Any, least: int, most: int) -> None:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise ValueError(
            f"compress: {name} must be an integer from {least} to {most}, got {value!r}"
        )


def _labels(material: Material | Tensor, channels: int, alpha_channel: int | None) -> Labels:
    labels = Labels.numbered(channels)
    if isinstance(material, Material):
        labels = Labels.of(material)
    if alpha_channel is not None:
        _check_integer("alpha_channel", alpha_channel, 0, channels - 1)
        labels = replace(labels, alpha_channel=int(alpha_channel))
    labels.check(channels)
    return labels
