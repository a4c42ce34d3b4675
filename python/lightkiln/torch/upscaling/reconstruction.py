"""From the network's guides to a frame. docs/upscaler-model.md names each quantity.

Images are [C, H, W] and compressed, and pairs are (x, y). Everything that changes from frame to
frame is a tensor, so that one compilation serves every frame and ratio.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

PER_OCTAVE = 0.36 * math.log10(2)
HISTORY_GAIN = 2.45
BRIGHTEST = 32752.0
_TIE_BREAK = 0.006
_SAME_MOTION = 0.2  # output pixels


def compress(linear: Tensor) -> Tensor:
    return PER_OCTAVE * torch.log2(100 * linear + 1)


def expand(compressed: Tensor) -> Tensor:
    return (torch.exp2(compressed / PER_OCTAVE) - 1) / 100


class Moment(NamedTuple):
    jitter: Tensor  # [2]
    scale: Tensor  # [2]: output pixels to a render pixel
    exposure_ratio: Tensor  # this frame's over the last one's
    reset: Tensor
    ldr: Tensor


class _Axis(NamedTuple):
    """For each output pixel along one axis, the samples around it."""

    taps: Tensor  # [3, n]: the far neighbour, the nearest sample and the near neighbour
    sign: Tensor  # [n]: the side of the nearest sample on which the pixel lies
    distance: Tensor  # [n], from that sample, in render pixels


def reconstruct(
    samples: Tensor,
    guides: Tensor,
    motions: Tensor,
    history: Tensor,
    now: Moment,
    layers: Sequence[tuple[Tensor, Tensor]],
) -> Tensor:
    """The frame's colour and each pixel's weight, as [4, H', W'].

    samples [3, H, W], guides with the state [12, H, W], motions A and C [2, 2, H, W]
    history [4, H', W']: the last result, with its colour over the history's gain
    layers: the perceptron's [outputs, inputs] weights and biases, in the type to compute in
    """
    x, y = (_axis(history.shape[2 - i], samples.shape[2 - i], now, i) for i in range(2))
    nearest = (..., y.taps[1, :, None], x.taps[1])
    around = (..., y.taps[:, None, :, None], x.taps[None, :, None, :])
    own, guides, motions = samples[nearest], guides[nearest], motions[nearest]

    past, weight = _warp(history, motions, guides[0], own, now)
    padded = functional.pad(past, (1, 1, 1, 1), mode="replicate")
    sides = [padded[:, 1:-1, :-2], padded[:, 1:-1, 2:], padded[:, :-2, 1:-1], padded[:, 2:, 1:-1]]
    residuals = (samples - _at_samples(past, samples, now))[around]
    samples = samples[around]
    fraction = motions[1] - motions[1].floor()
    blur = 4 * fraction * (1 - fraction)

    # No gradient follows the colours into the perceptron: at its best weights that term vanishes.
    with torch.no_grad():
        evidence = _colour_features(samples, residuals, past, sides, x, y)
        geometry = _geometry_features(x, y, blur, motions[1], now)
    features = [guides, *evidence, torch.log2(weight[None] + 0.02) / 3, *geometry]
    hidden = torch.cat([part.to(layers[0][0].dtype) for part in features]).flatten(1)
    for matrix, bias in layers[:-1]:
        hidden = (matrix @ hidden + bias[:, None]).relu()
    z = ((layers[-1][0] @ hidden).float() + layers[-1][1][:, None]).view(-1, *weight.shape)

    spatial = own + _weigh(z[0:9], samples - own[:, None, None])
    gate, keep, spatial_weight, own_weight = z[20:24].sigmoid()
    curves = [sides[2 * i] + sides[2 * i + 1] - 2 * past for i in range(2)]
    sharpening = z[18] * blur[0] * curves[0] + z[19] * blur[1] * curves[1]
    corrected = past + gate * _weigh(z[9:18], residuals) - sharpening / 8

    spatial_weight = spatial_weight + 1e-4
    total = weight * keep + spatial_weight
    brightest = torch.where(now.ldr, 1.0, PER_OCTAVE * math.log2(100 * BRIGHTEST + 1))
    prior = torch.lerp(corrected, spatial, spatial_weight / total).clamp(min=0).minimum(brightest)
    total = total + own_weight
    share = own_weight / total
    in_light = compress(torch.lerp(expand(prior), expand(own), share))
    colour = torch.where(now.ldr, torch.lerp(prior, own, share), in_light)
    return torch.cat([colour, total[None]])


def _centres(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device) + 0.5


def _axis(outputs: int, size: int, now: Moment, i: int) -> _Axis:
    position = _centres(outputs, now.jitter) / now.scale[i] + now.jitter[i]
    halves = (2 * position + _TIE_BREAK).floor().long()
    pixel, sign = (halves >> 1).clamp(0, size - 1), 2 * (halves & 1) - 1
    taps = torch.stack([pixel - sign, pixel, pixel + sign]).clamp(0, size - 1)
    return _Axis(taps, sign, (position - pixel - 0.5).abs().clamp(max=1))


def _sample(image: Tensor, x: Tensor, y: Tensor, mode: str = "bilinear") -> Tensor:
    shape = len(y), x.shape[-1]
    grid = [(2 * x / image.shape[2] - 1).expand(shape), (2 * y / image.shape[1] - 1).expand(shape)]
    return functional.grid_sample(
        image[None], torch.stack(grid, -1)[None], mode, "border", align_corners=False
    )[0]


def _at_samples(image: Tensor, samples: Tensor, now: Moment) -> Tensor:
    x, y = ((_centres(samples.shape[2 - i], image) - now.jitter[i]) * now.scale[i] for i in (0, 1))
    return _sample(image, x, y[:, None])


def _spline_weights(fraction: Tensor) -> Tensor:
    """[6, ...]: those of the natural cubic spline through six pixels."""
    t = torch.stack([fraction, 1 - fraction])
    inner = ((13 / 11 * t - 453 / 209) * t - 3 / 209) * t + 1
    middle = ((-6 / 11 * t + 270 / 209) * t - 156 / 209) * t
    outer = ((1 / 11 * t - 45 / 209) * t + 26 / 209) * t
    return torch.stack([outer[0], middle[0], inner[0], inner[1], middle[1], outer[1]])


def _spline(image: Tensor, motion: Tensor) -> Tensor:
    height, width = image.shape[1:]
    whole = motion.floor()
    weights = _spline_weights(motion - whole)
    reach = torch.arange(-2, 4, device=image.device)[:, None, None]
    x = (_centres(width, image).long() + whole[0].long() + reach).clamp(0, width - 1)
    y = (_centres(height, image).long()[:, None] + whole[1].long() + reach).clamp(0, height - 1)
    return ((image[:, y[:, None], x] * weights[:, 0]).sum(2) * weights[:, 1]).sum(1)


def _warp(
    history: Tensor, motions: Tensor, choice: Tensor, own: Tensor, now: Moment
) -> tuple[Tensor, Tensor]:
    """The last frame's colour and weight, where this frame's pixels were."""
    height, width = history.shape[1:]
    x = _centres(width, history) + motions[:, 0]
    y = _centres(height, history)[:, None] + motions[:, 1]
    usable = (x >= 0) & (x <= width) & (y >= 0) & (y <= height) & ~now.reset
    apart = (motions[0] - motions[1]).abs().sum(0) > _SAME_MOTION
    share = torch.where(apart, choice.sigmoid(), 0)

    # The gradient takes a cheaper way back: a cubic, along the motion that has the larger share.
    first = share > 0.5
    cubic = _sample(history[:3], x[0].where(first, x[1]), y[0].where(first, y[1]), "bicubic")
    carrier = cubic - cubic.detach()
    fetched = []
    for k in range(2):
        stored = _spline(history[:3].detach(), motions[k]) + carrier
        raised = compress(now.exposure_ratio * expand(HISTORY_GAIN * stored.clamp(0, 1)))
        colour = torch.where(now.ldr, stored.clamp(0, 1), raised).where(usable[k], own)
        fetched.append((colour, _sample(history[3:], x[k], y[k])[0].where(usable[k], 0)))
    return fetched[1][0].lerp(fetched[0][0], share), fetched[1][1].lerp(fetched[0][1], share)


def _luma(colour: Tensor) -> Tensor:
    return (colour[0] + 2 * colour[1] + colour[2]) / 4


def _squash(difference: Tensor) -> Tensor:
    return 2 * difference * (difference.abs() + 0.02).rsqrt()


def _colour_features(
    samples: Tensor, residuals: Tensor, past: Tensor, sides: list[Tensor], x: _Axis, y: _Axis
) -> list[Tensor]:
    level = _luma(past)
    left, right, up, down = (_luma(side) - level for side in sides)
    rightward, downward = x.sign > 0, y.sign[:, None] > 0
    change, mean = samples[:, 1, 1] - past, residuals.mean(2).mean(1)
    singles = [
        left.where(rightward, right),
        right.where(rightward, left),
        up.where(downward, down),
        down.where(downward, up),
        change[0] - change[1],
        change[2] - change[1],
        (mean[0] - mean[1]).abs() + (mean[2] - mean[1]).abs(),
    ]
    return [
        _squash(_luma(samples) - level).flatten(0, 1),
        _squash(_luma(residuals)).flatten(0, 1),
        *(_squash(single)[None] for single in singles),
        level[None] - 0.5,
    ]


def _geometry_features(
    x: _Axis, y: _Axis, blur: Tensor, motion: Tensor, now: Moment
) -> list[Tensor]:
    dx, dy = x.distance, y.distance[:, None]
    singles = [
        4 * dx - 1,
        4 * dy - 1,
        (2 - 4 * torch.maximum(dx * now.scale[0], dy * now.scale[1])).clamp(min=-2),
        x.sign / 2,
        y.sign[:, None] / 2,
        blur[0] + blur[1] - 1,
        torch.log2(1 + motion.abs().sum(0).clamp(max=63)) / 3,
        2 / now.scale[0] + 2 / now.scale[1] - 2,
        now.ldr,
    ]
    return [single.expand(blur.shape[1:])[None] for single in singles]


def _weigh(weights: Tensor, taps: Tensor) -> Tensor:
    return (weights.view(taps.shape[1:]) * taps).sum(2).sum(1) / 4
