"""The upscaler's quality on the validation scenes, beside Lanczos and the classic upsampler."""

import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from lightkiln.bench.results import Figure
from lightkiln.bench.upscaler_mitsuba import mitsuba_sequences
from lightkiln.bench.upscaler_scores import (
    SCORED_FRAMES,
    Method,
    classic_for,
    lanczos_for,
    mean_scores,
)
from lightkiln.upscaler import Sequence, Upscaler
from lightkiln.upscaler.scenes import render_sequence, texture_atlas

_TRACED, _SIZES = 4, ((160, 96), (320, 192))  # as many and as large as Mitsuba's
_MATERIAL = Path("data", "materials", "ChessKing")  # which training never sees


def traced_sequences(data: Path, device: str) -> list[Sequence]:
    materials = [data / _MATERIAL] if (data / _MATERIAL).is_dir() else []
    if not materials:
        warnings.warn(f"there is no {data / _MATERIAL}: textures are generated", stacklevel=1)
    atlas = texture_atlas(materials, validation=True)
    trace = partial(render_sequence, atlas=atlas, validation=True, loops=False, device=device)
    return [trace(seed, *_SIZES, SCORED_FRAMES.stop) for seed in range(_TRACED)]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lightkiln")


def figures(device: str, data: Path) -> Iterator[Figure]:
    halves = {"traced": traced_sequences(data, device)}
    try:
        halves["mitsuba"] = mitsuba_sequences(cache_folder())
    except (ImportError, RuntimeError) as error:  # Mitsuba, or an LLVM that suits it, is absent
        warnings.warn(f"Mitsuba's half of the scenes is left out: {error}", stacklevel=1)

    def ours_for(clip: Sequence) -> Upscaler:
        return Upscaler(clip.render_size, clip.output_size, clip.ldr, clip.reversed_depth, device)

    methods: dict[str, Callable[[Sequence], Method]] = {
        "ours": ours_for,
        "classic": classic_for,
        "lanczos": lanczos_for,
    }
    gains: dict[str, list[float]] = {"classic": [], "lanczos": []}
    for half, sequences in halves.items():
        scores = {name: mean_scores(sequences, method) for name, method in methods.items()}
        for name, each in scores.items():
            yield Figure(f"upscaler.{half}_{name}_db", each.psnr)
            yield Figure(f"upscaler.{half}_{name}_flicker", each.flicker)
            if each.flip is not None:
                yield Figure(f"upscaler.{half}_{name}_flip", each.flip)
        for name, found in gains.items():
            found.append(scores["ours"].psnr - scores[name].psnr)
    note = f"the least of: {', '.join(halves)}"
    yield Figure("upscaler.gain_db", min(gains["classic"]), 0, note=note)
    yield Figure("upscaler.lanczos_gain_db", min(gains["lanczos"]), 0, note=note)
