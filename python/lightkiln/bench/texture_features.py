"""Mips, sampling, HDR, masks and the PSNR target. docs/benchmarks-textures.md has the method."""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from lightkiln import textures
from lightkiln.bench.results import Figure
from lightkiln.bench.texture_runs import Run, level_psnr, require, run_compress
from lightkiln.bench.timing import median_milliseconds
from lightkiln.devices import device_number
from lightkiln.metrics import psnr
from lightkiln.reference import textures as reference
from lightkiln.tensors import FLOAT, empty, upload
from lightkiln.textures import Material, Texture
from lightkiln.textures.model import Labels
from lightkiln.textures.sampling import FILTERS
from lightkiln.textures.synthetic import brick_wall

PANORAMA = "spiaggia_di_mondello"
_PANORAMA_DB, _PANORAMA_BYTES, _PANORAMA_SECONDS, _PANORAMA_STOPS = 48.10, 348_520, 18.9, 0.040
_JUDGED_LEVELS = 6
_TARGETS = (-3.0, 0.0, 2.0)  # dB from what 5 bits give
_CHECKED_SAMPLES = 2**16
_LARGE_SIDE = 8192

_Runs = Mapping[tuple[str, float], Run]  # without mips, by material and rate


def mips(materials: Mapping[str, Material], plain_runs: _Runs) -> Iterator[Figure]:
    shares, lags, costs = [], [], []
    for (name, bits), plain in plain_runs.items():
        run = run_compress(materials[name], bits, None, plain.texture.device, mips=True)
        source, qualities = materials[name].texels, [run.outcome.psnr]
        for level in range(1, _JUDGED_LEVELS):
            source = reference.next_mip(source, run.texture.model.labels.srgb_channels)
            qualities.append(level_psnr(run.texture, level, source))
        note = f"{run.outcome.seconds:.1f} s; then " + " ".join(f"{x:.2f}" for x in qualities[1:])
        yield Figure(f"textures.{name}_{bits:g}_mips_db", qualities[0], note=note)
        shares.append(run.outcome.file_bytes / plain.outcome.file_bytes - 1)
        lags.append(qualities[0] - min(qualities[1:]))
        costs.append(plain.outcome.psnr - qualities[0])
    yield Figure("textures.mips_share", max(shares), note="most bytes added")
    yield Figure("textures.mips_lag_db", max(lags), note="most that levels 1 to 5 fall below 0")
    yield Figure("textures.mips_cost_db", max(costs), note="most that level 0 loses")


def targets(materials: Mapping[str, Material], plain_runs: _Runs) -> Iterator[Figure]:
    excesses, ratios, prices = [], [], []
    for name, material in materials.items():
        device = plain_runs[name, 5.0].texture.device
        for offset in _TARGETS:
            target = round(plain_runs[name, 5.0].outcome.psnr + offset)
            found = run_compress(material, 5.0, None, device, psnr=target)
            single = run_compress(material, found.texture.bits_per_texel, None, device)
            excesses.append(found.outcome.psnr - target)
            prices.append(single.outcome.psnr - found.outcome.psnr)
            ratios.append(found.outcome.seconds / single.outcome.seconds)
    note = f"most of {len(ratios)} searches"
    yield Figure(
        "textures.target_excess_db", max(excesses), note=f"{note}; least {min(excesses):.2f}"
    )
    yield Figure("textures.target_runs", max(ratios), 5, note=f"{note}; mean {np.mean(ratios):.2f}")
    note = f"most that a full run at the rate found is better; mean {np.mean(prices):.2f}"
    yield Figure("textures.target_price_db", max(prices), note=note)


def mask(material: Material, texture: Texture) -> Iterator[Figure]:
    source = material.texels[..., material.alpha_channel]
    decoded = texture.decode().numpy()[..., material.alpha_channel]
    wrong = np.count_nonzero(np.isin(source, (0, 255)) & (decoded != source))
    yield Figure("textures.mask_inexact", int(wrong), 0, note="texels of 0 or 255 that changed")


def sampling(prefix: str, material: Material, device: str, count: int) -> Iterator[Figure]:
    """Billions of samples a second, at uniform random coordinates and levels of detail."""
    texture = textures.compress(material, steps=1000, mips=True, device=device)
    number, random = device_number(device), np.random.default_rng(0)
    places = (
        random.random((count, 2), np.float32),
        random.random(count, np.float32) * _JUDGED_LEVELS,
    )
    uv, lod = (upload(each, number) for each in places)
    out, judge = empty((count, len(material.channels)), FLOAT, number), texture.to("cpu")
    cases = [("gsamples", "nearest", 0.0), *((f"gsamples_{name}", name, lod) for name in FILTERS)]
    for name, filter, detail in cases:
        call = partial(texture.sample, uv, detail, filter=filter, out=out)
        milliseconds = median_milliseconds(call, device)
        first = [each[:_CHECKED_SAMPLES] for each in places]
        expected = judge.sample(first[0], first[1] if detail is lod else detail, filter=filter)
        error = np.abs(out.numpy()[:_CHECKED_SAMPLES] - expected).mean()
        require(error < 1e-3, f"the {filter} samples are wrong")
        note = f"levels 0 to {_JUDGED_LEVELS}" if detail is lod else "nearest, on level 0"
        yield Figure(prefix + name, count / milliseconds / 1e6, note=note)


def hdr(folder: Path, device: str) -> Iterator[Figure]:
    with warnings.catch_warnings(action="ignore"):  # two of its values are clamped
        material = textures.load_material(folder)
    run = run_compress(material, 5.0, None, device)
    source, decoded = (
        x.astype(np.float64).clip(0) for x in (material.texels, run.texture.decode().numpy())
    )
    if run.outcome.file_bytes <= _PANORAMA_BYTES:
        error = np.mean((decoded / (1 + decoded) - source / (1 + source)) ** 2)
        yield Figure("textures.hdr_db", psnr(float(error)), _PANORAMA_DB)
    yield Figure("textures.hdr_bytes", run.outcome.file_bytes, _PANORAMA_BYTES)
    yield Figure("textures.hdr_s", run.outcome.seconds, _PANORAMA_SECONDS)
    stops = np.sqrt(np.mean(np.log2((decoded + 0.001) / (source + 0.001)) ** 2))
    note = f"RMS; the brightest value is {decoded.max():,.0f}"
    yield Figure("textures.hdr_stops", float(stops), _PANORAMA_STOPS, note=note)


def large(device: str) -> Iterator[Figure]:
    tile = np.dstack([brick_wall(1024, seed).texels for seed in (0, 1)])[..., :16]
    labels = Labels.numbered(16)
    texels = np.tile(tile, (_LARGE_SIDE // 1024, _LARGE_SIDE // 1024, 1))
    material = Material(texels, labels.channels, labels.maps, None, ())
    steps = 100 * textures.Recipe().steps_per_epoch((_LARGE_SIDE, _LARGE_SIDE), 1)
    run = run_compress(material, 5.0, steps, device, mips=True)
    require(run.outcome.psnr > 30, "the large texture is wrong")
    note = f"100 epochs reach {run.outcome.psnr:.1f} dB in {run.outcome.seconds:.1f} s"
    yield Figure("textures.large_gb", run.memory_bytes / 1e9, note=note)
