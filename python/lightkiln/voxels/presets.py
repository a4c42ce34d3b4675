"""The named recipes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightkiln.arguments import integer
from lightkiln.voxels.domain import Kind, check_kind
from lightkiln.voxels.recipe import MAX_RESOLUTION, Recipe, Stage

_MOST_LAYERS = 48  # rows for each voxel of the cube's face


def svox2_recipe(resolution: int = 512, steps: int = 128_000) -> Recipe:
    """svox2's settings for synthetic scenes. Its schedule stretches with `steps`."""

    def stage(side: int, count: int, span: tuple[float, float], *variation: float) -> Stage:
        start, end = (done * 128 / 250 for done in span)  # its rates decay over 250,000 steps
        density, color = (
            (first * (last / first) ** start, first * (last / first) ** end)
            for first, last in ((30, 0.05), (0.01, 5e-6))
        )
        of_density, of_color = variation
        return Stage(
            side, count, 5000, density, color, of_density, of_color, max_rows=_MOST_LAYERS * side**2
        )

    coarse, fine = _shares(steps, [0.3, 0.7])
    stages = (
        stage(max(resolution // 2, 2), coarse, (0, 0.3), 1e-5, 1e-3),
        stage(resolution, fine, (0.3, 1), 0, 0),
    )
    return Recipe(stages, warmup_steps=steps * 15 // 128)


class _Level(NamedTuple):
    """A stage of the default recipe, in terms that hold at any resolution."""

    side: float  # of the final resolution
    steps: float  # relative to the other levels
    rays: float  # for each voxel of the final cube's face
    depth_rate: tuple[float, float]  # the density's rate, as the optical depth of a voxel
    color_rate: tuple[float, float]
    variation: tuple[float, float]  # of density, as at a side of 512, and of colour
    keep: tuple[float, float, int] = (0.2, 0.05, 1)  # weight, stop and dilations


# Chosen on training views of the NeRF lego scene that were held out.
_LEVELS = (
    _Level(1 / 8, 0.7, 0.06, (0.05, 0.017), (0.03, 0.03), (1e-8, 2e-3)),
    _Level(1 / 4, 0.7, 0.06, (0.1, 0.05), (0.04, 0.02), (2.5e-5, 2e-3)),
    _Level(1 / 2, 2, 0.15, (0.1, 0.05), (0.04, 0.02), (2.5e-5, 2e-3)),
    _Level(3 / 4, 3, 0.3, (0.1, 0.05), (0.05, 0.025), (1e-5, 5e-4), (0.5, 0.1, 1)),
    _Level(1, 5, 0.4, (0.1, 0.002), (0.04, 0.004), (4e-6, 3e-4), (3, 0.15, 0)),
)
_FEWEST_RAYS, _SHORTEST_SIDE = 2048, 16
_RECORDS_PER_RAY = 48
_FEWEST_RECORDS = 2**20

# Photographs differ from lego: every ray meets something, and each surface is in fewer views.
# These were chosen on held-out training views of fox, and of the benchmark's rendered captures.
_CAPTURE_RAYS = {"unbounded": 0.5, "forward": 0.15}  # a factor, like the next
_CAPTURE_EPSILON = {"unbounded": 1, "forward": 4}
_CAPTURE_VARIATION = ((10, 3), (10, 3), (10, 3), (10, 12), (10, 12))
# Spread would freeze the first stage's fog into a shell before the cameras.
_CAPTURE_SPREAD = (0, 0.001, 0.003, 0.003, 0.003)
_CAPTURE_RECORDS_PER_RAY = 128


def default_sizes(pixels: int, kind: Kind, *, on_cpu: bool) -> dict[str, int]:
    """Arguments of `default_recipe` for images whose longest side is `pixels`."""
    share, most = {"bounded": (0.72, 640), "unbounded": (0.6, 640), "forward": (1, 1024)}[kind]
    least = min(pixels if kind == "bounded" else 3 * pixels // 2, 128)
    resolution = max(round(share * pixels), least, 32)
    if on_cpu:
        return {
            "resolution": min(resolution, most // 4),
            "steps": 4000 if kind == "bounded" else 2000,
        }
    return {"resolution": min(resolution, most), "steps": 8000 if kind == "bounded" else 5000}


def default_recipe(resolution: int = 576, steps: int = 8000, kind: Kind = "bounded") -> Recipe:
    """Five stages of large batches, each of which crops and prunes what the last one found."""
    check_kind(kind)
    recipe = _bounded_recipe(resolution, steps)
    if kind == "bounded":
        return recipe
    stages = [_capture_stage(stage, number, kind) for number, stage in enumerate(recipe.stages)]
    recipe = replace(
        recipe,
        stages=tuple(stages),
        stop_threshold=1e-3,
        band_decay=(0, 0.004, 0.008),
        slices=32,
        records=max(_FEWEST_RECORDS, _CAPTURE_RECORDS_PER_RAY * stages[-1].rays),
        witnesses=6,
    )
    if kind == "forward":
        return replace(recipe, opaque=True, alpha_weight=0.02)
    return replace(recipe, clearance=0.3, layers=32 if resolution > 256 else 16)


def _capture_stage(stage: Stage, number: int, kind: Kind) -> Stage:
    of_density, of_color = _CAPTURE_VARIATION[number]
    stage = replace(
        stage,
        rays=max(int(_CAPTURE_RAYS[kind] * stage.rays), _FEWEST_RAYS),
        density_variation=of_density * stage.density_variation,
        color_variation=of_color * stage.color_variation,
        density_epsilon=_CAPTURE_EPSILON[kind] * stage.density_epsilon,
        color_epsilon=_CAPTURE_EPSILON[kind] * stage.color_epsilon,
        dilations=1,
        spread=_CAPTURE_SPREAD[number],
    )
    if kind == "forward":
        return replace(stage, fullness=0.25, max_rows=stage.max_rows // 3)
    last = number == len(_LEVELS) - 1
    return replace(
        stage,
        background_resolution=stage.resolution,
        background_density_rate=(0.4, 0.02 if last else 0.2),
        background_color_rate=(0.06, 0.003 if last else 0.03),
        background_variation=(2e-4, 2e-4),
        background_epsilon=1e-9 * (256 / stage.resolution) ** 2,
        background_keep=0.3,
    )


def _bounded_recipe(resolution: int, steps: int) -> Recipe:
    resolution, stages = integer(resolution, "resolution", 2, MAX_RESOLUTION), []
    for level, count in zip(
        _LEVELS, _shares(steps, [level.steps for level in _LEVELS]), strict=True
    ):
        side = max(int(level.side * resolution), min(resolution, _SHORTEST_SIDE))
        # A row's gradient follows its share of the pixels and, for density, its thickness too.
        coarseness = 512 / side
        stages.append(
            Stage(
                resolution=side,
                steps=count,
                rays=max(int(level.rays * resolution**2), _FEWEST_RAYS),
                density_rate=(level.depth_rate[0] * side / 2, level.depth_rate[1] * side / 2),
                color_rate=level.color_rate,
                density_variation=level.variation[0] * coarseness,
                color_variation=level.variation[1],
                density_epsilon=2.5e-11 * coarseness**3,
                color_epsilon=1.5e-9 * coarseness**2,
                keep_weight=level.keep[0],
                keep_stop=level.keep[1],
                dilations=level.keep[2],
                max_rows=_MOST_LAYERS * side**2,
                crop=level not in (_LEVELS[0], _LEVELS[-1]),
            )
        )
    return Recipe(
        tuple(stages),
        stop_threshold=6e-3,
        stratified=True,
        alpha_weight=0.25,
        decay=0.93,
        growth=3,
        shared_moments=True,
        band_rates=(1, 0.5, 0.125),
        band_decay=(0, 0.02, 0.04),
        slices=128,
        round_steps=32,
        records=max(_FEWEST_RECORDS, _RECORDS_PER_RAY * stages[-1].rays),
    )


def _shares(steps: int, weights: list[float]) -> list[int]:
    ends = np.rint(np.cumsum(weights) / sum(weights) * steps)
    return [int(share) for share in np.diff(ends, prepend=0)]
